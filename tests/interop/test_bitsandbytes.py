import bitsandbytes
import pytest
import torch
import transformers
from checks import quantized_names
from converting import assert_exact_and_fused, converted
from samples import tiny_llama
from transformers import AutoModelForCausalLM, BitsAndBytesConfig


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


def test_a_width_that_no_group_divides(tmp_path):
    save_quantized(tmp_path, tiny_llama(intermediate_size=72), quant_type="nf4")
    with pytest.raises(ValueError, match=r"down_proj\.weight: its scale changes every 8 inputs"):
        converted(tmp_path)
