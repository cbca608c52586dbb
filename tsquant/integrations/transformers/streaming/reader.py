"""Reads a checkpoint one tensor at a time, with the result that `from_pretrained` would have.

The model is built on the meta device. Transformers' own rules then say which keys of the
checkpoint make up each of its tensors: a key may be renamed, fused with others, or split.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from tsquant.checkpoint.lazy import LazyTensors, open_lazily
from tsquant.errors import warn
from tsquant.integrations.transformers import sources
from tsquant.integrations.transformers.limits import Extent, check_headers
from tsquant.integrations.transformers.loading import (
    filter_keys,
    require_complete,
    require_shape,
)
from tsquant.integrations.transformers.skeleton import build_skeleton
from tsquant.interop.huggingface import missing_converters, stacks_experts
from tsquant.model.progress import QUICK_ELEMENTS, showing_progress
from tsquant.weights import group_ties

_FLOATS = {"F16": torch.half, "BF16": torch.bfloat16, "F32": torch.float, "F64": torch.double}
# Older checkpoints contain these constants, which a model now computes for itself.
_CONSTANTS = re.compile(
    r"(^|\.)(inv_freq|position_ids|token_type_ids|masked_bias|causal_mask|_float_tensor"
    r"|(attn|attention|crossattention)\.bias|(en|de)coder\.version)$"
)
_MAX_KEYS_LISTED = 12
DType = str | torch.dtype  # A dtype, its name, or "auto".


@dataclass
class KeyGroup:
    """The keys of a checkpoint that make up one tensor of the model, or are split into several."""

    name: str  # The model's name for the tensor, or for the first one after a split.
    converter: WeightConverter | None  # Fuses or splits the keys. None if a key is only renamed.
    keys: dict[str, Any] = field(default_factory=dict)  # Each key has the pattern that it matched.
    experts: int = 1  # If the keys make up one expert of a stack, this is the size of the stack.

    @property
    def splits(self) -> bool:
        targets = self.converter.target_patterns if self.converter else ()
        return len(targets) > 1 or any("*" in target for target in targets)

    def convert(self, model: Any, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Returns the model's tensors, given a function that reads each key."""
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


