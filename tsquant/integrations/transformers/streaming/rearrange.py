"""Fuses and splits weights that are already quantized, as the model would their floats.

The model's converter runs on narrow tensors of row numbers. That shows where each row goes,
whatever the converter is, and whether it leaves rows whole.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tsquant.formats import Format, StoredWeight
from tsquant.integrations.transformers.streaming.routes import Route
from tsquant.interop import gather_rows

_WIDTH = 3  # Two columns would survive being cut in half and interleaved.


def _whole_rows(marks: Tensor) -> Tensor | None:
    if marks.ndim not in (2, 3) or marks.shape[-1] != _WIDTH:
        return None
    rows = marks[..., 0] // _WIDTH
    return rows if marks.equal(rows[..., None] * _WIDTH + torch.arange(_WIDTH)) else None


def rearrange(
    model: Any, route: Route, weights: Mapping[str, StoredWeight], beside: Collection[Format]
) -> Iterator[tuple[str, StoredWeight]]:
    """Gives each of the model's weights with its name."""
    refusal = f"{route.name} is made from its stored parts in a way that would round them again"
    if any(len(weight.shape) != 2 for weight in weights.values()):
        raise ValueError(refusal)
    heights = [weight.shape[0] for weight in weights.values()]
    blocks = torch.arange(sum(heights) * _WIDTH).view(-1, _WIDTH).split(heights)
    marked = dict(zip(weights, blocks, strict=True))
    for name, marks in route.run(model, marked.__getitem__).items():
        rows = _whole_rows(marks)
        transposed = rows is None
        if rows is None and (rows := _whole_rows(marks.transpose(-1, -2))) is None:
            raise ValueError(refusal)
        weight = gather_rows(name, list(weights.values()), rows, beside)
        yield name, weight.with_transposed(transposed)
