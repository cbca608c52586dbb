"""Sends quantized weights to other processes through shared memory, as torch does with floats.

An ordinary pickle holds an unpacked copy of a weight. That copy would not be shared, and it would
be freed, closing its file descriptor, before the other process could open it.
"""

from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import Tensor

from tsquant.tensor.ops.fallback import ReadOnlyCopy
from tsquant.tensor.quantized import QuantizedTensor, Spec


def _reduce(weight: QuantizedTensor) -> tuple[Any, ...]:
    layout = (weight._parts, weight._spec, weight.shape, weight.stride())
    return _rebuild, (*layout, weight.requires_grad, weight._foreign_attributes())


def _rebuild(
    parts: dict[str, Tensor],
    spec: Spec,
    shape: Sequence[int],
    strides: Sequence[int],
    requires_grad: bool,
    attributes: dict[str, Any],
) -> Tensor:
    weight = QuantizedTensor._wrap(parts, spec, shape, strides)
    vars(weight).update(attributes)
    return weight.requires_grad_(requires_grad)


ForkingPickler.register(QuantizedTensor, _reduce)
ForkingPickler.register(ReadOnlyCopy, lambda copy: (ReadOnlyCopy.of, (copy._floats,)))
