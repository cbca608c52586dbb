"""Reads and checks the examples that a model is calibrated on, and warns if they are too few."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from statistics import median_low
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tsquant.errors import warn
from tsquant.weights import Weight

MAX_EXAMPLES = 1024  # An endless iterable must not fill the memory.
# Hashes ignore these low bits of a float32, which vary with a row's position in its batch.
_NOISY_BITS = 8


@dataclass(frozen=True, eq=False)
class Example:
    """The arguments of one call of the model, and their position in the calibration data."""

    number: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: nn.Module) -> Any:
        device = next(model.parameters()).device
        # The tensors are copied, because a model may write to its input.
        args, kwargs = tree_map_only(
            Tensor, lambda tensor: tensor.detach().to(device, copy=True), (self.args, self.kwargs)
        )
        try:
            return model(*args, **kwargs)
        except (NonFiniteError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ValueError(
                f"the model rejects calibration input {self.number}: "
                f"{type(error).__name__}: {error}"
            ) from error

    def without_padding(self, rows: Tensor) -> Tensor:
        """Drops the rows of padding tokens from a matrix, if it has one row for each token."""
        mask = self.kwargs.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.is_floating_point():
            return rows
        if mask.numel() != len(rows) or mask.all():
            return rows
        return rows[mask.flatten().to(rows.device) != 0]

    def require_finite(self, values: Tensor, place: str) -> None:
        if values.numel() and not (values.amin().isfinite() and values.amax().isfinite()):
            raise NonFiniteError(
                f"calibration input {self.number} gives NaN or infinite activations in {place}"
            )


class NonFiniteError(ValueError):
    """The model computed NaN or infinite values during calibration."""


def _example(number: int, item: object) -> Example:
    if isinstance(item, Example):
        return item
    if isinstance(item, Mapping):
        return Example(number, (), dict(item))
    if isinstance(item, tuple | list):
        return Example(number, tuple(item), {})
    if isinstance(item, Tensor):
        return Example(number, (item,), {})
    hint = "; tokenize text first" if isinstance(item, str) else ""
    raise TypeError(
        f"calibration input {number} is a {type(item).__name__}, "
        f"and not a tensor, a tuple or a dict{hint}"
    )


def read_examples(data: object) -> list[Example]:
    if isinstance(data, Tensor | Mapping):
        raise TypeError(
            f"calibration takes an iterable of inputs, but this {type(data).__name__} is a "
            "single one; put it in a list"
        )
    if not isinstance(data, Iterable) or isinstance(data, str | bytes):
        raise ValueError(
            f"calibration={repr(data)[:80]} is not valid; use 'self' or an iterable of model "
            "inputs. Only the command line takes a file"
        )
    examples = [_example(*each) for each in enumerate(islice(data, MAX_EXAMPLES + 1))]
    if not examples:
        raise ValueError("calibration is empty; give at least one input, or 'self'")
    if len(examples) > MAX_EXAMPLES:
        raise ValueError(
            f"calibration has more than {MAX_EXAMPLES} inputs; take a slice, or batch them"
        )
    return examples


def _hash_rows(rows: Tensor) -> list[int]:
    """Hashes each row by joining the bits of two fixed random projections into an int64."""
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(rows.shape[1], 2, generator=generator, device="cpu", dtype=torch.float)
    projections = rows.float() @ directions.to(rows.device)
    return (projections.view(torch.int32) >> _NOISY_BITS).view(torch.int64).flatten().tolist()


class Coverage:
    """Counts the distinct input rows of each weight, with all of its experts taken together.

    A weight needs as many rows as it has input features. The warning comes only if most weights
    have fewer, because a classifier head or a pooler gets just one row for each example.
    """

    def __init__(self) -> None:
        self._rows: dict[Weight, set[int]] = {}
        self._widths: dict[Weight, int] = {}

    def add(self, weight: Weight, rows: Tensor) -> None:
        seen = self._rows.setdefault(weight, set())
        self._widths[weight] = width = rows.shape[1]
        for chunk in rows.split(width):
            if len(seen) < width and len(chunk):
                seen.update(_hash_rows(chunk))

    def warn_if_scarce(self) -> None:
        widths = self._widths
        scarce = [len(seen) for weight, seen in self._rows.items() if len(seen) < widths[weight]]
        if 2 * len(scarce) > len(widths):
            warn(
                f"too little calibration data: {len(scarce)} of {len(widths)} weights saw fewer "
                f"distinct rows (typically {median_low(scarce):,}) than they have input features, "
                f"so much of the gain is lost. Give at least {max(widths.values()):,} "
                "rows (tokens, patches or examples), and preferably several times as many. "
                "Padding and repeats do not count."
            )
