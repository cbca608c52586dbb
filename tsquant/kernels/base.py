"""The `Kernel` interface: a backend packs weights in its own layout and computes with them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.formats import Components, Format
from tsquant.formats.stored import rows_as_filters, take_rows

# A linear layer with its weight bound. It takes the input and the bias.
Linear = Callable[[Tensor, Tensor | None], Tensor]

_library = torch.library.Library("tsquant", "FRAGMENT")


class Packed(NamedTuple):
    """A matrix in a kernel's own layout. A stack of experts adds a first axis to each part."""

    parts: dict[str, Tensor]
    format: Format
    rows: int
    columns: int

    def expert(self, index: int) -> "Packed":
        return self._replace(parts={name: part[index] for name, part in self.parts.items()})


class Convolution(NamedTuple):
    """The settings of a convolution. All but `groups` have an entry for each axis of its window."""

    window: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def run(self, input: Tensor, filters: Tensor, bias: Tensor | None) -> Tensor:
        """Convolves with a float weight."""
        settings = self.stride, self.padding, self.dilation, False, [0] * len(self.window)
        return torch.ops.aten.convolution.default(input, filters, bias, *settings, self.groups)

    def patches(self, input: Tensor) -> Tensor:
        """Returns a view of the padded input as `[images, *pixels, groups, *window, channels]`."""
        rank = len(self.window)
        view = F.pad(input, [side for each in reversed(self.padding) for side in (each, each)])
        settings = zip(self.window, self.stride, self.dilation, strict=True)
        for axis, (taps, stride, dilation) in enumerate(settings, 2):
            view = view.unfold(axis, (taps - 1) * dilation + 1, stride)[..., ::dilation]
        return view.unflatten(1, (self.groups, -1)).movedim((1, 2), (rank + 1, -1))


@cache
def _to_text(part_names: tuple[str, ...], format: Format) -> str:
    return json.dumps([part_names, format.to_dict()])


@cache
def _from_text(text: str) -> tuple[list[str], Format]:
    part_names, format = json.loads(text)
    return part_names, Format.from_dict(format)


def describe_weight(weight: Packed) -> tuple[list[Tensor], str, int, int]:
    """Flattens a weight into the argument types that a `torch.library` op can take."""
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
    """A compute backend. Every method but `grouped_linear` works on a single matrix."""

    name: str
    # `revision` must change with the ops' signatures, or torch's compile cache serves stale graphs.
    revision = ""
    # Small parts that `pack` computes from the others. Sizes and budgets do not count them.
    derived_parts: tuple[str, ...] = ()

    @abstractmethod
    def supports(self, format: Format, device: torch.device, dtype: torch.dtype) -> bool: ...

    @abstractmethod
    def pack(self, components: Components, format: Format, rows: int, columns: int) -> Packed: ...

    @abstractmethod
    def unpack(self, weight: Packed) -> Components:
        """Returns the components that `pack` was given, bit for bit."""

    def new_part(self, like: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
        """Allocates uninitialized memory for a copy or a stack of packed parts."""
        return like.new_empty(shape, device=device)

    def slice_rows(self, weight: Packed, start: int, stop: int) -> Packed:
        """Returns a range of rows, which may share memory with `weight`."""
        components = take_rows(self.unpack(weight), weight.format, slice(start, stop))
        return self.pack(components, weight.format, stop - start, weight.columns)

    @abstractmethod
    def linear(self, weight: Packed) -> Linear:
        """Returns `F.linear` with the weight bound, so that each call runs little Python."""

    def eager_linear(self, weight: Packed) -> Linear:
        """Like `linear`, for a result that is kept for many eager calls. It may bypass the op.

        The caller checks that the input is a plain tensor of the weight's dtype and device, and
        that nothing differentiates or traces the call.
        """
        return self.linear(weight)

    @abstractmethod
    def grouped_linear(self, input: Tensor, experts: Packed, ends: Tensor) -> Tensor:
        """Runs a grouped GEMM: expert e takes rows `ends[e - 1]:ends[e]`. Later rows give zeros."""

    def convolution(
        self,
        input: Tensor,
        weight: Packed,
        bias: Tensor | None,
        settings: Convolution,
        is_channels_last: bool,
    ) -> Tensor:
        """Convolves the input, with each row of the weight as one filter.

        `is_channels_last` names the memory format that the result should have. A kernel may ignore
        it, and the caller then converts the result.
        """
        rank, groups = len(settings.window), settings.groups
        if weight.format.activations not in ("int8", "fp8"):
            shape = (weight.rows, input.shape[1] // groups, *settings.window)
            filters = rows_as_filters(self.dequantize(weight, input.dtype), shape)
            return settings.run(input, filters, bias)
        # These modes round each patch by itself, which only a product with the patches can do.
        patches, linear = settings.patches(input).flatten(-rank - 1), self.linear(weight)
        pieces = [
            linear(patches[..., group, :], bias).unflatten(-1, (groups, -1))[..., group, :]
            for group in range(groups)
        ]
        return torch.cat(pieces, -1).movedim(-1, 1)

    def input_gradient(self, gradient: Tensor, weight: Packed) -> Tensor:
        """Returns `gradient @ weight`, without keeping a float copy of the weight."""
        return gradient @ self.dequantize(weight, gradient.dtype)

    @abstractmethod
    def lookup(self, indices: Tensor, weight: Packed, dtype: torch.dtype) -> Tensor:
        """Returns `F.embedding(indices, weight)`, and dequantizes only those rows."""

    @abstractmethod
    def dequantize(self, weight: Packed, dtype: torch.dtype) -> Tensor: ...
