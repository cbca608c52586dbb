"""Saving a Transformers model that got its quantized weights without `quantize_` on the whole."""

import copy
import io

import pytest
import torch
from checks import assert_near, assert_same_weight, float_twin, quantized_names
from samples import logits, tiny_llama, tiny_moe
from torch import nn
from transformers import AutoModelForCausalLM as Auto

import tsquant


def quantized(model, **options):
    source = copy.deepcopy(model)
    tsquant.quantize_(source, "int4", **options)
    return source


def assign_all(model):
    model.load_state_dict(quantized(model).state_dict(), assign=True)


def assign_some(model):
    model.load_state_dict(quantized(model, embeddings=None).state_dict(), assign=True)


def assign_pickled(model):
    torch.save(quantized(model).state_dict(), file := io.BytesIO())
    file.seek(0)
    model.load_state_dict(torch.load(file), assign=True)


def assign_head(model):
    model.lm_head.weight = nn.Parameter(tsquant.quantize(model.lm_head.weight, "nf4"))


def quantize_block(model):
    tsquant.quantize_(model.model.layers[0], "int4")


def quantize_base(model):
    tsquant.quantize_(model.model, "int4")


@pytest.fixture(params=[tiny_llama, tiny_moe])
def model(request):
    return request.param()


every_way = pytest.mark.parametrize(
    "change", [assign_all, assign_some, assign_pickled, assign_head, quantize_block, quantize_base]
)


def assert_round_trip(model, folder):
    model.save_pretrained(folder)
    again = Auto.from_pretrained(folder)
    assert quantized_names(again) == quantized_names(model) != set()
    for name in quantized_names(model):
        assert_same_weight(again.get_parameter(name), model.get_parameter(name))
    assert logits(again).equal(logits(model))


@every_way
@pytest.mark.filterwarnings("ignore:.*has no fused kernel", "ignore:.*the config names tsquant")
def test_each_save_as_floats_is_right_and_names_the_remedy(tmp_path, model, change):
    change(model)
    for _ in range(2):
        with pytest.warns(tsquant.TsQuantWarning, match=r'as floats.*_\(model, skip="\*"\)'):
            model.save_pretrained(tmp_path)
    assert_near(logits(Auto.from_pretrained(tmp_path)), logits(float_twin(model)), 1e-6)


@every_way
def test_the_remedy_changes_no_weight_and_saves_bit_for_bit(tmp_path, model, change):
    change(model)
    before = dict(model.named_parameters())
    tsquant.quantize_(model, skip="*")
    assert all(value is before[name] for name, value in model.named_parameters())
    assert_round_trip(model, tmp_path)


def test_a_plain_call_is_enough_where_nothing_is_left_to_quantize(tmp_path, model):
    assign_all(model)
    tsquant.quantize_(model)
    assert_round_trip(model, tmp_path)


def test_asking_for_another_format_warns_and_still_prepares_the_model(tmp_path, model):
    assign_all(model)
    with pytest.warns(tsquant.TsQuantWarning, match="already quantized"):
        tsquant.quantize_(model, "int8")
    assert_round_trip(model, tmp_path)


def test_a_model_keeps_the_options_that_it_was_quantized_with():
    model = quantized(tiny_llama(), skip="*.mlp")
    tsquant.quantize_(model, skip="*")
    assert model.config.quantization_config == tsquant.TsQuantConfig("int4", skip="*.mlp")
