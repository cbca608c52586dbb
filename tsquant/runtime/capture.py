"""Records one call of a module, and turns it into a program that can replay calls like it."""

import gc
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tsquant.runtime.arguments import Arguments, StandIn
from tsquant.runtime.effects import Effects
from tsquant.runtime.graph import Kind, Unreplayable, Value
from tsquant.runtime.program import Program
from tsquant.runtime.recording import Placeholder, Recorder
from tsquant.runtime.scope import TALLY
from tsquant.runtime.sizes import size_of
from tsquant.runtime.snapshot import Snapshot
from tsquant.runtime.tracing import Tracer
from tsquant.runtime.twin import Twin


class SetsAttribute(Unreplayable):
    """The call changes its module. A later call may not, as after a lazy initialization."""


@dataclass(eq=False)
class Recording:
    numbers: tuple[Any, ...]  # The ints and floats among the arguments, which are built in.
    program: Program
    effects: Effects
    replays: int = 0

    def run(self, leaves: list[Any], defers: bool = False) -> list[Any] | None:
        """Runs the program, and counts the replay."""
        if (outputs := self.program.run(leaves, defers)) is not None:
            self.replays += 1
            if tally := TALLY.get():
                tally.replays += 1
                tally.native_ops += self.program.native_ops
                tally.torch_ops += self.program.torch_ops
        return outputs


def _record(module: nn.Module, call: Arguments, recorder: Recorder) -> Effects:
    def output_of(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return size_of(value)
        output = recorder.value_of(value)
        if type(output) is Value and (
            isinstance(value, Placeholder) or output.buffer.kind is Kind.CONSTANT
        ):
            output.buffer.is_read = True
            return output
        if isinstance(value, Placeholder):
            raise Unreplayable("it returns a view of a quantized weight")
        return None

    stand_in = StandIn(call, recorder.stand_in)
    try:
        with recorder:
            result = module(*stand_in.args, **stand_in.kwargs)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
        raise recorder.failure or Unreplayable(f"it fails on symbolic sizes ({cause})") from error
    if recorder.failure:
        raise recorder.failure
    return Effects(stand_in, result, output_of)


@torch.inference_mode(False)
@torch.no_grad()
def capture(module: nn.Module, call: Arguments, snapshot: Snapshot, tracer: Tracer) -> Recording:
    """Returns the recording of a call. It changes neither the module nor the arguments."""
    twin, recorder = (
        Twin(module, snapshot.containers),
        Recorder(tracer, call.leaves, call.is_state()),
    )
    try:
        effects = _record(twin.root, call, recorder)
    finally:
        changed = twin.undo_changes()
    if changed:
        raise SetsAttribute(f"each call changes {changed} in it")
    if recorder.has_placeholders() and (gc.collect(), recorder.has_placeholders())[1]:
        raise Unreplayable("it stores a tensor outside its arguments and its result")
    snapshot.watch(recorder.weights)
    return Recording(call.numbers, recorder.program(effects.outputs), effects)
