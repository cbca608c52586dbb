"""Saves and loads quantized weights with torch.distributed.checkpoint (DCP), without rounding.

`async_save` first stages a CPU copy of each tensor. To detect a wrapper subclass, its stagers
compare `data_ptr()` with 0. They then ask the subclass for a CPU tensor of the same shape to copy
into. So a weight that has just been compared with 0 answers that request with a quantized tensor.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tsquant.errors import CheckpointError, naming
from tsquant.formats.slicing import Piece, join, regroup
from tsquant.tensor.dispatch import Hook, implements
from tsquant.tensor.quantized import QuantizedTensor
from tsquant.tensor.wrapper import MARK, NULL_CHECKED, make_wrapper, map_instances

# This mark collects the loaded pieces of a weight, which is packed once all have arrived.
_ARRIVED = f"{MARK}arrived"


def _overlap(left: Piece, right: Piece) -> bool:
    sides = zip(left.offsets, left.weight.shape, right.offsets, right.weight.shape, strict=True)
    return all(a < b + b_size and b < a + a_size for a, a_size, b, b_size in sides)


def _receive(weight: QuantizedTensor, offsets: tuple[int, ...], source: Tensor) -> None:
    """Keeps one loaded piece of `weight`, and overwrites the weight once all have arrived."""
    pieces = vars(weight).pop(_ARRIVED, [])
    if not isinstance(source, QuantizedTensor):
        raise ValueError(
            "the checkpoint holds floats for this quantized weight. Load it into the float "
            "model, and quantize that."
        )
    piece = Piece(offsets, source._stored())
    if any(_overlap(piece, earlier) for earlier in pieces):
        pieces = []  # The earlier pieces are from a load that failed.
    pieces.append(piece)
    if sum(math.prod(each.weight.shape) for each in pieces) < weight.numel():
        vars(weight)[_ARRIVED] = pieces
        return
    whole = regroup(join(pieces, weight.shape), weight.format)
    if whole is None or whole.transposed != weight._spec.transposed:
        raise ValueError(
            f"the checkpoint has {source.format} with {source.format.scale_type} scales, but the "
            f"model has {weight.format} with {weight.format.scale_type} scales, or groups along "
            "another axis. Quantize the same float weights with the same options."
        )
    weight._take_parts(weight._from_stored(whole.to(weight.device), weight.dtype))


class _Region(Tensor):
    """A rectangle of a weight, which DCP pickles when it saves and copies into when it loads.

    A checkpoint with another sharding arrives in several pieces, and a plain slice is read-only.
    """

    _weight: QuantizedTensor
    _name: str
    _offsets: tuple[int, ...]

    @classmethod
    def of(
        cls, weight: QuantizedTensor, name: str, offsets: Sequence[int], shape: Sequence[int]
    ) -> Self:
        self = make_wrapper(cls, shape, weight.stride(), weight.dtype, weight.device)
        self._weight, self._name, self._offsets = weight, name, tuple(offsets)
        return self

    def _contents(self) -> Tensor:
        sides = zip(self._offsets, self.shape, strict=True)
        return self._weight.detach()[tuple(slice(at, at + size) for at, size in sides)]

    def _slice(self, dim: int, start: int, end: int) -> Self:
        offsets, shape = list(self._offsets), list(self.shape)
        offsets[dim], shape[dim] = offsets[dim] + start, end - start
        return self.of(self._weight, self._name, offsets, shape)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._contents().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"_Region({self._weight!r}, offsets={self._offsets}, shape={tuple(self.shape)})"

    def data_ptr(self) -> int:
        # Refuse, because safetensors would read from the wrapper's null pointer.
        raise ValueError(
            f"{self._name} is quantized, and this writer takes only plain tensors. Use the default "
            "writer of torch.distributed.checkpoint, or save_pretrained."
        )

    storage = data_ptr

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        region, name = args[0], func.name()
        if name in ("aten::detach", "aten::alias"):
            return cls.of(region._weight, region._name, region._offsets, region.shape)
        if name == "aten::slice.Tensor":
            return region._slice(*args[1:])
        if name == "aten::narrow":  # This op arrives only in inference mode.
            return region._slice(args[1], args[2], args[2] + args[3])
        if name == "aten::copy_" and isinstance(region, cls):
            with naming(region._name, CheckpointError):
                _receive(region._weight, region._offsets, args[1])
            return region
        args, kwargs = map_instances(cls, cls._contents, (args, kwargs or {}))
        return func(*args, **kwargs)


implements(Hook.DCP_SHARD)(_Region.of)


def _is_being_staged(weight: Any, options: dict[str, Any]) -> bool:
    return options == {"device": "cpu"} and vars(weight).pop(NULL_CHECKED, False)


@implements(Tensor.new_empty)
def _new_empty(weight: QuantizedTensor, *size: Any, **options: Any) -> Any:
    """Returns a weight with empty parts, which the default stager then replaces with copies."""
    if size != (weight.shape,) or not _is_being_staged(weight, options):
        return NotImplemented
    parts = {name: part.new_empty(0, device="cpu") for name, part in weight._parts.items()}
    return weight._wrap(parts, weight._spec, weight.shape, weight.stride())


@implements(torch.zeros_like)
def _zeros_like(input: QuantizedTensor, **options: Any) -> Any:
    """Returns a weight of zeros, into which the blocking stager then copies the whole weight."""
    return input._zeros(torch.device("cpu")) if _is_being_staged(input, options) else NotImplemented
