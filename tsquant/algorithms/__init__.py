"""Quantization algorithms, which choose the codes and scales of one weight."""

# ruff: noqa: F401
from tsquant.algorithms.error_estimates import (
    Curvature,
    estimate_errors,
    estimate_head_errors,
    mean_over_experts,
)
from tsquant.algorithms.gptq import quantize_gptq
from tsquant.algorithms.hessian import Hessian
from tsquant.algorithms.rtn import quantize_rtn, require_scale_type
from tsquant.algorithms.statistics import require_finite
