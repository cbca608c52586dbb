"""Captures the activations that multiply each weight, whichever module does the matmul.

An operand is traced to its weight by its address, so transposes, slices and single experts count.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tsquant.model.calibration.context import Float32Matmuls, NoFastPath, is_plain
from tsquant.model.selection import WeightPlan
from tsquant.weights import Weight

# Maps each matmul op to the positions of its two operands among its arguments.
_OPERANDS = {
    "aten::mm": (0, 1),
    "aten::bmm": (0, 1),
    "aten::addmm": (1, 2),
    "aten::baddbmm": (1, 2),
    "aten::_grouped_mm": (0, 1),
    "transformers::grouped_mm_fallback": (0, 1),
}
_COPIES = ("aten::index.Tensor", "aten::_to_copy", "aten::clone")


class Matmul(NamedTuple):
    weight: Weight
    inputs: dict[int, Tensor]  # Maps each expert, or 0 for a plain matrix, to `[rows, in]`.
    is_whole: bool  # The operand is the entire matrix.


Observer = Callable[[Matmul], None]


class _Region(NamedTuple):
    """The memory that a weight, or a temporary copy of it, occupies."""

    weight: Weight
    values: Tensor  # The shape is `[experts,] out, in`.
    experts: Sequence[int] | None = None  # A copy lists the experts that it contains.

    def holds(self, tensor: Tensor) -> bool:
        values = self.values
        last = sum((n - 1) * step for n, step in zip(values.shape, values.stride(), strict=True))
        is_alike = tensor.device == values.device and tensor.dtype == values.dtype
        return is_alike and 0 <= tensor.data_ptr() - values.data_ptr() <= last * values.itemsize

    def experts_in(self, view: Tensor) -> list[int]:
        """Returns the expert that each matrix of `view` belongs to."""
        count, step = (len(view), view.stride(0)) if view.ndim == 3 else (1, 0)
        if self.values.ndim == 2:
            return [self.experts[0] if self.experts else 0] * count
        first = (view.data_ptr() - self.values.data_ptr()) // view.itemsize
        stride, total = self.values.stride(0), len(self.values)
        indices = [(first + index * step) // stride % total for index in range(count)]
        return [self.experts[index] for index in indices] if self.experts else indices


Regions = Sequence[_Region]


def index_weights(plans: Sequence[WeightPlan], is_backward: bool = False) -> Regions:
    """Returns the memory of each weight that is to be quantized, sorted by address.

    A backward pass multiplies by the transpose, so its "inputs" are the outputs' gradients.
    """
    matrices = {p.weight: p.oriented(p.weight.value.detach()) for p in plans if p.format}
    regions = [_Region(weight, m.mT if is_backward else m) for weight, m in matrices.items()]
    return sorted(regions, key=lambda region: region.values.data_ptr())


class _MatmulObserver(Float32Matmuls):
    def __init__(self, regions: Regions, observer: Observer) -> None:
        super().__init__()
        self._regions, self._observer = regions, observer
        self._copy: _Region | None = None  # The latest cast of a weight, or selection of experts.

    def _find(self, tensor: Any) -> _Region | None:
        if not (is_plain(tensor) and tensor.layout == torch.strided and tensor.ndim in (2, 3)):
            return None
        if self._copy and self._copy.holds(tensor):
            return self._copy
        index = bisect_right(self._regions, tensor.data_ptr(), key=lambda r: r.values.data_ptr())
        return (
            self._regions[index - 1] if index and self._regions[index - 1].holds(tensor) else None
        )

    def _follow_copy(self, name: str, args: Sequence[Any], copy: Tensor) -> None:
        source, region = args[0], self._find(args[0])
        if region is None or copy.ndim != source.ndim or not copy.numel():
            return
        experts = region.experts_in(source)
        if name == "aten::index.Tensor":
            if source.ndim == 2 or len(args[1]) != 1:
                return
            experts = torch.tensor(experts, device="cpu")[args[1][0].cpu()].tolist()
        for oriented, values in ((source, copy), (source.mT, copy.mT)):
            if _ends_in_features(oriented, region):
                self._copy = _Region(region.weight, values, experts)
                return

    def _follow_matmul(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        left, right = _OPERANDS[name]
        for position, other in ((right, left), (left, right)):
            if not (region := self._find(args[position])) or not is_plain(args[other]):
                continue
            matrices, inputs = args[position], args[other]
            matrices, inputs = (matrices.mT, inputs) if position == right else (matrices, inputs.mT)
            if not _ends_in_features(matrices, region) or inputs.shape[-1] != matrices.shape[-1]:
                continue
            experts = region.experts_in(matrices)
            if matrices.ndim == inputs.ndim:
                pieces = inputs.unbind() if inputs.ndim == 3 else (inputs,)
            elif inputs.ndim == 2:
                ends = args[2] if len(args) > 2 else kwargs["offs"]
                pieces = [inputs[a:b] for a, b in pairwise([0, *ends.tolist()])]
            else:
                continue
            is_whole = region.experts is None and region.values.shape == matrices.shape[-2:]
            matmul = Matmul(region.weight, _by_expert(experts, pieces), is_whole)
            self._copy = None
            self._observer(matmul)
            return

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.name()
        if name in _OPERANDS:
            self._follow_matmul(name, args, kwargs or {})
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if name in _COPIES:
            self._follow_copy(name, args, result)
        return result


def _ends_in_features(view: Tensor, region: _Region) -> bool:
    """Tells whether the last axis of `view` is the weight's whole axis of input features."""
    return (view.shape[-1], view.stride(-1)) == (region.values.shape[-1], region.values.stride(-1))


def _by_expert(experts: Sequence[int], pieces: Sequence[Tensor]) -> dict[int, Tensor]:
    grouped: dict[int, list[Tensor]] = {}
    for expert, piece in zip(experts, pieces, strict=True):
        grouped.setdefault(expert, []).append(piece)
    return {e: torch.cat(each) if len(each) > 1 else each[0] for e, each in grouped.items()}


@contextmanager
def observing_matmuls(regions: Regions, observer: Observer) -> Iterator[None]:
    with torch.no_grad(), NoFastPath(), _MatmulObserver(regions, observer):
        yield
