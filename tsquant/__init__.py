"""Quantized PyTorch weights as a tensor subclass, with fused kernels."""

from tsquant.api import (
    dequantize_,
    export,
    from_pretrained,
    load,
    optimize_,
    quantize,
    quantize_,
    save,
    summary,
)
from tsquant.errors import CheckpointError, TsQuantWarning
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.model.report import Report
from tsquant.tensor import QuantizedTensor

__all__ = [
    "CheckpointError",
    "QuantizedTensor",
    "Report",
    "TsQuantConfig",
    "TsQuantWarning",
    "dequantize_",
    "export",
    "from_pretrained",
    "load",
    "optimize_",
    "quantize",
    "quantize_",
    "save",
    "summary",
]
