import bitsandbytes
import pytest
import torch
import transformers
from checks import assert_near, quantized_names
from converting import assert_exact_and_fused, converted, write_source
from safetensors.torch import load_file
from samples import logits, tiny_llama
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import tsquant
from tsquant.errors import TsQuantWarning


def save_quantized(folder, model, **options):
    """Gives the weights as the library dequantizes them."""
    model.save_pretrained(folder / "float")
    options = {f"bnb_4bit_{name}": value for name, value in options.items()}
    config = BitsAndBytesConfig(load_in_4bit=True, **options)
    model = AutoModelForCausalLM.from_pretrained(
        folder / "float", quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(folder / "source", max_shard_size="20kB")
    return {
        name: bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
        for name, weight in model.named_parameters()
        if hasattr(weight, "quant_state")
    }


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"quant_type": "nf4"}),
        (torch.float32, {"quant_type": "nf4", "use_double_quant": True}),
        (torch.bfloat16, {"quant_type": "nf4", "quant_storage": "bfloat16"}),
        (torch.float16, {"quant_type": "fp4", "use_double_quant": True}),
    ],
)
def test_llama(dtype, options, tmp_path):
    # Blocks of 64 cross the rows of down_proj, and it has more than one block of 256 scales.
    source = tiny_llama(intermediate_size=336, num_hidden_layers=1).to(dtype)
    expected = save_quantized(tmp_path, source, **options)
    model = converted(tmp_path)
    assert len(expected) == 7
    assert quantized_names(model) == expected.keys()
    for name, weight in expected.items():
        assert_exact_and_fused(model.get_parameter(name), weight)
    assert model.model.layers[0].mlp.down_proj.weight.format.group_size == 16


def test_conv1d(tmp_path):
    config = transformers.GPT2Config(vocab_size=96, n_embd=64, n_layer=1, n_head=4)
    expected = save_quantized(tmp_path, transformers.GPT2LMHeadModel(config), quant_type="nf4")
    model = converted(tmp_path)
    assert len(expected) == 4
    for name, weight in expected.items():
        assert_exact_and_fused(model.get_parameter(name).T, weight)


@pytest.mark.parametrize(
    ("width", "dtype", "is_nested"),
    [(3420, torch.bfloat16, True), (72, torch.float32, False), (33, torch.float16, False)],
)
def test_a_width_that_no_group_divides(width, dtype, is_nested, tmp_path):
    source = tiny_llama(intermediate_size=width, num_hidden_layers=1).to(dtype)
    expected = save_quantized(tmp_path, source, quant_type="nf4", use_double_quant=is_nested)
    name = "model.layers.0.mlp.down_proj.weight"
    with pytest.warns(TsQuantWarning, match=f"1 of the weights, such as {name}, are held as float"):
        model = converted(tmp_path)
    assert model.get_parameter(name).equal(expected.pop(name))
    assert "no format holds" in next(
        r.reason for r in tsquant.summary(model).rows if r.name == name
    )
    assert quantized_names(model) == expected.keys()
    for name, weight in expected.items():
        assert_exact_and_fused(model.get_parameter(name), weight)


def test_a_conv1d_of_such_a_width(tmp_path):
    config = transformers.GPT2Config(vocab_size=96, n_embd=64, n_inner=40, n_layer=1, n_head=4)
    expected = save_quantized(tmp_path, transformers.GPT2LMHeadModel(config), quant_type="fp4")
    with pytest.warns(TsQuantWarning, match="held as floats"):
        model = converted(tmp_path)
    name = "transformer.h.0.mlp.c_proj.weight"
    assert model.get_parameter(name).T.equal(expected[name])


def save_int8(folder, model, **options):
    model.save_pretrained(folder / "float")
    config = BitsAndBytesConfig(load_in_8bit=True, **options)
    model = AutoModelForCausalLM.from_pretrained(
        folder / "float", quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(folder / "source")
    return model, {
        name: bitsandbytes.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        for name, weight in model.named_parameters()
        if hasattr(weight, "SCB")
    }


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_llm_int8(kind, tmp_path):
    config = transformers.GPT2Config(vocab_size=96, n_embd=64, n_layer=1, n_head=4)
    source = (
        tiny_llama(intermediate_size=72)
        if kind == "llama"
        else transformers.GPT2LMHeadModel(config)
    )
    theirs, expected = save_int8(tmp_path, source)
    with pytest.warns(TsQuantWarning, match="with outliers kept float"):
        model = converted(tmp_path)
    assert len(expected) == (14 if kind == "llama" else 4)
    assert quantized_names(model) == expected.keys()
    for name, values in expected.items():
        weight = model.get_parameter(name)
        assert str(weight.format) == "int8 per-row"
        # The library multiplies by the row's maximum and by 1/127 in turn.
        assert_exact_and_fused(weight if kind == "llama" else weight.T, values, rtol=2**-22)
    assert_near(logits(model), logits(theirs))


def test_llm_int8_without_outliers_keeps_its_rounding(tmp_path):
    save_int8(tmp_path, tiny_llama(), llm_int8_threshold=0.0)
    assert converted(tmp_path).model.layers[0].mlp.up_proj.weight.format.activations == "int8"


def test_llm_int8_of_early_releases(tmp_path):
    """They named no method and stored no weight_format, unless it was a GPU's own."""
    source = tiny_llama()
    _, expected = save_int8(tmp_path, source)
    tensors = load_file(tmp_path / "source/model.safetensors")
    tensors = {key: t for key, t in tensors.items() if not key.endswith("weight_format")}
    settings = {"load_in_8bit": True, "llm_int8_threshold": 0.0}
    write_source(tmp_path, source, tensors, settings)
    assert quantized_names(converted(tmp_path)) == expected.keys()
    tensors["model.layers.0.mlp.up_proj.weight_format"] = torch.tensor(3, dtype=torch.uint8)
    write_source(tmp_path, source, tensors, settings)
    with pytest.raises(ValueError, match=r"up_proj\.weight: its codes are in the tiles"):
        tsquant.from_pretrained(tmp_path / "source")
