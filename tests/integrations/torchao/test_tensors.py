"""Tensors that torchao made are converted, with the values that torchao gives them."""

import json
from itertools import product

import pytest
import torch
import torch.nn.functional as F
import transformers
from checks import assert_near, quantized_names, runs_natively
from samples import logits, tiny_llama
from torch import nn
from torchao import quantization as ao
from torchao.prototype.mx_formats.mx_tensor import MXTensor, QuantizeTensorToMXKwargs
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization.granularity import PerBlock
from torchao.quantization.quantize_ import workflows
from torchao.quantization.utils import pack_tinygemm_scales_and_zeros

import tsquant
from tsquant.errors import TsQuantWarning
from tsquant.formats import decode
from tsquant.interop.torchao.tensors import convert

ASYMMETRIC = {"mapping_type": ao.MappingType.ASYMMETRIC}
INT8 = ao.Int8WeightOnlyConfig(set_inductor_config=False)
MAKERS = {
    "int8": lambda w: ao.Int8Tensor.from_hp(w, ao.PerRow()),
    "int8-tensor": lambda w: ao.Int8Tensor.from_hp(w, ao.PerTensor()),
    "int8-asymmetric": lambda w: ao.Int8Tensor.from_hp(w, ao.PerGroup(64), **ASYMMETRIC),
    "fp8": lambda w: ao.Float8Tensor.from_hp(w),
    "fp8-tensor": lambda w: ao.Float8Tensor.from_hp(w, granularity=ao.PerTensor()),
    "fp8-blocks": lambda w: ao.Float8Tensor.from_hp(w, granularity=PerBlock([128, 128])),
    "int2-g512": lambda w: ao.IntxUnpackedToInt8Tensor.from_hp(w, (1, 512), torch.int2),
    "int5": lambda w: ao.IntxUnpackedToInt8Tensor.from_hp(w, (1, 32), torch.int5, **ASYMMETRIC),
    "mxfp8": lambda w: MXTensor.to_mx(w, torch.float8_e4m3fn),
    "mxfp4-swizzled": lambda w: MXTensor.to_mx(w, torch.float4_e2m1fn_x2, is_swizzled_scales=True),
    "nvfp4": lambda w: NVFP4Tensor.to_nvfp4(w),
    "nvfp4-swizzled": lambda w: NVFP4Tensor.to_nvfp4(
        w[:200, :208].contiguous(), per_tensor_scale=torch.tensor(0.003), is_swizzled_scales=True
    ),
}


def holding(tensor):
    layer = nn.Linear(*reversed(tensor.shape), bias=False)
    layer.weight = nn.Parameter(tensor, requires_grad=False)
    return layer


def converted(tensor):
    tsquant.quantize_(layer := holding(tensor))
    return layer.weight


def as_saved(tensor, **others):
    tensors, metadata = flatten_tensor_state_dict({"layer.weight": tensor})
    described = json.loads(metadata["layer.weight"])
    parts = {name.removeprefix("layer._weight_"): part for name, part in tensors.items()}
    return convert(described["_type"], described["_data"] | parts | others)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", MAKERS)
def test_the_values_are_torchaos(kind, dtype):
    tensor = MAKERS[kind](torch.randn(256, 1024).to(dtype))
    weight, input = converted(tensor), torch.randn(3, tensor.shape[1]).to(dtype)
    expected = tensor.dequantize()
    assert weight.dequantize().equal(expected)
    with runs_natively():
        assert_near(F.linear(input, weight), F.linear(input, expected))


@pytest.mark.parametrize("kind", ["int8-asymmetric", "fp8", "int5", "mxfp8", "nvfp4"])
def test_attributes_as_torchao_saves_them(kind):
    tensor = MAKERS[kind](torch.randn(32, 64))
    components, format, shape, *_ = as_saved(tensor)
    assert decode(components, format, shape[-1]).equal(tensor.dequantize())


