"""The types of a compiled graph and its inputs, which can be imported without Inductor."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Measures = tuple[tuple[int, ...], ...]


class Input(NamedTuple):
    example: Tensor
    free_axes: Sequence[int]  # The sizes of these axes may vary from call to call.
    free_strides: Sequence[int] = ()  # These strides may vary. With none, the input is contiguous.


class Graph(NamedTuple):
    # `run` takes a list of the block's tensors in `names`, then the inputs. It empties that list.
    run: Callable[[list[Tensor]], Sequence[Tensor]]
    names: tuple[str, ...]
    accepts: Callable[[Measures], bool]


def measures_of(inputs: Sequence[Tensor], strided: Sequence[Tensor]) -> Measures:
    return (*map(Tensor.size, inputs), *map(Tensor.stride, strided))
