"""The loss whose gradients show how much a model's outputs change with each weight."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tsquant.model.calibration.context import (
    Float32Matmuls,
    NoFastPath,
    saving_activations_on_disk,
    substituting,
)
from tsquant.model.calibration.examples import Example
from tsquant.model.paging import PagedTensor, release_free_memory
from tsquant.weights import Weight, find_weights, role_of

_MASKED_LOGIT = -1e9


def draw(logits: Tensor) -> Tensor:
    """Samples an index from each row by inverse CDF. On a CPU, torch.multinomial is far slower."""
    ends = logits.float().softmax(-1).cumsum_(-1)
    marks = torch.rand_like(ends[..., -1:]) * ends[..., -1:]
    return torch.searchsorted(ends, marks, right=True).clamp_(max=logits.shape[-1] - 1)[..., 0]


class NoGradient(Exception):
    """The model's outputs cannot be differentiated. Its message says why."""


def _power(output: Tensor) -> Tensor:
    return output.detach().square().mean().clamp(min=1e-30)


class Objective:
    """The loss: KL divergence for a language model, and relative squared error for any other."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._is_language_model = any(role_of(weight).is_head for weight in find_weights(model))
        is_paged = any(isinstance(each, PagedTensor) for each in model.parameters())
        self._saving = saving_activations_on_disk if is_paged else nullcontext

    def outputs(self, example: Example) -> list[Tensor]:
        """Runs the model, and returns its outputs as float32 matrices without padding rows."""
        result = example.run(self._model)
        if isinstance(result, Mapping) and "logits" in result:
            result = result["logits"] if self._is_language_model else {**result, "loss": None}
        outputs = [
            example.without_padding(leaf.reshape(-1, leaf.shape[-1])).float()
            for leaf in tree_leaves(result)
            if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim and leaf.numel()
        ]
        if not outputs:
            raise NoGradient("it returns no float tensor")
        if self._is_language_model:
            outputs = [logits.clamp(min=_MASKED_LOGIT) for logits in outputs[:1]]
        for output in outputs:
            example.require_finite(output.detach(), "the model's output")
        return [output for output in outputs if output.numel()]

    def _fisher_loss(self, outputs: Sequence[Tensor]) -> Tensor:
        """Returns a random loss whose squared gradient estimates the Fisher information."""
        if self._is_language_model:
            return F.cross_entropy(outputs[0], draw(outputs[0].detach()), reduction="sum")
        largest = max(output.numel() for output in outputs)
        terms = [
            (each * torch.randn_like(each)).sum() * (largest / each.numel() / _power(each)).sqrt()
            for each in outputs
        ]
        return torch.stack(terms).sum()

    def backward(
        self,
        example: Example,
        values: Mapping[Weight, Tensor],
        on_gradient: Callable[[Weight, Tensor], None],
        observing: AbstractContextManager[None],
    ) -> None:
        """Runs the model with `values` as weights, and passes their gradients to `on_gradient`.

        The backward pass runs within `observing`.
        """

        def hand_over(weight: Weight, leaf: Tensor) -> None:
            assert leaf.grad is not None
            on_gradient(weight, leaf.grad.to_dense())
            leaf.grad = None  # Otherwise all gradients would be in memory together.

        leaves = {w: nn.Parameter(v.clone() if v.is_inference() else v) for w, v in values.items()}
        for weight, leaf in leaves.items():
            leaf.register_post_accumulate_grad_hook(partial(hand_over, weight))
        try:
            with substituting(leaves), torch.enable_grad(), self._saving():
                with NoFastPath(), Float32Matmuls():
                    if not (outputs := self.outputs(example)):
                        return  # The example is all padding.
                    loss = self._fisher_loss(outputs)
                    del outputs
                with observing:
                    loss.backward(inputs=list(leaves.values()))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            self.outputs(example)  # Raise the model's own error if it fails without gradients too.
            cause = str(error.__cause__ or error)
            raise NoGradient(cause.partition("\n")[0][:200]) from error
        release_free_memory()
