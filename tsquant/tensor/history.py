"""Rounds the floats that are written to a weight, and restores it when a change is taken away.

Merging an adapter adds a delta, and unmerging subtracts it. If both results were simply rounded,
the weight would keep two more rounding errors. So a weight that is written to keeps its original
codes, and a sketch of each change. Once the changes sum to nothing, the original comes back.

A change is measured as the floats written minus the floats that they replace, so it does not
matter which ops computed them.
"""

import weakref
import zlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from tsquant.algorithms.rewriting import has_reusable_scales, requantize
from tsquant.formats import StoredWeight
from tsquant.formats.stored import filters_as_rows
from tsquant.tensor.quantized import FLOAT_DTYPES, QuantizedTensor

_DIRECTIONS = 4
_ROWS_AT_ONCE = 1024
_MOST_CHANGES = 16  # Beyond this number the oldest are summed, and can be taken away only together.
_SMALLEST_EPSILON = 1e-5  # This covers the errors of the sketch's own float32 sums.


class Change(NamedTuple):
    """A sketch of a change to a weight. The sketch of a sum is the sum of the sketches."""

    # These are each row's products with fixed random directions, and have about that row's norm.
    sketch: Tensor
    # For each row, this is the squared error that the weight's dtype can have added to the change.
    noise: Tensor

    @property
    def size(self) -> float:
        return vector_norm(self.sketch).item()

    @property
    def is_nothing(self) -> bool:
        """Tells whether the change is mere noise, as a whole and, more loosely, in each row."""
        squares, noise = self.sketch.square().sum(-1), self.noise.sum()
        is_small = noise.isfinite() and squares.sum() <= noise
        return bool(is_small and (squares <= 16 * self.noise).all())


class History(NamedTuple):
    original: StoredWeight  # It is kept on the CPU.
    changes: tuple[Change, ...]
    checksum: int  # This identifies the codes after the last change, in case others replace them.


# Histories belong to the memory of the codes, because `weight.data` is a new object each time.
_histories: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Hashable, History]] = (
    weakref.WeakKeyDictionary()
)


def _has_values(weight: QuantizedTensor) -> bool:
    return type(weight._first_part) is Tensor and not weight._first_part.is_meta


def _region(weight: QuantizedTensor) -> Hashable:
    """Tells a stack from each of its experts, which share its storage."""
    return weight._first_part.storage_offset(), weight._first_part.shape


def _get_history(weight: QuantizedTensor) -> History | None:
    if not _histories or not _has_values(weight):
        return None
    return _histories.get(weight._first_part.untyped_storage(), {}).get(_region(weight))


def _set_history(weight: QuantizedTensor, history: History | None) -> None:
    if history is not None and _has_values(weight):
        _histories.setdefault(weight._first_part.untyped_storage(), {})[_region(weight)] = history
    elif _get_history(weight) is not None:
        del _histories[weight._first_part.untyped_storage()][_region(weight)]


def copy_history(source: QuantizedTensor, destination: QuantizedTensor) -> None:
    """Gives a copy the history of its source, as `safe_merge` adds the delta to a copy."""
    _set_history(destination, _get_history(source))


def _checksum(weight: StoredWeight) -> int:
    checksum = 0
    for _, component in sorted(weight.components.items()):
        data = component.cpu().contiguous().flatten().view(torch.uint8)
        checksum = zlib.crc32(data.numpy().data, checksum)
    return checksum


def _measure(old: Tensor, new: Tensor) -> Change:
    """Sketches `new - old`. It avoids matrix products, which autocast and TF32 would round."""
    generator, width = torch.Generator().manual_seed(0), new.shape[-1]
    directions = torch.randn(
        _DIRECTIONS, width, generator=generator, dtype=torch.float32, device="cpu"
    ).to(new.device)
    epsilon = max(torch.finfo(old.dtype).eps, torch.finfo(new.dtype).eps, _SMALLEST_EPSILON)
    sketches, noises = [], []
    for before, after in zip(*(x.split(_ROWS_AT_ONCE, -2) for x in (old, new)), strict=True):
        after = after.float()
        delta = after - before.to(after)
        sketches.append(torch.stack([(delta * each).sum(-1) for each in directions], -1))
        noises.append(after.square().sum(-1) + delta.square().sum(-1))
    sketch, noise = torch.cat(sketches, -2).cpu(), torch.cat(noises, -1).cpu()
    return Change(sketch / _DIRECTIONS**0.5, noise * (epsilon / 2) ** 2)


