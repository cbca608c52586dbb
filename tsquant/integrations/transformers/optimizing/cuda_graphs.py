"""Replays a compiled decoding step as a CUDA graph, and checks the model once for each `generate`.

Under `torch.compile(mode="reduce-overhead")`, each step first checks and unwraps every quantized
weight. For a large model that takes about as long as the GPU's work. Here, only the first steps of
a call pass through the compiler's checks. The later ones copy their inputs and replay the graph.
"""

import gc
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._dynamo import exc, lookup_backend
from torch._inductor.cudagraph_trees import clear_cublas_manager
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from transformers import StaticCache, StaticLayer

from tsquant.tensor.wrapper import WeightWrapper

_capturing = threading.Lock()


def _run_and_capture(call: Callable[[], Any], device: torch.device) -> tuple[Any, Any, Any]:
    """Runs `call`, then captures it. Returns its result, the graph, and where that writes."""
    with _capturing, torch.cuda.device(device):
        result = call()  # Kernels compile, tune and check themselves on their first run.
        gc.collect()  # Freeing an older graph during the capture would spoil it.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        # Others free cuBLAS's workspaces at will, so the graph must have one in its own memory.
        with clear_cublas_manager():
            capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
            with capture:
                outputs = call()
    return result, graph, outputs


def _address(value: Any) -> Any:
    if isinstance(value, WeightWrapper):
        return [part.data_ptr() for part in value._inner_tensors()]
    return value.data_ptr() if isinstance(value, Tensor) else value


class _Recording:
    """The CUDA graph of a step with one cache, and the buffers from which it reads its inputs."""

    def __init__(self) -> None:
        self.graph: Any = None
        self.was_replayed = False
        self._buffers: dict[Any, Tensor] = {}
        self._key = self._outputs = None

    def in_buffers(self, values: list[Any]) -> list[Any]:
        """Returns the values, with each tensor copied to the address that it had last time."""
        buffers, copies = {}, list(values)
        for index, value in enumerate(values):
            if isinstance(value, Tensor):
                kind = (index, *_kind(value), torch.is_inference_mode_enabled())
                buffer = self._buffers.get(kind)
                buffers[kind] = value.clone() if buffer is None else buffer.copy_(value)
                copies[index] = buffers[kind]
        self._buffers = buffers
        return copies

    def run(self, compiled: Any, device: torch.device, arguments: Sequence[Any]) -> Any:
        """Runs compiled code, whose arguments are all the weights, the cache and the inputs."""
        key: Any = (compiled, list(map(_address, arguments)))
        self.was_replayed = key == self._key
        if self.was_replayed:
            self.graph.replay()
            return self._outputs
        self._key = self.graph = self._outputs = None
        result, self.graph, self._outputs = _run_and_capture(partial(compiled, *arguments), device)
        self._key = key
        return result


# A recording lives as long as the first layer of its cache, which only one call uses at a time.
_recordings: WeakKeyDictionary[Any, _Recording] = WeakKeyDictionary()
_current: ContextVar[_Recording] = ContextVar("recording")


def _backend(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    devices = {each.device for each in values if isinstance(each, Tensor)}
    if len(devices) != 1 or any(node.meta.get("unbacked_bindings") for node in graph.graph.nodes):
        raise NotImplementedError("the step uses several devices, or waits for the GPU's results")
    compiled, (device,) = lookup_backend("inductor")(graph, examples), devices
    return lambda *arguments: _current.get().run(compiled, device, arguments)


def _kind(value: Any) -> tuple[Any, ...]:
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else (value,)


def _has_hooks(model: Any) -> bool:
    tables = [table for m in model.modules() for table in (m._forward_hooks, m._forward_pre_hooks)]
    # Transformers' own hooks do nothing unless a call asks for hidden states or the like.
    owners = (getattr(hook, "__module__", "") for table in tables for hook in table.values())
    return not all(owner.startswith("transformers.") for owner in owners)


def _cache_of_plain_step(inputs: dict[str, Any]) -> Any:
    """Returns the cache of a call that decodes one token and changes nothing but tensors."""
    others = [each for each in tree_leaves(inputs) if not isinstance(each, Tensor | int | None)]
    ids, cache = inputs.get("input_ids"), others[0] if len(others) == 1 else None
    is_plain = (
        type(cache) is StaticCache
        and all(type(layer) is StaticLayer and layer.is_initialized for layer in cache.layers)
        and ids is not None
        and ids.shape[-1] == 1
        and not any(value for name, value in inputs.items() if name.startswith("output_"))
    )
    return cache if is_plain else None


class GraphedStep:
    """Stands in for the model during one call of `generate`.

    `fallback` is Transformers' compiled model. It takes the steps that run Python of their own, as
    a hook or a sliding window does, and those that the compiler cannot make one graph of.
    `refusals` remembers the latter from call to call.
    """

    def __init__(self, model: Any, fallback: Callable[..., Any], refusals: set[Any]) -> None:
        self._compiled = torch.compile(model.__call__, backend=_backend, fullgraph=True)
        self._fallback, self._refusals, self._has_hooks = fallback, refusals, _has_hooks(model)
        self._checked: Any = None  # The kinds of inputs for which `_output` is the graph's.
        self._output: Any = None
        self._recording = _Recording()

    def __call__(self, **inputs: Any) -> Any:
        values, structure = tree_flatten(inputs)
        kinds = structure, list(map(_kind, values))
        if kinds == self._checked:
            self._recording.in_buffers(values)
            self._recording.graph.replay()
            return self._output  # `generate` copies the logits before the next step.
        self._checked, cache = None, _cache_of_plain_step(inputs)
        if cache is None or self._has_hooks or tuple(inputs) in self._refusals:
            return self._fallback(**inputs)
        recording = self._recording = _recordings.setdefault(cache.layers[0], _Recording())
        token = _current.set(recording)
        try:
            self._output = self._compiled(**tree_unflatten(recording.in_buffers(values), structure))
        except (exc.TorchDynamoException, exc.FailOnRecompileLimitHit):
            self._refusals.add(tuple(inputs))
            return self._fallback(**inputs)  # Tracing has changed nothing.
        finally:
            _current.reset(token)
        self._checked = kinds if recording.was_replayed else None
        return self._output
