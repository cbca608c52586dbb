"""From one checkpoint to another, with only one weight or expert in memory at a time."""

from tsquant.integrations.transformers.streaming.convert import convert_checkpoint
from tsquant.integrations.transformers.streaming.quantize import quantize_checkpoint

__all__ = ["convert_checkpoint", "quantize_checkpoint"]
