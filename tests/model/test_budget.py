import copy
import itertools
import re

import pytest
import torch
from checks import relative_error, runs_natively
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import logits, mlp, tiny_llama, tiny_moe
from torch import nn

import tsquant
from tsquant.model.budget import Candidate, solve_knapsack

items = st.lists(
    st.lists(
        st.builds(Candidate, st.integers(1, 50), st.integers(0, 99), st.none()),
        min_size=1,
        max_size=4,
    ),
    min_size=1,
    max_size=5,
)


@given(items, st.integers(0, 150))
def test_the_choice_fits_and_is_within_one_step_of_the_best(items, spare):
    capacity = sum(min(candidate.nbytes for candidate in item) for item in items) + spare
    chosen = solve_knapsack(items, capacity)
    assert all(candidate in item for candidate, item in zip(chosen, items, strict=True))
    assert sum(candidate.nbytes for candidate in chosen) <= capacity
    fitting = (
        each for each in itertools.product(*items) if sum(o.nbytes for o in each) <= capacity
    )
    best = min(sum(candidate.cost for candidate in each) for each in fitting)
    step = max(max(o.cost for o in item) - min(o.cost for o in item) for item in items)
    assert sum(candidate.cost for candidate in chosen) <= best + step * (len(items) > 2)


def smallest_budget(model, **options):
    with pytest.raises(ValueError, match="bits=1 cannot be reached") as error:
        tsquant.quantize_(model, bits=1, **options)
    return float(re.search(r"smallest possible is bits=([\d.]+)", str(error.value))[1])


@settings(max_examples=12)
@given(st.lists(st.integers(16, 300), min_size=2, max_size=4), st.floats(0, 6))
def test_a_budget_is_never_exceeded(widths, spare):
    model = nn.Sequential(*(nn.Linear(*sides) for sides in itertools.pairwise(widths)))
    model.register_buffer("counts", torch.zeros(100))
    bits = smallest_budget(model) + spare
    assert tsquant.quantize_(model, bits=bits).bits_per_weight <= bits


def test_the_smallest_budget_is_named_exactly():
    model = tiny_llama()
    expected, least = logits(model), smallest_budget(model)
    assert logits(model).equal(expected)
    with pytest.raises(ValueError, match="cannot be reached"):
        tsquant.quantize_(model, bits=least - 0.011)
    assert {row.format.bits for row in tsquant.quantize_(model, bits=least).rows if row.format} == {
        2
    }


@pytest.mark.parametrize("build", [tiny_llama, tiny_moe])
def test_more_bits_are_used_and_lose_less(build):
    plain, errors = build(hidden_size=256), []
    for bits in (4, 5, 7):
        report = tsquant.quantize_(model := copy.deepcopy(plain), bits=bits)
        assert bits - 0.1 < report.bits_per_weight <= bits
        assert report.rows[0].name == "model.embed_tokens.weight"
        assert report.rows[0].format.bits < 8 or bits == 7
        with runs_natively():
            errors.append(relative_error(logits(model), logits(plain)))
    assert errors[0] > errors[1] > errors[2]


def test_a_head_with_a_constant_column_gets_more_bits():
    def head_bits(is_constant):
        model = tiny_llama(hidden_size=256)
        if is_constant:
            model.lm_head.weight.data[:, 5] = 0.03 + model.lm_head.weight.data[:, 5] / 300
        tsquant.quantize_(model, bits=4.6)
        return model.lm_head.weight.format.bits

    assert head_bits(True) > head_bits(False)


def test_fixed_and_float_weights_count():
    options = {"skip": "*.0.mlp.up_proj", "overrides": {"*.q_proj": "nf4"}, "activations": "float"}
    report = tsquant.quantize_(tiny_llama(), bits=8, embeddings="int8", **options)
    formats = {row.name.removeprefix("model."): str(row.format) for row in report.rows}
    assert report.bits_per_weight <= 8
    assert formats["embed_tokens.weight"] == "int8 g32 activations=float"
    assert formats["layers.0.mlp.up_proj.weight"] == "None"
    assert formats["layers.1.self_attn.q_proj.weight"] == "nf4 g32 activations=float"
    assert formats["layers.1.mlp.up_proj.weight"].endswith("activations=float")
    assert smallest_budget(tiny_llama(), embeddings=None) > smallest_budget(tiny_llama()) + 2


def test_weights_that_are_quantized_already_count():
    model = tiny_llama()
    tsquant.quantize_(model, skip="*.mlp")
    with pytest.warns(tsquant.TsQuantWarning, match="already quantized"):
        assert 6.3 < tsquant.quantize_(model, bits=6.5).bits_per_weight <= 6.5


def test_calibration_gives_bits_to_the_weight_that_matters():
    class Lopsided(nn.Module):
        def __init__(self):
            super().__init__()
            self.faint, self.loud = nn.Linear(256, 256), nn.Linear(256, 256)

        def forward(self, input):
            return self.faint(input) / 16 + self.loud(input)

    report = tsquant.quantize_(Lopsided(), bits=5.7, calibration=[torch.randn(300, 256)])
    assert [row.format.bits for row in report.rows if row.format] == [3, 7]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 0}, "bits=0 is not valid"),
        ({"bits": "4"}, "is not valid"),
        ({"bits": True}, "is not valid"),
        ({"bits": float("nan")}, "is not valid"),
        ({"bits": float("inf")}, "is not valid"),
        ({"bits": 5, "format": "int8"}, "chooses the format itself"),
        ({"bits": 5, "group_size": 64}, "chooses the group_size itself"),
        ({"bits": 5, "overrides": {"0": {"group_size": 64}}}, "needs a format beside it"),
        ({"bits": 5, "format": tsquant.TsQuantConfig()}, "pass bits to the TsQuantConfig"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        tsquant.quantize_(mlp(), **options)
