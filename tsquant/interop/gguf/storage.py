"""The ways in which a GGUF file stores a parameter differently from a Transformers model."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Takes the indices of a parameter's rows or columns, and returns them in the file's order.
Order = Callable[[Tensor], Tensor]


class Values(NamedTuple):
    """A function of a float parameter's values that the file stores instead, and its inverse."""

    to_file: Callable[[Tensor], Tensor]
    from_file: Callable[[Tensor], Tensor]


class Storage(NamedTuple):
    """How one parameter is stored. By default it is one tensor, which the gguf package names."""

    # The tensors' names inside their block. Each gets an equal share of the reordered rows.
    names: tuple[str, ...] = ()
    rows: Order | None = None
    columns: Order | None = None
    values: Values | None = None
    transposed: bool = False  # The model's last two axes are `in, out`.
    needs_float32: bool = False  # llama.cpp takes no other type. That holds for all vectors too.


def _log_of_negated(values: Tensor) -> Tensor:
    """Inverts `-exp(x)` so that applying it again gives the same bits, if any float32 does."""
    result = values.neg().double().log().float()
    for direction in (-torch.inf, torch.inf):
        neighbour = result.nextafter(torch.full_like(result, direction))
        result = neighbour.where((-result.exp() != values) & (-neighbour.exp() == values), result)
    return result


PLUS_ONE = Values(lambda values: values + 1, lambda values: values - 1)
NEGATED_EXP = Values(lambda values: -values.exp(), _log_of_negated)
GATE_AND_UP_EXPERTS = ("ffn_gate_exps.weight", "ffn_up_exps.weight")


def swap_axes(indices: Tensor, outer: int, inner: int, width: int = 1) -> Tensor:
    """Views the indices as `[-1, outer, inner, width]`, and swaps the two axes in the middle."""
    return indices.view(-1, outer, inner, width).transpose(1, 2).flatten()


def ordered(order: Order, count: int) -> Tensor:
    return order(torch.arange(count, device="cpu"))


def block_order(columns: Tensor, width: int) -> Tensor | None:
    """Returns an order of columns as one of blocks, or None if it does not move whole blocks."""
    blocks = columns[::width] // width
    within = torch.arange(width, device=columns.device)
    return blocks if columns.equal((blocks[:, None] * width + within).flatten()) else None
