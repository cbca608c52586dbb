"""What it means for a model's outputs to stay the same."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tsquant.model.calibration.examples import Example
from tsquant.weights import find_weights, role_of

_MASKED_LOGIT = -1e9


def draw(logits: Tensor) -> Tensor:
    """One index for each row. On a CPU, torch.multinomial takes many times as long."""
    ends = logits.float().softmax(-1).cumsum_(-1)
    marks = torch.rand_like(ends[..., -1:]) * ends[..., -1:]
    return torch.searchsorted(ends, marks, right=True).clamp_(max=logits.shape[-1] - 1)[..., 0]


class NoGradient(Exception):
    """The model's outputs cannot be differentiated. Its message says why."""


def _size(output: Tensor) -> Tensor:
    return output.detach().square().mean().clamp(min=1e-30)


class Objective:
    """KL divergence for a model with a language head, and relative squared error for any other."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        roles = [role_of(weight) for weight in find_weights(model)]
        self._is_language_model = any(role.is_head for role in roles)

    def outputs(self, example: Example) -> list[Tensor]:
        """Float32 matrices, with a row for each token or example."""
        result = example.run(self._model)
        if isinstance(result, Mapping) and "logits" in result:
            is_enough = self._is_language_model
            result = result["logits"] if is_enough else {**result, "loss": None}
        outputs = [
            example.without_padding(leaf.reshape(-1, leaf.shape[-1])).float()
            for leaf in tree_leaves(result)
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim and leaf.numel()
        ]
        if not (outputs := [output for output in outputs if output.numel()]):
            raise NoGradient("it returns no float tensor")
        if self._is_language_model:
            outputs = [logits.clamp(min=_MASKED_LOGIT) for logits in outputs[:1]]
        for output in outputs:
            example.require_finite(output.detach(), "the model's output")
        return outputs

    def divergence(self, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
        """A sum, because the gradients of a mean would vanish in float16."""
        if self._is_language_model:
            ours, theirs = actual[0].log_softmax(-1), expected[0].log_softmax(-1)
            return F.kl_div(ours, theirs, log_target=True, reduction="sum")
        errors = [F.mse_loss(a, e) / _size(e) for a, e in zip(actual, expected, strict=True)]
        return torch.stack(errors).sum() * max(each.numel() for each in expected)

    def random_loss(self, outputs: Sequence[Tensor]) -> Tensor:
        """The square of its gradient is, on average, the curvature of the divergence."""
        if self._is_language_model:
            return F.cross_entropy(outputs[0], draw(outputs[0].detach()), reduction="sum")
        largest = max(output.numel() for output in outputs)
        terms = [
            (each * torch.randn_like(each)).sum() * (largest / each.numel() / _size(each)).sqrt()
            for each in outputs
        ]
        return torch.stack(terms).sum()

    def differentiate(
        self,
        example: Example,
        loss: Callable[[list[Tensor]], Tensor],
        leaves: Iterable[Tensor],
    ) -> None:
        try:
            with torch.enable_grad():
                loss(self.outputs(example)).backward(inputs=list(leaves))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            self.outputs(example)  # If it fails without gradients too, that is the error to give.
            cause = str(error.__cause__ or error)
            raise NoGradient(cause.partition("\n")[0][:200]) from error
