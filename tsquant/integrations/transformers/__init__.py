"""The Transformers adapter. Importing it registers tsquant's config, quantizer and attention."""

from tsquant.integrations.transformers import attention  # noqa: F401
from tsquant.integrations.transformers.config import TsQuantConfig
from tsquant.integrations.transformers.optimizing import (
    optimize,
    release_weights,
    undo_optimization,
)
from tsquant.integrations.transformers.quantizer import update_quantizers

__all__ = ["TsQuantConfig", "optimize", "release_weights", "undo_optimization", "update_quantizers"]
