"""Converts FP8 checkpoints. Transformers writes and dequantizes those that it can on a CPU."""

import pytest
import torch
import transformers
from checks import assert_near, quantized_names, runs_natively
from converting import assert_exact_and_fused, converted, write_source
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from samples import logits, tiny_llama, tiny_moe
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import tsquant
from tsquant.errors import TsQuantWarning
from tsquant.formats import decode
from tsquant.interop import ModuleInfo
from tsquant.interop.fp8 import _convert

pytestmark = pytest.mark.filterwarnings("ignore:tsquant. the source rounds")
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
DOWN = "model.layers.0.mlp.down_proj"


def split_stacked_scales(tensors):
    """Gives each expert's layers their own scales, as Qwen and DeepSeek do."""
    layers = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    for key in [key for key in tensors if key.endswith("_proj_scale_inv")]:
        experts, _, leaf = key.removesuffix("_scale_inv").rpartition(".")
        for index, scales in enumerate(tensors.pop(key)):
            for layer, part in zip(layers[leaf], scales.chunk(len(layers[leaf])), strict=True):
                tensors[f"{experts}.{index}.{layer}.weight_scale_inv"] = part.clone()
    return tensors


def save_quantized(folder, model, as_published=True, **options):
    """Writes `folder/source` as Transformers does on a GPU, and returns its values as floats."""
    model.save_pretrained(folder / "float")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
        config = FineGrainedFP8Config(**options)
        quantized = type(model).from_pretrained(folder / "float", quantization_config=config)
    # Transformers can dequantize only the published layout.
    published = folder / ("source" if as_published else "published")
    for each in {published, folder / "source"}:
        quantized.save_pretrained(each)
    file = published / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file(split_stacked_scales(tensors), file, {"format": "pt"})
    config = FineGrainedFP8Config(dequantize=True)
    return type(model).from_pretrained(published, quantization_config=config)


def assert_same_values(model, expected):
    """Returns the formats of the quantized weights."""
    formats = []
    for name, weight in model.named_parameters():
        if isinstance(weight, tsquant.QuantizedTensor):
            formats.append(str(weight.format))
            weight = weight.dequantize()
        assert weight.equal(expected.get_parameter(name).to(weight.dtype)), name
    with runs_natively():
        assert_near(logits(model), logits(expected))
    return formats


def tiny_deepseek():
    config = transformers.DeepseekV3Config(
        **dict.fromkeys(("hidden_size", "intermediate_size", "q_lora_rank"), 64),
        **dict.fromkeys(("moe_intermediate_size", "kv_lora_rank", "v_head_dim"), 32),
        **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim"), 32),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_hidden_layers"), 2),
        **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
        n_routed_experts=4,
        num_experts_per_tok=2,
        vocab_size=96,
    )
    return transformers.DeepseekV3ForCausalLM(config).eval()


MODELS = {
    "llama": (lambda: tiny_llama(intermediate_size=96, num_hidden_layers=1), 7),
    "qwen3_moe": (
        lambda: tiny_moe(moe_intermediate_size=32, num_experts=4, num_hidden_layers=1),
        6,
    ),
    "deepseek_v3": (tiny_deepseek, 18),
}


@pytest.mark.parametrize(
    ("kind", "as_published"), [*((kind, True) for kind in MODELS), ("qwen3_moe", False)]
)
def test_blocks(kind, as_published, tmp_path):
    make, count = MODELS[kind]
    expected = save_quantized(tmp_path, make(), as_published, weight_block_size=(16, 32))
    with pytest.warns(TsQuantWarning, match=r"inputs \(dynamic per-group float8\)"):
        formats = assert_same_values(converted(tmp_path), expected)
    assert len(formats) == count
    assert set(formats) <= {"fp8 g32", "fp8 per-row"}


def test_scales_that_are_powers_of_two(tmp_path):
    options = {"weight_block_size": (32, 32), "scale_fmt": "ue8m0"}
    expected = save_quantized(tmp_path, MODELS["llama"][0](), **options)
    stored = load_file(tmp_path / "source/model.safetensors")
    assert stored[f"{DOWN}.weight_scale_inv"].dtype == torch.float8_e8m0fnu
    assert assert_same_values(converted(tmp_path), expected) == ["mxfp8 g32"] * 7


