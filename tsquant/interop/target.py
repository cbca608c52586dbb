"""What selection and budgets need to know about an export."""

from abc import abstractmethod
from collections.abc import Collection, Hashable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tsquant.formats import Format
from tsquant.formats.table import LUT3
from tsquant.weights import Weight


class Obstacle(NamedTuple):
    reason: str
    option: str | None = None  # What it takes, beyond quantizing for the target.


class Target:
    name: str
    quantizes_embeddings = False
    is_single_file = False  # Otherwise the export is a folder, as `save_pretrained` writes.

    @abstractmethod
    def check_destination(self, path: Path) -> None:
        """Raises an error if the export cannot be written to `path`."""

    @abstractmethod
    def write(self, model: Any, path: Path, tokenizer: Any) -> None:
        """Writes the export. It imports its writer here, so that `import tsquant` does not."""

    def check_model(self, model: nn.Module) -> None:
        """Refuses a kind of model that no option would make fit."""

    def check_together(
        self, model: nn.Module, formats: Mapping[Weight, Format], open: Collection[Weight] = ()
    ) -> None:
        """Refuses what only several weights show. The `open` ones are left to a budget."""

    @abstractmethod
    def obstacle(self, weight: Weight, format: Format) -> Obstacle | None:
        """Why the export cannot hold `format` here. It reads no values."""

    def fitted(self, weight: Weight, format: Format) -> Format:
        """With the type of scales that the export's readers use."""
        return format

    @abstractmethod
    def ladder(self, weight: Weight) -> list[Format]:
        """What a budget chooses from. The last has 8 bits, and stands in until the choice."""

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

    def cast_scales(
        self, weight: Weight, format: Format, scales: Tensor, dtype: torch.dtype, remark: str = ""
    ) -> Tensor:
        cast = scales.to(dtype)
        if changed := int((cast.to(scales.dtype) != scales).sum()):
            reason = f"its readers take scales as {dtype}, which would change {changed:,} of them"
            raise self.refusal(weight, format, Obstacle(reason + remark))
        return cast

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
