"""Registers tsquant with Transformers as it is imported."""

from tsquant.integrations.transformers.config import TsQuantConfig
from tsquant.integrations.transformers.experts import fusable_stacks
from tsquant.integrations.transformers.optimizing import (
    optimize,
    release_weights,
    undo_optimization,
)
from tsquant.integrations.transformers.quantizer import update_quantizers
from tsquant.model.targets.compressed_tensors import CompressedTensors

CompressedTensors.fusable_stacks = staticmethod(fusable_stacks)

__all__ = ["TsQuantConfig", "optimize", "release_weights", "undo_optimization", "update_quantizers"]
