import copy
import json
from contextlib import nullcontext

import pytest
import torch
import transformers
from checks import quantized_names
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as library
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from converting import assert_exact_and_fused, converted, write_source
from safetensors.torch import load_file
from samples import tiny_llama, tiny_moe
from torch import nn

from tsquant.errors import TsQuantWarning
from tsquant.formats import decode
from tsquant.interop.compressed_tensors.read_weights import convert_weight


def preset(name, *targets):
    return library.preset_name_to_scheme(name, list(targets) or ["Linear"])


def weights_only(*targets, **arguments):
    weights = library.QuantizationArgs(**arguments)
    return library.QuantizationScheme(targets=list(targets) or ["Linear"], weights=weights)


def observe(module):
    """Sets scales from each block's extremes, which is LLM Compressor's part of the work."""
    weight, arguments = module.weight.data, module.quantization_scheme.weights
    rows, groups = (*module.weight_scale.shape, 1)[:2]
    blocks = weight.view(rows, len(weight) // rows, groups, -1)
    outer = None
    if hasattr(module, "weight_global_scale"):
        outer = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, outer)
    for name, values in (("weight_scale", scale), ("weight_zero_point", zero)):
        if hasattr(module, name):
            getattr(module, name).copy_(values.view_as(getattr(module, name)))


