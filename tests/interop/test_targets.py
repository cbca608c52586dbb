"""`target=` refuses before the work what `export` would refuse after it."""

import ast
import re

import peft
import pytest
import torch
import transformers
from checks import quantized_names, run_python, runs_natively
from decoders import decoder, quantized
from samples import logits, mlp
from vocabularies import small_tokenizer

import tsquant

CT = "compressed-tensors"


def advice_in(message):
    """The options that a refusal names."""
    pairs = re.findall(
        r"(\w+)=('[^']*'|\[.*?\]|{.*}|\w+)", message.partition("float model with")[2]
    )
    return {option: ast.literal_eval(value) for option, value in pairs}


@pytest.mark.parametrize(
    ("target", "changes", "options", "message"),
    [
        ("gguf", {}, {"format": "nf4"}, "q_proj.*matches nf4"),
        ("gguf", {}, {"format": "fp8"}, "q_proj.*matches fp8"),
        ("gguf", {}, {"format": "nvfp4"}, "q_proj.*matches nvfp4"),
        ("gguf", {}, {"group_size": 48}, "embed_tokens.*one scale"),
        ("gguf", {}, {"format": "int4", "zero_point": "float"}, "embed_tokens.*zero point"),
        ("gguf", {}, {"activations": "int8"}, "embed_tokens.*whole tokens"),
        ("gguf", {"intermediate_size": 80}, {}, "down_proj.*80 inputs"),
        (CT, {}, {"embeddings": "int8"}, "embed_tokens.*float embeddings"),
        (CT, {}, {"format": "lut4"}, "q_proj.*matches lut4"),
        (CT, {}, {"zero_point": "float"}, "q_proj.*integers"),
        (CT, {}, {"group_size": 64}, "down_proj.*96 inputs"),
        (CT, {"intermediate_size": 80}, {}, "down_proj.*80 inputs"),
        (CT, {"intermediate_size": 80}, {"format": "mxfp4"}, "down_proj.*80 inputs"),
        (CT, {}, {"format": "mxfp4", "group_size": 16}, "q_proj.*groups of 32"),
        (CT, {}, {"format": "int4", "activations": "int8"}, "q_proj.*int8 activations"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*vLLM also rounds the activations")
def test_a_refusal_names_an_option_that_works(tmp_path, target, changes, options, message):
    model, destination = decoder(**changes), {"to": target, "tokenizer": small_tokenizer()}
    with pytest.raises(ValueError, match=message) as refusal:
        tsquant.quantize_(model, target=target, **options)
    assert not quantized_names(model)

    defaults = {"embeddings": None} if target == CT else {}
    untargeted = quantized(decoder(**changes), **defaults | options)
    with pytest.raises(ValueError, match=message):
        tsquant.export(untargeted, tmp_path / "out", **destination)

    advice = advice_in(str(refusal.value))
    assert advice["target"] == target
    tsquant.quantize_(model, **options | advice)
    tsquant.export(model, tmp_path / "out", **destination)


@pytest.mark.parametrize("to", ["gguf", CT])
def test_a_free_budget_is_refused(tmp_path, to):
    model = quantized(decoder(), bits=17.5, embeddings=None)
    with pytest.raises(ValueError, match=f"_proj.*(compact|columns|levels).*target='{to}'"):
        tsquant.export(model, tmp_path / "out", to=to, tokenizer=small_tokenizer())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"format": "int4", "zero_point": "int"}),
        ("mixtral", {"overrides": {"*.experts": "mxfp4"}}),
        ("mixtral", {"format": "fp8", "group_size": 32}),
        ("mixtral", {"group_size": "row", "activations": "int8"}),
        ("mixtral", {"bits": 18, "activations": "int8"}),
        ("mixtral", {"overrides": {"*.down_proj": "int4"}}),
        ("mixtral", {"bits": 18, "overrides": {"*.down_proj": "int8"}}),
        ("gpt_oss", {}),
        ("granitemoe", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:the export has Transformers' present name")
@pytest.mark.filterwarnings("ignore:.*vLLM refuses fp8 in groups")
def test_experts_are_refused_with_options_that_work(tmp_path, kind, options):
    model = decoder(kind, num_local_experts=4, head_dim=16)
    with pytest.raises(ValueError, match=r"cannot hold it .* expert") as refusal:
        tsquant.quantize_(model, target=CT, **options)
    tsquant.quantize_(model, **options | advice_in(str(refusal.value)))
    tsquant.export(model, tmp_path, to=CT)


def test_llama_4_is_refused():
    model = decoder("llama4_text", num_local_experts=2, intermediate_size_mlp=32, head_dim=16)
    with pytest.raises(ValueError, match="Llama 4 cannot be exported"):
        tsquant.quantize_(model, target=CT, skip="*.experts")


def test_layers_that_engines_join_share_a_format():
    model = decoder(dtype=torch.bfloat16, num_hidden_layers=4)
    model.model.layers[1].self_attn.k_proj.weight.data[:, ::7] *= 30
    assert tsquant.quantize_(model, bits=8, target=CT).bits_per_weight <= 8
    formats = set()
    for block in model.model.layers:
        q, k, v, o = (layer.weight.format for layer in block.self_attn.children())
        assert q == k == v
        assert block.mlp.gate_proj.weight.format == block.mlp.up_proj.weight.format
        formats |= {q, o, block.mlp.up_proj.weight.format}
    assert {(each.bits, each.scale_type) for each in formats} == {(4, "bfloat16"), (8, "bfloat16")}
    with runs_natively():
        logits(model)


@pytest.mark.parametrize(
    ("target", "options"), [("gguf", {"bits": 5.5}), (CT, {"bits": 12}), (CT, {"format": "fp8"})]
)
def test_from_pretrained_keeps_to_the_target_and_saves_it(tmp_path, target, options):
    load = transformers.AutoModelForCausalLM.from_pretrained
    decoder(dtype=torch.bfloat16).save_pretrained(tmp_path / "float")
    config = tsquant.TsQuantConfig(target=target, **options)
    load(tmp_path / "float", quantization_config=config).save_pretrained(tmp_path / "saved")
    model = load(tmp_path / "saved")
    assert model.config.quantization_config.target == target
    tsquant.export(model, tmp_path / "out", to=target, tokenizer=small_tokenizer())


def test_values_beyond_float16_scales_are_refused_before_any_change():
    model = decoder()
    model.model.layers[0].mlp.down_proj.weight.data *= 1e6
    with pytest.raises(ValueError, match=r"down_proj.*float16 scales.*skip"):
        tsquant.quantize_(model, target="gguf")
    assert not quantized_names(model)


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="target='onnx' is not valid; use 'gguf' or"):
        tsquant.TsQuantConfig(target="onnx")
    with pytest.raises(ValueError, match="pass target to the TsQuantConfig"):
        tsquant.quantize_(decoder(), tsquant.TsQuantConfig(), target=CT)
    with pytest.raises(ValueError, match="this is Sequential"):
        tsquant.quantize_(mlp(), target="gguf")
    with pytest.raises(ValueError, match="to='onnx' is not valid"):
        tsquant.export(decoder(), tmp_path, to="onnx")
    with pytest.raises(TypeError, match="Transformers model"):
        tsquant.export(quantized(mlp()), tmp_path, to=CT)
    with pytest.raises(ValueError, match="no weight of this model is quantized"):
        tsquant.export(decoder(), tmp_path, to=CT)
    model = quantized(decoder(), target=CT)
    with pytest.raises(TypeError, match="tokenizer must be"):
        tsquant.export(model, tmp_path, to=CT, tokenizer="gpt2")
    with pytest.raises(ValueError, match="adapters"):
        tsquant.export(peft.get_peft_model(model, peft.LoraConfig()), tmp_path, to=CT)
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_importing_tsquant_loads_no_writer():
    check = """
import sys, tsquant

only_for_exports = {"gguf", "tsquant.interop.compressed_tensors.writer"}
assert not only_for_exports & sys.modules.keys()
"""
    run_python("-c", check)
