"""Implements the `Kernel` interface with the native ops. native/kernels.h defines the terms."""

from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.formats import Components, Format, component_specs
from tsquant.formats.codec import level_table, map_columns
from tsquant.formats.stored import SUPER_COMPONENTS
from tsquant.kernels.base import Convolution, Kernel, Linear, Packed
from tsquant.kernels.cpu import library, ops
from tsquant.kernels.cpu.descriptor import PANEL_ROWS, TABLE_LEVELS, describe, stores_energies
from tsquant.kernels.cpu.tuning import Tuning

_COMPONENT_ORDER = ("qdata", "scale", "zero_point", "outer_scale")
COLUMN_PARTS = ("column_scale", "permutation")


def _floats(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _fill_table(levels: Tensor) -> Tensor:
    return levels.repeat(TABLE_LEVELS // len(levels))


def _as_bytes(matrix: Tensor) -> Tensor:
    return matrix.contiguous().view(-1).view(torch.uint8).view(matrix.shape[0], -1)


class CpuKernel(Kernel):
    """The native kernel for one instruction set. All instruction sets share one packed layout.

    The part "panels" stores the codes, scales and zero points, in panels of 16 rows. A weight may
    also have the small parts "levels" (the codebook), "energies" and any of `COLUMN_PARTS`.
    """

    revision = "\n".join(ops.SCHEMAS)
    derived_parts = ("energies",)

    def __init__(self, instruction_set: str, backend: int) -> None:
        self.name = f"cpu-{instruction_set}"
        self._backend = backend

    @property
    def tuning(self) -> Tuning:
        return library.tuning_of(self._backend)

    def _layout(self, weight: Packed) -> tuple[Tensor | None, int, int, int]:
        descriptor = describe(weight.format, self._backend)
        return weight.parts.get("levels"), descriptor, weight.rows, weight.columns

    def _weight_arguments(self, weight: Packed) -> tuple[Tensor | int | None, ...]:
        column_maps = map(weight.parts.get, COLUMN_PARTS)
        return *column_maps, *self._layout(weight), weight.parts.get("energies")

    def _with_panels(self, weight: Packed, panels: Tensor) -> Packed:
        """Returns the weight with these panels, and with column energies measured from them."""
        kept = [name for name in weight.parts if name not in ("panels", "energies")]
        parts = {"panels": panels} | {name: weight.parts[name] for name in kept}
        if stores_energies(weight.format, weight.rows):
            parts["energies"] = ops.energies(panels, *self._layout(weight))
        return weight._replace(parts=parts)

    def supports(self, format: Format, device: torch.device, dtype: torch.dtype) -> bool:
        return device.type == "cpu" and dtype in ops.FLOAT_TYPES

    def pack(self, components: Components, format: Format, rows: int, columns: int) -> Packed:
        absent = components["qdata"].new_empty(rows, 0)
        if format.super_group:  # The native code takes these factors as its outer scales.
            factors = [components[name] for name in SUPER_COMPONENTS if name in components]
            components = components | {"outer_scale": torch.cat(factors, -1)}
        matrices = [
            _as_bytes(components[name].expand(rows, -1)) if name in components else absent
            for name in _COMPONENT_ORDER
        ]
        parts = {
            name: components[name].clone(memory_format=torch.contiguous_format)
            for name in COLUMN_PARTS
            if name in components
        }
        if format.levels:
            parts["levels"] = _fill_table(level_table(format, absent.device))
        weight = Packed(parts, format, rows, columns)
        return self._with_panels(weight, ops.pack(*matrices, *self._layout(weight)))

    def unpack(self, weight: Packed) -> Components:
        unpacked = ops.unpack(weight.parts["panels"], *self._layout(weight))
        matrices = dict(zip(_COMPONENT_ORDER, unpacked, strict=True)) | weight.parts
        specs = component_specs(weight.format, (weight.rows, weight.columns))
        if factors := [name for name in SUPER_COMPONENTS if name in specs]:
            pieces = matrices["outer_scale"].chunk(len(factors), -1)
            matrices |= {n: piece.contiguous() for n, piece in zip(factors, pieces, strict=True)}
        return {
            name: matrices[name].view(spec.dtype)[: spec.shape[0]] for name, spec in specs.items()
        }

    def new_part(self, like: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
        part = super().new_part(like, shape, device)
        library.prefer_huge_pages(part)
        return part

    def slice_rows(self, weight: Packed, start: int, stop: int) -> Packed:
        if start % PANEL_ROWS:
            return super().slice_rows(weight, start, stop)
        panels = weight.parts["panels"][start // PANEL_ROWS : -(-stop // PANEL_ROWS)]
        return self._with_panels(weight._replace(rows=stop - start), panels)

    def linear(self, weight: Packed) -> Linear:
        op, panels, arguments = ops.linear, weight.parts["panels"], self._weight_arguments(weight)
        return lambda input, bias: op(input, panels, bias, *arguments)

    def convolution(
        self,
        input: Tensor,
        weight: Packed,
        bias: Tensor | None,
        settings: Convolution,
        is_channels_last: bool,
    ) -> Tensor:
        if weight.format.permutation:
            return super().convolution(input, weight, bias, settings, is_channels_last)
        axes = [(1, 1, 0, 1)] * 2 + list(zip(*settings[:4], strict=True))
        numbers = *(number for axis in axes[-3:] for number in axis), settings.groups
        arguments = weight.parts["panels"], bias, *self._weight_arguments(weight), *numbers
        return ops.convolution(input, *arguments, is_channels_last, *ops.Epilogue())

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        scale: float,
        is_causal: bool,
        sinks: Tensor | None = None,
        softcap: float = 0.0,
        bits: tuple[int, int] = (0, 0),
        value_width: int = 0,
    ) -> Tensor:
        """Computes grouped-query SDPA, with a result of shape `[batch, tokens, heads, width]`.

        A boolean mask hides keys, and one of the queries' dtype is added to the scores. `sinks`
        has one more score for each head. If keys and values come from `quantize_heads`, pass their
        `bits`, and the width that the values had.
        """
        options = sinks, softcap, *bits, value_width
        return ops.attention(query, key, value, mask, scale, is_causal, self._backend, *options)

    def quantize_heads(self, heads: Tensor, bits: int) -> Tensor:
        """Quantizes keys or values, to the rows that native/compute/quantized_rows.h describes."""
        return ops.quantize_heads(heads, bits, self._backend)

    def replay(self, words: "array[int]", begin: int, end: int, table: "array[int]") -> None:
        """Runs the steps in `words[begin:end]`, which native/replay.h describes."""
        library.replay(self._backend, words.buffer_info()[0], begin, end, table.buffer_info()[0])

    def grouped_linear(self, input: Tensor, experts: Packed, ends: Tensor) -> Tensor:
        panels = experts.parts["panels"]
        return ops.grouped_linear(input, panels, ends.long(), *self._weight_arguments(experts))

    def _decode(self, op: Callable[..., Tensor], weight: Packed, dtype: torch.dtype) -> Tensor:
        # Column scales apply in float32, so that the result is rounded once.
        exact = torch.float32 if weight.format.column_scale else dtype
        values = op(weight.parts["panels"], ops.FLOAT_TYPES.index(exact), *self._layout(weight))
        return map_columns(values.view(-1, weight.columns), weight.parts).to(dtype)

    def lookup(self, indices: Tensor, weight: Packed, dtype: torch.dtype) -> Tensor:
        rows = self._decode(partial(ops.lookup, indices.long()), weight, dtype)
        return rows.view(*indices.shape, weight.columns)

    def dequantize(self, weight: Packed, dtype: torch.dtype) -> Tensor:
        return self._decode(ops.dequantize, weight, dtype)

    def _ascending_layout(self, format: Format, rows: int, columns: int) -> tuple[Any, ...]:
        levels = _fill_table(_floats(format.levels)).sort().values if format.levels else None
        return levels, describe(format, self._backend), rows, columns

    def measure(self, weight: Tensor, format: Format) -> tuple[Tensor, Tensor]:
        """Returns the peaks and sums that `algorithms.statistics` defines, for each panel."""
        peaks, sums = ops.measure(weight, *self._ascending_layout(format, *weight.shape))
        return peaks, sums.unflatten(1, (2, -1))

    def search_scales(
        self, weight: Tensor, format: Format, importance: Tensor, targets: Sequence[float]
    ) -> Tensor:
        """Returns each group's scale, by the symmetric search of `algorithms.scale_search`."""
        layout = self._ascending_layout(format, *weight.shape)
        return ops.search(weight, importance[None], _floats(targets)[None], *layout)

    def encode(self, weight: Tensor, format: Format, scales: Tensor) -> Tensor:
        """Returns the codes of `codec.encode_codes`, for a codebook or for symmetric integers."""
        labels = None
        if format.levels:
            codes = _floats(format.levels).argsort(stable=True).float()
            labels = codes.repeat_interleave(TABLE_LEVELS // len(codes)) - format.midpoint
        return ops.encode(weight, scales, labels, *self._ascending_layout(format, *weight.shape))

    def round_with_feedback(
        self,
        targets: Tensor,
        format: Format,
        shares: Tensor,
        costs: Tensor,
        scales: Tensor,
        zeros: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Runs the loop that `algorithms.error_feedback.round_in_torch` defines."""
        columns, rows = targets.shape
        targets, scales, zeros = (
            F.pad(each.flatten(0, -2), (0, -rows % PANEL_ROWS)) for each in (targets, scales, zeros)
        )
        layout = self._ascending_layout(format, targets.shape[1], columns)
        results = ops.round_with_feedback(targets, shares, costs[None], scales, zeros, *layout)
        return results[0][:, :rows], results[1][:, :rows]
