"""Float weights that stay on disk, and are read when an op needs their values.

A model with such weights runs like any other, forward and backward, with only the most recently
used ones in memory. Autograd saves the paged tensor and not its values.
"""

import ctypes
import re
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tsquant.tensor.wrapper import map_instances

# Calibration tells weights apart by their addresses. Paged ones get addresses that no memory has.
_FIRST_ADDRESS = 1 << 60
_BLOCK_NAME = re.compile(r".*?\.\d+\.|.*")


def largest_block(state: Mapping[str, Tensor]) -> int:
    """Returns the bytes of the largest numbered layer, or of a larger tensor outside them."""
    sizes = Counter[str]()
    for name, tensor in state.items():
        sizes[_BLOCK_NAME.findall(name)[0]] += tensor.nbytes
    return max(sizes.values())


def release_free_memory() -> None:
    """Returns the heap's free pages to the system, where the C library is glibc.

    Small results that live long lie between large temporaries. glibc then neither reuses nor
    returns the gaps, and a process would grow with every block.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@dataclass(frozen=True, eq=False)
class _Page:
    """One weight. `read` returns its values."""

    pager: "Pager"
    read: Callable[[], Tensor]
    address: int
    nbytes: int


class Pager:
    """Makes paged tensors, and keeps up to `capacity` bytes of their values on `device`."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.device, self._capacity, self._next_address = device, capacity, _FIRST_ADDRESS
        self._recent: OrderedDict[_Page, Tensor] = OrderedDict()
        self._written: dict[_Page, Tensor] = {}  # These differ from the disk, so they stay.
        self._bytes_since_release = 0

    def tensor(self, like: Tensor, read: Callable[[], Tensor]) -> "PagedTensor":
        """Returns a tensor with the shape and dtype of `like`, whose values `read` returns."""
        outline = torch.empty(like.shape, dtype=like.dtype, device="meta")
        page = _Page(self, read, self._next_address, outline.nbytes)
        self._next_address += outline.nbytes
        return PagedTensor(outline, page)

    def load(self, like: Tensor, read: Callable[[], Tensor]) -> Tensor:
        """Returns a buffer or a parameter to replace `like`. Only a matrix is left on disk."""
        if not isinstance(like, nn.Parameter):
            return read().to(self.device)
        value = self.tensor(like, read) if like.ndim > 1 else read().to(self.device)
        # torch.matmul picks its op by this flag, and so rounds as it would for a loaded model.
        return nn.Parameter(value, requires_grad=value.is_floating_point())

    def values(self, page: _Page, is_written: bool) -> Tensor:
        if page in self._written:
            return self._written[page]
        if (values := self._recent.pop(page, None)) is None:
            while self._recent and sum(p.nbytes for p in (page, *self._recent)) > self._capacity:
                self._recent.popitem(last=False)
            self._bytes_since_release += page.nbytes
            if self._bytes_since_release > self._capacity:
                release_free_memory()
                self._bytes_since_release = 0
            # The copy is aligned, and misalignment changes how a float GEMM rounds.
            values = page.read().to(self.device, copy=True, memory_format=torch.contiguous_format)
        (self._written if is_written else self._recent)[page] = values
        return values

    def clear(self) -> None:
        self._recent.clear()
        self._written.clear()


class PagedTensor(Tensor):
    """A weight on disk, or a view of one. `_outline` is the same view on the meta device."""

    _outline: Tensor
    _page: _Page

    def __new__(cls, outline: Tensor, page: _Page) -> "PagedTensor":
        layout = outline.shape, outline.stride(), outline.storage_offset()
        self = Tensor._make_wrapper_subclass(
            cls, *layout, dtype=outline.dtype, device=page.pager.device
        )
        self._outline, self._page = outline, page
        return self

    def __init__(self, outline: Tensor, page: _Page) -> None:
        pass

    def data_ptr(self) -> int:
        return self._page.address + int(self.storage_offset()) * self.itemsize

    def _values(self, is_written: bool = False) -> Tensor:
        whole = self._page.pager.values(self._page, is_written)
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args and isinstance(args[0], cls) else None
        if first is not None and func.is_view and func is not torch.ops.aten.view.dtype:
            # Ops such as `reshape` and `to` count as views, and only their parts tell if they copy.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            outlines = func(first._outline, *args[1:], **kwargs)
            return map_instances(Tensor, lambda outline: cls(outline, first._page), outlines)
        is_written = first is not None and func._schema.arguments[0].is_write
        if first is not None and is_written:
            first._values(is_written=True)
        result = func(
            *map_instances(cls, cls._values, args), **map_instances(cls, cls._values, kwargs)
        )
        return first if is_written else result


def resident(tensor: Tensor) -> Tensor:
    """Returns a tensor's values as an ordinary tensor, which needs no gradient."""
    return tensor._values() if isinstance(tensor, PagedTensor) else tensor.detach()
