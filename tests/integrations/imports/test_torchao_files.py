import pytest
import torch
from checks import assert_near, quantized_names
from converting import assert_exact_and_fused, converted
from safetensors.torch import load_file, save_file
from samples import logits, tiny_llama
from transformers import AutoModelForCausalLM, TorchAoConfig

torchao = pytest.importorskip("torchao.quantization")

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


def test_a_header_without_the_description(tmp_path):
    save_quantized(tmp_path, torchao.Float8WeightOnlyConfig())
    path = tmp_path / "source/model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items()}, path)
    with pytest.raises(ValueError, match="lacks torchao's description"):
        converted(tmp_path)