@torch.no_grad()
def compress(model, *schemes, ignore=("lm_head",)):
    """The tensors and the settings of a checkpoint, and the library's dequantized weights."""
    model = copy.deepcopy(model)
    groups = {f"group_{index}": scheme for index, scheme in enumerate(schemes)}
    config = library.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    library.apply_quantization_config(model, config)
    modules = {n: m for n, m in model.named_modules() if hasattr(m, "weight_scale")}
    for module in modules.values():
        observe(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    settings = compressor.quantization_config.model_dump(mode="json")
    compressor.decompress_model(model)
    return tensors, settings, {f"{name}.weight": m.weight.data for name, m in modules.items()}


def llama():
    return tiny_llama(intermediate_size=128, num_hidden_layers=1).bfloat16()


def check(folder, source, tensors, settings, expected):
    write_source(folder, source, tensors, settings)
    model = converted(folder)
    assert quantized_names(model) == expected.keys()
    for name, weight in expected.items():
        assert_exact_and_fused(model.get_parameter(name), weight)
    return model.model.layers[0].mlp.down_proj.weight.format


ASYMMETRIC = {"symmetric": False, "group_size": 32}
CASES = {
    "int4 g64": weights_only(num_bits=4, group_size=64),
    "int4 g32 zero_point=int": weights_only(num_bits=4, **ASYMMETRIC),
    "int3 g32 zero_point=int": weights_only(num_bits=3, **ASYMMETRIC),
    "int8 per-row zero_point=int": weights_only(symmetric=False, strategy="channel"),
    "int6 per-row zero_point=int": weights_only(num_bits=6, symmetric=False, strategy="tensor"),
    "int8 per-row activations=int8": preset("W8A8"),
    "fp8 per-row activations=fp8": preset("FP8_DYNAMIC"),
    "fp8 g32": weights_only(type="float", strategy="block", block_structure=[16, 32]),
    "fp8 per-row": preset("FP8"),
    "nvfp4 g16": preset("NVFP4"),
    "mxfp4 g32": preset("MXFP4A16"),
    "mxfp8 g32": preset("MXFP8A16"),
}
WITH_STATIC_INPUTS = ("fp8 per-row", "nvfp4 g16")


@pytest.mark.parametrize("format", CASES)
def test_schemes(format, tmp_path):
    source = llama()
    warns = pytest.warns(TsQuantWarning, match="rounds inputs")
    with warns if format in WITH_STATIC_INPUTS else nullcontext():
        assert str(check(tmp_path, source, *compress(source, CASES[format]))) == format


BLOCKS = {"type": "float", "strategy": "block"}


@pytest.mark.parametrize(
    "spelling",
    [
        BLOCKS | {"block_structure": "16x32"},
        {"num_bits": 4, "group_size": 32},
        {"num_bits": 4, "group_size": 32, "strategy": None, "type": "INT"},
        {"group_size": -1, "symmetric": False},
        {"type": "Float", "strategy": "CHANNEL"},
        {},
    ],
    ids=str,
)
def test_other_spellings_that_the_library_accepts(spelling, tmp_path):
    source = llama()
    tensors, settings, expected = compress(source, weights_only(**spelling))
    settings["config_groups"]["group_0"]["weights"] = spelling
    check(tmp_path, source, tensors, settings, expected)


TOKENS = {"strategy": "token", "dynamic": True}


@pytest.mark.parametrize(
    ("field", "arguments", "name"),
    [
        ("input_activations", TOKENS | {"symmetric": False}, "dynamic asymmetric per-token int8"),
        ("input_activations", TOKENS | {"num_bits": 4}, "dynamic per-token int4"),
        ("input_activations", TOKENS | {"scale_dtype": torch.uint8}, "with uint8 scales"),
        ("input_activations", {"dynamic": True, "strategy": "tensor"}, "dynamic per-tensor int8"),
        ("input_activations", {"dynamic": True, "group_size": 32}, "dynamic per-group int8"),
        ("output_activations", {"strategy": "tensor"}, r"outputs \(static per-tensor int8"),
        ("kv_cache_scheme", {"type": "float"}, r"cache \(static per-tensor float8"),
    ],
)
def test_rounding_that_is_left_out_is_named(field, arguments, name, tmp_path):
    tensors, settings, expected = compress(source := llama(), CASES["int4 g64"])
    owner = settings if field == "kv_cache_scheme" else settings["config_groups"]["group_0"]
    owner[field] = library.QuantizationArgs(**arguments).model_dump(mode="json")
    with pytest.warns(TsQuantWarning, match=name):
        assert check(tmp_path, source, tensors, settings, expected).activations == "auto"


def test_each_layer_follows_its_own_scheme(tmp_path):
    source = llama()
    schemes = [
        weights_only(num_bits=4, group_size=32),
        preset("FP8_DYNAMIC", "re:.*_proj$"),
        weights_only("model.layers.0.mlp.down_proj", num_bits=2, group_size=16),
        weights_only("Embedding", num_bits=8, strategy="channel"),
    ]
    source.lm_head.weight = nn.Parameter(source.lm_head.weight.clone())
    source.config.tie_word_embeddings = False
    assert str(check(tmp_path, source, *compress(source, *schemes, ignore=()))) == "int2 g16"


def test_the_layout_of_earlier_releases(tmp_path):
    """They had g_idx, and put ten 3-bit codes in a word."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    def ten_in_a_word(signed):
        codes = nn.functional.pad(signed.int() + 4, (0, -signed.shape[1] % 10))
        return (codes.unflatten(1, (-1, 10)) << 3 * torch.arange(10)).sum(-1).int()

    source, name = llama(), "model.layers.0.mlp.down_proj.weight"
    tensors, settings, expected = compress(source, weights_only(num_bits=3, **ASYMMETRIC))
    order = torch.randperm(128)
    codes = unpack_from_int32(tensors[f"{name}_packed"], 3, (64, 128))
    zeros = unpack_from_int32(tensors[f"{name}_zero_point"], 3, (64, 4), packed_dim=0)
    tensors[f"{name}_packed"] = ten_in_a_word(codes[:, order])
    tensors[f"{name}_zero_point"] = ten_in_a_word(zeros.T).T
    tensors[f"{name}_g_idx"], expected[name] = (order // 32).int(), expected[name][:, order]
    assert check(tmp_path, source, tensors, settings, expected).permutation


@pytest.mark.parametrize("strategy", ["tensor", "channel"])
def test_a_missing_zero_point(strategy, tmp_path):
    """Up to 0.8, a layer's zero points were left out if all of them were 0."""
    tensors, settings, expected = compress(source := llama(), weights_only(strategy=strategy))
    settings["config_groups"]["group_0"]["weights"]["symmetric"] = False
    refusal = pytest.raises(ValueError, match="weight_zero_point is missing")
    with refusal if strategy == "channel" else nullcontext():
        check(tmp_path, source, tensors, settings, expected)


def convert_experts(folder, source, prefix, *schemes):
    """Gives the model's experts, and the two stacks that they should have."""
    leaves = {"gate_proj": (64, 32), "up_proj": (64, 32), "down_proj": (32, 64)}
    experts = nn.ModuleList(
        nn.ModuleDict({leaf: nn.Linear(*sides, bias=False) for leaf, sides in leaves.items()})
        for _ in range(12)
    )
    experts[5]["up_proj"].load_state_dict(experts[5]["gate_proj"].state_dict())  # One tensor scale.
    holder = experts.bfloat16()
    for name in reversed(f"{prefix}.experts".split(".")):
        holder = nn.ModuleDict({name: holder})
    packed, settings, expected = compress(holder, *schemes)
    tensors = {key: t for key, t in source.state_dict().items() if f"{prefix}.experts" not in key}
    write_source(folder, source, tensors | packed, settings)
    gate, up, down = (
        torch.stack([expected[f"{prefix}.experts.{i}.{leaf}.weight"] for i in range(12)])
        for leaf in leaves
    )
    return converted(folder).get_submodule(prefix).experts, torch.cat([gate, up], 1), down


def qwen_moe():
    model = tiny_moe(num_hidden_layers=1, num_experts=12, moe_intermediate_size=32)
    return model.bfloat16(), "model.layers.0.mlp"


def llama4():
    sizes = {"hidden_size": 64, "intermediate_size": 32, "intermediate_size_mlp": 32, "head_dim": 8}
    few = {"num_hidden_layers": 1, "num_attention_heads": 8, "num_local_experts": 12}
    config = transformers.Llama4TextConfig(**sizes, **few, vocab_size=96)
    return transformers.Llama4ForCausalLM(config).bfloat16(), "model.layers.0.feed_forward"


def qwen_vl_moe():
    text = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 12, "vocab_size": 96}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
    config = transformers.Qwen3VLMoeConfig(
        text_config=text, vision_config=vision | {"deepstack_visual_indexes": []}
    )
    model = transformers.Qwen3VLMoeForConditionalGeneration(config)
    return model.bfloat16(), "model.language_model.layers.0.mlp"


