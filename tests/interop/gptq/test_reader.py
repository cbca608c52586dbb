"""Converts layers that AutoGPTQ, GPTQModel and AutoAWQ packed. See write_layers.py."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from checks import assert_near, float_twin, quantized_names, runs_natively
from converting import assert_exact_and_fused, converted, write_source
from safetensors.torch import load_file
from samples import logits, tiny_llama, tiny_moe

from tsquant.errors import TsQuantWarning
from tsquant.integrations.transformers.sidecars import Sidecars

LAYERS = load_file(Path(__file__).with_name("layers.safetensors"))
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
GPTQMODEL = GPTQ | {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}
VERSION_2 = GPTQMODEL | {"checkpoint_format": "gptq_v2"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
CASES = {
    "autogptq-4-symmetric": (GPTQ | {"sym": True}, "int4 g32"),
    "autogptq-4-row": (GPTQ | {"group_size": -1}, "int4 per-row zero_point=int"),
    "autogptq-4-scattered": (GPTQ, "int4 g32 zero_point=int"),
    "autogptq-2-scattered": (GPTQ | {"bits": 2, "group_size": 16}, "int2 g16 zero_point=int"),
    "autogptq-3-scattered": (GPTQ | {"bits": 3, "group_size": 64}, "int3 g64 zero_point=int"),
    "autogptq-8-ragged": (GPTQ | {"dynamic": {".*gate": {"bits": 8}}}, "int8 g48 zero_point=int"),
    "gptqmodel-4-v1": (GPTQMODEL, "int4 g32 zero_point=int"),
    "gptqmodel-3-v1": (GPTQMODEL | {"bits": 3}, "int3 g32 zero_point=int"),
    "gptqmodel-4-v2": (VERSION_2, "int4 g32 zero_point=int"),
    "gptqmodel-4-symmetric-v2": (VERSION_2 | {"sym": True}, "int4 g32"),
    "gptqmodel-4-int16-v1": (GPTQMODEL | {"pack_dtype": "int16"}, "int4 g32 zero_point=int"),
    "gptqmodel-2-int8-v1": (
        GPTQMODEL | {"bits": 2, "pack_dtype": "int8"},
        "int2 g32 zero_point=int",
    ),
    "gptqmodel-8-int64-v1": (
        GPTQMODEL | {"bits": 8, "pack_dtype": "int64"},
        "int8 g32 zero_point=int",
    ),
    "autoawq-4": (AWQ, "int4 g32 zero_point=int"),
}
GATE = "model.layers.0.mlp.gate_proj"
EXPERTS = "model.layers.0.mlp.experts"


def expected(case):
    return LAYERS[f"{case}.expected"]


def parts(module, case):
    own = {key.partition(".")[2]: t for key, t in LAYERS.items() if key.startswith(f"{case}.")}
    return {f"{module}.{name}": tensor for name, tensor in own.items() if name != "expected"}


def write_llama(folder, case, settings, **changes):
    model = tiny_llama(hidden_size=128, intermediate_size=32, num_hidden_layers=1).half()
    tensors = model.state_dict() | parts(GATE, case) | {f"{GATE}.weight": None}
    tensors |= {f"{GATE}.{name}": tensor for name, tensor in changes.items()}
    write_source(folder, model, {k: t for k, t in tensors.items() if t is not None}, settings)
    return model


@pytest.mark.parametrize("case", CASES)
def test_layers(case, tmp_path):
    settings, format = CASES[case]
    source = write_llama(tmp_path, case, settings, bias=torch.zeros(32))
    model = converted(tmp_path)
    weight = model.get_submodule(GATE).weight
    assert str(weight.format) == format
    assert_exact_and_fused(weight, expected(case))
    assert quantized_names(model) == {f"{GATE}.weight"}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    source.get_submodule(GATE).weight.data = expected(case)
    assert_near(logits(model), logits(source))


def test_a_checkpoint_from_before_g_idx(tmp_path):
    write_llama(tmp_path, "autogptq-4-symmetric", GPTQ, g_idx=None)
    weight = converted(tmp_path).get_submodule(GATE).weight
    assert_exact_and_fused(weight, expected("autogptq-4-symmetric"))


def test_three_bits_in_narrow_words_are_refused(tmp_path):
    qweight = LAYERS["gptqmodel-3-v1.qweight"].T.contiguous().view(torch.int16).T
    write_llama(tmp_path, "gptqmodel-3-v1", GPTQMODEL | {"bits": 3}, qweight=qweight)
    with pytest.raises(ValueError, match="packs them correctly only in int32"):
        converted(tmp_path)


def test_wrapped_zero_points_of_an_unknown_writer(tmp_path):
    write_llama(tmp_path, "gptqmodel-3-v1", GPTQ | {"bits": 3})
    with pytest.warns(TsQuantWarning, match="are read as 0"):
        weight = converted(tmp_path).get_submodule(GATE).weight
    assert_exact_and_fused(weight, expected("gptqmodel-3-v1"))


@pytest.mark.parametrize("activation", ["w4afp8", {"mode": "w4afp8"}], ids=str)
def test_rounded_activations_are_warned_of(activation, tmp_path):
    case = "gptqmodel-4-symmetric-v2"
    write_llama(tmp_path, case, VERSION_2 | {"sym": True, "activation": activation})
    with pytest.warns(TsQuantWarning, match="rounds its activations to 'w4afp8'"):
        weight = converted(tmp_path).get_submodule(GATE).weight
    assert_exact_and_fused(weight, expected(case))


def test_conv1d(tmp_path):
    config = transformers.GPT2Config(vocab_size=96, n_embd=128, n_inner=32, n_layer=1, n_head=4)
    source, name = transformers.GPT2LMHeadModel(config).half(), "transformer.h.0.mlp.c_fc"
    tensors = source.state_dict() | parts(name, "autogptq-4-scattered")
    del tensors[f"{name}.weight"]
    tensors["transformer.h.0.attn.masked_bias"] = torch.tensor(-1e4)
    write_source(tmp_path, source, tensors, GPTQ)
    weight = converted(tmp_path).get_submodule(name).weight
    assert_exact_and_fused(weight.T, expected("autogptq-4-scattered"))


def write_experts(folder, cases):
    """`cases` has those of each expert's gate and up projections. None stays float."""
    sizes = {"hidden_size": 128, "moe_intermediate_size": 32, "num_hidden_layers": 1}
    model = tiny_moe(**sizes, num_experts=len(cases)).half()
    model.save_pretrained(folder / "float")
    tensors = load_file(folder / "float/model.safetensors")
    for index, pair in enumerate(cases):
        for leaf, case in zip(("gate_proj", "up_proj"), pair, strict=True):
            if case:
                del tensors[f"{EXPERTS}.{index}.{leaf}.weight"]
                tensors |= parts(f"{EXPERTS}.{index}.{leaf}", case)
    write_source(folder, model, tensors, GPTQMODEL)


