"""Helps to load and save a model that Transformers shards, by tensor parallelism or FSDP."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tsquant.model.display import InstanceMethod, remove_instance_method
from tsquant.tensor.distributed.dtensor import is_sharded


def will_be_sharded(model: PreTrainedModel) -> bool:
    """Reads the config, since Transformers shards a model only after the quantizer has seen it."""
    return getattr(model.config, "distributed_config", None) is not None


def sharded_slot(model: nn.Module, name: str) -> Tensor | None:
    """Returns the model's DTensor of that name, or None if the tensor is not sharded."""
    owner, _, leaf = name.rpartition(".")
    slot = getattr(model.get_submodule(owner), leaf, None)
    return slot if slot is not None and is_sharded(slot) else None


def device_of_shards(model: nn.Module) -> torch.device | None:
    mesh = getattr(model, "_device_mesh", None)
    return None if mesh is None else torch.device(mesh.device_type)


def hide_shards(state: dict[str, Tensor], is_wanted: Callable[[str], bool]) -> None:
    """Makes the loader hand over the wanted tensors whole, by hiding that they are DTensors.

    The loader would cut each component as it cuts the float weight. Also, a shard that is
    quantized by itself gets other scales than it has within the whole weight.
    """
    for name, tensor in state.items():
        if is_wanted(name) and is_sharded(tensor) and tensor.is_meta:
            state[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _keep_gathered_state(model: Any, saved: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns the state that the quantizer gathered. Under FSDP, Transformers gathers floats."""
    if getattr(model, "_hf_peft_config_loaded", False):
        return type(model).gather_sharded_state_dict_for_save(model, saved, state, *args, **kwargs)
    return state


def _refuse_distributed_checkpoint(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    raise ValueError(
        "Transformers cannot load a quantized model from distributed_checkpoint=True. Save without "
        "it, or use torch.distributed.checkpoint.save(model.state_dict(), ...)."
    )


_SAVING_METHODS = {
    "gather_sharded_state_dict_for_save": _keep_gathered_state,
    "save_distributed_checkpoint": _refuse_distributed_checkpoint,
}


def update_saving(model: PreTrainedModel, is_quantized: bool) -> None:
    """Overrides the saving methods of a sharded, quantized model, and otherwise restores them."""
    for name, function in _SAVING_METHODS.items():
        remove_instance_method(model, name)
        if is_quantized and will_be_sharded(model):
            vars(model)[name] = InstanceMethod(function, model)
