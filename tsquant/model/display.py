"""Makes a printed model show its formats, without changing any module's class."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from tsquant.tensor import QuantizedTensor, TrainableWeight
from tsquant.tensor.distributed.dtensor import local_tensor


class InstanceMethod:
    """Overrides a method on one module. Pickled models name this class and the function it calls.

    A bound method would form a cycle, and `del model` would no longer free the weights at once.
    """

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self._function, self._module = function, weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return InstanceMethod, (self._function, self._module())


def remove_instance_method(module: nn.Module, name: str) -> None:
    if isinstance(vars(module).get(name), InstanceMethod):
        delattr(module, name)


def _labels(module: nn.Module) -> Iterator[str]:
    # A child with a __repr__ of its own, such as Conv1D, never calls extra_repr.
    children = module.named_children()
    unlabelled = [(name, c) for name, c in children if type(c).__repr__ is not nn.Module.__repr__]
    for prefix, owner in [("", module), *unlabelled]:
        for name, parameter in owner.named_parameters(prefix, recurse=False):
            if isinstance(local := local_tensor(parameter), QuantizedTensor):
                yield f"{name}={local.format}"
            elif isinstance(local, TrainableWeight):
                yield f"{name}={local.format} trainable"


def _extra_repr(module: nn.Module | None) -> str:
    if module is None:  # The module is gone, and a shallow copy of it is being printed.
        return ""
    return ", ".join(filter(None, [type(module).extra_repr(module), *_labels(module)]))


def update_label(module: nn.Module) -> None:
    remove_instance_method(module, "extra_repr")
    if any(_labels(module)):
        vars(module).setdefault("extra_repr", InstanceMethod(_extra_repr, module))