def test_experts():
    tensor = ao.Float8Tensor.from_hp(torch.randn(3, 32, 64))
    model = nn.ModuleDict({"experts": nn.Module()})
    model.experts.up = nn.Parameter(tensor, requires_grad=False)
    tsquant.quantize_(model)
    assert model.experts.up.dequantize().equal(tensor.dequantize())


def int4_parts(rows, columns):
    """Only a GPU can make these tensors, so the tests pack them, as their makers' sources do."""
    codes = torch.randint(16, (rows, columns))
    scale, middle = (torch.randn(rows, columns // 32).bfloat16() for _ in range(2))
    wide_scale, wide_middle = (each.double().repeat_interleave(32, 1) for each in (scale, middle))
    return codes, scale, middle, ((codes - 8) * wide_scale + wide_middle).bfloat16()


def test_plain_int4():
    codes, scale, middle, expected = int4_parts(20, 96)
    signed = (codes - 8).to(torch.int8)
    qdata = signed[:, ::2] & 15 | signed[:, 1::2] << 4
    tensor = ao.Int4Tensor(qdata, scale.T.contiguous(), middle.T.contiguous(), [1, 32], codes.shape)
    assert converted(tensor).dequantize().equal(expected)


def test_int4_in_padded_tiles():
    codes, scale, middle, expected = int4_parts(24, 1024)
    table, words = codes.tolist(), []
    for row_tile, column_tile, lane, word in product(range(3), range(8), range(32), range(4)):
        row, first = table[8 * row_tile + lane // 4], 128 * column_tile + 32 * word + lane % 4 * 2
        steps = enumerate((0, 8, 16, 24, 1, 9, 17, 25))
        words.append(sum(row[first + step] << 4 * place for place, step in steps))
    qdata = torch.tensor(words).int().view(3, 8, 32, 4)
    both = pack_tinygemm_scales_and_zeros(scale, middle)
    tensor = ao.Int4TilePackedTo4dTensor(qdata, both, [1, 32], torch.Size((20, 576)))
    assert converted(tensor).dequantize().equal(expected[:20, :576])


def test_factors_on_the_input_become_column_scales():
    tensor, input = MAKERS["int8"](torch.randn(32, 64)), torch.randn(3, 64)
    tensor.act_pre_scale = torch.rand(64) + 0.5
    assert_near(F.linear(input, converted(tensor)), F.linear(input, tensor))


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_dynamic_activations(is_symmetric):
    mapping = ao.MappingType.SYMMETRIC if is_symmetric else ao.MappingType.ASYMMETRIC
    config = ao.Int8DynamicActivationInt8WeightConfig(mapping, set_inductor_config=False)
    ao.quantize_(model := nn.Sequential(nn.Linear(64, 32)), config)
    expected = model(input := torch.randn(3, 64))
    if is_symmetric:
        tsquant.quantize_(model)
    else:
        with pytest.warns(TsQuantWarning, match="in a way that tsquant lacks"):
            tsquant.quantize_(model)
    assert model[0].weight.format.activations == ("int8" if is_symmetric else "auto")
    assert_near(model(input), expected)


def int8_inputs(granularity, **options):
    return {"act_quant_kwargs": workflows.QuantizeTensorToInt8Kwargs(granularity, **options)}


def fp8_inputs(**options):
    return {"act_quant_kwargs": workflows.QuantizeTensorToFloat8Kwargs(**options)}


@pytest.mark.parametrize("is_saved", [False, True], ids=["live", "saved"])
@pytest.mark.parametrize(
    ("kind", "fields", "name", "mode"),
    [
        ("int5", {"activation_quantization": "int8_asym_per_token"}, "asymmetric", "auto"),
        ("int8", int8_inputs(ao.PerRow(), **ASYMMETRIC), "asymmetric", "auto"),
        ("int8", int8_inputs(ao.PerRow(), reduce_range=True), "reduce_range=True", "auto"),
        ("int8", int8_inputs(ao.PerTensor()), "per-tensor", "int8"),
        (
            "int8",
            int8_inputs(ao.PerTensor()) | {"act_quant_scale": torch.ones(1)},
            "static",
            "auto",
        ),
        ("fp8", fp8_inputs(granularity=ao.PerTensor()), "per-tensor", "fp8"),
        ("fp8", fp8_inputs(granularity=PerBlock([1, 128])), "PerBlock", "auto"),
        ("fp8", fp8_inputs(float8_dtype=torch.float8_e5m2), "float8_e5m2", "auto"),
        ("fp8", fp8_inputs(hp_value_lb=0.0, hp_value_ub=9.0), "lb=0.0; hp_value_ub=9.0", "auto"),
        ("mxfp8", {"act_quant_kwargs": QuantizeTensorToMXKwargs()}, "per-group MX", "auto"),
    ],
)
def test_rounding_that_is_not_reproduced_is_named(kind, fields, name, mode, is_saved):
    vars(tensor := MAKERS[kind](torch.randn(32, 64))).update(fields)
    with pytest.warns(TsQuantWarning, match=name):
        format = as_saved(tensor).format if is_saved else converted(tensor).format
    assert format.activations == mode


def test_fp8_for_each_token_is_reproduced():
    vars(tensor := MAKERS["fp8"](torch.randn(32, 64))).update(fp8_inputs())
    assert converted(tensor).format.activations == as_saved(tensor).format.activations == "fp8"


def test_an_unknown_field_is_named():
    with pytest.warns(TsQuantWarning, match="has output_scale, which tsquant does not know"):
        as_saved(MAKERS["int8"](torch.randn(32, 64)), output_scale=torch.ones(1))


@pytest.mark.parametrize("is_loaded", [False, True], ids=["in-place", "from_pretrained"])
def test_a_whole_model_converts_saves_and_reloads(tmp_path, is_loaded):
    model = tiny_llama()
    if is_loaded:
        model.save_pretrained(tmp_path / "float")
        config = transformers.TorchAoConfig(INT8)
        model = type(model).from_pretrained(tmp_path / "float", quantization_config=config)
    else:
        ao.quantize_(model, INT8)
    expected, values = logits(model), model.model.layers[0].mlp.up_proj.weight.dequantize()
    tsquant.quantize_(model, embeddings=None)
    assert "Int8Tensor" not in repr(model)
    model.save_pretrained(tmp_path / "converted")
    loaded = type(model).from_pretrained(tmp_path / "converted")
    assert quantized_names(loaded) == quantized_names(model)
    assert loaded.model.layers[0].mlp.up_proj.weight.dequantize().equal(values)
    with runs_natively():
        assert_near(logits(loaded), expected)


def test_another_format_does_not_round_them_again():
    layer = holding(tensor := MAKERS["int8"](torch.randn(32, 64)))
    with pytest.warns(TsQuantWarning, match="already quantized"):
        tsquant.quantize_(layer, "int4")
    assert layer.weight.dequantize().equal(tensor.dequantize())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda w: ao.Float8Tensor.from_hp(w, torch.float8_e5m2), "float8_e5m2"),
        (lambda w: ao.Int8Tensor.from_hp(w, ao.PerGroup(8)), "groups have 8 columns"),
        (lambda w: ao.to_nf4(w, 64, 32), "NF4Tensor cannot be converted"),
    ],
)
def test_a_refusal_leaves_every_tensor_as_it_was(make, cause):
    values = torch.randn(64, 64)
    model = nn.Sequential(holding(MAKERS["int8"](values)), holding(make(values)))
    with pytest.raises(ValueError, match=f"1.weight: .*{cause}"):
        tsquant.quantize_(model)
    assert type(model[0].weight) is ao.Int8Tensor


def test_an_option_that_conversion_cannot_apply_is_not_dropped_in_silence():
    layer = holding(MAKERS["int8"](torch.randn(32, 64)))
    with pytest.warns(TsQuantWarning, match="keep their format"):
        tsquant.quantize_(layer, activations="float")
