"""Records the ops that a block runs eagerly. Blocks that run the same ops can share a graph."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tsquant.kernels.cpu import ops
from tsquant.tensor import QuantizedTensor


class Recording(TorchDispatchMode):
    """A log of ops. It is far cheaper than tracing, and reveals code that branches by layer."""

    def __init__(self, named: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.steps: list[str] = []
        # Keep the tensors alive, so that Python cannot reuse their ids.
        self._names = {id(tensor): (name, tensor) for name, tensor in named.items()}
        self._given = len(self._names)
        self._is_paused = False

    def _name(self, tensor: Tensor) -> str:
        number = str(len(self._names) - self._given)
        return self._names.setdefault(id(tensor), (number, tensor))[0]

    def note(self, *values: Any) -> None:
        described = [
            (self._name(leaf), leaf.dtype, leaf.shape) if isinstance(leaf, Tensor) else leaf
            for leaf in tree_leaves(values)
        ]
        self.steps.append(repr(described))

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if QuantizedTensor in types:
            return NotImplemented  # The subclass then calls its kernel's ops, which arrive here.
        result = func(*args, **kwargs or {})
        if self._is_paused:
            return result
        if func is ops.linear and self._name(args[1]).endswith("/panels"):
            # Log no format arguments: they are graph inputs, so different formats share a graph.
            args = (args[0], self._name(args[1]), args[2], *args[7:9])
        self.note(func, args, kwargs, result)
        return result
