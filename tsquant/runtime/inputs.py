"""The types of a compiled graph and its inputs. They are apart so as not to import Inductor."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Measures = tuple[tuple[int, ...], ...]


class Input(NamedTuple):
    example: Tensor
    free_axes: Sequence[int]  # The sizes of these axes may vary from call to call.
    free_strides: Sequence[int] = ()  # These strides may vary. With none, the input is contiguous.


class Graph(NamedTuple):
    # `run` takes the block's tensors that `names` lists, and then the inputs. It empties the list.
    run: Callable[[list[Tensor]], Sequence[Tensor]]
    names: tuple[str, ...]
    accepts: Callable[[Measures], bool]


def measures_of(inputs: Sequence[Tensor], strided: Sequence[Tensor]) -> Measures:
    return (*map(Tensor.size, inputs), *map(Tensor.stride, strided))
