"""Quantized tensors to stored components and back."""

from tsquant.checkpoint.atomic import write_file
from tsquant.checkpoint.files import Checkpoint, checkpoint_files, open_checkpoint
from tsquant.checkpoint.manifest import METADATA_KEY, Manifest, component_key
from tsquant.checkpoint.state import identity, rebuild, store

__all__ = [
    "METADATA_KEY",
    "Checkpoint",
    "Manifest",
    "checkpoint_files",
    "component_key",
    "identity",
    "open_checkpoint",
    "rebuild",
    "store",
    "write_file",
]
