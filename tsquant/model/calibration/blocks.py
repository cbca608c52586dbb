"""Runs a model one block at a time, without knowing its architecture.

Every run calls the model's own `forward` from its start. The blocks that are already done return
their remembered outputs at once, and an exception ends the run when the block in hand returns. So
step `n` computes block `n`, and the code between it and the block before. A last step computes what
follows the last block.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tsquant.model.calibration.context import devices_of, reseed
from tsquant.model.calibration.examples import MAX_EXAMPLES, Example

_CONTAINERS = (nn.ModuleList, nn.Sequential)
# An entry of a list that has more matrices than this is a stage of several blocks, as in a UNet.
_MAX_MATRICES = 32


class StopRun(BaseException):
    """Ends a run early. It is not an Exception, so the model's own handlers do not catch it."""


def _is_divisible(module: nn.Module, is_listed: bool) -> bool:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):  # These are never called.
        return True
    names = [name for name, each in module.named_parameters() if each.ndim > 1]
    is_stage = sum("expert" not in name for name in names) > _MAX_MATRICES
    has_list = any(isinstance(each, _CONTAINERS) for each in module.modules())
    return has_list and (is_stage or not is_listed)


def find_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the entries of a model's outermost lists, and the modules that stand beside them."""
    for child in module.children():
        if _is_divisible(child, is_listed=isinstance(module, _CONTAINERS)):
            yield from find_blocks(child)
        elif any(each.ndim > 1 for each in child.parameters()):
            yield child


def as_zeros(output: Any) -> Any:
    """Returns a block's output with zeros, which take no memory, in place of its tensors."""
    return tree_map_only(Tensor, lambda each: each.new_zeros(()).expand(each.shape), output)


def _copy(output: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, output)  # The model may write to it.


class Stepper:
    """Runs a model whose `blocks` it has intercepted. `calls` lists those that have returned."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._devices = model, devices_of(model)
        self.calls: list[int] = []

    @property
    def step(self) -> int:
        """The step that the current run is in."""
        return self.calls[-1] + 1 if self.calls else 0

    def run(self, example: Example, outputs: dict[int, Any], last: int | None = None) -> None:
        """Runs an example up to the end of step `last`, or of the model.

        The blocks in `outputs` are skipped. It gains the output of block `last`, or else of all.
        """
        self.calls, self._example, self._outputs, self._last = [], example, outputs, last
        self._reseed()
        try:
            with suppress(StopRun):
                example.run(self._model)
        finally:
            del self._outputs

    def _reseed(self) -> None:
        """Gives a step the same random numbers in every run, whichever blocks were skipped."""
        reseed(self._devices, self.step * MAX_EXAMPLES + self._example.number)

    def _call(self, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_done = index in self._outputs
        output = _copy(self._outputs[index]) if is_done else forward(*args, **kwargs)
        self.calls.append(index)
        if index == self._last:
            self._outputs[index] = output
            raise StopRun
        if self._last is None:
            self._outputs[index] = _copy(output)
        self._reseed()
        return output


@contextmanager
def stepping(model: nn.Module, blocks: Sequence[nn.Module]) -> Iterator[Stepper]:
    """Intercepts the calls of `blocks`, which are numbered in the given order."""
    stepper = Stepper(model)
    with ExitStack() as stack:
        for index, block in enumerate(blocks):
            attributes = vars(block)
            if "forward" in attributes:
                stack.callback(attributes.update, forward=attributes["forward"])
            else:
                stack.callback(attributes.pop, "forward")
            attributes["forward"] = partial(stepper._call, index, block.forward)
        yield stepper
