"""The work on a model grows linearly with its layers. It is counted in lines of Python."""

import re
import sys

import pytest
import torch
from samples import tiny_llama
from torch import nn

import tsquant
from tsquant.cli.inspect import inspect
from tsquant.model.tables import collapse_names


def lines_run(function):
    count, earlier = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    re.purge()  # Transformers compiles a pattern for each key, which earlier runs would save.
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(earlier)
    return count


def flat(layers):
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers)))


def nested(layers):
    """Its blocks differ in length, so a report cannot join their names into one row."""
    return nn.Sequential(nn.Sequential(*(flat(1 + index % 2) for index in range(layers))))


def listed(layers):
    experts = nn.ParameterList(torch.randn(2, 16, 16) for _ in range(layers))
    return nn.ModuleDict({"experts": experts})


def llama(layers):
    return tiny_llama(num_hidden_layers=layers, hidden_size=16, intermediate_size=16)


def count_steps(build, layers, folder):
    model, skeleton, path = build(layers), build(layers), folder / "file"
    steps = {
        "quantize_": lambda: tsquant.quantize_(model),
        "summary": lambda: str(tsquant.summary(model)),
        "save": lambda: tsquant.save(model, path),
        "load": lambda: tsquant.load(skeleton, path),
        "inspect": lambda: inspect(str(path)),
    }
    if build is llama:
        steps["save_pretrained"] = lambda: model.save_pretrained(folder)
        steps["from_pretrained"] = lambda: type(model).from_pretrained(folder)
    return {name: lines_run(step) for name, step in steps.items()}


@pytest.mark.parametrize(
    ("build", "step"),
    [(flat, 12), (nested, 12), (listed, 6), pytest.param(llama, 2, marks=pytest.mark.slow)],
)
def test_each_further_layer_adds_the_same_work(build, step, tmp_path):
    # The first run only fills caches. Sizes have two digits, so that names are equally long.
    sizes = (2, 10, 10 + step, 10 + 2 * step)
    _, small, middle, large = (count_steps(build, n, tmp_path / str(n)) for n in sizes)
    growth = {name: (large[name] - middle[name]) / (middle[name] - small[name]) for name in small}
    assert {name: ratio for name, ratio in growth.items() if ratio > 1.02} == {}


def test_names_that_cannot_be_joined_take_linear_work():
    def count(layers):
        names = [f"{index}.{index % 2}.weight" for index in range(layers)]
        return lines_run(lambda: list(collapse_names(names, lambda name: (name, None))))

    assert count(2000) < 10.1 * count(200)
