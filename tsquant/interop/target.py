"""The interface of an export target: the file format that `target=` and `export(to=)` name."""

from abc import abstractmethod
from collections.abc import Collection, Hashable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tsquant.formats import Activations, Format
from tsquant.formats.table import LUT3
from tsquant.weights import Weight, role_of


class Unsupported(NamedTuple):
    """The reason why a target cannot store a weight, with the option that avoids it, if any."""

    reason: str
    option: str | None = None


class Target:
    """A file format for export. Quantizing runs the export's checks too, so that it fails early."""

    name: str
    quantizes_embeddings = False
    is_single_file = False  # Otherwise the export is a folder, as `save_pretrained` writes.

    @abstractmethod
    def check_destination(self, path: Path) -> None:
        """Raises an error if the export cannot be written to `path`."""

    def check_model(self, model: nn.Module) -> None:
        """Raises a ValueError for a model that no quantization option could make exportable."""

    def check_all_weights(
        self, model: nn.Module, formats: Mapping[Weight, Format], budgeted: Collection[Weight] = ()
    ) -> None:
        """Checks rules that span weights. The formats of `budgeted` weights are not final yet."""

    @abstractmethod
    def why_unsupported(self, weight: Weight, format: Format) -> Unsupported | None:
        """Returns why the export cannot store `weight` in `format`, or None. It reads no values."""

    def why_left_float(self, weight: Weight) -> str | None:
        """Returns the reason, if any, why the target quantizes `weight` only on request."""
        return None

    def with_export_scales(self, weight: Weight, format: Format) -> Format:
        """Returns `format` with the scale dtype that the engine (vLLM or llama.cpp) uses."""
        return format

    @abstractmethod
    def candidate_formats(self, weight: Weight, activations: Activations) -> list[Format]:
        """Lists the formats that a bit budget may choose for `weight` under `activations`.

        The last has 8 bits. It is the weight's provisional format until the budget has chosen.
        """

    def shared_format_key(self, weight: Weight) -> Hashable:
        """Returns a key that is equal for weights that must share a format."""
        return weight

    def unsupported_error(
        self, weight: Weight, format: Format, unsupported: Unsupported
    ) -> ValueError:
        """Returns the error for an unsupported weight, which names the options that avoid it."""
        options = " and ".join(filter(None, (self.option, unsupported.option)))
        return ValueError(
            f"{weight.name}: {self.name} cannot hold it as {format}, because {unsupported.reason}. "
            f"Quantize the float model with {options}."
        )

    def require(self, weight: Weight, format: Format) -> None:
        if role_of(weight).is_convolution:
            unsupported = Unsupported("it has no quantized convolutions", "convolutions=None")
            raise self.unsupported_error(weight, format, unsupported)
        if found := self.why_unsupported(weight, format):
            raise self.unsupported_error(weight, format, found)

    def cast_scales(
        self, weight: Weight, format: Format, scales: Tensor, dtype: torch.dtype, remark: str = ""
    ) -> Tensor:
        """Casts scales to `dtype`, and refuses if that would round any. `remark` adds advice."""
        cast = scales.to(dtype)
        if changed := int((cast.to(scales.dtype) != scales).sum()):
            reason = f"its readers take scales as {dtype}, which would change {changed:,} of them"
            raise self.unsupported_error(weight, format, Unsupported(reason + remark))
        return cast

    @property
    def option(self) -> str:
        return f"target={self.name!r}"

    def unsupported_layout(self, format: Format) -> Unsupported | None:
        """Finds a feature that bit budgets or conversions may use, but no export supports."""
        for is_used, feature in (
            (format.column_scale, "scales for columns"),
            (format.rotation, "rotation of columns"),
            (format.permutation, "permutation of columns"),
            (format.super_group, "nested scales"),
            (format.scale_type == "int8" or format.outer_scale == "row", "compact scales"),
            (format.levels == LUT3.levels, "uneven levels at 3 bits"),
        ):
            if is_used:
                return Unsupported(f"it has no {feature}")
        return None


def patterns_of(*weights: Weight) -> list[str]:
    patterns = (
        ".".join("*" if word.isdecimal() else word for word in weight.name.split("."))
        for weight in weights
    )
    return list(dict.fromkeys(patterns))


def skip_option(*weights: Weight) -> str:
    """Returns the text of the option that leaves these weights float."""
    return f"skip={patterns_of(*weights)!r}"
