"""Compares each compiled variant of a kernel with the reference kernel before its first use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tsquant.errors import warn_once
from tsquant.formats.stored import SUPER_COMPONENTS
from tsquant.kernels.base import Packed
from tsquant.kernels.reference import REFERENCE
from tsquant.kernels.triton import plans
from tsquant.kernels.triton.layout import stored
from tsquant.kernels.triton.paths import Path

_SAMPLE_ROWS, _PROBE_TOKENS = 128, 19
# This exceeds the rounding error of bfloat16. A faulty kernel is off by far more.
_TOLERANCE = 0.02
_verdicts: dict[Any, bool] = {}

# A trial returns what the kernel computed, and what it should have computed.
Trial = Callable[..., tuple[Tensor, Tensor]]


def _sample(weight: Packed) -> tuple[Tensor, Packed]:
    """Returns evenly spaced row indices, and those rows on the CPU in the stored layout."""
    count = min(weight.rows, _SAMPLE_ROWS)
    rows = torch.arange(count, device="cpu") * (weight.rows - 1) // max(1, count - 1)
    by_row = {"codes", "scale", "zero_point", *SUPER_COMPONENTS}
    if weight.format.outer_scale == "row":
        by_row.add("outer_scale")
    parts = {n: (p[..., rows, :] if n in by_row else p).cpu() for n, p in weight.parts.items()}
    return rows, stored(weight._replace(parts=parts, rows=count))


def _probe(tokens: int, width: int, like: Tensor) -> Tensor:
    values = torch.randn(tokens, width, generator=torch.Generator().manual_seed(0), device="cpu")
    return (values * width**-0.5).to(like.dtype)


def try_product(
    path: Path, weight: Packed, input: Tensor, bias: Tensor | None, ends: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows, sample = _sample(weight)
    probe = _probe(_PROBE_TOKENS, weight.columns, input)
    if ends is None:
        expected = REFERENCE.linear(sample)(probe.float(), None)
        if bias is not None:
            # Use a random bias of the product's size, as a large bias would hide a wrong product.
            bias = _probe(1, weight.rows, bias)[0] * (weight.rows**0.5 * expected.abs().mean())
            expected, bias = expected + bias[rows], bias.to(input.device)
    else:
        ends = torch.full_like(ends, len(probe) // 2)
        ends[-1] = len(probe)
        expected = REFERENCE.grouped_linear(probe.float(), sample, ends.cpu())
    return plans.linear(path, weight, probe.to(input.device), bias, ends)[:, rows], expected


def try_gradient(path: Path, weight: Packed, gradient: Tensor) -> tuple[Tensor, Tensor]:
    rows, sample = _sample(weight)
    probe = _probe(_PROBE_TOKENS, len(rows), gradient)
    whole = probe.new_zeros(len(probe), weight.rows).index_copy_(1, rows, probe)
    expected = probe.float() @ REFERENCE.dequantize(sample, torch.float32)
    return plans.input_gradient(path, weight, whole.to(gradient.device)), expected


def try_decoding(
    path: Path, weight: Packed, indices: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    rows, sample = _sample(weight)
    if indices is None:
        actual = plans.dequantize(path, weight, None, dtype)[rows]
    else:
        actual = plans.dequantize(path, weight, rows.to(indices), dtype)
    return actual, REFERENCE.dequantize(sample, torch.float32)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    fits = expected.to(actual.dtype).isfinite()
    wanted = expected[fits].double()
    scale = wanted.abs().clamp(min=torch.finfo(actual.dtype).tiny).norm()
    return bool((actual.cpu()[fits].double() - wanted).norm() <= _TOLERANCE * scale)


def _judge(trial: Trial, path: Path, weight: Packed, *arguments: Any) -> tuple[bool, bool]:
    """Returns whether the trial passed, and whether that result applies to other weights too."""
    try:
        actual, expected = trial(path, weight, *arguments)
        if _is_close(actual, expected):
            return True, bool(expected.any())
        kind, fault = "", "differs from the reference"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = str(error).strip().rpartition("\n")[2][:200]
        kind, fault = type(error).__name__, f"failed ({type(error).__name__}: {cause})"
    warn_once(
        ("faulty GPU kernel", kind),
        f"the GPU kernel for {weight.format} ({path}) {fault} on {weight.parts['codes'].device}. "
        "Using the reference kernel wherever that happens, which is slower than float.",
    )
    return False, True


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def is_sound(trial: Trial, path: Path, weight: Packed, *arguments: Any) -> bool:
    """Says whether this variant computes correctly. Only the first call runs the trial."""
    codes = weight.parts["codes"]
    kinds = (each.dtype if isinstance(each, Tensor) else each for each in arguments)
    variant = (trial, path, *weight[1:], codes.shape, codes.device, *kinds)
    if (verdict := _verdicts.get(variant)) is not None:
        return verdict
    this_weight = (variant, codes.data_ptr())  # An all-zero weight proves nothing about others.
    if this_weight in _verdicts:
        return True
    if is_capturing(codes):
        return True  # Graph capture forbids a sync. The warm-up before a capture is checked.
    verdict, is_general = _judge(trial, path, weight, *arguments)
    _verdicts[variant if is_general else this_weight] = verdict
    return verdict
