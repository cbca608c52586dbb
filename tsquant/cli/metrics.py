"""Compares a quantized language model with the float one, one window of text at a time."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from tsquant.model.progress import showing_progress
from tsquant.tensor import QuantizedTensor

# Compare logits in chunks of tokens, because each temporary is as wide as the vocabulary.
_BLOCK_TOKENS = 64


class Scores(NamedTuple):
    kl: float  # KL(reference ‖ quantized) in nats, averaged over tokens.
    perplexity: float
    reference_perplexity: float
    top1_agreement: float
    tokens: int


def _sums(actual: Tensor, expected: Tensor, labels: Tensor) -> dict[str, float]:
    """Sums the metrics over rows of logits. The last row of a window has no label."""
    ours, theirs = actual.double().log_softmax(-1), expected.double().log_softmax(-1)
    probs = theirs.exp()
    return {
        "kl": torch.where(probs > 0, probs * (theirs - ours), 0).sum().item(),
        "loss": -ours.gather(1, labels[:, None]).sum().item(),
        "reference_loss": -theirs.gather(1, labels[:, None]).sum().item(),
        "agreed": (actual.argmax(-1) == expected.argmax(-1)).sum().item(),
    }


def _perplexity(loss: float) -> float:
    return torch.tensor(loss, dtype=torch.float64).exp().item()


@torch.no_grad()
def compare(
    quantized: nn.Module, reference: nn.Module, windows: Tensor, use_cache: bool = False
) -> Scores:
    """Runs both models on each row of token ids in `windows`, and compares their logits.

    With `use_cache`, the quantized model's keys and values pass through its KV cache.
    """
    totals: dict[str, float] = defaultdict(int)
    with showing_progress("Evaluating", len(windows)) as advance:
        for window in windows:
            actual = quantized(input_ids=window[None], use_cache=use_cache).logits[0]
            expected = reference(input_ids=window[None], use_cache=False).logits[0]
            for first in range(0, len(window), _BLOCK_TOKENS):
                rows = slice(first, first + _BLOCK_TOKENS)
                for name, value in _sums(actual[rows], expected[rows], window[1:][rows]).items():
                    totals[name] += value
            del actual, expected
            advance(1)
    if math.isnan(totals["kl"] + totals["loss"] + totals["reference_loss"]):
        side = "reference" if math.isnan(totals["reference_loss"]) else "quantized"
        raise ValueError(f"the {side} model gives NaN logits on this text")
    tokens, predicted = windows.numel(), windows[:, 1:].numel()
    return Scores(
        max(totals["kl"] / tokens, 0),
        _perplexity(totals["loss"] / predicted),
        _perplexity(totals["reference_loss"] / predicted),
        totals["agreed"] / tokens,
        tokens,
    )


class LayerErrors:
    """Measures each quantized module's relative error against the float one on the same input."""

    def __init__(self) -> None:
        self._squares: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def _add(
        self, name: str, plain: nn.Module, _: Any, args: Any, kwargs: Any, output: Any
    ) -> None:
        actual, expected = (
            tree_leaves(each)[0].float() for each in (output, plain(*args, **kwargs))
        )
        norms = torch.stack([(actual - expected).norm(), expected.norm()])
        self._squares[name] += norms.cpu().double().square()

    @contextmanager
    def recording(self, quantized: nn.Module, reference: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in quantized.named_modules():
                if any(isinstance(p, QuantizedTensor) for p in module.parameters(recurse=False)):
                    hook = partial(self._add, name, reference.get_submodule(name))
                    stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield

    def by_name(self) -> dict[str, float]:
        """Returns the errors, in the order in which the modules ran."""
        return {
            name: (error / size).nan_to_num(0).sqrt().item()
            for name, (error, size) in self._squares.items()
        }
