"""What selection and budgets need to know about an export."""

from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tsquant.formats import Format
from tsquant.formats.table import LUT3
from tsquant.tensor import QuantizedTensor
from tsquant.weights import Weight


class Obstacle(NamedTuple):
    reason: str
    option: str | None = None  # What it takes, beyond quantizing for the target.


class Target:
    name: str
    quantizes_embeddings: bool

    def check_model(self, model: nn.Module) -> None:
        """Refuses a kind of model that no option would make fit."""

    def check_together(
        self, model: nn.Module, formats: Mapping[Weight, Format], open: Collection[Weight] = ()
    ) -> None:
        """Refuses what only several weights show. The `open` ones are left to a budget."""

    def obstacle(self, weight: Weight, format: Format) -> Obstacle | None:
        """Why the export cannot hold `format` here. It reads no values."""
        raise NotImplementedError

    def fitted(self, weight: Weight, format: Format) -> Format:
        """With the type of scales that the export's readers use."""
        return format

    def ladder(self, weight: Weight) -> list[Format]:
        """What a budget chooses from. The last has 8 bits, and stands in until the choice."""
        raise NotImplementedError

    def bundle(self, weight: Weight) -> Hashable:
        """Equal for weights that must have one format."""
        return weight

    def refusal(self, weight: Weight, format: Format, obstacle: Obstacle) -> ValueError:
        options = " and ".join(filter(None, (self.option, obstacle.option)))
        return ValueError(
            f"{weight.name}: {self.name} cannot hold it as {format}, because {obstacle.reason}. "
            f"Quantize the float model with {options}."
        )

    def require(self, weight: Weight, format: Format) -> None:
        if obstacle := self.obstacle(weight, format):
            raise self.refusal(weight, format, obstacle)

    @property
    def option(self) -> str:
        return f"target={self.name!r}"

    def layout_obstacle(self, format: Format) -> Obstacle | None:
        """No export has the layouts that budgets and imported checkpoints may add."""
        for is_used, feature in (
            (format.column_scale, "scales for columns"),
            (format.permutation, "permutation of columns"),
            (format.scale_type == "int8" or format.outer_scale == "row", "compact scales"),
            (format.levels == LUT3.levels, "uneven levels at 3 bits"),
        ):
            if is_used:
                return Obstacle(f"it has no {feature}")
        return None


def patterns_of(*weights: Weight) -> list[str]:
    """They match these weights in every block."""
    patterns = (
        ".".join("*" if part.isdecimal() else part for part in weight.name.split("."))
        for weight in weights
    )
    return list(dict.fromkeys(patterns))


def skipping(*weights: Weight) -> str:
    """The option that leaves these weights float."""
    return f"skip={patterns_of(*weights)!r}"


def exactly(scales: Tensor, dtype: torch.dtype, weight: Weight, target: Target) -> Tensor:
    """`scales` in the type that the export's readers use, unless that would round them."""
    cast = scales.to(dtype)
    if changed := int((cast.to(scales.dtype) != scales).sum()):
        value = weight.value
        assert isinstance(value, QuantizedTensor)
        reason = f"its readers take scales as {dtype}, which would change {changed:,} of them"
        if target.name == "compressed-tensors" and dtype != torch.float32:
            reason += " (but none if the model is loaded in float32)"
        raise target.refusal(weight, value.format, Obstacle(reason))
    return cast
