"""Keeps the tensors of a conversion in memory, where `Writer` would put them in files."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tsquant.formats import StoredWeight
from tsquant.integrations.transformers.adopting import Value
from tsquant.integrations.transformers.streaming.writer import MakeExperts, refuse_mixed_stack


def _stack(experts: list[StoredWeight]) -> StoredWeight:
    first, count = experts[0], len(experts)
    components = {
        key: torch.cat([expert.components.pop(key) for expert in experts])
        for key in list(first.components)
    }
    return first._replace(components=components, shape=(count, *first.shape[1:]))


class Collector:
    """Takes tensors as a `Writer` does, and hands them on through `drain`."""

    def __init__(self) -> None:
        self._values: dict[str, Value] = {}

    def add(self, name: str, value: Value) -> None:
        self._values[name] = value

    def add_experts(self, name: str, make: MakeExperts) -> None:
        experts = list(make(()))
        if floats := [expert for expert in experts if isinstance(expert, Tensor)]:
            self.add(name, torch.cat(floats))
            return
        stored = [expert for expert in experts if isinstance(expert, StoredWeight)]
        if len(formats := {expert.format for expert in stored}) > 1:
            del experts, stored
            stored = [expert for expert in make(formats) if isinstance(expert, StoredWeight)]
            refuse_mixed_stack(name, {expert.format for expert in stored})
        self.add(name, _stack(stored))

    def drain(self) -> Iterator[tuple[str, Value]]:
        """Yields and forgets the tensors that were added."""
        for name in list(self._values):
            yield name, self._values.pop(name)
