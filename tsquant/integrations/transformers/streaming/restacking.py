"""Stacks FP8 experts again where Transformers has saved them apart from their scales.

`save_pretrained` cuts a stack of experts into one layer each, but leaves the stack's scales whole
if it quantized the model itself. A reader needs codes and scales that belong together.
"""

from collections.abc import Iterator

from torch import Tensor

from tsquant.checkpoint.lazy import LazyTensors
from tsquant.integrations.transformers.streaming.reader import KeyGroup, Reader

_SCALE_SUFFIX = "_scale_inv"


class _Restacked(LazyTensors):
    """The tensors of `reader`, in which each of `stacks` replaces the keys of its group."""

    def __init__(self, reader: Reader, stacks: dict[str, KeyGroup]) -> None:
        super().__init__()
        self._reader, self._stored, self._stacks = reader, reader.tensors, stacks
        replaced = {key for group in stacks.values() for key in group.keys}
        self._keys = dict.fromkeys([*(k for k in self._stored if k not in replaced), *stacks])

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def type_name(self, key: str) -> str:
        return self._stored.type_name(min(self._stacks[key].keys) if key in self._stacks else key)

    def shape(self, key: str) -> tuple[int, ...]:
        if group := self._stacks.get(key):
            return tuple(self._reader.state[group.name].shape)
        return self._stored.shape(key)

    def read(self, key: str) -> Tensor:
        if group := self._stacks.get(key):
            return group.convert(self._reader.model, self._stored.read)[group.name]
        return self._stored.read(key)


def restack_experts(reader: Reader) -> None:
    """Makes `reader.tensors` show one stack of codes beside each stack of scales."""
    tensors = reader.tensors
    bases = (key.removesuffix(_SCALE_SUFFIX) for key in tensors if key.endswith(_SCALE_SUFFIX))
    lone = {reader.rename(base): base for base in bases if base not in tensors}
    if lone:
        groups, _ = reader.match_keys(key for key in tensors if key.endswith(".weight"))
        stacks = {base: groups[name] for name, base in lone.items() if name in groups}
        reader.tensors = _Restacked(reader, stacks)