def draw(shape, block, scale_dtype=torch.float32):
    """Returns codes, scales, and their values by DeepSeek's definition, with short last blocks."""
    *experts, rows, columns = shape
    codes = (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
    counts = (*experts, -(-rows // block[0]), -(-columns // block[1]))
    scale = ((1 + torch.rand(counts)) / 4000).to(scale_dtype)
    by_element = scale.float()[..., torch.arange(rows) // block[0], :]
    return codes, scale, codes.float() * by_element[..., torch.arange(columns) // block[1]]


def write_layer(folder, settings, **parts):
    model = tiny_llama(hidden_size=192, intermediate_size=328, num_hidden_layers=1)
    tensors = model.state_dict() | {f"{DOWN}.{name}": part for name, part in parts.items()}
    write_source(folder, model, tensors, FP8 | settings)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("weight_scale_inv", torch.float32),
        ("weight_scale_inv", torch.bfloat16),
        ("scale", torch.half),
    ],
)
def test_a_shape_that_the_block_does_not_divide(name, dtype, tmp_path):
    codes, scale, expected = draw((192, 328), (128, 128), dtype)
    write_layer(tmp_path, {"weight_block_size": [128, 128]}, weight=codes, **{name: scale})
    weight = converted(tmp_path).get_submodule(DOWN).weight
    assert str(weight.format) == "fp8 g128"
    assert_exact_and_fused(weight, expected)


@pytest.mark.parametrize(
    ("name", "shape", "others"),
    [
        ("weight_scale", (), ["input_scale"]),
        ("weight_scale", (1,), []),
        ("weight_scale", (192,), []),
        ("weight_scale", (192, 1), []),
        ("weight_scale_inv", (), ["activation_scale"]),
        ("qscale_weight", (1,), ["qscale_act"]),
    ],
)
def test_a_scale_for_the_tensor_or_each_row(name, shape, others, tmp_path):
    codes, scale, expected = draw((192, 328), (1 if 192 in shape else 192, 328))
    parts = {name: scale.view(shape)} | dict.fromkeys(others, torch.tensor(0.1))
    scheme = "static" if others else "dynamic"
    write_layer(tmp_path, {"activation_scheme": scheme}, weight=codes, **parts)
    with pytest.warns(TsQuantWarning, match=f"{scheme} per-tensor float8"):
        weight = converted(tmp_path).get_submodule(DOWN).weight
    assert str(weight.format) == "fp8 per-row"
    assert_exact_and_fused(weight, expected)


def test_fp4_beside_fp8(tmp_path):
    model = tiny_llama(intermediate_size=96, num_hidden_layers=1)
    codes = torch.randint(-128, 128, (64, 48), dtype=torch.int8)
    scale = torch.randint(118, 124, (64, 3), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    tensors = model.state_dict() | {f"{DOWN}.weight": codes, f"{DOWN}.scale": scale}
    write_source(tmp_path, model, tensors, FP8 | {"weight_block_size": [128, 128]})
    weight = converted(tmp_path).get_submodule(DOWN).weight
    assert str(weight.format) == "mxfp4 g32"
    assert_exact_and_fused(weight, Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacks_of_experts(is_transposed, tmp_path):
    """Qwen3-VL publishes its stacks as `experts, in, out`, and the model has them the other way."""
    text = {"hidden_size": 64, "moe_intermediate_size": 48, "num_experts": 4, "vocab_size": 96}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text | {"num_experts_per_tok": 2},
        vision_config=vision | {"out_hidden_size": 64, "deepstack_visual_indexes": []},
    )
    source = transformers.Qwen3VLMoeForConditionalGeneration(config).eval()
    tensors, names = source.state_dict(), set()
    for name, stack in source.named_parameters():
        if ".experts." in name:
            codes, scale, values = draw((stack.mT if is_transposed else stack).shape, (16, 32))
            tensors |= {name: codes, f"{name}_scale_inv": scale}
            stack.data = values.mT.contiguous() if is_transposed else values
            names.add(name)
    write_source(tmp_path, source, tensors, FP8 | {"weight_block_size": [16, 32]})
    model = converted(tmp_path)
    assert quantized_names(model) == names
    assert assert_same_values(model, source) == ["fp8 g16" if is_transposed else "fp8 g32"] * 2


@settings(max_examples=40)
@given(st.integers(1, 70), st.integers(1, 600), st.integers(1, 80), st.integers(1, 40))
def test_any_shape_and_block(rows, columns, height, sixteens):
    block = (height, 16 * sixteens)
    codes, scale, expected = draw((rows, columns), block)
    weight = _convert(block, {"weight": codes, "scale": scale}, ModuleInfo([], []))
    assert decode(weight.components, weight.format, columns).equal(expected)


@pytest.mark.parametrize(
    ("block", "changes", "message"),
    [
        (
            [128, 128],
            {"weight_scale_inv": torch.ones(3, 4)},
            r"scales of shape \(3, 4\) do not fit",
        ),
        ([128, 128], {"weight_scale_inv": torch.ones(0, 3)}, "its scale has shape"),
        ([128, 128], {"weight_scale_inv": torch.full((2, 3), torch.nan)}, "NaN or infinite"),
        ([128, 128], {"weight": torch.ones(192, 328).to(torch.float8_e5m2)}, "float8_e5m2"),
        ([128, 128], {"weight": torch.ones(192, 328)}, "no weight in that layout"),
        ([128, 0], {}, "not two positive whole numbers"),
        ([2**70, 2**70], {}, "do not fit"),
        ([128, 120], {}, "must be a multiple of 16"),
    ],
)
def test_refusals(block, changes, message, tmp_path):
    codes, scale, _ = draw((192, 328), (128, 128))
    parts = {"weight": codes, "weight_scale_inv": scale} | changes
    write_layer(tmp_path, {"weight_block_size": block}, **parts)
    with pytest.raises(ValueError, match=message):
        tsquant.from_pretrained(tmp_path / "source")
