"""Saves any module to one file, and loads a checkpoint into a float or meta-device model."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from tsquant.checkpoint import (
    Checkpoint,
    Manifest,
    checkpoint_files,
    hash_tensors,
    header_metadata,
    open_checkpoint,
    store,
    write_file,
)
from tsquant.errors import CheckpointError, naming
from tsquant.model.conversion import update_modules
from tsquant.model.report import why_float
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.distributed.dtensor import gather_state, has_shards, refuse_shards
from tsquant.weights import assign, find_weights


def float_reasons(model: nn.Module) -> dict[str, str]:
    return {
        place.name: reason
        for weight in find_weights(model)
        if weight.value.ndim > 1 and (reason := why_float(weight))
        for place in weight.places
    }


def restore_reasons(
    model: nn.Module, manifest: Manifest, names: Mapping[str, str] | None = None
) -> None:
    """Restores why each weight is float. `names` maps the model's names to the checkpoint's."""
    for weight in find_weights(model):
        stored_names = [(names or {}).get(place.name, place.name) for place in weight.places]
        records = [manifest.plain[name] for name in stored_names if name in manifest.plain]
        weight.note_reason(records[0].reason if records else None)


def _transient_buffers(model: nn.Module, state: Collection[str]) -> dict[str, Tensor]:
    return {n: b for n, b in model.named_buffers(remove_duplicate=False) if n not in state}


def tensors_to_save(
    model: nn.Module, state: Mapping[str, Tensor], transient: Mapping[str, Tensor] | None = None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the tensors and the header's metadata for a model's state. All ranks must call it."""
    tensors, manifest = store(gather_state(state), float_reasons(model), transient)
    return tensors, header_metadata(manifest, hash_tensors(tensors))


def save_model(model: nn.Module, path: Path) -> None:
    find_weights(model)  # This raises for a lazy module, or for anything but a module.
    state = model.state_dict(keep_vars=True)
    if (whole := gather_state(state)) or not has_shards(model):  # Only the first rank writes.
        # Non-persistent buffers are saved too, as nothing else could fill them in a meta model.
        write_file(path, *tensors_to_save(model, whole, _transient_buffers(model, state)))


def require_checkpoint(files: Sequence[Path]) -> Checkpoint:
    checkpoint = open_checkpoint(files)
    if checkpoint is None:
        raise CheckpointError(f"{files[0]} is not a tsquant checkpoint: it has no tsquant metadata")
    return checkpoint


def _refuse_names(problem: str, names: Sequence[str]) -> None:
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise ValueError(f"{problem} {names[0]!r}{more}")


def require_fit(checkpoint: Checkpoint, state: Mapping[str, Tensor]) -> None:
    """Raises unless the checkpoint has just the tensors of a model's state, in their shapes."""
    records = {
        user: (name, record)
        for name, record in checkpoint.manifest.records()
        for user in (name, *record.aliases)
        if user in state or getattr(record, "kind", None) != "transient"
    }
    _refuse_names("the checkpoint lacks the model's", [n for n in state if n not in records])
    _refuse_names("the model lacks the checkpoint's", [n for n in records if n not in state])
    for user, (name, record) in records.items():
        shape = getattr(record, "outer_shape", None) or tuple(checkpoint.tensors[name].shape)
        if state[user].shape != shape:
            raise ValueError(
                f"{user!r} has shape {shape}, but the model needs {tuple(state[user].shape)}"
            )


def load_tensor(checkpoint: Checkpoint, name: str, like: Tensor, device: torch.device) -> Tensor:
    """Reads a tensor with the dtype of `like`, as `load_state_dict` would."""
    if record := checkpoint.manifest.quantized.get(name):
        keys = record.component_keys(name)
        components = {part: checkpoint.tensors[key].to(device) for part, key in keys.items()}
        dtype = like.dtype if like.is_floating_point() else record.dtype
        tensor: Tensor = QuantizedTensor._from_stored(record.read(name, components), dtype)
    else:
        # The tensor is copied, so that the model does not depend on the file.
        tensor = checkpoint.tensors[name].to(device, like.dtype, copy=True)
    return nn.Parameter(tensor, requires_grad=False) if isinstance(like, nn.Parameter) else tensor


def _read_state(checkpoint: Checkpoint, skeleton: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for name, record in checkpoint.manifest.records():
        if users := [user for user in (name, *record.aliases) if user in skeleton]:
            like = skeleton[users[0]]
            device = torch.device("cpu") if like.is_meta else like.device
            state |= dict.fromkeys(users, load_tensor(checkpoint, name, like, device))
    return state


def _assign_state(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Does what `model.load_state_dict(state, assign=True)` does, in linear time.

    torch filters a module's whole state once for each child. This splits it in one pass, and makes
    the same calls in the same order, so load hooks and `set_extra_state` see no difference.
    """
    if getattr(model.load_state_dict, "__func__", None) is not nn.Module.load_state_dict:
        model.load_state_dict(state, assign=True)  # An override may do anything, so it must run.
        return
    keys = nn.Module().load_state_dict({})  # These are empty lists, in the type that hooks expect.
    missing, unexpected = keys
    errors: list[str] = []

    def fill(module: nn.Module, own: dict[str, Tensor], prefix: str) -> None:
        metadata = {"assign_to_params_buffers": True}
        module._load_from_state_dict(own, prefix, metadata, True, missing, unexpected, errors)
        # The state is split only now, because a hook may have renamed keys.
        by_child: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in own.items():
            by_child[key[: key.find(".", len(prefix)) + 1]][key] = tensor
        for name, child in module._modules.items():
            if child is not None:
                fill(child, by_child[f"{prefix}{name}."], f"{prefix}{name}.")
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, keys)

    fill(model, state, "")
    errors += [f"Missing key {key!r}." for key in missing]
    errors += [f"Unexpected key {key!r}." for key in unexpected]
    if errors:
        raise RuntimeError(f"could not load into {type(model).__name__}: {' '.join(errors)}")


def load_model(model: nn.Module, path: Path) -> None:
    """Loads a checkpoint into `model`, which changes only once everything is read and checked."""
    find_weights(model)  # This raises for a lazy module, or for anything but a module.
    refuse_shards(model, "tsquant.load")
    checkpoint = require_checkpoint(checkpoint_files(path))
    persistent = model.state_dict(keep_vars=True)
    unfilled = {n: b for n, b in _transient_buffers(model, persistent).items() if b.is_meta}
    records = checkpoint.manifest.records()
    stored = {user for name, record in records for user in (name, *record.aliases)}
    with naming(str(path), CheckpointError), torch.inference_mode(False):
        require_fit(checkpoint, persistent | {n: b for n, b in unfilled.items() if n in stored})
        if absent := [name for name in unfilled if name not in stored]:
            raise ValueError(
                f"it cannot fill the meta buffer {absent[0]!r}, which only tsquant.save stores; "
                "use from_pretrained, or build the buffers on a real device"
            )
        state = _read_state(checkpoint, persistent | unfilled)

    for name in unfilled:
        assign(model, name, state.pop(name))
    _assign_state(model, state)
    for parameter in model.parameters():
        if isinstance(parameter, QuantizedTensor):
            parameter.requires_grad_(False)
    restore_reasons(model, checkpoint.manifest)
    update_modules(model)
