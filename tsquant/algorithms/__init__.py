"""Choosing the codes and scales of one weight."""

from tsquant.algorithms.feedback import quantize_with_data
from tsquant.algorithms.moments import Moments
from tsquant.algorithms.nearest import quantize_nearest, require_scale_type
from tsquant.algorithms.statistics import require_finite
from tsquant.algorithms.trials import (
    Curvature,
    estimate_errors,
    estimate_head_errors,
    mean_over_experts,
)

__all__ = [
    "Curvature",
    "Moments",
    "estimate_errors",
    "estimate_head_errors",
    "mean_over_experts",
    "quantize_nearest",
    "quantize_with_data",
    "require_finite",
    "require_scale_type",
]
