"""Loading and saving a model that Transformers shards, by `tp_plan` or with FSDP."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tsquant.model.display import InstanceMethod, remove_instance_method
from tsquant.tensor.distributed.dtensor import is_sharded


def will_be_sharded(model: PreTrainedModel) -> bool:
    """Transformers shards the skeleton only after it has shown it to the quantizer."""
    return getattr(model.config, "distributed_config", None) is not None


def sharded_slot(model: nn.Module, name: str) -> Tensor | None:
    """The DTensor that a loaded tensor is going to be a shard of."""
    owner, _, leaf = name.rpartition(".")
    slot = getattr(model.get_submodule(owner), leaf, None)
    return slot if slot is not None and is_sharded(slot) else None


def device_of_shards(model: nn.Module) -> torch.device | None:
    mesh = getattr(model, "_device_mesh", None)
    return None if mesh is None else torch.device(mesh.device_type)


def hide_shards(state: dict[str, Tensor], names: list[str]) -> None:
    """Makes the loader hand these tensors over whole.

    It would cut each component as it cuts the float weight, and a shard that is rounded by itself
    gets other scales than it has in the whole.
    """
    for name in names:
        if is_sharded(tensor := state[name]) and tensor.is_meta:
            state[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _keep_gathered_state(model: Any, saved: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
    """The quantizer has gathered it. Under FSDP, Transformers would gather floats in its place."""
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
    for name, function in _SAVING_METHODS.items():
        remove_instance_method(model, name)
        if is_quantized and will_be_sharded(model):
            vars(model)[name] = InstanceMethod(function, model)
