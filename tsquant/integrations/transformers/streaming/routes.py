"""Which keys of a checkpoint make up which tensors of the model, by Transformers' own rules."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from tsquant.checkpoint.lazy import LazyTensors
from tsquant.integrations.transformers.pretrained import stored_keys
from tsquant.integrations.transformers.streaming.reader import Reader
from tsquant.interop.huggingface import missing_converters, stacks_experts
from tsquant.model.progress import QUICK_ELEMENTS, showing_progress


@dataclass
class Route:
    name: str  # The model's tensor, or the first of several into which a key is split.
    converter: WeightConverter | None  # None if the key is at most renamed.
    keys: dict[str, Any] = field(default_factory=dict)  # With the converter's pattern for each.
    slices: int = 1  # Where these keys make only one of the experts in a stack.

    @property
    def splits(self) -> bool:
        targets = self.converter.target_patterns if self.converter else ()
        return len(targets) > 1 or any("*" in target for target in targets)

    def by_expert(self, reader: Reader) -> list["Route"]:
        """If the checkpoint has a stack's experts one by one, since all of them may not fit."""
        if not self.converter or self.splits or not stacks_experts(self.converter):
            return []
        count, columns = len(reader.state[self.name]), []
        if self.slices == count or self.name in (*reader.ties, *reader.ties.values()):
            return []
        for pattern in self.converter.source_patterns:
            columns.append([key for key in self.keys if self.keys[key] == pattern])
            if len(columns[-1]) != count:
                raise ValueError(
                    f"{self.name} cannot be made from its stored parts: {len(columns[-1])} keys "
                    f"match {pattern!r}, and the model has {count} experts"
                )
        return [
            replace(self, keys={key: self.keys[key] for key in keys}, slices=count)
            for keys in zip(*columns, strict=True)
        ]

    def run(self, model: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: read(next(iter(self.keys)))}
        converter: Any = copy.deepcopy(self.converter)
        for key, pattern in self.keys.items():
            converter.add_tensor(self.name, key, pattern, partial(read, key))
        try:
            results = converter.convert(self.name, model=model, config=model.config)
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"{self.name} cannot be made from its stored parts: {error}") from None
        return {name: v[0] if isinstance(v, list) else v for name, v in results.items()}


def renamer(reader: Reader) -> Callable[[str], str]:
    """From a key to the model's name for it, without fusing or splitting."""
    mapping = get_model_conversion_mapping(reader.model)
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    prefix = reader.model.base_model_prefix
    return lambda key: rename_source_key(key, renamings, [], prefix, reader.state)[0]


class Routes:
    def __init__(self, reader: Reader, keys: Iterable[str]) -> None:
        self._reader = reader
        conversions = get_model_conversion_mapping(reader.model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._converters += missing_converters(reader.model)
        by_pattern = {p: each for each in self._converters for p in each.source_patterns}
        self.names: dict[str, str] = {}  # For each key, the name that the model would give it.
        self.unused: list[str] = []
        found: dict[str, Route] = {}
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = self._rename(key)
            self.names[key] = name
            converter = by_pattern[pattern] if pattern else None
            if name in reader.state and (
                name not in found or (converter and found[name].converter)
            ):
                found.setdefault(name, Route(name, converter)).keys[key] = pattern
            else:
                self.unused.append(key)
        self._routes = [found[name] for name in reader.state if name in found]
        self._refuse_loose_experts(found)
        # Transformers drops these without a word, though they may be a whole head, as for MTP.
        ignored = set(self.unused).difference(reader.unexpected(self.unused))
        reader.warn_of_unused(ignored)
        self.unused = [key for key in self.unused if key not in ignored]
        if not any(route.splits for route in self._routes):
            reader.require_complete(found)  # Before any work, where the keys alone can tell.

    def _refuse_loose_experts(self, found: Mapping[str, Route]) -> None:
        fused = {name.rpartition(".")[0] for name in self._reader.state.keys() - found.keys()}
        for key in self.unused:
            if (match := re.match(r"(.*experts)\.\d+\.", self.names[key])) and match[1] in fused:
                raise ValueError(
                    f"{self._reader.name} stores its experts one by one, as {key}, and "
                    f"Transformers has no rule to fuse them for {type(self._reader.model).__name__}"
                )

    def _rename(self, key: str) -> tuple[str, str | None]:
        prefix, state = self._reader.model.base_model_prefix, self._reader.state
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, state)
        if name not in state and key in state:
            return rename_source_key(key, [], [], prefix, state)
        return name, pattern

    def follow(self, description: str) -> Iterator[Route]:
        """In the order in which the model is saved, with a progress bar."""
        sizes = [self._reader.state[route.name].numel() for route in self._routes]
        with showing_progress(description, sum(sizes), sum(sizes) < QUICK_ELEMENTS) as advance:
            for route, size in zip(self._routes, sizes, strict=True):
                yield route
                advance(size)


def warn_of_unused_tensors(name: str) -> None:
    """Names the tensors of a checkpoint that `from_pretrained` leaves out."""
    if keys := stored_keys(name):
        reader = Reader(name, LazyTensors(), "float32")
        reader.warn_of_unused(Routes(reader, keys).unused)


def read_floats(reader: Reader, route: Route) -> Iterator[tuple[str, Tensor]]:
    """The model's tensors, as `from_pretrained` would load them."""
    tensors = route.run(reader.model, partial(reader.read_as, name=route.name))
    for name in list(tensors):
        if name not in reader.state:
            reader.warn_of_unused([name])
            continue
        reader.require_shape(name, tuple(tensors[name].shape), route.slices)
        yield name, tensors.pop(name)
