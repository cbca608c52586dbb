"""Trainable corrections to a quantized weight's scales, which leave its codes unchanged."""

import torch
from torch import Tensor

from tsquant.formats import Components, Format
from tsquant.formats.scales import decode_scales, encode_scales
from tsquant.formats.stored import SUPER_COMPONENTS


def is_tunable(format: Format) -> bool:
    """Says whether training can move the scales. 8-bit floats are too coarse for small steps."""
    return format.scale_type not in ("e4m3", "e8m0")


class ScaleCorrections:
    """Trainable log-factors: one for each matrix, each row and each column scale.

    A factor for each group would be more than a short training can learn, and only adds noise.
    """

    def __init__(self, components: Components, format: Format) -> None:
        self._format = format
        self._start = {name: part for name, part in components.items() if name != "qdata"}
        self.rows = torch.zeros_like(components["scale"][..., :1], dtype=torch.float32)
        self.matrix = torch.zeros_like(self.rows[..., :1, :])
        self.columns = torch.zeros_like(components.get("column_scale", self.rows[..., :0, :]))

    @property
    def factors(self) -> tuple[Tensor, ...]:
        return self.matrix, self.rows, self.columns

    def add_gradient(self, products: Tensor) -> None:
        """Accumulates the log-factors' gradients, given `products = weight * weight.grad`."""
        rows = products.sum(-1, keepdim=True)
        sums = [(self.rows, rows), (self.matrix, rows.sum(-2, keepdim=True))]
        if self._format.column_scale:
            sums.append((self.columns, products.sum(-2, keepdim=True)))
        for logarithm, gradient in sums:
            gradient = gradient.nan_to_num(0, 0, 0)  # A finite output may have no finite gradient.
            logarithm.grad = gradient if logarithm.grad is None else logarithm.grad + gradient

    def components(self) -> Components:
        """Returns every component but the codes, with the corrections applied."""
        format, result = self._format, dict(self._start)
        factor = (self.rows + self.matrix).exp()
        if format.outer_scale == "row":
            result["outer_scale"] = result["outer_scale"] * factor
        elif format.super_group:
            for name in result.keys() & SUPER_COMPONENTS:
                result[name] = encode_scales(result[name] * factor, "float16")
        else:
            for name in ("scale", "zero_point") if format.zero_point == "float" else ("scale",):
                values = decode_scales(result[name], format.scale_type) * factor
                result[name] = encode_scales(values, format.scale_type)
        if format.column_scale:
            result["column_scale"] = result["column_scale"] * self.columns.exp()
        return result
