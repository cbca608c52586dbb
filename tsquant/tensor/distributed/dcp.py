"""What torch.distributed.checkpoint saves a weight from, and loads it through."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from tsquant.errors import CheckpointError, naming
from tsquant.formats.slicing import Piece, join, regroup
from tsquant.tensor.wrapper import make_wrapper

if TYPE_CHECKING:
    from tsquant.tensor.quantized import QuantizedTensor

# For each weight, the pieces that have arrived. It is packed once, when all are there.
_arrived: Any = WeakIdKeyDictionary()


def _overlap(left: Piece, right: Piece) -> bool:
    sides = zip(left.offsets, left.weight.shape, right.offsets, right.weight.shape, strict=True)
    return all(a < b + b_size and b < a + a_size for a, a_size, b, b_size in sides)


def _receive(weight: "QuantizedTensor", offsets: tuple[int, ...], source: Tensor) -> None:
    pieces = _arrived.pop(weight, [])
    if not isinstance(source, type(weight)):
        raise ValueError(
            "the checkpoint holds floats for this quantized weight. Load it into the float "
            "model, and quantize that."
        )
    piece = Piece(offsets, source._stored())
    if any(_overlap(piece, earlier) for earlier in pieces):
        pieces = []  # They are from a load that failed.
    pieces.append(piece)
    if sum(math.prod(each.weight.shape) for each in pieces) < weight.numel():
        _arrived[weight] = pieces
        return
    whole = regroup(join(pieces, weight.shape), weight.format)
    if whole is None or whole.transposed != weight._spec.transposed:
        raise ValueError(
            f"the checkpoint has {source.format} with {source.format.scale_type} scales, but the "
            f"model has {weight.format} with {weight.format.scale_type} scales, or groups along "
            "another axis. Quantize the same float weights with the same options."
        )
    weight._take_parts(weight._from_stored(whole.to(weight.device), weight.dtype))


class Window(Tensor):
    """A rectangle of a weight. It pickles as quantized, and takes a quantized piece exactly.

    A checkpoint that was sharded otherwise arrives in several pieces, which slices cannot take.
    """

    _weight: "QuantizedTensor"
    _name: str
    _offsets: tuple[int, ...]

    @classmethod
    def of(
        cls, weight: "QuantizedTensor", name: str, offsets: Sequence[int], shape: Sequence[int]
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
        return f"Window({self._weight!r}, offsets={self._offsets}, shape={tuple(self.shape)})"

    def data_ptr(self) -> int:
        # safetensors would read from the wrapper's null pointer.
        raise ValueError(
            f"{self._name} is quantized, and this writer takes only plain tensors. Use the default "
            "writer of torch.distributed.checkpoint, or save_pretrained."
        )

    storage = data_ptr
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        window, name = args[0], func.name()
        if name in ("aten::detach", "aten::alias"):
            return cls.of(window._weight, window._name, window._offsets, window.shape)
        if name == "aten::slice.Tensor":
            return window._slice(*args[1:])
        if name == "aten::narrow":  # Arrives whole in inference mode.
            return window._slice(args[1], args[2], args[2] + args[3])
        if name == "aten::copy_" and isinstance(window, cls):
            with naming(window._name, CheckpointError):
                _receive(window._weight, window._offsets, args[1])
            return window
        args, kwargs = tree_map_only(cls, cls._contents, (args, kwargs or {}))
        return func(*args, **kwargs)
