"""Lets a KV cache grow in place, although its code joins old and new tokens with `torch.cat`.

The joined tensor is the front of a larger buffer. If the next call brings that very tensor, its
tokens are written into the spare room. Any other tensor, such as a cropped, reordered or already
extended one, is first copied to a new buffer, so an append never changes a tensor that exists.
A tensor kept from an earlier step does share its memory with the later ones.
"""

import weakref
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor

# Beam search replaces the tensors on every step, so a first buffer gets little spare room.
_FIRST_SPARE, _LEAST_SPARE, _MOST_SPARE = 32, 128, 1024


class Room(NamedTuple):
    """The space behind some tensors of equal shape, which grow together."""

    capacity: int  # The tokens in each buffer.
    spare: int


# The key is the id of the first tensor. Its entry goes when that tensor does.
_rooms: dict[int, tuple[weakref.ref[Tensor], list[Tensor], list[Any], Room]] = {}


def example_capacity(length: int) -> int:
    return length + _FIRST_SPARE


def _places(tensors: list[Tensor]) -> list[Any]:
    """Returns what an assignment to `.data` would change."""
    return [tensors[0].shape, *map(Tensor.data_ptr, tensors), *map(Tensor.stride, tensors)]


def leave_room(tensors: list[Tensor], room: Room) -> None:
    """Notes that the next call may write behind these tensors."""
    key, forget = id(tensors[0]), _rooms.pop
    _rooms[key] = (
        weakref.ref(tensors[0], lambda _: forget(key, None)),
        tensors[1:],
        _places(tensors),
        room,
    )


def _copy_with_room(tensor: Tensor, capacity: int) -> Tensor:
    batch, heads, length, width = tensor.shape
    buffer = tensor.new_empty(batch, heads, capacity, width)
    buffer[:, :, length:] = 0  # Saving the cache would otherwise write uninitialized memory.
    return buffer[:, :, :length].copy_(tensor)


class Tails:
    """Stands for each of some grown tensors. Making their views would take long (see chain.py)."""

    is_cpu = True

    def __init__(self, buffers: list[Tensor], room: Room, shape: tuple[int, ...]) -> None:
        self.buffers, self.room, self.shape, self.dtype = buffers, room, shape, buffers[0].dtype

    def tensors(self) -> list[Tensor]:
        tensors = [each.as_strided(self.shape, each.stride()) for each in self.buffers]
        leave_room(tensors, self.room)
        return tensors


def take_room(tensors: list[Any], tokens: int) -> tuple[list[Tensor], Room]:
    """Returns the tensors, or copies of them, with room for `tokens` that only the caller has."""
    if type(tails := tensors[0]) is Tails:
        if tails.room.spare > tokens:
            return tails.buffers, tails.room
        tensors = tails.tensors()
    _, others, places, room = _rooms.pop(id(tensors[0]), (None, [], [], None))
    length = tensors[0].shape[2] + tokens
    spare = min(max(_FIRST_SPARE, length // 16), _MOST_SPARE)
    if room and places == _places(tensors) and all(map(is_, others, tensors[1:])):
        # One token stays spare, because a view of a whole buffer would have to be contiguous.
        if room.spare > tokens:
            return tensors, room
        spare = min(max(_LEAST_SPARE, length // 4), _MOST_SPARE)
    room = Room(length + spare, tokens + spare)
    return [_copy_with_room(tensor, room.capacity) for tensor in tensors], room
