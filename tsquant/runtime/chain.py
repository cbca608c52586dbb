"""Runs the steps of a token loop without handing the KV cache back to Python between them.

An ordinary call reads every tensor of the cache and then replaces it, which takes a fifth of a
small model's step. A chain feeds one step's outputs straight into the next, and updates the cache
when it is closed. So nothing else may look at the cache until then.
"""

from typing import Any

from torch import Tensor, nn

from tsquant.runtime.arguments import Arguments
from tsquant.runtime.capture import Recording
from tsquant.runtime.growth import Tails
from tsquant.runtime.replayer import Replayer
from tsquant.runtime.scope import CHECKED, setting


class _Link:
    """Repeats one recording, with other tensors for the keyword arguments."""

    def __init__(self, recording: Recording, call: Arguments, feedback: dict[int, int]) -> None:
        self._recording, self._call, self._feedback = recording, call, feedback
        self._defers = recording.program.whole_successors.items() <= feedback.items()
        places = {id(leaf): index for index, leaf in enumerate(call.leaves)}
        self._arguments = [
            (name, value, places[id(value)] if isinstance(value, Tensor) else None)
            for name, value in call.kwargs.items()
        ]
        self._outputs: list[Any] | None = None

    def step(self, kwargs: dict[str, Any]) -> Any:
        """Returns the call's result, or NotImplemented if the recording does not fit it."""
        leaves = self._call.leaves
        if len(kwargs) != len(self._arguments):
            return NotImplemented
        for name, first, leaf in self._arguments:
            value = kwargs.get(name, NotImplemented)
            if leaf is not None and type(value) is Tensor:
                leaves[leaf] = value
            elif value is not first:
                return NotImplemented
        if (outputs := self._recording.run(leaves, self._defers)) is None:
            return NotImplemented
        self._outputs = outputs
        result = self._recording.effects.apply(self._call, outputs, changes_arguments=False)
        for leaf, output in self._feedback.items():
            leaves[leaf] = outputs[output]
        return result

    def close(self) -> None:
        if self._outputs is not None:
            groups = {id(x): x for x in self._outputs if type(x) is Tails}
            views = {key: iter(tails.tensors()) for key, tails in groups.items()}
            outputs = list(self._outputs)
            for output in self._recording.program.whole_successors.values() if groups else ():
                outputs[output] = next(views[id(outputs[output])])
            self._recording.effects.apply(self._call, outputs)


class Chain:
    """Calls a module, optimized or not, and checks it for changes only at the first call."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._checked: set[object] = set()
        self._link: _Link | None = None

    def _new_link(self, kwargs: dict[str, Any]) -> _Link | None:
        replayer = self._module._compiled_call_impl
        if type(replayer) is not Replayer or type(self._module).__call__ is not nn.Module.__call__:
            return None
        if (found := replayer.likely_recording(kwargs, self._checked)) is None:
            return None
        recording, call = found
        feedback = recording.effects.feedback
        return None if feedback is None or call.has_aliases else _Link(recording, call, feedback)

    def call_unlinked(self, *args: Any, **kwargs: Any) -> Any:
        """Makes an ordinary call, after which the objects among the arguments are up to date."""
        self.close()
        with setting(CHECKED, self._checked):
            return self._module(*args, **kwargs)

    def __call__(self, **kwargs: Any) -> Any:
        self._link = self._link or self._new_link(kwargs)
        if self._link and (result := self._link.step(kwargs)) is not NotImplemented:
            return result
        return self.call_unlinked(**kwargs)

    def close(self) -> None:
        """Brings the objects among the arguments up to date. The chain can be used again."""
        link, self._link = self._link, None
        if link:
            link.close()
