"""Makes a model's `generate` run the lean token loop, and check the model for changes only once.

Transformers looks its loop up on the model's class, where no attribute of the model can replace it.
So `generate` runs on a stand-in: an instance of a subclass, which shares the model's `__dict__`.
"""

import inspect
import weakref
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from tsquant.integrations.transformers.optimizing import token_loop
from tsquant.integrations.transformers.optimizing.prefill import call_in_chunks
from tsquant.runtime.chain import Chain


def _without_tokenizer(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Transformers hands `generate`'s tokenizer on to every layer, which stops their replay."""
    if "tokenizer" in kwargs and "tokenizer" not in inspect.signature(model.forward).parameters:
        del kwargs["tokenizer"]
    return kwargs


def _stand_in_class(kind: type) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            return self._chain.call_unlinked(*args, **kwargs)
        return call_in_chunks(self._chain.call_unlinked, self, _without_tokenizer(self, kwargs))

    def sample(self: Any, *args: Any, **kwargs: Any) -> Any:
        model, kwargs = self._original, _without_tokenizer(self, kwargs)
        if token_loop.can_run(model, *args, **kwargs):
            return token_loop.run(model, self._prefill, self._chain, *args, **kwargs)
        return type(model)._sample(model, *args, **kwargs)

    # Transformers reads the loop's signature, and tells some models apart by their class's name.
    members = {
        "__slots__": ("_original", "_chain"),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__call__": call,
        "_sample": update_wrapper(sample, kind._sample),  # type: ignore[attr-defined]
    }
    return type(kind)(kind.__name__, (kind,), members)


def _sharing(kind: type, attributes: dict[str, Any]) -> Any:
    instance: Any = object.__new__(kind)
    object.__setattr__(instance, "__dict__", attributes)
    return instance


class _Generate:
    """Replaces one model's `generate`.

    It refers to the model weakly, so that `del model` frees the weights at once. Python frees a
    temporary before it makes the call in `load().generate(...)`, so the model's attributes are kept
    for as long as this object is, and a freed model is put together again from them.
    """

    def __init__(self, model: Any, optimize: Callable[[Any], None] | None) -> None:
        attributes = self._attributes = vars(model)
        self._model = weakref.ref(model, lambda _: attributes.pop("generate", None))
        self._optimize = optimize or use_token_loop
        self._kind: Any = _stand_in_class(type(model))
        self._revived = None
        # Tools that read the documentation or the signature see those of the method.
        method = type(model).generate
        self.__name__, self.__doc__ = method.__name__, method.__doc__
        self.__wrapped__ = partial(method, None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Gives a copy or a pickle of the model the original method."""
        model = self._living_model()
        return partial, (type(model).generate, model)

    def _living_model(self) -> Any:
        if (model := self._model()) is None and (model := self._revived) is None:
            model = _sharing(self._kind.__base__, self._attributes.copy())
            self._optimize(model)
            self._revived = model
        return model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._living_model()
        if (kind := self._kind).__base__ is not type(model):
            kind = self._kind = _stand_in_class(type(model))
        stand_in = _sharing(kind, vars(model))
        object.__setattr__(stand_in, "_original", model)
        object.__setattr__(stand_in, "_chain", Chain(model))
        return kind.generate(stand_in, *args, **kwargs)


def _is_replaceable(model: Any) -> bool:
    """Returns whether `generate` is the class's own method, or was replaced by this module."""
    current, method = model.generate, type(model).generate
    if isinstance(current, partial):
        return current.func is method and current.args == (model,) and not current.keywords
    return isinstance(current, _Generate) or getattr(current, "__func__", None) is method


def use_token_loop(model: Any, optimize: Callable[[Any], None] | None = None) -> None:
    """Gives a Transformers model the lean loop, unless something has replaced its `generate`.

    If the model is freed while its `generate` is still held, `optimize` is called on the model that
    takes its place, to replace any other hooks that refer to the freed one.
    """
    if _is_replaceable(model):
        model.generate = _Generate(model, optimize)


def forget_token_loop(module: Any) -> None:
    """Gives a module its own `generate` back, if `use_token_loop` replaced it."""
    if isinstance(vars(module).get("generate"), _Generate):
        del module.generate
