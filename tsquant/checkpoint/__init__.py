"""Writes quantized tensors to safetensors files, and reads and verifies those files."""

# ruff: noqa: F401
from tsquant.checkpoint.atomic import write_file
from tsquant.checkpoint.files import Checkpoint, checkpoint_files, open_checkpoint
from tsquant.checkpoint.hashes import hash_tensors, header_metadata, verify
from tsquant.checkpoint.manifest import Manifest, component_key
from tsquant.checkpoint.state import store