def _total(changes: Sequence[Change]) -> Change:
    return Change(*(torch.stack(field).sum(0) for field in zip(*changes, strict=True)))


def _after(changes: tuple[Change, ...], new: Change) -> tuple[Change, ...]:
    """Returns the changes that are left once `new` is made, and has cancelled what it can."""
    if changes and _total([*changes, new]).is_nothing:
        return ()
    for index, change in enumerate(changes):
        if _total([change, new]).is_nothing:
            return changes[:index] + changes[index + 1 :]
    if len(changes) == _MOST_CHANGES:
        changes = (_total(changes[:2]), *changes[2:])
    return (*changes, new)


def _nearly_cancels(changes: tuple[Change, ...], new: Change) -> bool:
    candidates = (*changes, _total(changes)) if changes else ()
    return any(_total([change, new]).size < change.size / 2 for change in candidates)


def _warn_of_drift(weight: QuantizedTensor, cause: str) -> None:
    weight._warn_once(
        "inexact undoing",
        f"{cause} does not restore {weight._label} exactly, because what it takes away is not what "
        "was added, as with DoRA. The weight keeps the errors of rounding again. Load it anew, or "
        "call tsquant.dequantize_(model) before you merge.",
    )


def _rounded(weight: QuantizedTensor, values: Tensor, is_in_place: bool) -> QuantizedTensor:
    """Rounds `values` to the format of `weight`, with its scales where they are worth keeping."""
    format, transposed = weight.format, weight._spec.transposed
    is_real = _has_values(weight) and not values.is_meta and values.dtype in FLOAT_DTYPES
    if has_reusable_scales(format) and is_real and values.ndim == len(weight._stored_shape):
        matrices, (*experts, _, columns) = values.mT if transposed else values, weight._stored_shape
        if values.numel() and (*matrices.shape[:-2], matrices.shape[-1]) == (*experts, columns):
            stored = requantize(matrices, weight._stored().to(values.device), is_in_place)
            return weight._from_stored(stored.with_transposed(transposed), values.dtype)
    return weight._from_float(values, format, transposed, is_rewrite=is_in_place)


def rewritten(
    weight: QuantizedTensor, values: Tensor, cause: str, is_in_place: bool
) -> QuantizedTensor:
    """Returns what `weight` is to hold once `values` are written to it, with its history.

    A write in place should keep the format, while any other may change the type of the scales.
    """
    if weight._spec.is_convolution:
        if values.ndim != weight.ndim:
            raise ValueError(
                f"{weight._label} is a convolution's weight with {weight.ndim} axes, and cannot "
                f"take values of shape {tuple(values.shape)}"
            )
        matrix = rewritten(weight._as_matrix(), filters_as_rows(values), cause, is_in_place)
        return matrix._as_filters(values.shape)
    transposed = weight._spec.transposed

    def packed(stored: StoredWeight) -> QuantizedTensor:
        # The components are copied, because a kernel may use them as they are.
        components = {n: c.to(values.device, copy=True) for n, c in stored.components.items()}
        stored = stored._replace(components=components).with_transposed(transposed)
        return weight._from_stored(stored, values.dtype)

    values = values.detach()
    is_like = values.shape == weight.shape and values.dtype in FLOAT_DTYPES and not values.is_meta
    if not is_like or not _has_values(weight) or weight._is_repeated:
        weight._warn_of_rounding(cause)
        return _rounded(weight, values, is_in_place)

    current, history = weight._stored(), _get_history(weight)
    if history is None or history.checksum != _checksum(current):
        copies = {name: each.to("cpu", copy=True) for name, each in current.components.items()}
        history = History(current._replace(components=copies), (), 0)
    old = weight._dequantize()
    change = _measure(*((old.mT, values.mT) if transposed else (old, values)))
    is_unchanged = old.to(values).equal(values)
    del old
    changes = _after(history.changes, change)

    if history.changes and (history.original.format == weight.format or not is_in_place):
        # Floats that were saved before the first change restore the original too.
        original = packed(history.original)
        if not changes or original._dequantize().equal(values):
            return original
    if is_unchanged:
        result = packed(current)
        copy_history(weight, result)
        return result
    # Taking away one of several changes needs no warning, because the others usually follow.
    if not 0 < len(changes) < len(history.changes):
        if _nearly_cancels(history.changes, change):
            _warn_of_drift(weight, cause)
        else:
            weight._warn_of_rounding(cause)
    result = _rounded(weight, values, is_in_place)
    _set_history(result, History(history.original, changes, _checksum(result._stored())))
    return result
