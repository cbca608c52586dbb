"""The arguments of one call of a block, split into tensors and other values."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from transformers import Cache

from tsquant.integrations.transformers.optimizing.caches import require_usable
from tsquant.runtime.inputs import Input
from tsquant.runtime.state import CONSTANTS, Uncompilable


class Call:
    """One call of a block. Calls of equal `form` differ only in tensor sizes and values."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.cache: Any = None
        self.form = (self._split(args), self._split(kwargs.values()), *kwargs)
        if not self.tensors or self.tensors[0].ndim < 3:
            raise Uncompilable("its first input is not [batch, tokens, width]")

    def _split(self, values: Iterable[Any]) -> tuple[Any, ...]:
        form: list[Any] = []
        for value in values:
            kind = type(value)
            if kind is Tensor and value.is_cpu:
                self.tensors.append(value.contiguous())
                form.append(value.dtype)
            elif kind in CONSTANTS:
                form.append(value)
            elif kind is tuple:
                form.append(self._split(value))
            elif self.cache is None and isinstance(value, Cache):
                require_usable(value)
                self.cache = value
                form.append(Cache)
            else:
                raise Uncompilable(f"it takes a {kind.__name__}")
        return tuple(form)

    def inputs(self) -> list[Input]:
        # The last axis of a 3-D tensor has a fixed size, but that of a 4-D mask varies.
        return [Input(each, range(2 if each.ndim == 3 else each.ndim)) for each in self.tensors]

    def invoke(self, block: Any, cache: Any, tensors: Sequence[Tensor] | None = None) -> Any:
        """Repeats the call on `block` with `cache`, and with `tensors` if they are given."""
        supply = iter(tensors or ())

        def replaced(values: Iterable[Any]) -> Iterator[Any]:
            for value in values:
                if type(value) is tuple:
                    yield tuple(replaced(value))
                elif type(value) is Tensor:
                    yield next(supply, value)
                else:
                    yield cache if value is self.cache and value is not None else value

        args = tuple(replaced(self.args))
        return block(*args, **dict(zip(self.kwargs, replaced(self.kwargs.values()), strict=True)))
