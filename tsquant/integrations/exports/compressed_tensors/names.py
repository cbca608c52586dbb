"""The keys of the model's original checkpoint, which are those that engines look for."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from tsquant.integrations.transformers.experts import stacks_experts


class OriginalNames:
    def __init__(self, model: Any) -> None:
        every = get_model_conversion_mapping(model, add_legacy=False)
        # A change of prefix is for odd checkpoints, so Transformers does not undo it either.
        conversions = [each for each in every if not isinstance(each, PrefixChange)]
        self._renamings = [each for each in every if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._undoing = [(each, each.reverse_transform()) for each in converters]
        self._twin = copy.copy(model)
        self._twin._weight_conversions = conversions
        self.kept: list[str] = []  # Present names that had to stay, though the original's differ.

    def _converter_of(self, name: str) -> WeightConverter | None:
        return next((c for c, undo in self._undoing if undo.rename_source_key(name)[1]), None)

    def _revert(self, name: str, marks: Tensor) -> dict[str, Tensor]:
        return revert_weight_conversion(self._twin, {name: marks})

    def _is_found_again(self, key: str, name: str) -> bool:
        return rename_source_key(key, self._renamings, [])[0] == name

    def key_of(self, name: str, is_quantized: bool) -> str:
        """The present name, where Transformers could not load the tensor under its original one."""
        if self._converter_of(name) is None:
            (key,) = self._revert(name, torch.empty(0))
            suffix = "_scale" * is_quantized
            if key == name or self._is_found_again(key + suffix, name + suffix):
                return key
        self.kept.append(name)
        return name

    def layers_of(self, name: str, count: int, rows: int) -> dict[str, tuple[int, slice]] | None:
        """For each layer in a stack of experts, its key, its expert and its rows."""
        if not (converter := self._converter_of(name)) or not stacks_experts(converter):
            return None
        marks = torch.arange(count * rows, device="cpu").view(count, rows, 1).expand(-1, -1, 2)
        layers = {}
        for key, own in self._revert(name, marks).items():
            expert, first = divmod(int(own[0, 0]), rows)
            layers[key] = (expert, slice(first, first + len(own)))
            if not own.equal(marks[layers[key]]):
                return None
        return layers
