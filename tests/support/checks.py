"""Assertions that many tests share."""

import copy
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import torch

import tsquant
from tsquant.kernels.cpu import take_last_product
from tsquant.kernels.triton import take_last_path

# What a native op raises for bad arguments. torch 2.16 turns the first into the second.
REFUSALS = (ValueError, RuntimeError)


def relative_error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm()).item()


def assert_near(actual, expected, tolerance=0.02):
    assert relative_error(actual, expected) <= tolerance


def assert_same_weight(actual, expected):
    assert isinstance(actual, tsquant.QuantizedTensor)
    assert (actual.format, actual.shape) == (expected.format, expected.shape)
    torch.testing.assert_close(actual._components(), expected._components(), rtol=0, atol=0)


def assert_ran_on(kernel):
    product, other = take_last_product(), "triton" if take_last_path() else "reference"
    assert kernel == (f"cpu-{product.split()[0]}" if product else other)


@contextmanager
def runs_natively():
    """Fails unless a native product runs on this thread. Any fallback warns, which fails too."""
    take_last_product()
    yield
    assert take_last_product() is not None


def float_twin(model):
    twin = copy.deepcopy(model)
    tsquant.dequantize_(twin)
    return twin


def quantized_names(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return {name for name, value in parameters if isinstance(value, tsquant.QuantizedTensor)}


def run_python(*arguments, succeeds=True, cwd=None, **options):
    """Runs outside the checkout, which would shadow the installed package."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(
            command, cwd=cwd or folder, capture_output=True, text=True, **options
        )
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result


def assert_same_weights(model, other):
    assert quantized_names(model) == quantized_names(other) != set()
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        if isinstance(ours, tsquant.QuantizedTensor):
            assert_same_weight(ours, theirs)
