"""torchao's settings as plain values, from live objects and from its JSON alike."""

from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import torch


def is_from_torchao(value: object) -> bool:
    return any(kind.__module__.partition(".")[0] == "torchao" for kind in type(value).__mro__)


def plain(value: Any) -> Any:
    """A dtype or an enum becomes its name, and a dataclass a dict with its "type"."""
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if is_dataclass(value):
        own = {each.name: getattr(value, each.name) for each in fields(value)}
        value = {"_type": type(value).__name__, "_data": own}
    if isinstance(value, dict) and "_type" in value:
        if not isinstance(data := value.get("_data"), dict):
            return data
        return {name: plain(each) for name, each in data.items()} | {"type": value["_type"]}
    return value
