"""Answers the calls of a module: by a replay where it can, and eagerly where it cannot.

Every module that has children gets a replayer, but normally only the outermost is reached. If that
one has to run eagerly, as around a hook, the modules inside it are replayed one by one.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from tsquant.errors import warn
from tsquant.kernels.cpu import CpuKernel
from tsquant.runtime.arguments import Arguments
from tsquant.runtime.capture import HasSideEffects, Recording, capture
from tsquant.runtime.graph import Unreplayable
from tsquant.runtime.scope import CHECKED, TALLY, setting
from tsquant.runtime.snapshot import Snapshot
from tsquant.runtime.tracing import Tracer

# A recording takes about a second, so these limits stop a module from being recorded without end.
_MOST_RECORDINGS, _MOST_FORMS, _MOST_STATES = 16, 64, 8
_MOST_UNUSED = 4  # The recordings of one form that have served only one call.
_MOST_SHORT_LIVED = 4  # The states in a row that have lasted for only one call.
_MOST_NUMBERS = 2  # The values of an int or float argument, such as `logits_to_keep`.
_MOST_CHANGING_CALLS = 3
_MOST_TRACERS = 4

_recording = threading.RLock()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_recording._at_fork_reinit)  # type: ignore[attr-defined]


class Library(NamedTuple):
    """What a model library adds to the state that a replay must respect."""

    is_idle_hook: Callable[[Any], bool]  # Says if a hook is the library's own, and can be recorded.
    is_observing: Callable[[], bool]  # Says if those hooks now report to an outer module.
    registries: Sequence[dict[Any, Any]]  # The tables in which models look up functions.


@dataclass
class _Shared:
    """What the replayers of one model have in common."""

    kernel: CpuKernel
    library: Library
    counters: frozenset[str] = frozenset()
    # Each tracer is kept with the id of the module that last used it.
    tracers: dict[Any, Any] = field(default_factory=dict)
    said: set[str] = field(default_factory=set)

    def tracer_for(self, module: nn.Module, call: Arguments) -> Tracer:
        """Returns a tracer. Blocks of one class that are called with equal sizes get the same."""
        given = (*call.args, *call.kwargs.values())
        key = type(module), *(each.shape for each in given if isinstance(each, torch.Tensor))
        tracer, user = self.tracers.pop(key, (None, None))
        # A module that comes back has failed a guard of that tracer, and would fail it again.
        if tracer is None or user == id(module) or not _OUTER.get().cause:
            tracer = Tracer(self.kernel)
        self.tracers[key] = tracer, id(module)
        if len(self.tracers) > _MOST_TRACERS:
            del self.tracers[next(iter(self.tracers))]
        return tracer


@dataclass
class _Form:
    recordings: list[Recording] = field(default_factory=list)  # The one last used comes first.
    obstacle: str | None = None  # Why no more are made.
    refused: Any = None  # The sizes of the latest call that too many unused recordings kept eager.


@dataclass(eq=False)
class _State:
    snapshot: Snapshot
    forms: dict[Any, _Form] = field(default_factory=dict)


class _Eager(NamedTuple):
    """The decision to run a call eagerly."""

    cause: str | None = None  # If it is set, the user is warned.
    form: _Form | None = None  # The form that the cause holds for.
    is_total: bool = False  # If it is set, the modules inside are not replayed either.
    within: frozenset[type] = frozenset()  # The classes of inner modules that share the cause.


# This is the decision of the innermost module that is now running eagerly for a reason.
_OUTER: ContextVar[_Eager] = ContextVar("outer", default=_Eager())  # noqa: B039


def _is_observed() -> bool:
    """Returns whether anything, such as autograd or a tracer, has to see each op."""
    return (
        torch.is_grad_enabled()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
        or forward_ad._current_level >= 0
        or eval_frame._stance.stance == "force_eager"
        or (
            torch._C._is_torch_function_mode_enabled()
            and any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())
        )
    )


class Replayer:
    """Runs a module. It is stored as `_compiled_call_impl`, like `nn.Module.compile`'s result."""

    def __init__(self, module: nn.Module, shared: _Shared) -> None:
        self._module: Any = weakref.ref(module)
        self._shared = shared
        self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves copies and pickles unoptimized, even if a module's `__getstate__` keeps this."""
        return type(None), ()

    def release(self) -> None:
        """Drops all recordings, and with them the references to weights."""
        self._states: list[_State] = []
        self.try_again()

    def try_again(self) -> None:
        """Forgets that calls have changed the module, which makes it run eagerly."""
        self._short_lived_states = self._changing_calls = 0
        self._obstacle: str | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if torch.compiler.is_compiling():
            return module._call_impl(*args, **kwargs)
        if self._is_bypassed():
            return module._call_impl(*args, **kwargs)
        try:
            outcome = self._replay(module, args, kwargs)
        except Unreplayable as cause:
            outcome = _Eager(str(cause))
        return (
            self._run_eagerly(module, args, kwargs, outcome) if type(outcome) is _Eager else outcome
        )

    def _is_bypassed(self) -> bool:
        return _is_observed() or _OUTER.get().is_total or self._shared.library.is_observing()

    def likely_recording(
        self, kwargs: dict[str, Any], checked: set[object]
    ) -> tuple[Recording, Arguments] | None:
        """Returns the recording that a call would try first, if the module was checked already."""
        state = next(iter(self._states), None)
        if state is None or state not in checked or self._is_bypassed():
            return None
        try:
            call = Arguments((), kwargs, self._shared.counters)
        except Unreplayable:
            return None
        recordings = state.forms.get(call.form, _Form()).recordings
        return next(((each, call) for each in recordings if each.numbers == call.numbers), None)

    def _run_eagerly(self, module: nn.Module, args: Any, kwargs: Any, why: _Eager) -> Any:
        if tally := TALLY.get():
            tally.eager_calls[type(module).__name__] += 1
        # The call may change modules, so they must all be checked again.
        (CHECKED.get() or set()).clear()
        outer = _OUTER.get()
        with setting(CHECKED, None), setting(_OUTER, why if why.cause or why.is_total else outer):
            result = module._call_impl(*args, **kwargs)
        # Only now is it known that the cause was not a mistake in the arguments.
        if why.form:
            why.form.obstacle = why.cause
        message = f"{type(module).__name__} runs eagerly, because {why.cause}."
        if why.cause and not outer.cause and message not in self._shared.said:
            self._shared.said.add(message)
            warn(f"{message} The modules inside it are still replayed where they can be.")
        return result

    def _current_state(self, module: nn.Module) -> _State:
        states, checked = self._states, CHECKED.get()
        if states and checked and states[0] in checked:
            return states[0]
        state = next((each for each in states if each.snapshot.is_current()), None)
        if state is None:
            library = self._shared.library
            state = _State(Snapshot(module, library.is_idle_hook, library.registries, self.release))
            self._short_lived_states += 1
            # Earlier states serve a model that switches back, as between adapters. But they must
            # not keep replaced weights alive.
            states = [x for x in states if x.snapshot.holds_only_tensors_of(state.snapshot)]
        else:
            self._short_lived_states = 0
        self._states = [state, *(each for each in states if each is not state)][:_MOST_STATES]
        if checked is not None:
            checked.add(state)
        return state

    def _replay(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if module.training:
            # PEFT leaves its wrappers in training mode, around a model that is not.
            return _Eager(
                "it is in training mode" if all(x.training for x in module.modules()) else None
            )
        if torch._C._is_any_autocast_enabled():
            return _Eager("autocast is on")
        if self._obstacle:
            return _Eager(self._obstacle)
        state = self._current_state(module)
        if state.snapshot.obstacle:
            return _Eager(state.snapshot.obstacle)
        try:
            call = Arguments(args, kwargs, self._shared.counters)
        except Unreplayable:
            # A wrapper may take anything, such as a tokenizer's output, and pass on only tensors.
            if any(child._modules for child in module.children()):
                return _Eager()
            raise
        form = state.forms.get(call.form)
        tried = form.recordings if form else []
        for recording in tried:
            if (result := self._try(recording, call, form)) is not NotImplemented:
                return result
        with _recording:
            if len(state.forms) == _MOST_FORMS and call.form not in state.forms:
                return _Eager(f"it is called in more than {_MOST_FORMS} ways")
            form = state.forms.setdefault(call.form, _Form())
            # Another thread may have recorded this call while this one waited.
            fresh = [each for each in form.recordings if each not in tried]
            # A recording outlives the loop that trusts this state, so the state is checked again.
            checked = CHECKED.get() or set()
            if is_stale := state in checked and not state.snapshot.is_current():
                checked.discard(state)
            made = None if fresh or is_stale else self._record(module, call, state, form)
        if isinstance(made, _Eager):
            return made
        if made is None:
            return self._replay(module, args, kwargs)
        if (result := self._try(made, call, form)) is NotImplemented:
            return _Eager("it changes a strided input in place, or depends on its strides", form)
        return result

    def _try(self, recording: Recording, call: Arguments, form: Any) -> Any:
        """Returns the result of the call, or NotImplemented if the recording does not fit it."""
        if recording.numbers != call.numbers or (outputs := recording.run(call.leaves)) is None:
            return NotImplemented
        if form.recordings[0] is not recording:
            form.recordings = [recording, *(x for x in form.recordings if x is not recording)]
        return recording.effects.apply(call, outputs)

    def _record(
        self, module: nn.Module, call: Arguments, state: _State, form: _Form
    ) -> Recording | _Eager:
        known, shared = form.recordings, self._shared
        if form.obstacle:
            return _Eager(form.obstacle)
        if type(module) in (outer := _OUTER.get()).within:
            return outer._replace(form=form)
        if len({call.numbers, *(each.numbers for each in known)}) > _MOST_NUMBERS:
            return _Eager()  # The modules inside seldom take that number, and do nearly all work.
        # After too many unused recordings, only sizes that come twice in a row get another.
        sizes = [getattr(leaf, "shape", leaf) for leaf in call.leaves]
        is_wasteful = sum(x.replays < 2 for x in known) >= _MOST_UNUSED and sizes != form.refused
        if len(known) >= _MOST_RECORDINGS or is_wasteful:
            form.refused = sizes
            return _Eager("its ops change with the sizes or the values of every input")
        if self._short_lived_states > _MOST_SHORT_LIVED:
            return _Eager("its attributes or weights change between all calls")
        try:
            recording = capture(module, call, state.snapshot, shared.tracer_for(module, call))
        except HasSideEffects as cause:
            self._changing_calls += 1
            if self._changing_calls < _MOST_CHANGING_CALLS and not outer.cause:
                return _Eager(is_total=True)
            self._obstacle = str(cause)
            return _Eager(self._obstacle)
        except Unreplayable as cause:
            return _Eager(str(cause), form, within=cause.within)
        if tally := TALLY.get():
            tally.recordings += 1
        shared.counters |= recording.effects.counters
        form.recordings = [recording, *known]
        return recording


def install(root: nn.Module, kernel: CpuKernel, library: Library) -> None:
    """Gives a replayer to `root`, and to each module within it that has children."""
    with torch.no_grad():  # If a private name is missing, fail now and not in `forward`.
        _is_observed()
        library.is_observing()
        torch._C._is_any_autocast_enabled()
    shared = _Shared(kernel, library)
    for module in root.modules():
        old = vars(module).get("_compiled_call_impl")
        if isinstance(old, Replayer) and old._module() is module:
            old.try_again()
        elif (module is root or module._modules) and not isinstance(module, torch.jit.ScriptModule):
            module._compiled_call_impl = Replayer(module, shared)
