"""The examples in public docstrings run, and importing tsquant leaves calibration alone."""

import doctest

import pytest
from checks import run_python

import tsquant

# Deleting a private name stands for a version of torch that has renamed it.
WITHOUT_A_PRIVATE_NAME = """
import sys, pytest, torch, transformers, tsquant
from torch.utils import _python_dispatch

assert not [name for name in sys.modules if name.startswith("tsquant.model.calibration")]
config = transformers.LlamaConfig(vocab_size=96, hidden_size=64, num_hidden_layers=1)
model = transformers.LlamaForCausalLM(config)
before = list(model.parameters())
for owner, name in (
    (_python_dispatch, "_disable_current_modes"),
    (torch._C, "_AutoDispatchBelowADInplaceOrView"),
):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(owner, name)
        for calibration in ("self", [torch.randint(96, (2, 8))]):
            with pytest.raises(ImportError, match=f"{name}.*Quantize without calibration"):
                tsquant.quantize_(model, calibration=calibration)
        assert all(old is new for old, new in zip(before, model.parameters(), strict=True))
        layer = torch.nn.Linear(64, 64)
        report = tsquant.quantize_(layer, bits=6)
        tsquant.save(layer, "file")
        assert tsquant.load(torch.nn.Linear(64, 64), "file") == report
"""


def examples_of(name):
    found = doctest.DocTestFinder().find(getattr(tsquant, name), name, globs={})
    return [each for each in found if each.examples]


@pytest.mark.parametrize("name", [name for name in tsquant.__all__ if examples_of(name)])
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for example in examples_of(name):
        assert doctest.DocTestRunner(verbose=False).run(example).failed == 0


def test_each_public_function_has_an_example():
    functions = [name for name in tsquant.__all__ if name.islower()]
    assert [name for name in [*functions, "Report"] if not examples_of(name)] == []


@pytest.mark.slow
def test_a_missing_private_name_costs_only_calibration():
    run_python("-c", WITHOUT_A_PRIVATE_NAME)
