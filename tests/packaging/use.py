"""Runs an installed tsquant, and prints its kernel. The argument is "native" or "reference"."""

import sys
from unittest import TestCase

import torch

import tsquant
from tsquant.kernels.cpu import take_last_product
from tsquant.runtime.scope import tallying

assert "site-packages" in tsquant.__file__
torch.set_grad_enabled(False)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).eval()
input = torch.randn(3, 64)
expected = model(input)
tsquant.quantize_(model)
assert torch.allclose(model(input), expected, atol=0.05)
kernel = model[0].weight.kernel

if sys.argv[1] == "reference":
    assert kernel == "reference"
else:
    assert kernel not in ("reference", "cpu-portable"), kernel
    assert take_last_product().startswith(kernel.removeprefix("cpu-"))
    tsquant.optimize_(model)
    with tallying() as tally:
        assert torch.allclose(model(input), expected, atol=0.05)
    assert tally.replays == 1
    assert not tally.torch_ops
    # An exception has to cross from the library's C++ into torch's.
    with TestCase().assertRaisesRegex((IndexError, RuntimeError), "index 64"):  # noqa: PT027
        torch.nn.functional.embedding(torch.tensor([64]), model[0].weight)
print(f"{kernel} under torch {torch.__version__}")
