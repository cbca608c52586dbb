"""Builds the model of a checkpoint on the meta device, where its tensors take no memory."""

import copy
from typing import Any

import torch
from transformers.utils import ContextManagers

from tsquant.errors import CheckpointError
from tsquant.integrations.transformers import sources
from tsquant.integrations.transformers.limits import Extent, check_size, limiting_parameters
from tsquant.integrations.transformers.loading import kept_in_float32, require_dtype


def build_skeleton(source: str, config: Any, dtype: torch.dtype, extent: Extent | None) -> Any:
    """Returns the model with no weight tied yet, or raises if files of `extent` cannot fill it.

    `extent` is None if the config has been checked against the files already, as a GGUF file's has.
    `config` is changed to be that of a float model in `dtype`.
    """
    require_dtype(dtype)
    is_quantized = sources.quantization_of(config) is not None
    for each in filter(None, (config, *(getattr(config, key) for key in config.sub_configs))):
        each.dtype = dtype
        vars(each).pop("quantization_config", None)
    model_class = sources.saved_class(source, config)
    contexts = model_class.get_init_context(dtype, False, False, None)
    if extent:
        contexts.append(limiting_parameters(source, extent))
    try:
        with ContextManagers(contexts):
            model = model_class(copy.deepcopy(config), **sources.class_options(config))
    except KeyError as error:  # An activation or a kind of rotary embedding is unknown.
        raise CheckpointError(
            f"the config of {source} names {error}, which Transformers does not know"
        ) from None
    except (RuntimeError, TypeError, ArithmeticError, AssertionError) as error:
        # Some size or index is negative, zero or huge.
        reason = str(error).partition("\n")[0]
        raise CheckpointError(
            f"the config of {source} describes no valid model: {reason}"
        ) from None
    if extent:
        check_size(source, model, extent, is_quantized)
    kept = kept_in_float32(model, dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name in kept and tensor.is_floating_point():
            tensor.data = tensor.data.float()
    return model
