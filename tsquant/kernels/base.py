"""What every kernel provides."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tsquant.formats import Components, Format
from tsquant.formats.stored import take_rows

# Takes the input and the bias.
Linear = Callable[[Tensor, Tensor | None], Tensor]

_library = torch.library.Library("tsquant", "FRAGMENT")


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


@cache
def _to_text(part_names: tuple[str, ...], format: Format) -> str:
    return json.dumps([part_names, format.to_dict()])


@cache
def _from_text(text: str) -> tuple[list[str], Format]:
    part_names, format = json.loads(text)
    return part_names, Format.from_dict(format)


def describe_weight(weight: Packed) -> tuple[list[Tensor], str, int, int]:
    """In types that an op may take."""
    text = _to_text(tuple(weight.parts), weight.format)
    return list(weight.parts.values()), text, weight.rows, weight.columns


def define_op(
    name: str, arguments: str, compute: Callable[..., Tensor], fake: Callable[..., Tensor]
) -> Any:
    """Defines the op `tsquant::<name>`, which takes `*describe_weight(weight)`, then `arguments`.

    `compute` and `fake` receive the `Packed` weight. `fake` gives a compiler the output's shape.
    """

    def call(function: Any, parts: Any, layout: str, rows: int, columns: int, *rest: Any) -> Tensor:
        names, format = _from_text(layout)
        return function(Packed(dict(zip(names, parts, strict=True)), format, rows, columns), *rest)

    schema = f"{name}(Tensor[] parts, str layout, int rows, int columns, {arguments}) -> Tensor"
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, partial(call, compute), "CompositeExplicitAutograd")
    torch.library.register_fake(f"tsquant::{name}", partial(call, fake), lib=_library)
    return getattr(torch.ops.tsquant, name).default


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

    def input_gradient(self, gradient: Tensor, weight: Packed) -> Tensor:
        """`gradient @ weight`. The float copy lives only for this product."""
        return gradient @ self.dequantize(weight, gradient.dtype)

    @abstractmethod
    def lookup(self, indices: Tensor, weight: Packed, dtype: torch.dtype) -> Tensor:
        """Decodes only the rows asked for."""

    @abstractmethod
    def dequantize(self, weight: Packed, dtype: torch.dtype) -> Tensor: ...
