"""Finds the tensors of a GGUF file that hold each parameter, from the gguf package's tables."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import gguf

from tsquant.interop.gguf.architectures import Architecture
from tsquant.interop.gguf.storage import Storage

EMBEDDINGS, OUTPUT = "token_embd.weight", "output.weight"
# llama.cpp's converter may stack the rows of several tensors of a block in one.
_STACKS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_ARCHITECTURES = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}


class Placement(NamedTuple):
    """One parameter, and the tensors that hold its rows in equal shares."""

    parameter: str
    shape: tuple[int, ...]
    storage: Storage
    names: tuple[str, ...]

    @property
    def is_vector(self) -> bool:
        """Whether it has one number for each row, as a norm or a bias does."""
        return len(self.shape) == 1 or self.parameter.endswith("bias")

    @property
    def is_float32(self) -> bool:
        return self.is_vector or self.storage.needs_float32

    @property
    def matrix_shape(self) -> tuple[int, ...]:
        """The parameter's shape as `[experts,] rows, columns`. A vector has one column."""
        shape = self.shape
        if self.is_vector:
            return (*shape, 1)
        if "conv" in self.parameter and len(shape) == 3:
            return shape[0], shape[2]
        return (*shape[:-2], shape[-1], shape[-2]) if self.storage.transposed else shape

    @property
    def share(self) -> int:
        """The number of rows in each of the tensors."""
        return self.matrix_shape[-2] // len(self.names)

    def tensor_shape(self, rows: int) -> tuple[int, ...]:
        """Returns the shape of a tensor that has `rows` rows like the parameter's."""
        *experts, _, columns = self.matrix_shape
        return (*experts, rows) if self.is_vector else (*experts, rows, columns)


def place_parameters(
    architecture: Architecture, shapes: Mapping[str, tuple[int, ...]]
) -> list[Placement]:
    layers = architecture.config.num_hidden_layers
    table = gguf.get_tensor_name_map(_ARCHITECTURES[architecture.name], layers)

    def names(parameter: str, storage: Storage) -> tuple[str, ...]:
        if storage.names:
            layer = re.search(r"\.\d+\.", parameter)
            return tuple(f"blk{layer[0]}{name}" if layer else name for name in storage.names)
        if parameter == "lm_head.weight":
            return (OUTPUT,)
        stem = parameter.removesuffix(".weight").removesuffix(".bias")
        return (f"{table[stem]}.{'bias' if parameter.endswith('.bias') else 'weight'}",)

    storages = {name: architecture.storage(name) for name in shapes}
    return [Placement(n, shapes[n], storage, names(n, storage)) for n, storage in storages.items()]


def parts_of(name: str) -> list[str]:
    """Returns the tensors whose rows a tensor of this name would stack, if there are any."""
    match = re.fullmatch(r"(blk\.\d+)\.(\w+)\.(\w+)", name)
    return [f"{match[1]}.{part}.{match[3]}" for part in _STACKS.get(match[2], ())] if match else []
