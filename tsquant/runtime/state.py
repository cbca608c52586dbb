"""Takes a snapshot of a block's tensors and settings, and checks quickly that it is current."""

import copy
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version
from torch.nn.modules import module as module_globals
from torch.utils.hooks import RemovableHandle

from tsquant.kernels.cpu.kernel import COLUMN_PARTS, CpuKernel
from tsquant.tensor import QuantizedTensor

CONSTANTS = (type(None), bool, int, float, str)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_GLOBAL_HOOKS = (module_globals._global_forward_hooks, module_globals._global_forward_pre_hooks)
_MEMBERS = ("_parameters", "_buffers", "_modules")
_UNWATCHED = vars(nn.Module()).keys() - {"training", *_MEMBERS} | {"_compiled_call_impl"}


class Uncompilable(Exception):
    """A block cannot be compiled. The message is the reason, as in "it has a forward hook"."""


def operand_name(weight: str, index: int) -> str:
    return f"{weight}/{index}"


def column_parts(module: nn.Module) -> set[str]:
    weights = (each for each in module.parameters() if isinstance(each, QuantizedTensor))
    return {name for weight in weights for name in weight._spec.part_names if name in COLUMN_PARTS}


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    everything = {**vars(module), **module._parameters, **module._buffers}
    return {name: value for name, value in everything.items() if isinstance(value, Tensor)}


def _outline(value: Any) -> Any:
    """Returns a hashable summary of a value, which refers to no tensor or module."""
    if isinstance(value, CONSTANTS):
        return value
    if isinstance(value, dict):
        return tuple((key, _outline(each)) for key, each in value.items())
    if isinstance(value, list | set | tuple):
        return tuple(map(_outline, value))
    return type(value), id(value)


def _places(tensors: list[Tensor]) -> list[tuple[int, tuple[int, ...]]]:
    return [(tensor.data_ptr(), tensor.stride()) for tensor in tensors]


