"""Records one call of a module, and turns it into a program that can replay calls like it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tsquant.runtime.arguments import Arguments, StandIn
from tsquant.runtime.effects import Effects
from tsquant.runtime.graph import Unreplayable
from tsquant.runtime.program import Program
from tsquant.runtime.recording import Recorder
from tsquant.runtime.scope import TALLY
from tsquant.runtime.snapshot import Snapshot
from tsquant.runtime.tracing import Tracer
from tsquant.runtime.twin import Twin


class HasSideEffects(Unreplayable):
    """The call changes its module or a global. Later calls may not, as after a lazy set-up."""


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


def _record(module: nn.Module, call: Arguments, recorder: Recorder) -> Effects | None:
    """Runs `forward` on placeholders. If that fails, it returns None and the recorder says why."""
    try:
        stand_in = StandIn(call, recorder.stand_in)
        with recorder:
            result = module(*stand_in.args, **stand_in.kwargs)
        return None if recorder.failure else Effects(stand_in, result, recorder.output_of)
    except Exception as error:
        recorder.fail(error, "it fails on symbolic sizes")
        return None


@torch.inference_mode(False)
@torch.no_grad()
def capture(module: nn.Module, call: Arguments, snapshot: Snapshot, tracer: Tracer) -> Recording:
    """Returns the recording of a call. It changes neither the module nor the arguments."""
    twin = Twin(module, snapshot.containers)
    recorder = Recorder(tracer, call.leaves, call.is_state(), snapshot.tensor_ids)
    try:
        effects = _record(twin.root, call, recorder)
    finally:
        changed = twin.undo_changes()
    if recorder.fill_kept_placeholders():
        raise HasSideEffects("each call stores a tensor outside its arguments and its result")
    if changed:
        raise HasSideEffects(f"each call changes {changed} in it")
    if effects is None:
        raise Unreplayable(recorder.failure, recorder.failed_in)
    snapshot.watch(recorder.weights, map(type, call.objects))
    if not snapshot.is_current():
        raise HasSideEffects("it changes during each call")
    return Recording(call.numbers, recorder.program(effects.outputs), effects)
