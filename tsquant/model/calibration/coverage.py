"""Counts the distinct rows that each weight is calibrated on, and warns if they are too few."""

from statistics import median_low

import torch
from torch import Tensor

from tsquant.errors import warn
from tsquant.weights import Weight

# Of a float32. A repeated input may differ in these, since its place in a batch affects rounding.
_NOISY_BITS = 8


def _fingerprints(rows: Tensor) -> list[int]:
    """One number for each row, which is the same for rows that are the same."""
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(rows.shape[1], 2, generator=generator, device="cpu", dtype=torch.float)
    projections = rows.float() @ directions.to(rows.device)
    return (projections.view(torch.int32) >> _NOISY_BITS).view(torch.int64).flatten().tolist()


class Coverage:
    """A weight has too little data if it meets fewer distinct rows than it has inputs.

    The model as a whole has too little if most of its weights do. That passes over a head or a
    pooler, which meets one row for each example. The experts of a weight are counted together.
    """

    def __init__(self) -> None:
        self._rows: dict[Weight, set[int]] = {}
        self._widths: dict[Weight, int] = {}

    def add(self, weight: Weight, rows: Tensor) -> None:
        seen = self._rows.setdefault(weight, set())
        self._widths[weight] = width = rows.shape[1]
        for chunk in rows.split(width):
            if len(seen) < width and len(chunk):
                seen.update(_fingerprints(chunk))

    def warn_if_scarce(self) -> None:
        widths = self._widths
        scarce = [len(seen) for weight, seen in self._rows.items() if len(seen) < widths[weight]]
        if 2 * len(scarce) > len(widths):
            warn(
                f"too little calibration data: {len(scarce)} of {len(widths)} weights saw fewer "
                f"distinct rows than they have inputs, typically {median_low(scarce):,}, so "
                f"much of the possible gain is lost. Give at least {max(widths.values()):,} "
                "rows (tokens, patches or examples), and preferably several times as many. "
                "Padding, repeats and held-out inputs do not count."
            )