SYMMETRIC, SCATTERED, OTHER = "autogptq-4-symmetric", "autogptq-4-scattered", "gptqmodel-4-v1"


def test_experts_are_fused_whatever_each_has(tmp_path):
    cases = [(SYMMETRIC, SYMMETRIC), (SCATTERED, SCATTERED), (OTHER, OTHER)]
    write_experts(tmp_path, cases)
    model = converted(tmp_path)
    fused = torch.stack([torch.cat([expected(case) for case in pair]) for pair in cases])
    assert model.get_submodule(EXPERTS).gate_up_proj.dequantize().equal(fused)
    with runs_natively():
        outputs = logits(model)
    assert_near(outputs, logits(float_twin(model)))


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ((SCATTERED, OTHER), "its parts differ in permutation"),
        ((SYMMETRIC, None), "1.up_proj.weight is float and its other parts are quantized"),
        ((SYMMETRIC, "autogptq-4-row"), "its parts are int4 g32 .* and int4 per-row"),
    ],
)
def test_experts_that_cannot_be_fused(pair, message, tmp_path):
    write_experts(tmp_path, [(SYMMETRIC, SYMMETRIC), pair])
    with pytest.raises(ValueError, match=message):
        converted(tmp_path)


@pytest.mark.parametrize(
    ("case", "settings", "changes", "message"),
    [
        ("gptqmodel-4-symmetric-v2", GPTQ | {"sym": True}, {}, "checkpoint_format to 'gptq_v2'"),
        (SYMMETRIC, VERSION_2 | {"sym": True}, {}, "checkpoint_format to 'gptq'"),
        (SYMMETRIC, GPTQ | {"checkpoint_format": "marlin"}, {}, "layout is 'marlin'"),
        (SYMMETRIC, GPTQ | {"bits": 8}, {}, "which bits does not fit"),
        (SYMMETRIC, GPTQ, {"qzeros": None}, "gate_proj.weight: its qzeros is missing"),
        (SYMMETRIC, GPTQ, {"g_idx": torch.arange(128)}, "groups outside the 4"),
        (SYMMETRIC, GPTQ, {"g_idx": torch.arange(128) // 40}, "changes every 40 inputs"),
        (SYMMETRIC, GPTQ, {"scales": torch.full((4, 32), torch.inf)}, "NaN or infinite"),
        (SYMMETRIC, GPTQ, {"bias": torch.ones(32)}, "gate_proj.bias, which Llama"),
        (SYMMETRIC, GPTQ, {"weight": torch.ones(32, 128)}, "both quantized and as a plain"),
        (SCATTERED, GPTQ | {"desc_act": True}, {"g_idx": None}, "g_idx is missing"),
        ("autoawq-4", AWQ | {"version": "gemv"}, {}, "layout is 'gemv'"),
        ("autoawq-4", AWQ | {"group_size": 64}, {}, "its scales has shape"),
        ("autoawq-4", {"quant_method": "hqq"}, {}, "quantized by 'hqq'"),
    ],
)
def test_refusals(case, settings, changes, message, tmp_path):
    write_llama(tmp_path, case, settings, **changes)
    with pytest.raises(ValueError, match=message):
        converted(tmp_path)


@pytest.mark.parametrize(
    ("case", "file", "settings"),
    [
        (SCATTERED, "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": True}),
        ("autoawq-4", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        (SCATTERED, "config.json", {"compression_config": GPTQ}),
    ],
)
def test_settings_in_older_places(tmp_path, case, file, settings):
    write_llama(tmp_path, case, None)
    config = json.loads((tmp_path / "source/config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "source/config.json").write_text(json.dumps(config))
    text = json.dumps(settings | config if file == "config.json" else settings)
    (tmp_path / "source" / file).write_text(text, "utf-8" if file == "config.json" else "utf-8-sig")
    model = converted(tmp_path)
    assert_exact_and_fused(model.get_submodule(GATE).weight, expected(case))
    assert not hasattr(model.config, "compression_config")


@pytest.mark.parametrize("base", [None, "mine"])
def test_the_file_name_that_autogptq_gives(base, tmp_path):
    write_llama(tmp_path, SCATTERED, GPTQ)
    source, name = tmp_path / "source", f"{base or 'gptq_model-4bit-32g'}.safetensors"
    (source / "quantize_config.json").write_text(json.dumps(GPTQ | {"model_file_base_name": base}))
    (source / "model.safetensors").rename(source / name)
    assert_exact_and_fused(converted(tmp_path).get_submodule(GATE).weight, expected(SCATTERED))
    assert Sidecars(str(source), tmp_path / "out").fetch() == {}


def test_a_head_of_its_own_is_not_tied_again(tmp_path):
    model = tiny_llama(hidden_size=128, vocab_size=32, num_hidden_layers=1).half()
    tensors = model.state_dict() | parts("lm_head", SYMMETRIC)
    del tensors["lm_head.weight"]
    write_source(tmp_path, model, tensors, GPTQ | {"lm_head": True})
    (model := converted(tmp_path)).tie_weights()
    assert_exact_and_fused(model.lm_head.weight, expected(SYMMETRIC))


def test_experts_that_cannot_be_fused_are_named(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 32, "head_dim": 16, "vocab_size": 96}
    few = {"num_hidden_layers": 1, "num_attention_heads": 8, "num_local_experts": 4}
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes, **few))
    experts = "model.layers.0.mlp.experts"
    tensors = {name: each for name, each in model.state_dict().items() if experts not in name}
    write_source(tmp_path, model, tensors | parts(f"{experts}.0.gate_proj", SYMMETRIC), GPTQ)
    with pytest.raises(ValueError, match="stores its experts one by one"):
        converted(tmp_path)
