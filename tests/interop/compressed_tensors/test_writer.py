"""Exports as Transformers and compressed-tensors load them, in a process without tsquant."""

import json
import re
import warnings

import pytest
import torch
import transformers
from checks import assert_near, float_twin, quantized_names, run_python
from decoders import decoder, quantized
from safetensors.torch import load_file
from samples import token_ids
from vocabularies import TEMPLATE, small_tokenizer

import tsquant
from tsquant.checkpoint import shards

TO = "compressed-tensors"
HALF = {"dtype": torch.bfloat16}
MIXTRAL = {"kind": "mixtral", "num_experts": 12}
QWEN = {"kind": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 32, "head_dim": 16}
# The changes to the model, and the options.
CASES = {
    **{f"int{bits}": ({}, {"format": f"int{bits}"}) for bits in (2, 3, 4, 5, 8)},
    "int4-zero": ({}, {"format": "int4", "zero_point": "int", "group_size": 16}),
    "int3-zero-row": ({}, {"format": "int3", "zero_point": "int", "group_size": "row"}),
    "bfloat16": (HALF, {"format": "int4", "skip": "*.o_proj"}),
    "float16": ({"dtype": torch.float16, "attention_bias": True}, {"format": "fp8"}),
    "fp8": (HALF, {"format": "fp8"}),
    "fp8-groups": ({}, {"format": "fp8", "group_size": 32}),
    "w8a8": ({}, {"format": "int8", "group_size": "row", "activations": "int8"}),
    "fp8-dynamic": ({}, {"format": "fp8", "activations": "fp8"}),
    **{name: (HALF, {"format": name}) for name in ("mxfp4", "mxfp8", "nvfp4")},
    "mixed": (HALF, {"format": "int4", "overrides": {"*.o_proj": "fp8", "*.down_proj": "int8"}}),
    "head": ({"tie_word_embeddings": False}, {"format": "int4", "overrides": {"lm_head": "int8"}}),
    "one-format-head": ({"tie_word_embeddings": False}, {"overrides": {"lm_head": "int8"}}),
    "patterns": ({"kind": "stablelm"}, {"skip": "*.o_proj", "overrides": {"*.mlp": "int4"}}),
    "calibrated": (HALF, {"bits": 11.5, "calibration": [token_ids(2, 40) + n for n in range(5)]}),
    "experts": (MIXTRAL | HALF, {"format": "int4"}),
    "experts-fp8": (QWEN | HALF, {"format": "fp8"}),
    "experts-mixed": (MIXTRAL, {"format": "fp8", "overrides": {"*.experts": "int4"}}),
    "experts-budget": (QWEN | HALF | {"num_hidden_layers": 2}, {"bits": 8}),
    "renamed": ({"kind": "gpt_neox", "num_hidden_layers": 2, "tie_word_embeddings": False}, {}),
    "shards": ({"kind": "qwen3", "head_dim": 16}, {"format": "int4"}),
}
LOADER = """
import sys, pathlib, torch, transformers

sys.modules["tsquant"] = None
root, results = pathlib.Path(sys.argv[1]), {}
for folder in filter(pathlib.Path.is_dir, root.iterdir()):
    try:
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True
        )
        with torch.no_grad():
            logits = model(torch.load(root / "ids.pt")).logits  # This also decompresses it.
        results[folder.name] = logits, model.state_dict(), {k: list(v) for k, v in info.items()}
    except Exception as error:
        results[folder.name] = repr(error)
torch.save(results, root / "results.pt")
"""


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    root, models = tmp_path_factory.mktemp("exports"), {}
    torch.manual_seed(0)
    for name, (changes, options) in CASES.items():
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
            if name == "shards":
                patch.setattr(shards, "SHARD_BYTES", 8000)
            warnings.simplefilter("error", tsquant.TsQuantWarning)
            warnings.filterwarnings("ignore", ".*To serve the model in vLLM")
            models[name] = quantized(decoder(**changes), target=TO, **options)
            tsquant.export(models[name], root / name, to=TO)
    assert len(list(root.glob("shards/*.safetensors"))) > 2
    torch.save(token_ids(), root / "ids.pt")
    run_python("-c", LOADER, root)
    return models, torch.load(root / "results.pt")


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_transformers_loads_the_very_weights(loaded, case):
    model, result = (each[case] for each in loaded)
    assert not isinstance(result, str), result
    logits, state, problems = result
    assert not any(problems.values())
    assert len(quantized_names(model)) >= 6
    twin = float_twin(model)
    # nvfp4's tensor scale is stored as its reciprocal, which can tip the rounding to bfloat16.
    tolerance = 2**-7 if case == "nvfp4" else 0
    for name, expected in twin.state_dict().items():
        torch.testing.assert_close(state[name], expected, rtol=tolerance, atol=0)
    exact = twin(token_ids()).logits
    if "activations" in CASES[case][1]:
        assert not torch.equal(logits, exact)
        assert_near(logits, model(token_ids()).logits, 0.03)
    else:
        assert_near(logits, exact, 0.01)


