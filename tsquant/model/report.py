"""Reports the size and format of each parameter of a model or a checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from tsquant.checkpoint import Checkpoint
from tsquant.formats import FORMATS, Format, StoredWeight, stored_nbytes
from tsquant.kernels import choose_kernel, packed_nbytes
from tsquant.model.eligibility import CONVOLUTION, why_left_alone, why_not_by_default
from tsquant.model.tables import collapse_names, format_bytes, render_table
from tsquant.tensor import QuantizedTensor, TrainableWeight
from tsquant.tensor.distributed.dtensor import is_quantized, is_sharded, local_tensor
from tsquant.weights import Weight, find_weights

_META = torch.device("meta")


@dataclass(frozen=True)
class Row:
    """Describes one parameter. A tied weight has one row, with its other names in `aliases`."""

    name: str
    aliases: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    format: Format | None = None
    kernel: str | None = None  # A weight that is still in a file has no kernel.
    reason: str | None = None
    note: str | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, repr=False)
class Report:
    """The size and format of each parameter of a model. It prints as a table.

    Attributes:
        rows: One for each parameter, with its `name`, `aliases`, `shape`, `dtype` and `nbytes`. A
            float parameter has a `reason`. A quantized parameter has a `format`, a `kernel`, and a
            `note` if calibration fell back to data-free rounding, or if it is trainable.
        buffer_nbytes: The size of the buffers in the model's `state_dict`.

    Example:
        >>> import torch, tsquant
        >>> report = tsquant.quantize_(torch.nn.Linear(256, 256))
        >>> [(row.name, row.reason) for row in report.rows]
        [('weight', None), ('bias', 'not a matrix')]
    """

    rows: tuple[Row, ...]
    buffer_nbytes: int = 0

    @property
    def nbytes(self) -> int:
        """The size of all parameters and stored buffers, with tied weights counted once."""
        return sum(row.nbytes for row in self.rows) + self.buffer_nbytes

    @property
    def bits_per_weight(self) -> float:
        """The bits in `nbytes` for each element of the parameters, whether float or quantized."""
        return _bits(self.nbytes, sum(row.numel for row in self.rows))

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as plain data that `json.dumps` accepts."""
        rows = [vars(row) | {"format": row.format and row.format.to_dict()} for row in self.rows]
        return {"nbytes": self.nbytes, "bits_per_weight": self.bits_per_weight, "rows": rows}

    def _lines(self) -> list[list[str]]:
        matrices = [row for row in self.rows if len(row.shape) > 1]
        table = []
        for name, rows in collapse_names(matrices, lambda row: (row.name, _description(row))):
            shape, format, note = _description(rows[0])
            table.append([name, str(len(rows)), shape, format, *_size(rows), note])
        if vectors := [row for row in self.rows if len(row.shape) < 2]:
            dtypes = ", ".join(sorted({row.dtype for row in vectors}))
            count = str(len(vectors))
            table.append(["biases, norms", count, "", dtypes, *_size(vectors), "not matrices"])
        if self.buffer_nbytes:
            table.append(["buffers", "", "", "", "", format_bytes(self.buffer_nbytes), ""])
        return table

    def __repr__(self) -> str:
        columns = ("Weight", ">Count", "Shape", "Format", ">Bits", ">Size", "Note")
        quantized = [row for row in self.rows if row.format]
        kernels = sorted({row.kernel for row in quantized if row.kernel})
        return (
            f"{render_table(columns, self._lines())}\n"
            f"{format_bytes(self.nbytes)} at {self.bits_per_weight:.2f} bits per weight; "
            f"{len(quantized)} of {len(self.rows)} parameters quantized"
            + (f"; kernel {', '.join(kernels)}" if kernels else "")
            + self._advice()
        )

    def _advice(self) -> str:
        saved = sum(
            row.nbytes - packed_nbytes(FORMATS["int8"], (row.shape[0], math.prod(row.shape[1:])))
            for row in self.rows
            if row.reason == CONVOLUTION and row.numel
        )
        return f'\nconvolutions="int8" would save {format_bytes(saved)}' if saved > 0 else ""


