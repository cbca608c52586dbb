"""Writes one checkpoint from another, with only one weight or expert in memory at a time."""

from tsquant.integrations.transformers.streaming.convert import convert_checkpoint
from tsquant.integrations.transformers.streaming.quantize import quantize_checkpoint
from tsquant.integrations.transformers.streaming.reader import warn_of_unused_tensors

__all__ = ["convert_checkpoint", "quantize_checkpoint", "warn_of_unused_tensors"]
