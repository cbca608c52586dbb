"""Quantizes or converts a checkpoint, reading only one weight or expert at a time."""

from tsquant.integrations.transformers.streaming.convert import (
    convert_checkpoint,
    converted_weights,
    note_expanded_weights,
)
from tsquant.integrations.transformers.streaming.gguf import convert_gguf, quantize_gguf
from tsquant.integrations.transformers.streaming.quantize import (
    calibrate_checkpoint,
    quantize_checkpoint,
)
from tsquant.integrations.transformers.streaming.reader import open_reader, warn_of_unused_tensors

__all__ = [
    "calibrate_checkpoint",
    "convert_checkpoint",
    "convert_gguf",
    "converted_weights",
    "note_expanded_weights",
    "open_reader",
    "quantize_checkpoint",
    "quantize_gguf",
    "warn_of_unused_tensors",
]
