"""A copy of a module tree on which `forward` is recorded, so that no other thread is affected."""

from types import MethodType
from typing import Any

from torch import nn

from tsquant.runtime.dependencies import MODULE_DICTS
from tsquant.runtime.snapshot import are_same, is_same


class Twin:
    """Copies the modules. Their tensors and attribute values, `containers` too, are shared."""

    def __init__(self, root: nn.Module, containers: list[Any]) -> None:
        twins: dict[Any, nn.Module] = {x: object.__new__(type(x)) for x in root.modules()}
        self.root, watched = twins[root], list(containers)
        for module, twin in twins.items():
            fields = vars(twin)
            fields.update(vars(module), _compiled_call_impl=None)
            fields.update({name: fields[name].copy() for name in MODULE_DICTS})
            for name, value in vars(module).items():
                if type(value) is MethodType and isinstance(owner := value.__self__, nn.Module):
                    fields[name] = MethodType(value.__func__, twins.get(owner, owner))
            twin._modules.update({name: twins.get(x) for name, x in module._modules.items()})
            watched += fields, *(fields[name] for name in MODULE_DICTS)
        self._before: list[tuple[Any, Any]] = [
            (each, dict(each) if isinstance(each, dict) else list(each)) for each in watched
        ]

    def undo_changes(self) -> str | None:
        """Restores all attributes and containers. Returns the name of one that had changed."""
        changed = None
        for now, before in self._before:
            if isinstance(now, dict):
                keys = [
                    k
                    for k in before | now
                    if k not in now or k not in before or not is_same(now[k], before[k])
                ]
                name = f"`{keys[0]}`" if keys else None
            else:
                name = None if are_same(list(now), before) else f"a {type(now).__name__}"
            if name:
                now.clear()
                now.update(before) if isinstance(now, dict | set) else now.extend(before)
                changed = changed or name
        return changed
