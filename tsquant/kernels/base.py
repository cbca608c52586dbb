"""What every kernel provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tsquant.formats import Components, Format
from tsquant.formats.stored import take_rows

# Takes the input and the bias.
Linear = Callable[[Tensor, Tensor | None], Tensor]


class Packed(NamedTuple):
    """One `rows` by `columns` matrix in a kernel's own layout.

    A stack of experts has one more axis in front of each part.
    """

    parts: dict[str, Tensor]
    format: Format
    rows: int
    columns: int

    def expert(self, index: int) -> "Packed":
        return self._replace(parts={name: part[index] for name, part in self.parts.items()})


class Kernel(ABC):
    """Every method but `grouped_linear` works on a single matrix."""

    name: str
    # Changes with the signatures of its ops, so that torch's compile cache serves no stale graph.
    revision = ""

    @abstractmethod
    def supports(self, format: Format, device: torch.device, dtype: torch.dtype) -> bool: ...

    @abstractmethod
    def pack(self, components: Components, format: Format, rows: int, columns: int) -> Packed: ...

    @abstractmethod
    def unpack(self, weight: Packed) -> Components:
        """The components that `pack` was given, bit for bit."""

    def new_part(self, like: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
        """Unwritten memory for a copy or a stack of packed parts."""
        return like.new_empty(shape, device=device)

    def slice_rows(self, weight: Packed, start: int, stop: int) -> Packed:
        """May or may not share memory with `weight`."""
        components = take_rows(self.unpack(weight), weight.format, slice(start, stop))
        return self.pack(components, weight.format, stop - start, weight.columns)

    @abstractmethod
    def linear(self, weight: Packed) -> Linear:
        """Binds a weight, so that each call does as little Python as it can."""

    @abstractmethod
    def grouped_linear(self, input: Tensor, experts: Packed, ends: Tensor) -> Tensor:
        """Expert e takes the rows from `ends[e - 1]` to `ends[e]`. Later rows give zeros."""

    @abstractmethod
    def lookup(self, indices: Tensor, weight: Packed, dtype: torch.dtype) -> Tensor:
        """Decodes only the rows asked for."""

    @abstractmethod
    def dequantize(self, weight: Packed, dtype: torch.dtype) -> Tensor: ...
