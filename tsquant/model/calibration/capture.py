"""Captures the activations that multiply each weight, whichever module does the matmul.

An operand is traced to its weight by its address, so transposes, slices and single experts count.
A convolution counts as a matmul with the patches of its input.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tsquant.model.calibration.context import Float32Matmuls, NoFastPath, is_plain
from tsquant.model.selection import WeightPlan
from tsquant.tensor.ops.convolutions import settings_of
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
# Maps the ops of a convolution to the position of the weight among their arguments.
_CONVOLUTIONS = {"aten::convolution": 1, "aten::convolution_backward": 2}
# All patches of a large image would take gigabytes, and neighbours add little. So a call gives at
# most about this many values.
_MOST_PATCH_VALUES = 1 << 23
_COPIES = ("aten::index.Tensor", "aten::_to_copy", "aten::clone")


class Matmul(NamedTuple):
    weight: Weight
    inputs: dict[int, Tensor]  # Maps each expert, or 0 for a plain matrix, to `[rows, in]`.
    is_whole: bool  # The operand is the entire matrix.


Observer = Callable[[Matmul], None]


class _Region(NamedTuple):
    """The memory that a weight, or a temporary copy of it, occupies."""

    weight: Weight
    values: Tensor  # The shape is `[experts,] out, in`, except for a convolution.
    experts: Sequence[int] | None = None  # A copy lists the experts that it contains.
    is_convolution: bool = False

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
    regions = []
    for plan in (each for each in plans if each.format):
        values = plan.weight.value.detach()
        if not plan.is_convolution:
            values = plan.oriented(values).mT if is_backward else plan.oriented(values)
        regions.append(_Region(plan.weight, values, is_convolution=plan.is_convolution))
    return sorted(regions, key=lambda region: region.values.data_ptr())


class _MatmulObserver(Float32Matmuls):
    def __init__(self, regions: Regions, observer: Observer) -> None:
        super().__init__()
        self._regions, self._observer = regions, observer
        self._copy: _Region | None = None  # The latest cast of a weight, or selection of experts.

    def _find(self, tensor: Any, is_convolution: bool = False) -> _Region | None:
        if not (is_plain(tensor) and tensor.layout == torch.strided):
            return None
        if not is_convolution and tensor.ndim not in (2, 3):
            return None
        index = bisect_right(self._regions, tensor.data_ptr(), key=lambda r: r.values.data_ptr())
        regions = filter(None, (self._copy, *self._regions[max(index - 1, 0) : index]))
        found = (each for each in regions if each.holds(tensor))
        return next((each for each in found if each.is_convolution == is_convolution), None)

    def _follow_convolution(self, name: str, args: Sequence[Any]) -> None:
        filters = args[_CONVOLUTIONS[name]]
        region = self._find(filters, is_convolution=True)
        if region is None or filters.shape != region.values.shape or not is_plain(args[0]):
            return
        if name == "aten::convolution_backward":
            rows = _some_rows(args[0].movedim(1, -1), 1)
        elif args[6]:  # The weight serves a transposed convolution here.
            return
        else:
            input, _, _, stride, padding, dilation, _, _, groups = args
            patches = settings_of(filters, stride, padding, dilation, groups).patches(input)
            rows = _some_rows(patches, filters.ndim - 1)
        self._observer(Matmul(region.weight, {0: rows}, is_whole=True))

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
        elif name in _CONVOLUTIONS:
            self._follow_convolution(name, args)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if name in _COPIES:
            self._follow_copy(name, args, result)
        return result


def _some_rows(view: Tensor, row_axes: int) -> Tensor:
    """Returns a matrix of all or some rows of `view`. A row is its last `row_axes` axes."""
    places, width = view.shape[:-row_axes], math.prod(view.shape[-row_axes:])
    # A wide layer needs as many rows as it has columns, whatever they take.
    count = max(_MOST_PATCH_VALUES // width, min(width, 4096))
    if math.prod(places) <= count:
        return view.reshape(-1, width)
    generator = torch.Generator().manual_seed(0)
    chosen = torch.randperm(math.prod(places), generator=generator, device="cpu")[:count]
    return view[torch.unravel_index(chosen.to(view.device), places)].reshape(-1, width)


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
