"""Notices any change to what decides a module's ops: its members, attributes, hooks and code."""

import dis
import gc
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import chain, compress, count, repeat
from operator import attrgetter, call, is_, ne
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version
from torch.jit import ScriptModule
from torch.nn.modules import module as module_globals

from tsquant.tensor import QuantizedTensor

_SCALARS = (type(None), bool, int, float, str)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
MODULE_DICTS = (*_HOOKS, "_parameters", "_buffers", "_modules")
_GLOBAL_HOOKS = (module_globals._global_forward_hooks, module_globals._global_forward_pre_hooks)
_MODULE_FIELDS = vars(nn.Module()).keys()
# Python and torch set these of their own accord.
_IGNORED = {"_compiled_call_impl", "__slotnames__", "__annotations__"}
_DEEPEST = 6


@lru_cache(4096)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the globals that some code loads, and all the names that it uses."""
    loaded = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    names = frozenset(code.co_names).union(*(each[1] for each in inner))
    return frozenset(loaded).union(*(each[0] for each in inner)), names


def _is_stable(function: FunctionType) -> bool:
    """Returns whether a function is torch's or Python's, whose insides are not watched."""
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return package in ("torch", "tsquant") or package in sys.stdlib_module_names


def _is_ours(value: Any) -> bool:
    return type(value).__module__.startswith("tsquant.")


def is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _SCALARS and old == new)


def are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and (all(map(is_, old, new)) or all(map(is_same, old, new)))


def _contents(members: dict[Any, Any]) -> list[Any]:
    """Returns a dict's keys and values in a list that keeps no module alive."""
    items = (item for item in list(members.items()) if item[0] not in _IGNORED)
    return [weakref.ref(x) if isinstance(x, nn.Module) else x for item in items for x in item]


