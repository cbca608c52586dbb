import re

import pytest
import torch
import transformers
from checks import assert_near, quantized_names
from converting import assert_exact_and_fused, converted
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from samples import logits, tiny_llama
from torchao import quantization as torchao
from transformers import AutoModelForCausalLM, TorchAoConfig

from tsquant.errors import TsQuantWarning

CONFIGS = {
    "int8 per-row": lambda: torchao.Int8WeightOnlyConfig(version=2),
    "int8 per-row activations=int8": lambda: torchao.Int8DynamicActivationInt8WeightConfig(
        version=2
    ),
    "fp8 per-row": torchao.Float8WeightOnlyConfig,
    "int3 g16 zero_point=int": lambda: torchao.IntxWeightOnlyConfig(
        torch.int3, torchao.PerGroup(16), torchao.MappingType.ASYMMETRIC
    ),
}


def save_quantized(folder, config):
    tiny_llama(num_hidden_layers=1).bfloat16().save_pretrained(folder / "float")
    config.set_inductor_config = False
    model = AutoModelForCausalLM.from_pretrained(
        folder / "float", quantization_config=TorchAoConfig(config)
    )
    model.save_pretrained(folder / "source")
    return model


@pytest.mark.parametrize("format", CONFIGS)
def test_checkpoints(format, tmp_path):
    source = save_quantized(tmp_path, CONFIGS[format]())
    expected = {n: p.dequantize() for n, p in source.named_parameters() if hasattr(p, "qdata")}
    model = converted(tmp_path)
    assert len(expected) == 7
    assert quantized_names(model) == expected.keys()
    for name, weight in expected.items():
        assert str(model.get_parameter(name).format) == format
        assert_exact_and_fused(model.get_parameter(name), weight)
    assert_near(logits(model), logits(source), 0.03)


@pytest.mark.parametrize(
    "config",
    [
        torchao.Int8DynamicActivationIntxWeightConfig(weight_granularity=torchao.PerGroup(16)),
        torchao.Int8DynamicActivationInt8WeightConfig(torchao.MappingType.ASYMMETRIC),
    ],
    ids=["intx", "int8"],
)
def test_asymmetric_activations_are_warned_of(config, tmp_path):
    source = save_quantized(tmp_path, config)
    with pytest.warns(TsQuantWarning, match="asymmetric rounding"):
        model = converted(tmp_path)
    assert {model.get_parameter(n).format.activations for n in quantized_names(model)} == {"auto"}
    assert_near(logits(model), logits(source), 0.03)


def test_the_keys_of_release_0_14(tmp_path):
    source = save_quantized(tmp_path, torchao.Float8WeightOnlyConfig())
    with safe_open(path := tmp_path / "source/model.safetensors", "pt") as file:
        header = {
            k: re.sub(r', "_tensor_data_names": \[.*?]', "", v) for k, v in file.metadata().items()
        }
    assert "_tensor_data_names" not in str(header)
    tensors = {
        key.replace("._weight_", ".weight:") if "._weight_" in key else f"{key}:_data": each.clone()
        for key, each in load_file(path).items()
    }
    save_file(tensors, path, header)
    model = converted(tmp_path)
    assert len(quantized_names(model)) == 7
    for name, weight in source.named_parameters():
        assert model.get_parameter(name).dequantize().equal(weight.dequantize())


def test_a_header_without_the_description(tmp_path):
    save_quantized(tmp_path, torchao.Float8WeightOnlyConfig())
    path = tmp_path / "source/model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items()}, path)
    with pytest.raises(ValueError, match="lacks torchao's description"):
        converted(tmp_path)


def test_a_model_whose_keys_are_renamed_on_saving(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, num_hidden_layers=1, image_size=32)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny_llama(num_hidden_layers=1).config
    )
    (model := transformers.LlavaForConditionalGeneration(config)).save_pretrained(
        tmp_path / "float"
    )
    int8 = TorchAoConfig(torchao.Int8WeightOnlyConfig(set_inductor_config=False))
    source = type(model).from_pretrained(tmp_path / "float", quantization_config=int8)
    source.save_pretrained(tmp_path / "source")
    model = converted(tmp_path)
    assert len(quantized_names(model)) >= 15
    for name in quantized_names(model):
        assert_exact_and_fused(model.get_parameter(name), source.get_parameter(name).dequantize())
