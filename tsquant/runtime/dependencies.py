"""Finds all that may decide a module's ops: its members, attributes, hooks, classes and code."""

import dis
import gc
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

SCALARS = (type(None), bool, int, float, str, bytes)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
MODULE_DICTS = (*_HOOKS, "_parameters", "_buffers", "_modules")
_MODULE_FIELDS = {*vars(nn.Module()), "_compiled_call_impl"}
_CONTAINERS = (dict, list, set, deque)
_DEEPEST = 6


@lru_cache(4096)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Returns the globals that some code loads, and all the names that it uses."""
    loaded = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    inner = [_names(each) for each in code.co_consts if isinstance(each, CodeType)]
    names = frozenset(code.co_names).union(*(each[1] for each in inner))
    return frozenset(loaded).union(*(each[0] for each in inner)), names


def _is_stable(module_name: str | None) -> bool:
    """Returns whether a Python module is torch's, ours or Python's, whose insides are skipped."""
    package = (module_name or "").partition(".")[0]
    return package in ("torch", "tsquant") or package in sys.stdlib_module_names


def _obstacle(module: nn.Module, is_idle: Callable[[Any], bool]) -> str | None:
    if not all(is_idle(hook) for name in _HOOKS for hook in getattr(module, name).values()):
        return "has a forward hook"
    if isinstance(module, ScriptModule):
        return "is TorchScript"
    if "forward" in vars(module):
        return "has its forward replaced, as by offloading"
    # Under a recording, torch would leave its fast path, which gives other values for padding.
    if type(module) is nn.TransformerEncoder and module.use_nested_tensor and not module.mask_check:
        return "may use nested tensors"
    return None


class Dependencies:
    """Walks modules, objects and functions, and lists the places in them that can change."""

    def __init__(self, is_idle: Callable[[Any], bool]) -> None:
        """Hooks that pass `is_idle` are no obstacle."""
        self.obstacle: str | None = None  # Why a recording would be wrong.
        self.modules: list[nn.Module] = []
        self.tensor_ids: set[int] = set()
        self.dicts: list[dict[Any, Any]] = []  # Those of modules and of classes.
        self.containers: list[Any] = []  # Other dicts, and lists, sets and deques.
        self.globals: dict[tuple[int, str], dict[str, Any]] = {}  # A scope, by its id and a name.
        self.cells: list[Any] = []
        self.readers: list[Callable[[], Any]] = []  # These read slots and NumPy arrays.
        self._is_idle, self._seen = is_idle, set[Any]()

    def _is_new(self, key: Any) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def add_module(self, module: nn.Module, path: str = "") -> None:
        if not self._is_new(id(module)):
            return
        fields = vars(module)
        self.modules.append(module)
        self.dicts.append(fields)
        self.dicts += (fields[name] for name in MODULE_DICTS if isinstance(fields[name], dict))
        if obstacle := _obstacle(module, self._is_idle):
            self.obstacle = f"{path or 'it'} {obstacle}"
        self.add_class(type(module), ("forward", "__call__"))
        self.tensor_ids.update(map(id, (*module._parameters.values(), *module._buffers.values())))
        for name in fields.keys() - _MODULE_FIELDS:
            self._add_value(fields[name], f"{path}.{name}".lstrip("."))
        for name, child in module._modules.items():
            if child is not None:
                self.add_module(child, f"{path}.{name}".lstrip("."))

    def _add_value(self, value: Any, path: str, depth: int = 0) -> None:
        kind = type(value)
        if kind in SCALARS or depth > _DEEPEST or kind is ModuleType:
            pass
        elif isinstance(value, nn.Module):
            self.add_module(value, path)
        elif isinstance(value, Tensor):
            self.tensor_ids.add(id(value))
        elif isinstance(value, type):
            self.add_class(value)
        elif kind in (FunctionType, MethodType):
            self._add_function(value)
        elif self._is_new(id(value)) and not kind.__module__.startswith("tsquant."):
            for member in self._members(value):
                self._add_value(member, path, depth + 1)

    def _members(self, value: Any) -> list[Any]:
        """Notes where an object keeps its members, and returns them."""
        kind = type(value)
        if isinstance(value, (*_CONTAINERS, tuple)):
            self.containers += [] if isinstance(value, tuple) else [value]
            return list(value.values() if isinstance(value, dict) else value)
        if kind is partial:
            return [value.func, value.args, value.keywords]
        if kind.__name__ == "ndarray":
            self.readers.append(value.tobytes)
            return []
        if _is_stable(kind.__module__) and kind.__name__ not in ("SimpleNamespace", "Namespace"):
            return []
        slots = inspect.getmembers_static(kind, lambda each: type(each) is MemberDescriptorType)
        readers = [partial(getattr, value, name, None) for name, _ in slots if name[:2] != "__"]
        self.readers += readers
        return [kind, getattr(value, "__dict__", None), *(read() for read in readers)]

    def add_class(self, kind: type, methods: Iterable[str] = ()) -> None:
        """Adds the attributes of a class, and what the named methods depend on."""
        for base in kind.__mro__:
            is_watched = issubclass(base, nn.Module) or not _is_stable(base.__module__)
            if is_watched and self._is_new((base, "__dict__")):
                self.dicts += gc.get_referents(vars(base))  # This is the dict behind the proxy.
        for name in methods:
            for base in kind.__mro__ if self._is_new((kind, name)) else ():
                member = vars(base).get(name)
                if type(member) in _CONTAINERS or isinstance(member, Tensor):
                    self._add_value(member, name)
                self._add_function(getattr(member, "fget", member), kind)

    def _add_function(self, function: Any, owner: type | None = None) -> None:
        """Adds the globals and closures of a function, and of those that it may call."""
        if isinstance(function, MethodType | staticmethod | classmethod):
            function = function.__func__
        if type(function) is not FunctionType or not self._is_new((function, owner)):
            return
        self._add_function(inspect.unwrap(function), owner)
        if _is_stable((scope := function.__globals__).get("__name__")):
            return
        loaded, names = _names(function.__code__)
        self.globals |= {(id(scope), name): scope for name in loaded}
        cells = [cell for cell in function.__closure__ or () if gc.get_referents(cell)]
        self.cells += cells
        # The global objects of an installed library are mostly caches and loggers, which change.
        is_users = "-packages" not in function.__code__.co_filename
        for value in (*map(scope.get, loaded), *gc.get_referents(*cells)):
            if isinstance(value, ModuleType):
                self._add_members(value, names)
            elif is_users and not isinstance(value, nn.Module):
                self._add_value(value, function.__name__)
            else:
                self._add_function(value)
        if owner:
            self.add_class(owner, names)

    def _add_members(self, module: ModuleType, names: frozenset[str]) -> None:
        """Adds the members of a Python module that have these names, as in `nn.functional.silu`."""
        scope = vars(module)
        for name in names & scope.keys() if self._is_new((module, names)) else ():
            self.globals[id(scope), name] = scope
            if isinstance(member := scope[name], ModuleType):
                self._add_members(member, names)
            self._add_function(member)