def _memory_check(tensors: list[Any]) -> Callable[[], bool]:
    """Returns a function that says if the tensors still have the memory that they have now."""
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
    """The state of a module tree at one time. In-place writes to tensors are no change to it."""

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
        self.obstacle = "a global forward hook is set" if any(_GLOBAL_HOOKS) else None
        self._tensor_ids: set[int] = set()
        # These are the lists, sets and dicts that attributes and the model's own methods refer to.
        self.containers: list[Any] = []
        self._is_idle, self._release, self._seen = is_idle, lambda _: release(), set[Any]()
        self._dicts: list[dict[Any, Any]] = [*_GLOBAL_HOOKS, *registries]
        self._cells: list[Any] = []
        self._modules: list[weakref.ref[nn.Module]] = []
        self._globals: dict[tuple[int, str], dict[str, Any]] = {}
        self._add_module(root, "")
        self._dicts += (each for each in self.containers if isinstance(each, dict))
        # Most dicts of a module are empty, which is far quicker to check than a version.
        self._empty, self._dicts = (
            [x for x in self._dicts if not x],
            list(filter(None, self._dicts)),
        )
        self._collections = [each for each in self.containers if not isinstance(each, dict)]
        self._global_names = [name for _, name in self._globals]
        self._versions = list(map(dict_version, self._dicts))
        self._contents = list(map(_contents, self._dicts))
        self._references = self._read_references()
        self._watched: dict[int, Tensor] = {}
        self._has_same_memory = _memory_check([])

    def _is_new(self, key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _add_module(self, module: nn.Module, path: str) -> None:
        if not self._is_new(id(module)):
            return
        fields = vars(module)
        self._modules.append(weakref.ref(module, self._release))
        self._dicts += (
            fields,
            *(fields[name] for name in MODULE_DICTS if isinstance(fields[name], dict)),
        )
        if not all(self._is_idle(hook) for name in _HOOKS for hook in fields[name].values()):
            self.obstacle = f"{path or 'it'} has a forward hook"
        if isinstance(module, ScriptModule):
            self.obstacle = f"{path or 'it'} is TorchScript"
        if "forward" in fields:
            self.obstacle = f"{path or 'it'} has its forward replaced, as by offloading"
        self._add_class(type(module))
        self._tensor_ids.update(map(id, (*module._parameters.values(), *module._buffers.values())))
        for name in fields.keys() - _MODULE_FIELDS - _IGNORED:
            self._add_value(fields[name], f"{path}.{name}".lstrip("."))
        for name, child in module._modules.items():
            if child is not None:
                self._add_module(child, f"{path}.{name}".lstrip("."))

    def _add_value(self, value: Any, path: str, depth: int = 0) -> None:
        if isinstance(value, nn.Module):
            return self._add_module(value, path)
        if (
            type(value) in _SCALARS
            or depth > _DEEPEST
            or isinstance(value, Tensor | type | ModuleType)
        ):
            return None
        if isinstance(value, FunctionType | MethodType):
            return self._add_function(value, None, is_own=True)
        if not self._is_new(id(value)):
            return None
        members: Iterable[Any] = ()
        if isinstance(value, dict | list | set | tuple):
            self.containers += [] if isinstance(value, tuple) else [value]
            members = value.values() if isinstance(value, dict) else value
        elif isinstance(value, partial):
            members = value.func, value.args, value.keywords
        elif type(getattr(value, "__dict__", None)) is dict and not _is_ours(value):
            members = [vars(value)]
        for member in list(members):
            self._add_value(member, path, depth + 1)
        return None

    def _add_class(self, kind: type) -> None:
        if not self._is_new(id(kind)):
            return
        for base in filter(lambda base: self._is_new((base, "dict")), kind.__mro__[:-1]):
            self._dicts += gc.get_referents(vars(base))  # This is the dict behind the proxy.
        for name in ("forward", "__call__"):
            self._add_method(kind, name)

    def _add_method(self, kind: type, name: str) -> None:
        if self._is_new((kind, name)):
            for member in (vars(base).get(name) for base in kind.__mro__):
                if type(member) in (dict, list, set):
                    self._add_value(member, name)
                self._add_function(getattr(member, "fget", member), kind, is_own=True)

    def _add_function(self, function: Any, owner: type | None, is_own: bool) -> None:
        """Watches the globals and closures of a function, and of those that it may call.

        For the model's own methods, the contents of lists and dicts are watched as well.
        """
        if isinstance(function, MethodType | staticmethod | classmethod):
            function = function.__func__
        if type(function) is not FunctionType or not self._is_new((function, owner)):
            return
        self._add_function(inspect.unwrap(function), owner, is_own)
        if _is_stable(function):
            return
        loaded, names = _names(function.__code__)
        scope = function.__globals__
        self._globals |= {(id(scope), name): scope for name in loaded}
        cells = [cell for cell in function.__closure__ or () if gc.get_referents(cell)]
        self._cells += cells
        for value in (*map(scope.get, loaded), *(cell.cell_contents for cell in cells)):
            if isinstance(value, ModuleType):
                for name in names & vars(value).keys():
                    self._globals[id(vars(value)), name] = vars(value)
                    self._add_function(vars(value)[name], None, is_own=False)
            elif is_own and type(value) in (dict, list, set):
                self._add_value(value, function.__name__, _DEEPEST)
            self._add_function(value, None, is_own=False)
        for name in names if owner else ():
            self._add_method(owner, name)  # type: ignore[arg-type]

    def watch(self, tensors: Iterable[Tensor]) -> None:
        """Also notices if one of these tensors gets other memory, as by assigning to `.data`."""
        self._watched |= {id(each): each for each in tensors}
        self._has_same_memory = _memory_check(list(self._watched.values()))

    def holds_only_tensors_of(self, other: "Snapshot") -> bool:
        return self._tensor_ids <= other._tensor_ids and self._has_same_memory()

    def _read_references(self) -> list[Any]:
        return [
            *map(type, map(call, self._modules)),
            *map(dict.get, self._globals.values(), self._global_names),
            *gc.get_referents(*self._cells),
            *map(len, self._collections),
            *chain.from_iterable(self._collections),
        ]

    def is_current(self) -> bool:
        if any(self._empty) or not are_same(self._read_references(), self._references):
            return False
        if (versions := list(map(dict_version, self._dicts))) != self._versions:
            # A dict that was written to may still hold what it did.
            written = compress(count(), map(ne, versions, self._versions))
            if not all(are_same(_contents(self._dicts[i]), self._contents[i]) for i in written):
                return False
            self._versions = versions
        return self._has_same_memory()
