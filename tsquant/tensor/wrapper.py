"""Builds tensors that have a shape and a dtype but no storage of their own."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

Wrapper = TypeVar("Wrapper", bound=Tensor)


def make_wrapper(
    cls: type[Wrapper],
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Wrapper:
    if torch.is_inference_mode_enabled():
        # A view of a normal tensor gets a version counter, which no inference tensor may have.
        with torch.inference_mode(False):
            return make_wrapper(cls, shape, strides, dtype, device)
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
