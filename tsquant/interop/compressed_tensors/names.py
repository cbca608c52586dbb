"""Maps a model's names back to its original checkpoint's keys, which vLLM and SGLang expect."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping


class OriginalNames:
    """Undoes the renaming and fusing that Transformers applies when it loads a model."""

    def __init__(self, model: Any) -> None:
        every = get_model_conversion_mapping(model, add_legacy=False)
        # A change of prefix only repairs unusual checkpoints, and Transformers does not undo it.
        conversions = [each for each in every if not isinstance(each, loading.PrefixChange)]
        self._renamings = [each for each in every if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, loading.WeightConverter)]
        self._undoing = [each.reverse_transform() for each in converters]
        self._twin = copy.copy(model)
        self._twin._weight_conversions = conversions
        self.kept: list[str] = []  # The names that `key_of` could not map back.

    def _revert(self, name: str, marks: Tensor) -> dict[str, Tensor]:
        return loading.revert_weight_conversion(self._twin, {name: marks})

    def key_of(self, name: str, is_quantized: bool) -> str:
        """Returns the original key, or `name` if Transformers could not load that key."""
        if not any(undo.rename_source_key(name)[1] for undo in self._undoing):
            (key,) = self._revert(name, torch.empty(0))
            suffix = "_scale" if is_quantized else ""
            loaded_as, _ = loading.rename_source_key(key + suffix, self._renamings, [])
            if key == name or loaded_as == name + suffix:
                return key
        self.kept.append(name)
        return name

    def layers_of(self, name: str, stack: Any) -> Iterator[tuple[str, Any]]:
        """Yields the key and weight of each layer in a stack, found by unfusing row numbers."""
        count, rows, _ = stack.shape
        marks = torch.arange(count * rows, device="cpu").view(count, rows, 1).expand(-1, -1, 2)
        for key, own in self._revert(name, marks).items():
            expert, first = divmod(int(own[0, 0]), rows)
            kept = slice(first, first + len(own))
            if not own.equal(marks[expert, kept]):
                raise ValueError(f"{name} cannot be exported, since {key} is not whole rows of it")
            yield key, stack[expert][kept]
