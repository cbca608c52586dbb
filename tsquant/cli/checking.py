"""Checks a model's fused kernels against the reference kernel, on the model's own device."""

import torch
import torch.nn.functional as F
from torch import nn

from tsquant.kernels import REFERENCE
from tsquant.tensor import QuantizedTensor

# This exceeds the rounding error of bfloat16. A faulty kernel is off by far more.
_TOLERANCE = 0.02


def _matrices(model: nn.Module) -> list[QuantizedTensor]:
    """Returns one matrix for each format and shape, with its outputs on the first axis."""
    found = {}
    for weight in model.parameters():
        if isinstance(weight, QuantizedTensor):
            spec = weight._spec._replace(transposed=False, stacked=False, is_convolution=False)
            packed = weight._packed.expert(0) if weight._spec.stacked else weight._packed
            found[packed[1:]] = weight._wrap(packed.parts, spec, (spec.rows, spec.columns))
    return list(found.values())


@torch.no_grad()
def check_products(model: nn.Module, row_counts: list[int]) -> float:
    """Returns the largest relative error of a product with random inputs. A large one raises."""
    largest = 0.0
    for weight in _matrices(model):
        reference = REFERENCE.linear(weight._packed._replace(parts=weight._components()))
        for rows in row_counts:
            input = torch.randn(rows, weight.shape[1], dtype=weight.dtype, device=weight.device)
            expected = reference(input.float(), None)
            difference = (F.linear(input, weight) - expected).norm()
            error = float(difference / expected.norm().clamp(min=torch.finfo(weight.dtype).tiny))
            if not error <= _TOLERANCE:
                raise ValueError(
                    f"the {weight.kernel} kernel is off by {error:.1%} for {weight._label} and "
                    f"{rows} rows, on {weight.device}"
                )
            largest = max(largest, error)
    return largest
