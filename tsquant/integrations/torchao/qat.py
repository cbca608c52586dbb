"""Reads torchao's `QATConfig`, whose two steps start and end quantization-aware training."""

from typing import Any

from torch import nn

from tsquant.integrations.torchao.selection import is_linear, translate
from tsquant.interop.torchao.settings import is_from_torchao
from tsquant.model.selection import Filter
from tsquant.model.training import drop_masters, restore_masters, trainable_weights
from tsquant.tensor.distributed.dtensor import refuse_shards
from tsquant.weights import Role


def qat_step(config: Any) -> str | None:
    """Returns "prepare" or "convert" for a `QATConfig`, and None for anything else."""
    if not (is_from_torchao(config) and type(config).__name__ == "QATConfig"):
        return None
    if config.activation_config is not None or config.weight_config is not None:
        raise ValueError(
            "torchao's QATConfig: weight_config and activation_config name no stored format. Pass "
            "a base_config, such as IntxWeightOnlyConfig, or use trainable=True."
        )
    if hasattr(config.base_config, "fqn_to_config"):
        raise ValueError("torchao's QATConfig takes no FqnToConfig; select with a filter_fn")
    return config.step


def convert(model: nn.Module, config: Any, filter_fn: Filter | None) -> None:
    """Ends training. As in torchao, the weights become float again if there is no base config."""
    refuse_shards(model, "converting")
    formats = {
        weight: value.format
        for weight, value in trainable_weights(model)
        if any((filter_fn or is_linear)(at.module, at.module_name) for at in weight.places)
    }
    if not formats:
        raise ValueError('no selected weight is trainable; use step="prepare" before "convert"')
    if config.base_config is None:
        restore_masters(model, list(formats))
        return
    asked, _ = translate(model, config.base_config, None).options.resolve(Role())
    for weight, format in formats.items():
        # A weight that is out of range for the config's type of scales has got another type.
        if format.with_plain_scales("float32") != asked.with_plain_scales("float32"):
            raise ValueError(
                f"{weight.name} was trained as {format}, and cannot be converted to {asked}. "
                "Pass the base_config that prepared it."
            )
    drop_masters(model, list(formats))
