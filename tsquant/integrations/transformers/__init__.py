"""Registers tsquant with Transformers as it is imported."""

from tsquant.integrations.transformers.config import TsQuantConfig
from tsquant.integrations.transformers.optimizing import (
    optimize,
    release_weights,
    undo_optimization,
)
from tsquant.integrations.transformers.quantizer import update_quantizers

__all__ = ["TsQuantConfig", "optimize", "release_weights", "undo_optimization", "update_quantizers"]
