"""Choosing the codes and scales of one weight."""

from tsquant.algorithms.nearest import quantize_nearest
from tsquant.algorithms.statistics import require_finite

__all__ = ["quantize_nearest", "require_finite"]
