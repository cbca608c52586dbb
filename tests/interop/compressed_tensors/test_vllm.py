"""An export either loads in vLLM with the very weights, or comes with a warning.

The tests marked `vllm` run vLLM's own code from the folder in VLLM_PACKAGES. Its GPU is simulated.
"""

import functools
import json
import os
import re
import warnings
from typing import NamedTuple

import pytest
import shrinking
import torch
import transformers
from checks import float_twin, quantized_names, run_python
from decoders import decoder, quantized, tiny_config

import tsquant
from tsquant.errors import naming
from tsquant.interop import TARGETS
from tsquant.weights import find_weights

TO = "compressed-tensors"
GPUS = {"ampere": 80, "hopper": 90, "blackwell": 100}
WIDE = {"hidden_size": 128, "intermediate_size": 128}
UNTIED = {"tie_word_embeddings": False}
INT4, ROW, ZERO = {"format": "int4"}, {"group_size": "row"}, {"zero_point": "int"}
FP8 = {"format": "fp8", "activations": "fp8"}


def _build(task, config):
    auto = getattr(transformers, f"AutoModel{task}")
    return auto.from_config(config, dtype=torch.bfloat16).eval()


def model_of(kind="llama", **changes):
    """Returns a function that builds a decoder, which is wide enough for every kernel."""
    return lambda: _build("ForCausalLM", tiny_config(kind, **WIDE | changes))


def shrunk(kind, task="ForCausalLM", **changes):
    """Returns a function that builds a tiny version of any architecture."""

    def build():
        config = shrinking.tiny_config(kind)
        config.update(changes)
        return _build(task, config)

    return build


LLAMA, MIXTRAL = model_of(), model_of("mixtral")
QWEN35 = model_of("qwen3_5_text", linear_num_key_heads=4, linear_num_value_heads=20)
LFM2 = model_of("lfm2", conv_dim=128, block_dim=128)
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}
ARCHITECTURES = {
    **{
        kind: model_of(kind)
        for kind in ("llama", "qwen3", "gemma2", "gemma3_text", "phi3", "stablelm", "gpt_neox")
    },
    **{kind: model_of(kind) for kind in ("mixtral", "qwen2_moe", "qwen3_moe")},
    **{kind: shrunk(kind) for kind in ("jamba", "minicpm3")},
    "deepseek_v3": shrunk("deepseek_v3", topk_method="noaux_tc"),
    "deepseek_v32": shrunk("deepseek_v32", topk_method="noaux_tc", first_k_dense_replace=3),
    **{kind: shrunk(kind) for kind in ("gptj", "falcon_h1", "qwen3_next", "mamba2")},
    "qwen3_5": QWEN35,
    "lfm2": LFM2,
    "whisper": shrunk("whisper", "ForSpeechSeq2Seq"),
    **{f"{kind}-base": shrunk(kind, "") for kind in ("bert", "roberta", "modernbert", "qwen3")},
    **{
        f"{kind}-classifier": shrunk(kind, "ForSequenceClassification")
        for kind in ("bert", "roberta", "modernbert", "qwen3")
    },
}


def mixed(model):
    """Returns options that give the last layer of a block another format, and skip another."""
    layers = [name for name, _ in model.named_modules() if re.search(r"\.\d+\..*", name)]
    unjoined = r".*(o_proj|out_proj|down_proj|output\.dense|Wo|\.dense|dense_4h_to_h|w2|fc_out)"
    names = [name for name in layers if re.fullmatch(unjoined, name) and "mamba" not in name]
    return {"format": "int4", "group_size": 16, "overrides": {names[0]: "int8"}, "skip": names[1:2]}


def budget(spare):
    """Returns a function that gives a model `spare` bits per weight more than it needs."""

    def options(model):
        with pytest.raises(ValueError, match="cannot be reached") as refusal:
            tsquant.quantize_(model, bits=1, target=TO)
        return {
            "bits": float(re.search(r"possible is bits=([\d.]+)", str(refusal.value))[1]) + spare
        }

    return options


# Each has a function that builds the model, and the options or a function that finds them.
LOADING = {
    **{
        name: (LLAMA, {"format": name})
        for name in ("int2", "int3", "int4", "int6", "int8", "fp8", "nvfp4")
    },
    **{f"groups-{size}": (LLAMA, INT4 | {"group_size": size}) for size in (16, 64, 128, "row")},
    **{f"zero-{bits}": (LLAMA, {"format": f"int{bits}"} | ZERO) for bits in (3, 4, 8)},
    "int8-activations": (LLAMA, ROW | {"activations": "int8"}),
    "fp8-activations": (LLAMA, FP8),
    "head": (model_of(**UNTIED), INT4 | {"overrides": {"lm_head": "int4"}}),
    "head-fp8": (model_of(**UNTIED), INT4 | {"overrides": {"lm_head": "fp8"}}),
    "head-beside-images": (
        shrunk("qwen3_5", "ForImageTextToText"),
        INT4 | {"group_size": 16, "overrides": {"lm_head": "int4"}},
    ),
    "experts-int8": (MIXTRAL, {}),
    "experts-int3": (MIXTRAL, {"format": "int3"}),
    "experts-fp8": (MIXTRAL, FP8),
    "experts-smallest-budget": (MIXTRAL, budget(0)),
    "float-experts": (
        model_of("gpt_oss", rope_parameters=YARN | {"beta_fast": 32.0, "beta_slow": 1.0}),
        {"skip": "*.experts"},
    ),
    **{f"width-{n}-budget": (model_of(intermediate_size=n), budget(0)) for n in (100, 112)},
    "width-112": (model_of(intermediate_size=112), INT4 | ZERO | {"group_size": 16}),
    "qwen3_5-budget": (QWEN35, budget(1)),
    "qwen3_5-nvfp4": (QWEN35, {"format": "nvfp4"}),
    "lfm2-budget": (LFM2, budget(1)),
    "lfm2-nvfp4": (LFM2, {"format": "nvfp4"}),
    "bloom-fp8": (shrunk("bloom"), {"format": "fp8"}),
    **{f"mixed-{name}": (build, mixed) for name, build in ARCHITECTURES.items()},
}