class BlockState:
    """A snapshot of a block. `tensors` lists a quantized weight's inner tensors in its place."""

    def __init__(
        self, block: nn.Module, is_idle: Callable[[Any], bool], spare_parts: Collection[str]
    ) -> None:
        """Ignores hooks that pass `is_idle`, and reserves kernel operands for `spare_parts`."""
        # The block owns this object, so a strong reference would form a cycle.
        self._block: Any = weakref.ref(block)
        self._spare_parts = {*spare_parts, *column_parts(block)}
        # Apart from tensor values, only `_details` and `settings` decide what the block does.
        self._details: list[Any] = []
        self.tensors: dict[str, Tensor] = {}
        self.settings: list[tuple[str, Any]] = [(name, None) for name in sorted(self._spare_parts)]
        self.obstacle: str | None = "a global forward hook is set" if any(_GLOBAL_HOOKS) else None
        self._dicts: list[dict[Any, Any]] = []
        hook_dicts: list[dict[Any, Any]] = list(_GLOBAL_HOOKS)
        self._picked: dict[int, tuple[tuple[str, ...], list[Tensor]]] = {}
        self._collections: list[Any] = []
        self._quantized: list[QuantizedTensor] = []
        self._floats: list[Tensor] = []
        self._aliases: list[Tensor] = []
        for path, module in block.named_modules():
            self._watch(path, module)
            for name, tensor in _own_tensors(module).items():
                self._add(f"{path}.{name}", tensor)
            hook_dicts += (own := [getattr(module, name) for name in _HOOKS])
            if not all(is_idle(hook) for hooks in own for hook in hooks.values()):
                self.obstacle = f"{path or 'it'} has a forward hook"
            if "forward" in vars(module):
                self.obstacle = f"{path or 'it'} has its forward replaced, as by offloading"
        # torch counts all hooks, so recheck the empty hook dicts only when that count changes.
        self._unhooked = [hooks for hooks in hook_dicts if not hooks]
        self._next_hook = RemovableHandle.next_id
        self._dicts = list({id(d): d for d in (*self._dicts, *filter(None, hook_dicts))}.values())
        self._places = _places(self._floats)
        self._versions = self._read_versions()
        self._copies = list(map(copy.copy, self._collections))
        self._specs = [weight._spec for weight in self._quantized]

    def _watch(self, path: str, module: nn.Module) -> None:
        if path:
            self._dicts.append(vars(module))
        self.settings.append((path, type(module)))
        for name, value in vars(module).items():
            if name in _UNWATCHED or isinstance(value, Tensor) or (name in _MEMBERS and not value):
                continue
            if isinstance(value, CONSTANTS):
                self.settings.append((name, None if isinstance(value, str) else value))
            elif isinstance(value, list | set) and all(isinstance(v, CONSTANTS) for v in value):
                self._collections.append(value)
            elif isinstance(value, dict):
                self._dicts.append(value)
            elif hasattr(value, "__dict__") and not callable(value):
                self._dicts.append(value := vars(value))
            if name not in _MEMBERS:
                self._details.append((name, _outline(value)))

    @property
    def signature(self) -> tuple[Any, ...]:
        """A key that is equal for states of one block that can use the same graphs."""
        return (*self.settings, *self._details)

    def _add(self, name: str, tensor: Tensor) -> None:
        if not tensor.is_cpu:
            self.obstacle = f"it is on {tensor.device.type}; on cuda, call optimize_ after the move"
        if isinstance(tensor, QuantizedTensor):
            self._quantized.append(tensor)
            self._details.append((name, tensor._spec, tensor.shape))
            self.tensors |= {f"{name}/{part}": each for part, each in tensor._parts.items()}
            if not isinstance(kernel := tensor._kernel, CpuKernel):
                self.obstacle = f"its weights are on the {kernel.name} kernel"
            elif not tensor._spec.stacked:
                for index, each in enumerate(kernel.operands(tensor._packed, self._spare_parts)):
                    if each is not None:
                        self.tensors[operand_name(name, index)] = each.detach()
        elif type(tensor) in (Tensor, nn.Parameter):
            self.tensors[name] = tensor
            self.settings.append((name, (tensor.dtype, tensor.shape, tensor.stride())))
            self._floats.append(tensor)
            self._aliases.append(tensor.detach())  # No later tensor can then get its address.
        else:
            self.obstacle = f"it holds a {type(tensor).__name__}"

    def pick(self, names: tuple[str, ...]) -> list[Tensor]:
        # The key is an id, since hashing the names would cost as much as looking them up.
        if (picked := self._picked.get(id(names))) is None:
            picked = self._picked[id(names)] = (names, [self.tensors[name] for name in names])
        return picked[1]

    def _read_versions(self) -> list[int]:
        return [dict_version(vars(self._block())), *map(dict_version, self._dicts)]

    def is_current(self) -> bool:
        """Checks that no tensor or setting was replaced. Graphs see in-place writes anyway."""
        if self._read_versions() != self._versions:
            return False
        # Compare specs too, because assigning to `.data` changes none of a module's dicts.
        for weight, spec in zip(self._quantized, self._specs, strict=True):
            if getattr(weight, "_spec", None) is not spec:
                return False
        if self._next_hook != RemovableHandle.next_id:
            if any(self._unhooked):
                return False
            self._next_hook = RemovableHandle.next_id
        return _places(self._floats) == self._places and self._collections == self._copies

    def twin(self, tensors: Mapping[str, Tensor]) -> nn.Module:
        """Returns a copy of the block that uses the given tensors and has no hooks."""

        def stand_in(name: str, tensor: Tensor) -> Tensor:
            if not isinstance(tensor, QuantizedTensor):
                return tensors[name]
            parts = {part: tensors[f"{name}/{part}"] for part in tensor._spec.part_names}
            return tensor._wrap(parts, tensor._spec, tensor.shape, tensor.stride())

        modules = dict(self._block().named_modules())
        twins: dict[Any, nn.Module] = {
            each: object.__new__(type(each)) for each in modules.values()
        }
        for path, module in modules.items():
            new = {n: stand_in(f"{path}.{n}", each) for n, each in _own_tensors(module).items()}
            fields = vars(twins[module])
            fields.update(vars(module), _compiled_call_impl=None, **{name: {} for name in _HOOKS})
            fields.update({name: new[name] for name in new.keys() & fields.keys()})
            for kind in ("_parameters", "_buffers"):
                fields[kind] = {name: new.get(name) for name in fields[kind]}
            fields["_modules"] = {name: twins.get(each) for name, each in module._modules.items()}
        return twins[self._block()]
