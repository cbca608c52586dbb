"""torchao's configs, beside what torchao itself does with them."""

import copy
from dataclasses import dataclass

import pytest
import torch
from checks import assert_near, assert_same_weight, quantized_names, relative_error, runs_natively
from samples import logits, mlp, tiny_llama, tiny_moe
from torch import nn
from torchao import quantization as ao

import tsquant
from tsquant.errors import TsQuantWarning

QUIET = {"set_inductor_config": False}
INT8, FP8 = ao.Int8WeightOnlyConfig(**QUIET), ao.Float8WeightOnlyConfig(**QUIET)


def intx(bits, **options):
    return ao.IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), **options)


def chosen_by_torchao(model, config, **options):
    ao.quantize_(twin := copy.deepcopy(model), config, **{"filter_fn": None} | options)
    return twin, {name for name, each in twin.named_parameters() if type(each) is not nn.Parameter}


@pytest.mark.parametrize(
    ("config", "format"),
    [
        (ao.Int4WeightOnlyConfig(), "int4 g128 zero_point=float"),
        (
            ao.Int4WeightOnlyConfig(32, int4_packing_format="tile_packed_to_4d"),
            "int4 g32 zero_point=float",
        ),
        (ao.Int8WeightOnlyConfig(), "int8 per-row"),
        (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)), "int8 g32"),
        (ao.Int8DynamicActivationInt8WeightConfig(), "int8 per-row activations=int8"),
        (ao.Float8WeightOnlyConfig(), "fp8 per-row"),
        (
            ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
            "fp8 per-row activations=fp8",
        ),
        (ao.IntxWeightOnlyConfig(), "int8 per-row"),
        (
            intx(5, granularity=ao.PerGroup(16), mapping_type=ao.MappingType.ASYMMETRIC),
            "int5 g16 zero_point=int",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_a_config_gives_its_format_to_every_linear_layer(config, format):
    expected = logits(model := tiny_llama(tie_word_embeddings=False))
    tsquant.quantize_(model, config)
    layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
    assert {str(layer.weight.format) for layer in layers} == {format}
    assert len(quantized_names(model)) == len(layers)
    with runs_natively():
        assert_near(logits(model), expected, 0.15)


@pytest.mark.parametrize("is_by_name", [False, True])
@pytest.mark.parametrize(
    ("config", "format", "change"),
    [
        (ao.Float8DynamicActivationFloat8WeightConfig(), "fp8 per-row activations=fp8", "token"),
        (
            ao.Int8DynamicActivationInt8WeightConfig(granularity=[ao.PerTensor(), ao.PerRow()]),
            "int8 per-row activations=int8",
            "token",
        ),
        (ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()), "int8 per-row", "row"),
    ],
)
def test_a_finer_granularity_is_warned_of(config, format, change, is_by_name):
    with pytest.warns(TsQuantWarning, match=f"each {change} of the .*, in place of PerTensor"):
        tsquant.quantize_(model := mlp(), ao.FqnToConfig({"0": config}) if is_by_name else config)
    assert str(model[0].weight.format) == format


@pytest.mark.parametrize(
    "config",
    [
        INT8,
        FP8,
        intx(4, granularity=ao.PerGroup(16)),
        intx(3, mapping_type=ao.MappingType.ASYMMETRIC),
    ],
    ids=["int8", "fp8", "int4", "int3"],
)
def test_the_error_is_no_larger_than_torchaos(config):
    model = mlp()
    original, (twin, _) = model[0].weight.detach(), chosen_by_torchao(model, config)
    tsquant.quantize_(model, config)
    ours, theirs = (relative_error(each[0].weight.dequantize(), original) for each in (model, twin))
    assert ours <= 1.02 * theirs


@pytest.mark.parametrize(
    "make", [tiny_llama, tiny_moe, lambda: nn.TransformerEncoderLayer(32, 2, 64)]
)
def test_it_selects_what_torchao_does(make):
    _, expected = chosen_by_torchao(model := make(), INT8)
    tsquant.quantize_(model, INT8)
    assert quantized_names(model) == expected


def test_a_filter_can_select_embeddings():
    options = {"filter_fn": lambda module, name: isinstance(module, nn.Embedding)}
    _, expected = chosen_by_torchao(model := tiny_llama(), intx(4), **options)
    tsquant.quantize_(model, intx(4), **options)
    assert quantized_names(model) == expected == {"model.embed_tokens.weight"}
    assert model.model.embed_tokens.weight.format.name == "int4"


