"""Edits a checkpoint file behind tsquant's back."""

import json
from contextlib import contextmanager

from safetensors import safe_open
from safetensors.torch import save_file


def read_raw(path):
    with safe_open(path, "pt") as file:
        tensors = {key: file.get_tensor(key).clone() for key in file.offset_keys()}
        return tensors, json.loads(file.metadata()["tsquant"])


def write_raw(path, tensors, manifest):
    text = manifest if isinstance(manifest, str) else json.dumps(manifest)
    path.unlink(missing_ok=True)  # An earlier load may still have it mapped.
    save_file(tensors, path, {"format": "pt", "tsquant": text})


@contextmanager
def editing(path):
    tensors, manifest = read_raw(path)
    yield tensors, manifest
    write_raw(path, tensors, manifest)


def flip_bit(path, key):
    """Changes the last byte of a tensor's data, and nothing in the header."""
    data = bytearray(path.read_bytes())
    length = int.from_bytes(data[:8], "little")
    _, end = json.loads(data[8 : 8 + length])[key]["data_offsets"]
    data[8 + length + end - 1] ^= 1
    path.write_bytes(data)