class Warned(NamedTuple):
    build: object
    options: dict
    warning: str
    refusal: str = ""  # vLLM's error on Hopper. Without one, the export loads.


WARNED = {
    "fp8-groups": Warned(LLAMA, {"format": "fp8", "group_size": 128}, "fp8 in groups", "num_bits"),
    "experts-fp8-weights": Warned(MIXTRAL, {"format": "fp8"}, "fp8 experts", "only format"),
    "experts-rows": Warned(MIXTRAL, INT4 | ROW, "one scale for each row", 'strategy == "group"'),
    "odd-inputs": Warned(
        model_of(intermediate_size=100), INT4 | ROW | ZERO, "8 (in|out)puts", "mismatched"
    ),
    "symmetric-inputs": Warned(
        model_of(intermediate_size=112), {"group_size": 16}, "32 inputs", "% num_bits == 0"
    ),
    "odd-outputs": Warned(QWEN35, INT4 | ZERO, "8 outputs"),
    "float-key": Warned(LLAMA, {"skip": "*.k_proj"}, "q_proj.*k_proj.*join", "different quant"),
    "unlike-z": Warned(
        QWEN35, {"overrides": {"*.in_proj_z": "int4"}}, "_qkv.*_z.*join", "load_merged"
    ),
    "unlike-a": Warned(
        QWEN35, {"overrides": {"*.in_proj_a": "int4"}}, "_b.*_a.*join", "load_merged"
    ),
    "unlike-w3": Warned(LFM2, {"overrides": {"*.w3": "int4"}}, "w1.*w3.*join", "load_merged"),
    "mamba": Warned(shrunk("mamba"), ROW, "Mamba layer", "no module or parameter"),
    "bloom": Warned(shrunk("bloom"), {}, "query_key_value.*reorders", "_repack_qkv"),
    "classifier": Warned(
        ARCHITECTURES["bert-classifier"],
        {"overrides": {"classifier": "int8"}},
        "classifier.*only as floats",
        "no module or parameter",
    ),
    "mxfp4": Warned(LLAMA, {"format": "mxfp4"}, "activations of mxfp4 on Hopper and Blackwell"),
    "mxfp8": Warned(LLAMA, {"format": "mxfp8"}, "activations of mxfp8 on Blackwell"),
    "groups-48": Warned(
        model_of(hidden_size=192, intermediate_size=96), {"group_size": 48}, "groups of 48"
    ),
}


def cases_on(gpu):
    """An architecture's names do not depend on the GPU, so one GPU is enough for those."""
    return [name for name in LOADING if gpu == "hopper" or not name.startswith("mixed-")]


def export_with_twin(model, folder):
    folder.mkdir()
    tsquant.export(model, folder / "export", to=TO)
    twin = float_twin(model)
    vars(twin.config).pop("quantization_config", None)
    twin.save_pretrained(folder / "twin")


@pytest.fixture(scope="module")
def load_on(tmp_path_factory):
    """A function that returns vLLM's result for each case on a kind of GPU."""
    root = tmp_path_factory.mktemp("vllm")
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", tsquant.TsQuantWarning)
        for name, (build, options) in LOADING.items():
            model = build()
            with naming(name):
                options = options(model) if callable(options) else options
                export_with_twin(quantized(model, target=TO, **options), root / name)
        warnings.simplefilter("ignore", tsquant.TsQuantWarning)
        for name, case in WARNED.items():
            export_with_twin(quantized(case.build(), target=TO, **case.options), root / name)
        export_with_twin(quantized(LLAMA(), "nvfp4", embeddings=None), root / "nvfp4-no-target")

    @functools.cache
    def load_on(gpu):
        loader = os.path.join(os.path.dirname(shrinking.__file__), "vllm_loader.py")
        environment = os.environ | {"PYTHONPATH": os.environ["VLLM_PACKAGES"]}
        others = [*WARNED, "nvfp4-no-target"] if gpu == "hopper" else ["mxfp4", "mxfp8"]
        run_python(loader, GPUS[gpu], root, *cases_on(gpu), *others, env=environment)
        return json.loads((root / f"{GPUS[gpu]}.json").read_text())

    return load_on