def test_a_tied_head_is_parted_from_its_embedding_for_good(tmp_path):
    embedding = (model := tiny_llama()).model.embed_tokens.weight
    tsquant.quantize_(model, INT8)
    model.tie_weights()
    assert model.model.embed_tokens.weight is embedding
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert_same_weight(loaded.lm_head.weight, model.lm_head.weight)
    assert logits(loaded).equal(logits(model))


@pytest.mark.filterwarnings("ignore:Config Deprecation")
@pytest.mark.parametrize(
    "configs",
    [
        {"model.layers.0.mlp.up_proj": INT8, "model.layers.1.mlp.up_proj.weight": FP8},
        {r"re:.*\.self_attn\.._proj": FP8, "model.layers.1.self_attn.q_proj": INT8},
        {"_default": INT8, "lm_head": None, r"re:.*\.0\..*_proj": FP8},
        {r"re:.*_proj": INT8, r"re:.*\.up_proj\.weight": FP8, "model.embed_tokens": intx(8)},
    ],
    ids=["names", "a-name-before-a-pattern", "default", "parameters-first"],
)
def test_configs_by_name(configs):
    twin, expected = chosen_by_torchao(model := tiny_llama(), config := ao.FqnToConfig(configs))
    tsquant.quantize_(model, config)
    assert quantized_names(model) == expected
    for name in expected:
        is_fp8 = type(twin.get_parameter(name)).__name__ == "Float8Tensor"
        assert model.get_parameter(name).format.name == ("fp8" if is_fp8 else "int8")


def test_experts_by_name():
    tsquant.quantize_(model := tiny_moe(), ao.FqnToConfig({r"re:.*\.1\..*experts\..*": FP8}))
    prefix = "model.layers.1.mlp.experts"
    assert quantized_names(model) == {f"{prefix}.gate_up_proj", f"{prefix}.down_proj"}


@dataclass
class Int8WeightOnlyConfig(ao.Int8WeightOnlyConfig):
    from_the_future: bool = False


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (ao.Int4WeightOnlyConfig(int4_choose_qparams_algorithm="hqq"), "qparams_algorithm='hqq'"),
        (ao.Int4WeightOnlyConfig(24), "group_size=24"),
        (ao.Int8DynamicActivationInt8WeightConfig(ao.MappingType.ASYMMETRIC), "act_mapping_type"),
        (ao.Int8DynamicActivationInt8WeightConfig(weight_only_decode=True), "weight_only_decode"),
        (ao.Int8WeightOnlyConfig(granularity=ao.PerRow(0)), "granularity"),
        (ao.Float8WeightOnlyConfig(torch.float8_e5m2), "weight_dtype='float8_e5m2'"),
        (ao.Float8DynamicActivationFloat8WeightConfig(activation_value_ub=9.0), "value_ub=9.0"),
        (intx(1), "weight_dtype='int1'"),
        (intx(4, scale_dtype=torch.bfloat16), "scale_dtype"),
        (Int8WeightOnlyConfig(from_the_future=True), "from_the_future=True"),
        (ao.Int8DynamicActivationIntxWeightConfig(), "Int8DynamicActivationIntxWeightConfig: it"),
        (ao.FqnToConfig({"lm_head": intx(1)}), "'lm_head': IntxWeightOnlyConfig: weight_dtype"),
        (ao.FqnToConfig({"lm_head": INT8, "q_proj": INT8}), "'q_proj' matches no weight"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_has_no_equivalent_is_refused_by_name(config, cause):
    with pytest.raises(ValueError, match=cause):
        tsquant.quantize_(model := tiny_llama(), config)
    assert not quantized_names(model)


def test_options_beside_a_config_are_refused():
    with pytest.raises(ValueError, match="skip cannot go with a config"):
        tsquant.quantize_(mlp(), INT8, skip="0")
    with pytest.raises(ValueError, match="takes no filter_fn"):
        tsquant.quantize_(mlp(), ao.FqnToConfig({"0": INT8}), filter_fn=lambda *_: True)


def test_an_error_keeps_the_tie():
    (model := tiny_llama()).model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="up_proj"):
        tsquant.quantize_(model, INT8)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.config.tie_word_embeddings
