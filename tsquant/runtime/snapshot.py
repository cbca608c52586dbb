"""Notices any change to what a module's recordings depend on. In-place writes are no change."""

import gc
import weakref
from collections.abc import Callable, Iterable
from itertools import chain, compress, count, repeat
from operator import attrgetter, call, is_, ne
from typing import Any

from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version
from torch.nn.modules import module as module_globals

from tsquant.runtime.dependencies import SCALARS, Dependencies
from tsquant.tensor import QuantizedTensor

_GLOBAL_HOOKS = (module_globals._global_forward_hooks, module_globals._global_forward_pre_hooks)
# Python and torch set these of their own accord.
_IGNORED = {"_compiled_call_impl", "__slotnames__", "__annotations__"}

# This returns whether something is still as it was when the function was made.
Check = Callable[[], bool]


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in SCALARS and old == new)


def are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and (all(map(is_, old, new)) or all(map(is_same, old, new)))


def _contents(members: dict[Any, Any]) -> list[Any]:
    """Returns a dict's keys and values in a list that keeps no module alive."""
    items = (item for item in list(members.items()) if item[0] not in _IGNORED)
    return [weakref.ref(x) if isinstance(x, nn.Module) else x for item in items for x in item]


def _dicts_check(every: list[dict[Any, Any]]) -> Check:
    # Most dicts of a module are empty, which is far quicker to check than a version.
    empty, dicts = [each for each in every if not each], list(filter(None, every))
    versions, contents = list(map(dict_version, dicts)), list(map(_contents, dicts))

    def check() -> bool:
        nonlocal versions
        if (now := list(map(dict_version, dicts))) != versions:
            # A dict that was written to may still hold what it did.
            written = compress(count(), map(ne, now, versions))
            if not all(are_same(_contents(dicts[i]), contents[i]) for i in written):
                return False
            versions = now
        return not any(empty)

    return check


def _references_check(found: Dependencies, release: Callable[[], None]) -> Check:
    modules = [weakref.ref(module, lambda _: release()) for module in found.modules]
    scopes, names = list(found.globals.values()), [name for _, name in found.globals]
    collections = [each for each in found.containers if not isinstance(each, dict)]
    cells, readers = found.cells, found.readers

    def read() -> list[Any]:
        return [
            *map(type, map(call, modules)),
            *map(dict.get, scopes, names),
            *gc.get_referents(*cells),
            *map(call, readers),
            *map(len, collections),
            *chain.from_iterable(collections),
        ]

    references = read()
    return lambda: are_same(read(), references)


def _memory_check(tensors: list[Any]) -> Check:
    quantized = [each for each in tensors if type(each) is QuantizedTensor]
    parts = {id(part) for each in quantized for part in each._parts.values()}
    dense = [each for each in tensors if type(each) in (Tensor, nn.Parameter)]
    floats = [each for each in dense if id(each) not in parts]

    def read_places() -> list[Any]:
        sizes = map(attrgetter("shape", "dtype"), floats)
        return [*map(Tensor.data_ptr, dense), *map(Tensor.stride, floats), *sizes]

    def read_specs() -> Iterable[Any]:
        return map(dict.get, map(vars, quantized), repeat("_spec"))

    places, specs = read_places(), list(read_specs())
    return lambda: all(map(is_, read_specs(), specs)) and read_places() == places


class Snapshot:
    """The state of a module tree at one time."""

    def __init__(
        self,
        root: nn.Module,
        is_idle: Callable[[Any], bool],
        registries: Iterable[dict[Any, Any]],
        release: Callable[[], None],
    ) -> None:
        """Hooks that pass `is_idle` are no obstacle. `registries` are further dicts to watch.

        `release` is called when one of the modules is deleted, so that its weights can be freed.
        """
        (found := Dependencies(is_idle)).add_module(root)
        self.obstacle = "a global forward hook is set" if any(_GLOBAL_HOOKS) else found.obstacle
        self.containers, self.tensor_ids = found.containers, found.tensor_ids
        dicts = [*_GLOBAL_HOOKS, *registries, *found.dicts]
        dicts += (each for each in found.containers if isinstance(each, dict))
        self._checks = [_references_check(found, release), _dicts_check(dicts)]
        self._memory_checks: list[Check] = []
        self._watched: set[int] = set()

    def _unwatched(self, values: Iterable[Any]) -> list[Any]:
        new = {id(each): each for each in values if id(each) not in self._watched}
        self._watched |= new.keys()
        return list(new.values())

    def watch(self, tensors: Iterable[Tensor], classes: Iterable[type]) -> None:
        """Also notices if a tensor gets other memory, as by `.data =`, or a class is patched."""
        if new := self._unwatched(tensors):
            self._memory_checks.append(_memory_check(new))
        found = Dependencies(bool)
        for kind in self._unwatched(classes):
            found.add_class(kind)
        if found.dicts:
            self._checks.append(_dicts_check(found.dicts))

    def holds_only_tensors_of(self, other: "Snapshot") -> bool:
        return self.tensor_ids <= other.tensor_ids and all(map(call, self._memory_checks))

    def is_current(self) -> bool:
        return all(map(call, self._checks)) and all(map(call, self._memory_checks))
