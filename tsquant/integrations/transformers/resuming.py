"""Lets `Trainer` resume from a checkpoint that it wrote of a model with frozen quantized weights.

`Trainer` passes the file's tensors to `load_state_dict`, without the header that names their
formats. Codes mean nothing without a format, so they are not loaded. They are only checked to be
the ones that the model has already.
"""

from typing import Any

from torch import Tensor, nn

from tsquant.checkpoint.manifest import component_key
from tsquant.errors import CheckpointError
from tsquant.tensor import QuantizedTensor


def _is_placeholder(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.shape == (0,)


def accept_own_weights(model: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Replaces the components of each weight in `state` by the model's equal weight.

    This is a pre-hook of `load_state_dict`. `state` may be one shard, with only some components.
    """
    stems = {key.rpartition(".")[0] for key in state if key.rpartition(".")[2].startswith("_")}
    for name, weight in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        if not isinstance(weight, QuantizedTensor):
            continue
        if name.rpartition(".")[0] in stems:
            for component, own in weight._components().items():
                stored = state.pop(component_key(name, component), own)
                if stored.dtype != own.dtype or not stored.to(own.device).equal(own):
                    raise CheckpointError(
                        f"{name} is quantized differently in the checkpoint than in the model, "
                        "and load_state_dict cannot read a stored format. Open the checkpoint "
                        "with from_pretrained, and use that model."
                    )
        if _is_placeholder(state.get(name)):
            state[name] = weight.detach()