class Reader:
    """An open checkpoint and its model on the meta device. Call `group_keys` before reading."""

    def __init__(self, source: str, tensors: LazyTensors, model: Any, quantization: Any) -> None:
        self.source, self.tensors, self.model = source, tensors, model
        self.quantization = quantization or {}
        self.class_name = type(self.model).__name__
        self.module_names = {name for name, _ in self.model.named_modules(remove_duplicate=False)}
        self.ties: dict[str, str] = self.model.all_tied_weights_keys
        # A tied tensor's own name comes before its aliases, as in a saved model.
        state = self.model.state_dict(keep_vars=True).items()
        self.state: dict[str, Tensor] = dict(sorted(state, key=lambda item: item[0] in self.ties))
        conversions = get_model_conversion_mapping(self.model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._groups: dict[str, KeyGroup] = {}

    def tie_groups(self) -> dict[str, list[str]]:
        """Maps each name to the names of all weights that are tied to it, itself included."""
        return {name: group for group in group_ties(self.state, self.ties) for name in group}

    def rename(self, key: str) -> str:
        """Returns the model's name for a key, without fusing or splitting."""
        prefix = self.model.base_model_prefix
        return rename_source_key(key, self._renamings, [], prefix, self.state)[0]

    def match_keys(self, keys: Iterable[str]) -> tuple[dict[str, KeyGroup], dict[str, str]]:
        """Returns the keys of each of the model's tensors, and the new names of the other keys."""
        prefix, state = self.model.base_model_prefix, self.state
        converters = self._converters + missing_converters(self.model)
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        groups: dict[str, KeyGroup] = {}
        unused = {}
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, self._renamings, converters, prefix, state)
            if name not in state and key in state:
                name, pattern = rename_source_key(key, [], [], prefix, state)
            converter = by_pattern[pattern] if pattern else None
            if name in state and (name not in groups or (converter and groups[name].converter)):
                groups.setdefault(name, KeyGroup(name, converter)).keys[key] = pattern
            else:
                unused[key] = name
        return groups, unused

    def group_keys(self, keys: Iterable[str]) -> dict[str, str]:
        """Assigns keys to the model's tensors. Returns those left over, each with its new name."""
        groups, unused = self.match_keys(keys)
        self._groups = groups
        unfilled = {name.rpartition(".")[0] for name in self.state.keys() - groups.keys()}
        for key, name in unused.items():
            if (match := re.match(r"(.*experts)\.\d+\.", name)) and match[1] in unfilled:
                raise ValueError(
                    f"{self.source} stores its experts one by one, as {key}, and "
                    f"Transformers has no rule to fuse them for {self.class_name}"
                )
        # Transformers ignores these keys silently, even a whole multi-token prediction head.
        ignored = unused.keys() - filter_keys(self.model, unexpected=unused).unexpected_keys
        self.warn_of_unused(ignored)
        if not any(group.splits for group in groups.values()):
            require_complete(self.source, self.model, groups)  # Before any tensor is read.
        return {key: name for key, name in unused.items() if key not in ignored}

    def grouped_keys(self) -> set[str]:
        return {key for group in self._groups.values() for key in group.keys}

    def locate(self) -> dict[str, KeyGroup]:
        """Maps the name of each tensor that the checkpoint has to the group that it comes from."""
        return {
            name: group
            for group in self._groups.values()
            for name in ([n for n, _ in self.read_floats(group)] if group.splits else [group.name])
        }

    def groups(self, description: str) -> Iterator[KeyGroup]:
        """Yields the groups in the order in which the model is saved, with a progress bar."""
        sizes = {name: each.numel() for name, each in self.state.items() if name in self._groups}
        total = sum(sizes.values())
        with showing_progress(description, total, total < QUICK_ELEMENTS) as advance:
            for name, size in sizes.items():
                yield self._groups[name]
                advance(size)

    def split_by_expert(self, group: KeyGroup) -> list[KeyGroup]:
        """Returns a group per expert if they are stored apart, since a stack may exceed memory."""
        if not group.converter or group.splits or not stacks_experts(group.converter):
            return []
        count, columns = len(self.state[group.name]), []
        if group.experts == count or group.name in (*self.ties, *self.ties.values()):
            return []
        for pattern in group.converter.source_patterns:
            columns.append([key for key in group.keys if group.keys[key] == pattern])
            if len(columns[-1]) != count:
                raise ValueError(
                    f"{group.name} cannot be made from its stored parts: {len(columns[-1])} keys "
                    f"match {pattern!r}, and the model has {count} experts"
                )
        return [
            replace(group, keys={key: group.keys[key] for key in keys}, experts=count)
            for keys in zip(*columns, strict=True)
        ]

    def read_floats(self, group: KeyGroup) -> Iterator[tuple[str, Tensor]]:
        """Yields the names and values of the tensors that a group of unquantized keys makes up."""
        tensors = group.convert(self.model, partial(self._read, like=self.state[group.name]))
        for name in list(tensors):
            if name in self.state:
                self.require_shape(name, tensors[name].shape, group.experts)
                yield name, tensors.pop(name)
            else:
                self.warn_of_unused([name])

    def _read(self, key: str, like: Tensor) -> Tensor:
        type_name = self.tensors.type_name(key)
        if like.is_floating_point() and like.ndim > 1 and type_name not in _FLOATS:
            raise ValueError(
                f"{key} is stored as {type_name}, but the quantization_config of {self.source} "
                "does not say how to turn it into floats"
            )
        return self.tensors.read(key).to(like.dtype)

    def require_shape(self, name: str, shape: tuple[int, ...], experts: int) -> None:
        """Raises unless `experts` tensors of this shape, concatenated, fit the model's tensor."""
        whole = (experts * shape[0], *shape[1:]) if shape else shape
        require_shape(name, whole, self.state[name].shape)

    def warn_of_unused(self, keys: Collection[str]) -> None:
        """Warns of tensors that the result will lack. A long list is summarized by module."""
        unused = sorted(key for key in keys if not _CONSTANTS.search(key))
        by_owner: dict[str, list[str]] = {}
        for key in unused:
            prefixes = accumulate(key.split("."), "{}.{}".format)
            owner = next((prefix for prefix in prefixes if prefix not in self.module_names), key)
            by_owner.setdefault(owner if len(unused) > _MAX_KEYS_LISTED else key, []).append(key)
        if by_owner:
            listed = ", ".join(
                f"{first} and {len(more)} more in {owner}" if more else first
                for owner, (first, *more) in by_owner.items()
            )
            warn(f"{self.class_name} has no use for {listed}; left out")


def skeleton_for(
    source: str, tensors: LazyTensors, dtype: DType, config: Any, extent: Extent | None
) -> Any:
    """Builds the model on the meta device. With "auto", its dtype is that of the checkpoint."""
    if dtype == "auto":
        stored = (_FLOATS.get(tensors.type_name(key)) for key in sorted(tensors))
        chosen = config.dtype or next(filter(None, stored), torch.float32)
    else:
        chosen = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    return build_skeleton(source, config, chosen, extent)


@contextmanager
def open_reader(source: str, dtype: DType, config: Any = None, **hub: Any) -> Iterator[Reader]:
    """Opens a checkpoint. A `config` replaces its own, and gets the dtype but no quantization."""
    config = config or sources.load_config(source, **hub)
    check_headers(files := sources.find_checkpoint_files(source, **hub))
    with open_lazily(files) as tensors:
        extent = Extent(len([*tensors]), sum(file.stat().st_size for file in files))
        quantization = sources.quantization_of(config)
        model = skeleton_for(source, tensors, dtype, config, extent)
        reader = Reader(source, tensors, model, quantization)
        if reader.model.can_generate():
            reader.model.generation_config = sources.load_generation_config(source, **hub)
        yield reader


def warn_of_unused_tensors(source: str) -> None:
    """Warns of the tensors in a checkpoint that `from_pretrained` leaves out."""
    if keys := sources.stored_keys(source):
        config, extent = sources.load_config(source), sources.measure(source)
        reader = Reader(
            source, LazyTensors(), build_skeleton(source, config, torch.float32, extent), None
        )
        reader.warn_of_unused(reader.group_keys(keys))
