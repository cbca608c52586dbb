"""Runs one decoder block as a compiled graph where it can, and eagerly where it cannot."""

import weakref
from typing import Any

import torch
from torch import nn
from torch._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from transformers.utils import output_capturing

from tsquant.integrations.transformers.optimizing.caches import Spy, Use, reserve
from tsquant.integrations.transformers.optimizing.calls import Call
from tsquant.integrations.transformers.optimizing.programs import Program, Programs
from tsquant.runtime.inputs import measures_of
from tsquant.runtime.recording import Recording
from tsquant.runtime.state import BlockState, Uncompilable

# After this many consecutive calls without a matching graph, a block stays eager.
_MOST_MISSES = 8
# The most `BlockState`s that a block caches. Each active adapter, for example, needs one.
_MOST_STATES = 16


class _Form:
    """The graphs for calls that share a `Call.form`, or the reason why there are none."""

    def __init__(self) -> None:
        self.use: Use | None = None
        self.programs: list[Program] = []
        self.obstacle: str | None = None


def _is_capturing_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == output_capturing.__name__


def _is_observed() -> bool:
    """Returns whether anything, such as autograd or a hook, has to see each op or module."""
    return (
        torch.is_grad_enabled()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state() is not None
        or forward_ad._current_level >= 0
        or bool(output_capturing._active_collector.get())
        or eval_frame._stance.stance == "force_eager"
        or (
            torch._C._is_torch_function_mode_enabled()
            and any(type(mode) is not DeviceContext for mode in _get_current_function_mode_stack())
        )
    )


class CompiledBlock:
    """Runs a block. It is stored as `_compiled_call_impl`, like `nn.Module.compile`'s result."""

    def __init__(self, block: nn.Module, programs: Programs) -> None:
        self._block: Any = weakref.ref(block)
        self._programs = programs
        self._by_signature: dict[Any, dict[Any, _Form]] = {}
        self._forms: dict[Any, _Form] = {}
        self.release()
        with torch.no_grad():  # If a private name is missing, fail now and not in `forward`.
            _is_observed()
            torch._C._is_any_autocast_enabled()

    def release(self) -> None:
        """Drops the references to the block's tensors and resets its misses, but keeps graphs."""
        self._state: BlockState | None = None
        self._misses = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._block()._call_impl(*args, **kwargs)
        if _is_observed():
            self._state = None  # Training may replace the weights, so drop the references.
            return self._block()._call_impl(*args, **kwargs)
        try:
            state = self._current_state()
            call = Call(args, kwargs)
            form, slot = self._forms.get(call.form), None
            if form and form.obstacle:
                raise Uncompilable(form.obstacle)
            if form and form.use:
                slot = reserve(call.cache, form.use, *call.tensors[0].shape[:2])
        except Uncompilable as cause:
            self._say_why(cause)
            return self._block()._call_impl(*args, **kwargs)

        inputs = call.tensors + slot.tensors if slot else call.tensors
        measures = measures_of(inputs, slot.strided if slot else ())
        for program in form.programs if form else ():
            if program.graph.accepts(measures):
                outputs = program.graph.run([*state.pick(program.graph.names), *inputs])
                if slot:
                    slot.commit()
                self._misses = 0
                return program.result(outputs)
        return self._learn(state, call)

    def _say_why(self, cause: object) -> None:
        self._programs.say_once(
            f"{type(self._block()).__name__} runs without compilation, because {cause}."
        )

    def _current_state(self) -> BlockState:
        if self._misses >= _MOST_MISSES:
            self._state = None
            raise Uncompilable(
                "its attributes or the kind of its inputs change with every call; "
                "optimize_ makes it try again"
            )
        if (state := self._state) is None or not state.is_current():
            state = BlockState(self._block(), _is_capturing_hook, self._programs.spare_parts)
            if len(self._by_signature) == _MOST_STATES:
                del self._by_signature[next(iter(self._by_signature))]
            self._forms = self._by_signature.setdefault(state.signature, {})
            self._state = state
        if state.obstacle:
            raise Uncompilable(state.obstacle)
        if self._block().training:
            raise Uncompilable("it is in training mode")
        if torch._C._is_any_autocast_enabled():
            raise Uncompilable("autocast is on")
        return state

    def _learn(self, state: BlockState, call: Call) -> Any:
        """Runs the call eagerly, and finds or compiles a graph for later calls like it."""
        recording = Recording(state.tensors)
        recording.note(call.tensors)
        spy = Spy(call.cache, recording, call.tensors[0])
        with recording:
            result = call.invoke(self._block()._call_impl, spy, call.tensors)
        recording.note(result)
        self._misses += 1
        if not state.is_current():
            return result  # The call set attributes, which a graph would not do.
        form = self._forms.setdefault(call.form, _Form())
        try:
            form.use = spy.found_use()
            if spy.slot or not form.use:
                program = self._programs.find(state, call, spy.slot, recording, result)
                form.programs.append(program)
            else:
                self._say_why(spy.why_no_slot)
        except Uncompilable as cause:
            form.obstacle = str(cause)
            self._say_why(cause)
        return result
