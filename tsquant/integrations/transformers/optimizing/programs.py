"""The compiled graphs of one model, which its blocks share."""

import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from tsquant.errors import warn
from tsquant.integrations.transformers import attention
from tsquant.integrations.transformers.optimizing.caches import Slot, StandIn
from tsquant.integrations.transformers.optimizing.calls import Call
from tsquant.model.progress import showing_progress
from tsquant.runtime.inputs import Graph
from tsquant.runtime.recording import Recording
from tsquant.runtime.state import BlockState, Uncompilable, column_parts

# Limit the kinds of block: each takes seconds to compile, and in some models every layer differs.
_MOST_KINDS = 4
_PLACE = re.compile(r"(layer|block)_?(idx|id|index|num|number)$")
# The compiler is not thread-safe.
_compiling = threading.Lock()


class Program(NamedTuple):
    graph: Graph
    structure: TreeSpec  # The structure of the block's result.
    is_tensor: list[bool]  # Which leaves of the result are tensors. The others are None.

    def result(self, outputs: Sequence[Tensor]) -> Any:
        if self.structure.is_leaf():
            return outputs[0]
        supply = iter(outputs)
        leaves = [next(supply) if each else None for each in self.is_tensor]
        return tree_unflatten(leaves, self.structure)


def _compile(state: BlockState, call: Call, slot: Slot | None, result: Any) -> Program | str:
    leaves, structure = tree_flatten(result)
    if result is None or not all(each is None or type(each) is Tensor for each in leaves):
        return "it returns more than tensors"
    count = len(call.tensors)

    def run(tensors: Mapping[str, Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
        cache = StandIn(call.cache, tensors=inputs[count:])
        outputs = call.invoke(attention.use_in(state.twin(tensors)), cache, inputs[:count])
        return [each for each in tree_leaves(outputs) if each is not None]

    inputs = call.inputs() + (slot.inputs() if slot else [])
    with showing_progress("Compiling", 1) as advance:
        try:
            from tsquant.runtime.compiling import compile_graph  # It takes seconds to import.

            graph = compile_graph(run, state.tensors, inputs, call.tensors[0].shape[1] > 1)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:200]
            return f"the compiler failed ({type(error).__name__}: {cause})"
        advance(1)
    return Program(graph, structure, [each is not None for each in leaves])


class Programs:
    def __init__(self, model: nn.Module) -> None:
        # If any block has column scales, every block passes that operand, so all share a graph.
        self.spare_parts = column_parts(model)
        # Programs are indexed by call, then by the ops that ran. A string is a reason for failure.
        self._known: dict[Any, dict[Any, Program | str]] = {}
        self._said: set[str] = set()

    def find(
        self, state: BlockState, call: Call, slot: Slot | None, recording: Recording, result: Any
    ) -> Program:
        """Returns the program for a call that just ran eagerly, and compiles it if it is new."""
        sizes = [each.shape for each in call.tensors + (slot.tensors if slot else [])]
        # Compare settings too, since one may matter only at sizes that the recording did not see.
        settings = [each for each in state.settings if not _PLACE.search(each[0])]
        kind = (*recording.steps, *settings)
        with _compiling:
            kinds = self._known.setdefault((call.form, type(slot), *sizes), {})
            if kind not in kinds:
                if len(kinds) >= _MOST_KINDS:
                    raise Uncompilable(f"there are more than {_MOST_KINDS} kinds of block")
                kinds[kind] = _compile(state, call, slot, result)
        if isinstance(program := kinds[kind], str):
            raise Uncompilable(program)
        return program

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)