def test_the_folder_is_whole_and_the_model_unchanged(tmp_path):
    model = quantized(decoder(), "int4", target=TO)
    tsquant.export(model, tmp_path, to=TO, tokenizer=small_tokenizer())
    assert isinstance(model.config.quantization_config, tsquant.TsQuantConfig)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template == TEMPLATE
    assert transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id == 2
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (config["format"], config["ignore"]) == ("pack-quantized", ["lm_head"])
    assert config["config_groups"]["group_0"]["targets"] == ["Linear"]
    with pytest.raises(FileExistsError, match="not an empty folder"):
        tsquant.export(model, tmp_path, to=TO)


def test_scales_that_the_dtype_would_round_are_refused(tmp_path):
    model = quantized(decoder(**HALF), "int4", embeddings=None)
    with pytest.raises(ValueError, match=r"q_proj.*bfloat16.*target='compressed-tensors'"):
        tsquant.export(model, tmp_path / "out", to=TO)
    assert not any(tmp_path.iterdir())
    tsquant.export(model.to(torch.float32), tmp_path / "out", to=TO)


def test_a_head_of_its_own_is_declared(tmp_path):
    model = decoder()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    tsquant.export(quantized(model, "int4", target=TO), tmp_path / "out", to=TO)
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is False


def test_keys_are_those_of_the_original_checkpoint(tmp_path):
    model = decoder(**MIXTRAL)
    model.save_pretrained(tmp_path / "float")
    tsquant.export(quantized(model, "fp8", activations="fp8", target=TO), tmp_path / "out", to=TO)
    original, exported = (load_file(tmp_path / f"{n}/model.safetensors") for n in ("float", "out"))
    assert "model.layers.0.block_sparse_moe.experts.11.w3.weight_scale" in exported
    assert {key for key in exported if not key.endswith("_scale")} == original.keys()
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    assert {f"model.layers.0.{n}.gate" for n in ("mlp", "block_sparse_moe")} < {*config["ignore"]}


def test_float_experts_stay_fused_with_a_warning(tmp_path):
    model = quantized(decoder(**MIXTRAL), "int4", target=TO, skip="*.experts")
    with pytest.warns(tsquant.TsQuantWarning, match="present name .*experts.gate_up_proj"):
        tsquant.export(model, tmp_path, to=TO)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    ignored = loaded.config.quantization_config.quantization_config.ignore
    assert re.match(ignored[-1].removeprefix("re:"), "model.layers.0.mlp.experts.3.up_proj")
    assert_near(loaded(token_ids()).logits, float_twin(model)(token_ids()).logits, 1e-4)


def test_experts_of_two_formats_are_refused(tmp_path):
    model = quantized(
        decoder(**MIXTRAL), "int4", embeddings=None, overrides={"*.down_proj": "int8"}
    )
    with pytest.raises(ValueError, match=r"down_proj: .*all experts have one format"):
        tsquant.export(model, tmp_path / "out", to=TO)
    assert not any(tmp_path.iterdir())