INT4 = weights_only(num_bits=4, group_size=32)


@pytest.mark.parametrize(
    ("build", "schemes"),
    [
        (qwen_moe, [preset("NVFP4A16")]),
        (qwen_moe, [weights_only(num_bits=4, **ASYMMETRIC)]),
        (qwen_moe, [INT4, weights_only(r"re:.*experts\.7\..*", num_bits=4, **ASYMMETRIC)]),
        (llama4, [INT4]),
        (qwen_vl_moe, [INT4]),
    ],
)
def test_experts(build, schemes, tmp_path):
    fused, *stacks = convert_experts(tmp_path, *build(), *schemes)
    for weight, expected in zip((fused.gate_up_proj, fused.down_proj), stacks, strict=True):
        assert weight.dequantize().equal(expected.mT if build is llama4 else expected)


def test_experts_of_unlike_widths_are_refused(tmp_path):
    wider = weights_only(r"re:.*experts\.7\..*", num_bits=8, group_size=32)
    with pytest.raises(ValueError, match=r"gate_up_proj is one .* are int4 g32 and int8 g32"):
        convert_experts(tmp_path, *qwen_moe(), INT4, wider)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "stored as 'sparse-24-bitmask'"),
        (
            {"transform_config": {"config_groups": {"r4": {"apply": [{"location": "input"}]}}}},
            "transform 'r4' runs with the model",
        ),
        ({"config_groups": {"a": CASES["int4 g32 zero_point=int"].model_dump()}}, "has shape"),
    ],
)
def test_refusals(change, message, tmp_path):
    tensors, settings, _ = compress(source := llama(), CASES["int4 g64"])
    settings |= json.loads(json.dumps(change, default=str))
    write_source(tmp_path, source, tensors, settings)
    with pytest.raises(ValueError, match=message):
        converted(tmp_path)


def test_a_global_scale_without_an_exact_reciprocal():
    from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor

    scheme, scale_types = preset("NVFP4A16"), set()
    scale = torch.arange(90, 127, dtype=torch.uint8).view(torch.float8_e4m3fn)[:, None]
    codes = (0x10 + 0x22 * torch.arange(8)).byte().repeat(len(scale), 1)
    for peak in 1 + torch.arange(128) / 128:
        parts = {"weight_packed": codes, "weight_scale": scale}
        parts["weight_global_scale"] = 2688 / peak[None]
        expected = NVFP4PackedCompressor.decompress(parts, scheme)["weight"]
        components, format, *_ = convert_weight(parts, scheme.weights.model_dump())
        assert decode(components, format, 16).bfloat16().equal(expected)
        scale_types.add(format.scale_type)
    assert scale_types == {"e4m3", "float32"}


def test_a_quantized_head_leaves_its_float_embedding(tmp_path):
    source = llama()
    source.lm_head.weight = nn.Parameter(source.lm_head.weight.clone())
    check(tmp_path, source, *compress(source, CASES["int4 g64"], ignore=()))


def test_a_fused_weight_is_split(tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    source = transformers.NomicBertModel(transformers.NomicBertConfig(vocab_size=96, **sizes))
    source.save_pretrained(tmp_path / "float")
    tensors = load_file(tmp_path / "float/model.safetensors")
    (key,) = (key for key in tensors if key.endswith("Wqkv.weight"))
    del tensors[key]
    fused = nn.Sequential(nn.Linear(64, 192, bias=False))
    packed, settings, expected = compress(fused, CASES["int3 g32 zero_point=int"])
    tensors |= {key + name.removeprefix("0.weight"): part for name, part in packed.items()}
    write_source(tmp_path, source, tensors, settings)
    attention = converted(tmp_path).layers[0].self_attn
    for letter, rows in zip("qkv", expected["0.weight"].chunk(3), strict=True):
        assert_exact_and_fused(getattr(attention, f"{letter}_proj").weight, rows)
