"""What a compiled graph takes. Unlike `compiling`, this does not import the compiler."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Measures = tuple[tuple[int, ...], ...]


class Input(NamedTuple):
    example: Tensor
    free_axes: Sequence[int]
    # With none, it is contiguous.
    free_strides: Sequence[int] = ()


class Graph(NamedTuple):
    # Takes the block's tensors that `names` lists, and then the inputs. It empties the list.
    run: Callable[[list[Tensor]], Sequence[Tensor]]
    names: tuple[str, ...]
    accepts: Callable[[Measures], bool]


def measures_of(inputs: Sequence[Tensor], strided: Sequence[Tensor]) -> Measures:
    return (*map(Tensor.size, inputs), *map(Tensor.stride, strided))