def _bits(nbytes: int, numel: int) -> float:
    return 8 * nbytes / numel if numel else 0.0


def _size(rows: list[Row]) -> tuple[str, str]:
    nbytes = sum(row.nbytes for row in rows)
    return f"{_bits(nbytes, sum(row.numel for row in rows)):.2f}", format_bytes(nbytes)


def _description(row: Row) -> tuple[str, str, str]:
    notes = [row.reason, row.note, row.aliases and f"tied to {', '.join(row.aliases)}"]
    note = "; ".join(text for text in notes if text)
    return "x".join(map(str, row.shape)), str(row.format or row.dtype), note


def _dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def why_float(weight: Weight) -> str | None:
    if is_quantized(weight.value):
        return None
    return (
        weight.noted_reason
        or (is_sharded(weight.value) and weight.value.ndim > 1 and why_not_by_default(weight))
        or why_left_alone(weight)
        or "not quantized"
    )


def _trainable_row(
    common: tuple[str, tuple[str, ...], tuple[int, ...], str],
    value: TrainableWeight,
    reason: str | None,
) -> Row:
    """Gives the size that the weight will have once it is saved, which leaves out the master."""
    note = "; ".join(filter(None, ["trainable", reason]))
    flags = value._spec.transposed, value._spec.is_convolution
    stored = StoredWeight.zeros(value.format, value.shape, _META, *flags)
    kernel = choose_kernel(value.format, value.device, value.dtype)
    nbytes = QuantizedTensor._from_stored(stored, value.dtype, kernel).nbytes
    return Row(*common, nbytes, value.format, kernel.name, note=note)


def _row(weight: Weight) -> Row:
    value = local_tensor(weight.value)
    aliases = tuple(place.name for place in weight.places[1:])
    common = (weight.name, aliases, tuple(value.shape), _dtype_name(value.dtype))
    if isinstance(value, QuantizedTensor):
        return Row(*common, value.nbytes, value.format, value.kernel, note=weight.noted_reason)
    if isinstance(value, TrainableWeight):
        return _trainable_row(common, value, weight.noted_reason)
    return Row(*common, value.numel() * value.element_size(), reason=why_float(weight))


def report_on_model(model: nn.Module, pending_ties: Mapping[str, str] | None = None) -> Report:
    rows = tuple(map(_row, find_weights(model, pending_ties)))
    stored = model.state_dict(keep_vars=True)
    return Report(rows, sum(b.nbytes for name, b in model.named_buffers() if name in stored))


def report_on_checkpoint(checkpoint: Checkpoint) -> Report:
    """Reports on a checkpoint. Sizes are those in the file, without a kernel's padding."""
    rows, buffer_nbytes = [], 0
    for name, stored in checkpoint.manifest.quantized.items():
        common = (name, stored.aliases, stored.outer_shape, _dtype_name(stored.dtype))
        rows.append(Row(*common, stored_nbytes(stored.format, stored.shape), stored.format))
    for name, record in checkpoint.manifest.plain.items():
        tensor = checkpoint.tensors[name]
        if record.kind == "parameter":
            common = (name, record.aliases, tuple(tensor.shape), _dtype_name(tensor.dtype))
            rows.append(Row(*common, tensor.nbytes, reason=record.reason or "not a matrix"))
        elif record.kind == "buffer":
            buffer_nbytes += tensor.nbytes
    return Report(tuple(rows), buffer_nbytes)


def joined_reports(reports: Mapping[str, Report]) -> Report:
    """Returns one report on several models, whose names come before those of their parameters."""

    def named(model: str, row: Row) -> Row:
        name, *aliases = (f"{model}.{each}" if model else each for each in (row.name, *row.aliases))
        return replace(row, name=name, aliases=tuple(aliases))

    rows = (named(model, row) for model, report in reports.items() for row in report.rows)
    return Report(tuple(rows), sum(report.buffer_nbytes for report in reports.values()))
