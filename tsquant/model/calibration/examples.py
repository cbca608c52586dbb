"""The inputs that a model is calibrated on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

# Each takes two threads while the layers are rounded.
MAX_EXAMPLES = 1024


@dataclass(frozen=True, eq=False)
class Example:
    """The arguments of one call."""

    number: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, model: nn.Module) -> Any:
        device = next(model.parameters()).device
        # Copies, because a model may write to its input.
        args, kwargs = tree_map_only(
            Tensor, lambda tensor: tensor.detach().to(device, copy=True), (self.args, self.kwargs)
        )
        try:
            return model(*args, **kwargs)
        except (NonFiniteError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise ValueError(
                f"the model rejects calibration input {self.number}: "
                f"{type(error).__name__}: {error}"
            ) from error

    def without_padding(self, rows: Tensor) -> Tensor:
        """Takes a matrix. If it has a row for each token, drops those that a mask marks."""
        mask = self.kwargs.get("attention_mask")
        is_per_token = isinstance(mask, Tensor) and mask.ndim == 2 and mask.numel() == len(rows)
        if not is_per_token or mask.is_floating_point() or mask.all():  # type: ignore[union-attr]
            return rows
        return rows[mask.flatten().to(rows.device) != 0]  # type: ignore[union-attr]

    def require_finite(self, values: Tensor, place: str) -> None:
        if values.numel() and not (values.amin().isfinite() and values.amax().isfinite()):
            raise NonFiniteError(
                f"calibration input {self.number} gives NaN or infinite activations in {place}"
            )


class NonFiniteError(ValueError):
    pass


def _example(number: int, item: object) -> Example:
    if isinstance(item, Mapping):
        return Example(number, (), dict(item))
    if isinstance(item, tuple | list):
        return Example(number, tuple(item), {})
    if isinstance(item, Tensor):
        return Example(number, (item,), {})
    hint = "; tokenize text first" if isinstance(item, str) else ""
    raise TypeError(
        f"calibration input {number} is a {type(item).__name__}, "
        f"and not a tensor, a tuple or a dict{hint}"
    )


def read_examples(inputs: object) -> list[Example]:
    if isinstance(inputs, Tensor | Mapping):
        raise TypeError(
            f"calibration takes an iterable of inputs, but this {type(inputs).__name__} is a "
            "single one; put it in a list"
        )
    if not isinstance(inputs, Iterable) or isinstance(inputs, str | bytes):
        raise ValueError(
            f"calibration={repr(inputs)[:80]} is not valid; use 'self' or an iterable of model "
            "inputs. Only the command line takes a file"
        )
    examples = [_example(*each) for each in enumerate(islice(inputs, MAX_EXAMPLES + 1))]
    if not examples:
        raise ValueError("calibration is empty; give at least one input, or 'self'")
    if len(examples) > MAX_EXAMPLES:
        raise ValueError(
            f"calibration has more than {MAX_EXAMPLES} inputs; take a slice, or batch them"
        )
    return examples
