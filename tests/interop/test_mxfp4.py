"""Converts gpt-oss's experts, and compares them with Transformers' own dequantization."""

import pytest
import torch
import transformers
from checks import assert_near, quantized_names, runs_natively
from converting import converted, write_source
from samples import logits

import tsquant

EXPERTS = "model.layers.0.mlp.experts"


def write_gpt_oss(folder, dtype, **changes):
    # Both stacks would fit the other way round if their orientation were guessed from the shape.
    config = transformers.GptOssConfig(
        **dict.fromkeys(("hidden_size", "intermediate_size"), 64),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_experts_per_tok"), 2),
        head_dim=32,
        num_hidden_layers=1,
        num_local_experts=4,
        vocab_size=96,
    )
    model = transformers.GptOssForCausalLM(config).to(dtype)
    tensors = model.state_dict()
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        experts, columns, rows = tensors.pop(name).shape
        shape = (experts, rows, columns // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
        tensors[f"{name}_bias"].normal_(std=0.1)
    tensors |= {f"{EXPERTS}.{name}": tensor for name, tensor in changes.items()}
    tensors = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    write_source(folder, model, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": []})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_experts(dtype, tmp_path):
    write_gpt_oss(tmp_path, dtype)
    expected = transformers.GptOssForCausalLM.from_pretrained(
        tmp_path / "source", quantization_config=transformers.Mxfp4Config(dequantize=True)
    ).to(dtype)
    model = converted(tmp_path)
    assert quantized_names(model) == {f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"}
    for name in quantized_names(model):
        weight = model.get_parameter(name)
        assert str(weight.format) == "mxfp4 g32"
        assert weight.dequantize().equal(expected.get_parameter(name))
    with runs_natively():
        assert_near(logits(model), logits(expected), 0.03)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"down_proj_scales": None}, "down_proj: its scales is missing"),
        ({"down_proj_scales": torch.ones(4, 64, 3).byte()}, "its scales has shape"),
        ({"down_proj_scales": torch.full((4, 64, 2), 255).byte()}, "NaN or infinite"),
        ({"down_proj_blocks": torch.ones(4, 64, 32).byte()}, "its blocks has shape"),
        ({"down_proj": torch.ones(4, 64, 64)}, "both quantized and as a plain weight"),
    ],
)
def test_refusals(changes, message, tmp_path):
    write_gpt_oss(tmp_path, torch.bfloat16, **changes)
    with pytest.raises(ValueError, match=message):
        tsquant.from_pretrained(tmp_path / "source")
