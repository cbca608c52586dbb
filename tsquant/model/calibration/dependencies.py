"""Finds out by trial which earlier blocks' outputs a step needs, so that others can be freed.

Most steps need only the block before. A decoder also needs the encoder, and a UNet its skips.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from tsquant.model.calibration.blocks import Stepper, as_zeros
from tsquant.model.calibration.capture import Matmul, Regions, observing_matmuls
from tsquant.model.calibration.examples import Example

_COMPARED_ROWS = 4
_TOLERANCE = 1e-3


def _are_close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    ours, theirs = (each.float().nan_to_num(0, 0, 0) for each in (actual, expected))
    return bool((ours - theirs).norm() <= _TOLERANCE * theirs.norm())


class Probe:
    """Runs an example whole, and then compares single steps with that run."""

    def __init__(self, stepper: Stepper, regions: Regions, example: Example) -> None:
        self._stepper, self._regions, self._example = stepper, regions, example
        self._outputs: dict[int, Any] = {}
        self._expected = self._results(self._outputs, None)

    def _results(self, outputs: dict[int, Any], last: int | None) -> dict[int, list[Tensor]]:
        """Returns, for each step, a few rows of each matmul's input and the block's output."""
        results = defaultdict[int, list[Tensor]](list)

        def observe(matmul: Matmul) -> None:
            samples = (rows[:_COMPARED_ROWS].clone() for rows in matmul.inputs.values())
            results[self._stepper.step].extend(samples)

        with observing_matmuls(self._regions, observe):
            self._stepper.run(self._example, outputs, last)
        for step, output in outputs.items():
            results[step] += [each for each in tree_leaves(output) if isinstance(each, Tensor)]
        return results

    def _suffices(self, step: int, kept: Collection[int]) -> bool:
        """Tells whether a step is unchanged when all outputs but those in `kept` are zeros."""
        earlier = list(self._outputs.items())[:step]
        outputs = {block: each if block in kept else as_zeros(each) for block, each in earlier}
        try:
            actual, expected = self._results(outputs, step)[step], self._expected[step]
        except ValueError:  # The model rejects the zeros.
            return False
        return len(actual) == len(expected) and all(map(_are_close, actual, expected))

    def needs(self, step: int) -> set[int] | None:
        """Returns the blocks whose outputs a step needs, or None if all of them are not enough."""
        if self._suffices(step, {step - 1}):
            return {step - 1}
        if not self._suffices(step, kept := set(range(step))):
            return None
        for block in range(step):
            if self._suffices(step, kept - {block}):
                kept.remove(block)
        return kept
