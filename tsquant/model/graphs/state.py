"""What a block holds, and a quick test that none of it has changed."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch._C._dynamo.guards import dict_version
from torch.nn.modules import module as module_globals

from tsquant.kernels.cpu import CpuKernel
from tsquant.tensor import QuantizedTensor

CONSTANTS = (type(None), bool, int, float, str)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_GLOBAL_HOOKS = (module_globals._global_forward_hooks, module_globals._global_forward_pre_hooks)
_STANDARD = vars(nn.Module()).keys() - {"training", "_parameters", "_buffers", "_modules", *_HOOKS}


class Uncompilable(Exception):
    """Its message says why, as in "it has a forward hook"."""


def operand_name(weight: str, index: int) -> str:
    return f"{weight}/{index}"


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    everything = {**vars(module), **module._parameters, **module._buffers}
    return {name: value for name, value in everything.items() if isinstance(value, Tensor)}


class BlockState:
    """`tensors` has only plain ones: a quantized weight gives its parts and its operands."""

    def __init__(self, block: nn.Module, is_idle: Callable[[Any], bool]) -> None:
        """`is_idle` says whether a hook may be left out."""
        self._block = block
        self.tensors: dict[str, Tensor] = {}
        self.settings: list[tuple[str, Any]] = []
        self.obstacle: str | None = "a global forward hook is set" if any(_GLOBAL_HOOKS) else None
        self._dicts: list[dict[Any, Any]] = list(_GLOBAL_HOOKS)
        self._collections: list[Any] = []
        self._quantized: list[QuantizedTensor] = []
        self._floats: list[Tensor] = []
        self._aliases: list[Tensor] = []
        for path, module in block.named_modules():
            self._watch(path, module)
            for name, tensor in _own_tensors(module).items():
                self._add(f"{path}.{name}", tensor)
            hooks = [hook for name in _HOOKS for hook in getattr(module, name).values()]
            if not all(map(is_idle, hooks)):
                self.obstacle = f"{path or 'it'} has a forward hook"
            if "forward" in vars(module):
                self.obstacle = f"{path or 'it'} has its forward replaced, as by offloading"
        self._dicts = list({id(each): each for each in self._dicts}.values())
        self._versions = list(map(dict_version, self._dicts))
        self._copies = list(map(copy.copy, self._collections))
        self._specs = [weight._spec for weight in self._quantized]

    def _watch(self, path: str, module: nn.Module) -> None:
        self._dicts.append(vars(module))
        self.settings.append((path, type(module)))
        for name, value in vars(module).items():
            if name in _STANDARD or isinstance(value, Tensor) or callable(value):
                continue
            if isinstance(value, CONSTANTS):
                self.settings.append((name, None if isinstance(value, str) else value))
            elif isinstance(value, dict):
                self._dicts.append(value)
            elif isinstance(value, list | set) and all(isinstance(v, CONSTANTS) for v in value):
                self._collections.append(value)
            elif hasattr(value, "__dict__"):
                self._dicts.append(vars(value))

    def _add(self, name: str, tensor: Tensor) -> None:
        if not tensor.is_cpu:
            self.obstacle = f"it is on {tensor.device.type}, and only a CPU is supported"
        if isinstance(tensor, QuantizedTensor):
            self._quantized.append(tensor)
            self.tensors |= {f"{name}/{part}": each for part, each in tensor._parts.items()}
            if not isinstance(kernel := tensor._kernel, CpuKernel):
                self.obstacle = f"its weights are on the {kernel.name} kernel"
            elif not tensor._spec.stacked:
                operands = enumerate(kernel.operands(tensor._packed))
                self.tensors |= {operand_name(name, i): each.detach() for i, each in operands}
        elif type(tensor) in (Tensor, nn.Parameter):
            self.tensors[name] = tensor
            self._floats.append(tensor)
            self._aliases.append(tensor.detach())
        else:
            self.obstacle = f"it holds a {type(tensor).__name__}"

    def is_current(self) -> bool:
        """A write in place needs no test, because a graph reads the block's own memory."""
        if list(map(dict_version, self._dicts)) != self._versions:
            return False
        # Assigning to `.data` changes no dict of a module.
        for weight, spec in zip(self._quantized, self._specs, strict=True):
            if getattr(weight, "_spec", None) is not spec:
                return False
        is_same = all(map(Tensor.is_set_to, self._aliases, self._floats))
        return is_same and self._collections == self._copies

    def twin(self, tensors: Mapping[str, Tensor]) -> nn.Module:
        """The block around other tensors and without hooks. The block itself stays untouched."""

        def stand_in(name: str, tensor: Tensor) -> Tensor:
            if not isinstance(tensor, QuantizedTensor):
                return tensors[name]
            parts = {part: tensors[f"{name}/{part}"] for part in tensor._spec.part_names}
            return tensor._wrap(parts, tensor._spec, tensor.shape, tensor.stride())

        modules = dict(self._block.named_modules())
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
        return twins[self._block]
