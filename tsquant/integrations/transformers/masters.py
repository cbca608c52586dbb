"""Keeps the masters of trainable weights in `Trainer`'s checkpoints, so that it can resume.

`Trainer` saves with `save_pretrained`, and resumes by passing the file's tensors to
`load_state_dict`. So the masters must be in that file, where other loaders ignore them. Only the
folder's name tells such a checkpoint from a final save.
"""

import json
import re
from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from tsquant.checkpoint.manifest import Manifest, component_key
from tsquant.errors import CheckpointError
from tsquant.model.display import InstanceMethod, remove_instance_method
from tsquant.model.hooks import set_load_hook
from tsquant.model.training import has_masters
from tsquant.tensor import TrainableWeight
from tsquant.weights import group_ties

# The file's header never reaches `load_state_dict`, so a tensor repeats each master's format.
_MASTER, _FORMAT = "master", "master_format"
_KEYS = rf"(^|\.)_[^.]+_{_MASTER}(_\w+)?$"
_is_checkpoint = ContextVar("is_checkpoint", default=False)


def _save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    is_trainers = re.fullmatch(rf"{PREFIX_CHECKPOINT_DIR}-\d+", Path(save_directory).name)
    token = _is_checkpoint.set(bool(is_trainers))
    try:
        return type(model).save_pretrained(model, save_directory, *args, **kwargs)
    finally:
        _is_checkpoint.reset(token)


def _description(weight: TrainableWeight) -> Tensor:
    text = json.dumps(weight.format.to_dict(), sort_keys=True)
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def _parts(weight: TrainableWeight) -> dict[str, Tensor]:
    """Returns the master and its starting scales, by their names as components."""
    scales = {f"{_MASTER}_{name}": part for name, part in weight._scales.items()}
    return {_MASTER: weight._master, **scales}


def masters_to_save(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the extra tensors of a checkpoint of `Trainer`'s, and none for any other save."""
    tensors: dict[str, Tensor] = {}
    for name, *_ in group_ties(state) if _is_checkpoint.get() else ():
        if isinstance(weight := state[name], TrainableWeight):
            parts = _parts(weight) | {_FORMAT: _description(weight)}
            tensors |= {component_key(name, key): part for key, part in parts.items()}
    return tensors


def ignore_masters(model: Any, manifest: Manifest) -> None:
    """Keeps `from_pretrained` from reporting a checkpoint's masters as unexpected."""
    if any(re.search(_KEYS, name) for name in manifest.plain):
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _KEYS}


@torch.no_grad()
def _load_masters(model: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Loads the masters and scales in `state`, which may be one shard of a checkpoint.

    This is a pre-hook of `load_state_dict`. It leaves each weight in `state` as it now is.
    """
    has_any = any(re.search(_KEYS, key) for key in state)
    weights = model.named_parameters(prefix.removesuffix("."), remove_duplicate=False)
    trainable = {name: w for name, w in weights if isinstance(w, TrainableWeight)}
    copies = []
    for name, weight in trainable.items():
        if state.pop(component_key(name, "qdata"), None) is not None and not has_any:
            raise CheckpointError(
                f"the checkpoint has no master of {name}, as only those that Trainer writes during "
                "quantization-aware training do. Open it with from_pretrained, and call "
                "tsquant.quantize_(model, trainable=True)."
            )
        own = _description(weight)
        if not state.pop(component_key(name, _FORMAT), own).cpu().equal(own):
            raise CheckpointError(
                f"{name} is {weight.format} in the model, and has another format in the file. "
                "Open that with from_pretrained, and call tsquant.quantize_(model, trainable=True)."
            )
        for component in weight._scales:  # Like the codes, these follow from the master.
            state.pop(component_key(name, component), None)
        for component, part in _parts(weight).items():
            if (stored := state.pop(component_key(name, component), None)) is not None:
                if stored.shape != part.shape:
                    raise CheckpointError(f"{name} has another shape in the checkpoint")
                copies.append((weight, part, stored))
    for weight, part, stored in copies:
        part.copy_(stored)
        torch.autograd.graph.increment_version(weight._master)
    # This replaces the placeholders, and supplies the tied names, which the file leaves out.
    if has_any:
        state.update({name: weight.detach() for name, weight in trainable.items()})


def update_checkpointing(model: nn.Module) -> None:
    """Lets a Transformers model save and load its masters, for as long as it has any."""
    is_wanted = has_masters(model)
    set_load_hook(model, _load_masters, is_wanted)
    remove_instance_method(model, "save_pretrained")
    if is_wanted:
        vars(model)["save_pretrained"] = InstanceMethod(_save_pretrained, model)
