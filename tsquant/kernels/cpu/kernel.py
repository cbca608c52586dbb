"""The native ops behind the `Kernel` interface."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from tsquant.formats import Components, Format, component_specs
from tsquant.formats.codec import level_table
from tsquant.kernels.base import Kernel, Linear, Packed
from tsquant.kernels.cpu import ops
from tsquant.kernels.cpu.descriptor import PANEL_ROWS, describe
from tsquant.kernels.cpu.library import prefer_huge_pages

_COMPONENT_ORDER = ("qdata", "scale", "zero_point", "outer_scale")
_descriptor = cache(describe)


def _float_row(values: Sequence[float]) -> Tensor:
    return torch.tensor([values], dtype=torch.float32, device="cpu")


def _as_bytes(matrix: Tensor) -> Tensor:
    return matrix.contiguous().view(-1).view(torch.uint8).view(matrix.shape[0], -1)


class CpuKernel(Kernel):
    """One instruction set. All share a layout, which is a single tensor of panels."""

    def __init__(self, instruction_set: str, backend: int) -> None:
        self.name = f"cpu-{instruction_set}"
        self._backend = backend

    def _layout(self, weight: Packed) -> tuple[int, int, int]:
        return _descriptor(weight.format, self._backend), weight.rows, weight.columns

    def supports(self, format: Format, device: torch.device, dtype: torch.dtype) -> bool:
        is_plain = not (format.column_scale or format.permutation)
        return device.type == "cpu" and dtype in ops.FLOAT_TYPES and is_plain

    def pack(self, components: Components, format: Format, rows: int, columns: int) -> Packed:
        absent = components["qdata"].new_empty(rows, 0)
        matrices = [
            _as_bytes(components[name].expand(rows, -1)) if name in components else absent
            for name in _COMPONENT_ORDER
        ]
        levels = level_table(format, absent.device)[None]
        panels = ops.pack(*matrices, levels, _descriptor(format, self._backend), rows, columns)
        return Packed({"panels": panels}, format, rows, columns)

    def unpack(self, weight: Packed) -> Components:
        unpacked = ops.unpack(weight.parts["panels"], *self._layout(weight))
        matrices = dict(zip(_COMPONENT_ORDER, unpacked, strict=True))
        specs = component_specs(weight.format, (weight.rows, weight.columns))
        return {
            name: matrices[name].view(spec.dtype)[: spec.shape[0]] for name, spec in specs.items()
        }

    def new_part(self, like: Tensor, shape: Sequence[int], device: torch.device) -> Tensor:
        part = super().new_part(like, shape, device)
        prefer_huge_pages(part)
        return part

    def slice_rows(self, weight: Packed, start: int, stop: int) -> Packed:
        if start % PANEL_ROWS:
            return super().slice_rows(weight, start, stop)
        panels = weight.parts["panels"][start // PANEL_ROWS : -(-stop // PANEL_ROWS)]
        return weight._replace(parts={"panels": panels}, rows=stop - start)

    def linear(self, weight: Packed) -> Linear:
        op, panels = ops.linear, weight.parts["panels"]
        descriptor, rows, columns = self._layout(weight)
        return lambda input, bias: op(input, panels, bias, descriptor, rows, columns)

    def grouped_linear(self, input: Tensor, experts: Packed, ends: Tensor) -> Tensor:
        return ops.grouped_linear(
            input, experts.parts["panels"], ends.long(), *self._layout(experts)
        )

    def lookup(self, indices: Tensor, weight: Packed, dtype: torch.dtype) -> Tensor:
        float_type = ops.FLOAT_TYPES.index(dtype)
        return ops.lookup(indices.long(), weight.parts["panels"], float_type, *self._layout(weight))

    def dequantize(self, weight: Packed, dtype: torch.dtype) -> Tensor:
        float_type = ops.FLOAT_TYPES.index(dtype)
        return ops.dequantize(weight.parts["panels"], float_type, *self._layout(weight))

    def search_scales(
        self, weight: Tensor, format: Format, importance: Tensor, targets: Sequence[float]
    ) -> Tensor:
        """A fused form of the symmetric search in `tsquant.algorithms.search`."""
        levels = _float_row(sorted(format.levels or ()))
        descriptor = _descriptor(format, self._backend)
        return ops.search(
            weight, importance[None], levels, _float_row(targets), descriptor, *weight.shape
        )
