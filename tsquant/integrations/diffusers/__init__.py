"""The diffusers adapter. Only `tsquant.diffusers` and the commands import the library itself."""

import sys

from torch import nn

from tsquant.integrations.transformers import TsQuantConfig


def update_quantizers(model: nn.Module, config: TsQuantConfig | None = None) -> None:
    """Prepares the diffusers models within `model` for saving, if the adapter is in use."""
    if quantizer := sys.modules.get(f"{__name__}.quantizer"):
        quantizer.update_quantizers(model, config)