@pytest.mark.vllm
@pytest.mark.parametrize(("gpu", "case"), [(gpu, case) for gpu in GPUS for case in cases_on(gpu)])
def test_vllm_loads_the_very_weights(load_on, gpu, case):
    result = load_on(gpu)[case]
    assert result.get("kernels"), result.get("refusal") or result
    assert not result["wrong"]
    assert not result["rounding"]


@pytest.mark.vllm
@pytest.mark.parametrize("case", [name for name, case in WARNED.items() if case.refusal])
def test_vllm_refuses_what_the_warning_says(load_on, case):
    result = load_on("hopper")[case]
    assert WARNED[case].refusal in result.get("refusal", ""), result


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("case", "layers"),
    [("nvfp4-no-target", ["qkv_proj", "gate_up_proj"]), ("odd-outputs", ["in_proj_ba"])],
)
def test_vllm_misreads_what_the_warning_says(load_on, case, layers):
    assert [name.split(".")[-2] for name in load_on("hopper")[case]["wrong"]] == layers


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("case", "gpu", "kernel", "rounding"),
    [
        ("groups-64", "hopper", "Machete", []),
        ("int4", "hopper", "Humming", []),  # Machete takes no groups under 64.
        ("int4", "ampere", "Marlin", []),
        ("mxfp4", "ampere", "MarlinMxFp4", []),
        ("mxfp4", "hopper", "HummingMxFp4", ["float8e4m3"]),
        ("mxfp8", "hopper", "HummingMxfp8", []),
        # These two kernels round every input.
        ("mxfp4", "blackwell", "FlashInferMxFp4", []),
        ("mxfp8", "blackwell", "FlashInferCutedslMxfp8", []),
    ],
)
def test_the_kernels_that_vllm_chooses(load_on, case, gpu, kernel, rounding):
    result = load_on(gpu)[case]
    assert set(result["kernels"].values()) == {f"{kernel}LinearKernel"}
    assert (result["wrong"], result["rounding"]) == ([], rounding)


@pytest.mark.parametrize("name", WARNED)
def test_quantizing_and_exporting_both_warn(tmp_path, name):
    build, options, warning, _ = WARNED[name]
    with pytest.warns(tsquant.TsQuantWarning, match=f"{warning}.*To serve the model in vLLM"):
        model = quantized(build(), target=TO, **options)
    with pytest.warns(tsquant.TsQuantWarning, match=warning):
        tsquant.export(model, tmp_path, to=TO)
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.parametrize("build", [LLAMA, QWEN35, LFM2], ids=["llama", "qwen3_5", "lfm2"])
def test_nvfp4_needs_the_target_to_share_tensor_scales(tmp_path, build):
    tsquant.export(quantized(build(), "nvfp4", target=TO), tmp_path / "shared", to=TO)
    with pytest.warns(tsquant.TsQuantWarning, match="tensor scale.*with target="):
        tsquant.export(quantized(build(), "nvfp4", embeddings=None), tmp_path / "own", to=TO)


@pytest.mark.parametrize("name", ["bert-classifier", "qwen3-classifier", "jamba"])
def test_the_target_leaves_float_what_vllm_needs_as_floats(name):
    build = ARCHITECTURES[name]
    untargeted, model = quantized(build(), embeddings=None), build()
    report = tsquant.quantize_(model, group_size=16, target=TO)
    kept = {row.name for row in report.rows if row.reason == "vLLM loads it only as floats"}
    assert kept
    assert kept == quantized_names(untargeted) - quantized_names(model)


@pytest.mark.parametrize("width", [96, 128])
def test_no_format_that_a_budget_may_pick_gets_a_warning(width):
    target, model = TARGETS[TO], decoder("qwen2_moe", moe_intermediate_size=width)
    model.model.layers[0].mlp.shared_expert.down_proj = torch.nn.Linear(100, 64)
    weights = [w for w in find_weights(model) if "_proj" in w.name and w.value.ndim > 1]
    for index in range(8):
        picks = {
            w: (each := target.candidate_formats(w, "auto"))[index % len(each)] for w in weights
        }
        target.check_all_weights(model, picks)
        assert not any(target.why_unsupported(*pick) for pick in picks.items())


def test_a_budget_at_an_odd_width_has_zero_points_unless_activations_are_int8():
    for activations, zero_point in (("auto", "int"), ("int8", None)):
        model = decoder(intermediate_size=112)
        tsquant.quantize_(model, bits=32, activations=activations, target=TO)
        assert model.model.layers[0].mlp.down_proj.weight.format.zero_point == zero_point


def test_a_quantized_head_is_named(tmp_path):
    model = quantized(decoder(**UNTIED), target=TO, overrides={"lm_head": "int8"})
    tsquant.export(model, tmp_path, to=TO)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    *names, pattern = config["config_groups"]["group_0"]["targets"]
    assert names == ["Linear", "lm_head"]
    assert re.match(pattern.removeprefix("re:"), "language_model.lm_head")
