"""A pretrained model as a skeleton on the meta device, beside its unread tensors."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import build_glob_alternation
from transformers.utils import ContextManagers

from tsquant.checkpoint.lazy import LazyTensors, open_lazily
from tsquant.errors import warn
from tsquant.integrations.transformers.pretrained import (
    find_checkpoint_files,
    load_config,
    load_generation_config,
    quantization_of,
    saved_class,
)
from tsquant.tensor.quantized import FLOAT_DTYPES
from tsquant.weights import Weight, find_weights, group_ties

_FLOAT_TYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
# Older checkpoints hold these constants, which a model now computes for itself.
_CONSTANTS = re.compile(
    r"(^|\.)(inv_freq|position_ids|token_type_ids|masked_bias|causal_mask|_float_tensor"
    r"|(attn|attention|crossattention)\.bias|(en|de)coder\.version)$"
)
_MOST_KEYS_LISTED = 12


def _own_dtype(config: Any, tensors: LazyTensors) -> torch.dtype:
    names = map(tensors.type_name, sorted(tensors))
    return config.dtype or next(filter(None, map(_FLOAT_TYPES.get, names)), torch.float32)


def _skeleton(source: str, config: Any, dtype: torch.dtype) -> Any:
    """As `from_pretrained` builds it: its ties are still to be made."""
    if dtype not in FLOAT_DTYPES:
        raise ValueError(f"a quantized model computes in one of {FLOAT_DTYPES}, not {dtype}")
    for part in filter(None, (config, *(getattr(config, key) for key in config.sub_configs))):
        part.dtype = dtype
        vars(part).pop("quantization_config", None)
    model_class = saved_class(source, config)
    with ContextManagers(model_class.get_init_context(dtype, False, False, None)):
        model = model_class(config)
    if kept := list(model._get_dtype_plan(dtype)):
        pattern = build_glob_alternation(kept)[0]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if pattern.search(name) and tensor.is_floating_point():
                tensor.data = tensor.data.float()
    if model.can_generate():
        model.generation_config = load_generation_config(source)
    return model


class Reader:
    def __init__(self, name: str, tensors: LazyTensors, dtype: str) -> None:
        config = load_config(name)
        self.name, self.tensors = name, tensors
        self.quantization = quantization_of(config) or {}
        chosen = _own_dtype(config, tensors) if dtype == "auto" else getattr(torch, dtype)
        self.model = _skeleton(name, config, chosen)
        self.ties: dict[str, str] = self.model.all_tied_weights_keys
        # A tie's source comes before its other names, as in a saved model.
        state = self.model.state_dict(keep_vars=True).items()
        self.state: dict[str, Tensor] = dict(sorted(state, key=lambda item: item[0] in self.ties))

    def weights(self) -> list[Weight]:
        return find_weights(self.model, self.ties)

    def tie_groups(self) -> dict[str, list[str]]:
        """For each name, all names of its tensor."""
        return {name: group for group in group_ties(self.state, self.ties) for name in group}

    def read_as(self, key: str, name: str) -> Tensor:
        """In the dtype of the model's tensor `name`."""
        like, type_name = self.state[name], self.tensors.type_name(key)
        if like.is_floating_point() and like.ndim > 1 and type_name not in _FLOAT_TYPES:
            raise ValueError(
                f"{key} is stored as {type_name}, but the quantization_config of {self.name} "
                "does not say how to turn it into floats"
            )
        return self.tensors.read(key).to(like.dtype)

    def require_shape(self, name: str, shape: tuple[int, ...], slices: int = 1) -> None:
        """Of a tensor that is made of so many equal slices."""
        shape = (*(slices * side for side in shape[:1]), *shape[1:])
        if shape != (needed := tuple(self.state[name].shape)):
            raise ValueError(
                f"the shape of {name} in {self.name} does not fit its config: "
                f"it is {shape}, and the model needs {needed}"
            )

    def _not_excused(self, missing: Collection[str], unexpected: Collection[str]) -> Any:
        keys = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        self.model._adjust_missing_and_unexpected_keys(keys)
        return keys

    def require_complete(self, present: Collection[str]) -> None:
        """The model may name tensors that it does without. Those stay out of the result too."""
        groups = self.tie_groups()
        absent = [name for name in self.state if not any(n in present for n in groups[name])]
        if missing := sorted(self._not_excused(absent, ()).missing_keys):
            raise ValueError(
                f"{self.name} lacks {missing[0]}, "
                f"which {type(self.model).__name__} would fill with random values"
            )

    def unexpected(self, keys: Collection[str]) -> list[str]:
        """Those that the model does not declare as harmless leftovers."""
        return sorted(self._not_excused((), keys).unexpected_keys)

    def warn_of_unused(self, keys: Collection[str]) -> None:
        """Names the tensors that a result lacks. Many are grouped by the part that they make up."""
        unused = sorted(key for key in keys if not _CONSTANTS.search(key))
        if not unused:
            return
        modules = {name for name, _ in self.model.named_modules(remove_duplicate=False)}
        parts: dict[str, list[str]] = {}
        for key in unused:
            prefixes = accumulate(key.split("."), "{}.{}".format)
            part = next((prefix for prefix in prefixes if prefix not in modules), key)
            parts.setdefault(part if len(unused) > _MOST_KEYS_LISTED else key, []).append(key)
        listed = ", ".join(
            first + f" and {len(more)} more in {part}" * bool(more)
            for part, (first, *more) in parts.items()
        )
        warn(f"{type(self.model).__name__} has no use for {listed}; left out")


@contextmanager
def open_reader(name: str, dtype: str) -> Iterator[Reader]:
    with open_lazily(find_checkpoint_files(name)) as tensors:
        yield Reader(name, tensors, dtype)
