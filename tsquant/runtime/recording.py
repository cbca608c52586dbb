"""Records the ops of a `forward`, by running it on placeholders that have no data.

Every torch function that the model calls arrives here, on this thread only. Sizes are symbolic.
If the model asks for a tensor's values, they are computed, and the graph gets a guard on them.
"""

import gc
import inspect
import numbers
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tsquant.runtime.graph import (
    Buffer,
    Kind,
    Node,
    Unreplayable,
    Value,
    contiguous_strides,
    leaves_of,
    map_leaves,
)
from tsquant.runtime.growth import example_capacity
from tsquant.runtime.program import Binding, Program, require_values
from tsquant.runtime.sizes import size_of
from tsquant.runtime.tracing import WRAPPERS, Template, Tracer, Wrapped, wrapped
from tsquant.tensor.ops.fallback import written_tensors

# A Python loop over tokens would give a graph that takes longer to record than it ever saves.
_MOST_NODES, _MOST_SLICES, _MOST_SLICE_SHAPES = 50_000, 80, 16
_READS_VALUES = {"__bool__", "__int__", "__float__", "__index__", "is_nonzero", "item", "tolist"}
_READS_MEMORY = {
    *("data_ptr", "storage", "untyped_storage", "storage_offset", "as_strided", "as_strided_"),
    *("numpy", "__array__", "__dlpack__", "__reduce_ex__", "__deepcopy__", "__repr__"),
    *("__format__", "__set__", "requires_grad_"),
}
_PLAIN_ARGUMENTS = {
    *(type(None), type(...), bool, int, complex, str, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Generator),
}


class Placeholder(Tensor):
    """A tensor that stands for a value of the graph."""

    _value: Value | Wrapped | None  # An input has none until it is used.
    _leaf: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        raise Unreplayable(
            f"it calls {op} where that cannot be recorded, as in TorchScript or vmap"
        )


class _NotConstant(Exception):
    pass


class _ConstantWatch(TorchDispatchMode):
    """Stops an op on constants if it is random, or if it changes one that the graph has read."""

    def __init__(self, buffer_of: Callable[[Tensor], Buffer | None]) -> None:
        super().__init__()
        self._buffer_of = buffer_of

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = leaves_of(written_tensors(op, args, kwargs or {}), Tensor)
        if (
            torch.Tag.nondeterministic_seeded in op.tags
            or op.namespace not in ("aten", "prim", "profiler")
            or any(buffer and buffer.is_read for buffer in map(self._buffer_of, written))
        ):
            raise _NotConstant
        return op(*args, **kwargs or {})


class Recorder(TorchFunctionMode):
    """Builds the graph of one call. `leaves` are the call's real tensors and counters."""

    def __init__(
        self, tracer: Tracer, leaves: Sequence[Any], is_state: Sequence[bool], known: set[int]
    ) -> None:
        """`known` has the ids of the tensors that the module holds."""
        super().__init__()
        self.weights: list[Tensor] = []  # These are all the tensors that it found, not made.
        self.failure: str | None = None  # The first is kept, in case the model catches it.
        self.failed_in: set[type] = set()  # The classes of the modules that were running then.
        self._known, self._held = known, set[Buffer]()
        self._tracer, self._sizes = tracer, tracer.sizes
        self._leaves, self._is_state = leaves, is_state
        self._nodes: list[Node] = []
        self._binding = Binding()
        self._buffers: dict[int, Buffer] = {}
        self._real: dict[int, tuple[Tensor, Value | Wrapped]] = {}
        self._placeholders: list[weakref.ref[Tensor]] = []
        self._slices: dict[Any, list[Any]] = defaultdict(list)
        self._has_effects = False

    def stand_in(self, leaf: int) -> Any:
        """Returns the placeholder of an input tensor, or the SymInt of a counter."""
        if isinstance(given := self._leaves[leaf], Tensor):
            placeholder = self._placeholder(None)
            placeholder._leaf = leaf
            return placeholder
        self._binding.counters[leaf] = self._symbol("counter", given, leaf, None)
        return self._sizes.symint(self._binding.counters[leaf])

    def fail(self, error: Exception, summary: str) -> None:
        frame = inspect.currentframe()
        while frame and not self.failure:
            if frame.f_code is nn.Module._call_impl.__code__:
                self.failed_in.add(type(frame.f_locals["self"]))
            frame = frame.f_back
        line = str(error).strip().partition("\n")[0][:200]
        is_ours = isinstance(error, Unreplayable)
        self.failure = self.failure or (
            line if is_ours else f"{summary} ({type(error).__name__}: {line})"
        )

    def output_of(self, result: Any) -> Any:
        """Returns the graph's output for a tensor or a SymInt, or None for a weight itself."""
        if not isinstance(result, Tensor):
            return size_of(result)
        value = self.value_of(result)
        if type(value) is Wrapped and isinstance(result, Placeholder):
            raise Unreplayable("it returns a view of a quantized weight")
        if type(value) is Wrapped or id(result) in self._known:
            return None
        if value.buffer.kind is Kind.WEIGHT and value.buffer not in self._held:
            value.buffer.kind = Kind.CONSTANT  # It may be new in each call, so it is copied.
        value.buffer.is_read = True
        return value

    def fill_kept_placeholders(self) -> bool:
        """Turns placeholders that the model has kept, as in a global cache, into real tensors.

        Returns whether there were any.
        """
        if any(each() is not None for each in self._placeholders):
            gc.collect()
        kept = [x for each in self._placeholders if (x := each()) is not None]
        self._placeholders.clear()
        plain = [each for each in kept if type(self.value_of(each)) is Value]
        if plain and not self._has_effects:
            outputs = self.program(list(map(self.output_of, plain))).run(self._leaves) or ()
            for placeholder, output in zip(plain, outputs, strict=False):
                torch.utils.swap_tensors(placeholder, output.clone())
        return bool(kept)

    def program(self, outputs: list[Any]) -> Program:
        return Program(self._nodes, outputs, self._binding, self._sizes, self._tracer.kernel)

    def _symbol(self, role: Any, example: int, leaf: int, axis: int | None) -> Any:
        if type(symbol := self._sizes.symbol(role, example)) is not int:
            self._binding.symbols.setdefault(symbol, (leaf, axis))
        return self._sizes.simplest(symbol)

    def _placeholder(self, value: Value | Wrapped | None) -> Placeholder:
        placeholder = Tensor._make_wrapper_subclass(Placeholder, (), device=torch.device("cpu"))
        placeholder._value = value
        self._placeholders.append(weakref.ref(placeholder))
        return placeholder

    def _input(self, leaf: int) -> Value:
        tensor = self._require_plain(self._leaves[leaf])
        shape = tuple(
            self._symbol((tensor.ndim, axis), size, leaf, axis)
            for axis, size in enumerate(tensor.shape)
        )
        layout = self._sizes.layout(tensor.dtype, shape, contiguous_strides(shape))
        self._binding.inputs.append(buffer := Buffer(Kind.INPUT, layout, leaf=leaf))
        return Value(buffer, layout)

    def _require_plain(self, tensor: Tensor) -> Tensor:
        if type(tensor) not in (Tensor, nn.Parameter):
            raise Unreplayable(f"it uses a {type(tensor).__name__}")
        if not tensor.is_cpu:
            raise Unreplayable(
                f"it is on {tensor.device.type}; on cuda, optimize it after the move"
            )
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj():
            raise Unreplayable("it uses a sparse, nested or conjugate tensor")
        return tensor

    def _buffer_of(self, tensor: Tensor) -> Buffer | None:
        return self._buffers.get(tensor.untyped_storage()._cdata)

    def _in_memory(self, tensor: Tensor, kind: Kind) -> Value:
        storage = self._require_plain(tensor).untyped_storage()
        old, count = self._buffers.get(storage._cdata), storage.nbytes() // tensor.itemsize
        # A constant can still be resized, by `out=`, until the graph has read it.
        if old is None or (old.kind is Kind.CONSTANT and not old.is_read):
            memory = tensor.detach().as_strided((count,), (1,), 0)
            whole = self._sizes.layout(memory.dtype, memory.shape, (1,))
            buffer = self._buffers.setdefault(storage._cdata, Buffer(kind, whole))
            buffer.layout, buffer.tensor = whole, memory
        layout = self._sizes.layout(tensor.dtype, tensor.shape, tensor.stride())
        offset = tensor.storage_offset() * tensor.itemsize
        return Value(self._buffers[storage._cdata], layout, offset)

    def value_of(self, tensor: Tensor) -> Any:
        """Returns the `Value` or the `Wrapped` that a tensor stands for."""
        if isinstance(tensor, Placeholder):
            tensor._value = tensor._value or self._input(tensor._leaf)
            return tensor._value
        if id(tensor) in self._real:
            return self._real[id(tensor)][1]
        value: Value | Wrapped
        if type(tensor) in WRAPPERS:
            value = wrapped(tensor, self._sizes, self.value_of)
        elif (value := self._in_memory(tensor, Kind.WEIGHT)).buffer.kind is Kind.CONSTANT:
            return value  # Its shape may yet change in place, so it is not remembered.
        elif id(tensor) in self._known:
            self._held.add(value.buffer)
        self._real[id(tensor)] = tensor, value
        self.weights.append(tensor)
        return value

    def _key(self, value: Any, tensors: list[Tensor], symbols: list[Any]) -> Any:
        """Returns all that a template depends on, and collects the tensors and the SymInts."""
        kind = type(value)
        if kind in _PLAIN_ARGUMENTS:
            return kind, value
        if isinstance(value, Tensor):
            tensors.append(value)
            if type(actual := self.value_of(value)) is Value:
                return actual.layout
            return actual.context, actual.layout, *(part.layout for part in actual.parts.values())
        if isinstance(value, tuple | list):
            return kind, *[self._key(item, tensors, symbols) for item in value]
        if kind is dict:
            return *value, self._key(list(value.values()), tensors, symbols)
        if kind is slice:
            return kind, self._key((value.start, value.stop, value.step), tensors, symbols)
        if isinstance(value, float | int):
            return kind, repr(value)
        if kind in (torch.SymInt, torch.SymFloat, torch.SymBool):
            symbols.append(value)
            return kind, value.node.expr
        if isinstance(value, type | numbers.Number):
            return kind, value
        raise Unreplayable(f"it passes a {kind.__name__} to torch")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, args, kwargs or {})
        except Exception as error:
            self.fail(error, f"{getattr(func, '__name__', func)} could not be traced")
            raise

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if getattr(function, "__module__", "").startswith("torch._ops.profiler"):
            return function(*args, **kwargs)
        tensors: list[Tensor] = []
        symbols: list[Any] = []
        key: Any = function, self._key(args, tensors, symbols), self._key(kwargs, tensors, symbols)
        actuals = list(map(self.value_of, tensors))
        # Some functions ask if two arguments are one tensor, as in self-attention.
        ids = list(map(id, tensors))
        key += tuple(map(ids.index, ids))
        if not symbols and all(map(self._is_constant, actuals)):
            try:
                return self._fold(function, args, kwargs)
            except _NotConstant:
                pass
        if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
            raise Unreplayable("it turns on gradients or autocast")
        name = function.__name__
        if name in _READS_MEMORY:
            raise Unreplayable(f"it calls {name} of a tensor")
        if name == "__contains__":
            with self:
                return bool((args[0] == args[1]).any())
        if name in _READS_VALUES:
            return function(self._peek(actuals[0]))
        if (template := self._tracer.templates.get(key)) is None:
            template = self._tracer.templates[key] = self._tracer.trace(
                function, args, kwargs, tensors, actuals
            )
            if name == "__getitem__":
                self._count_slice(actuals[0], template)
        if function is torch.cat and self._grows_state(args, kwargs, actuals, template):
            return self._grow(actuals[0], actuals[1], template.result)
        return self._instantiate(template, tensors, actuals)

    def _count_slice(self, whole: Value | Wrapped, template: Template) -> None:
        """Stops at a Python loop over the parts of a tensor, each turn of which is traced anew."""
        (slices := self._slices[whole.layout]).append(getattr(template.result, "layout", None))
        if len(slices) > _MOST_SLICES or len(set(slices)) > _MOST_SLICE_SHAPES:
            raise Unreplayable("it loops over the slices of a tensor in Python")

    def _is_constant(self, value: Value | Wrapped) -> bool:
        if type(value) is not Value:
            return False
        return value.buffer.kind is Kind.CONSTANT and not value.buffer.is_written

    def _fold(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a call on constants. Its results are real tensors, which the model may keep."""
        args, kwargs = map_leaves(self._constant, (args, kwargs))
        with _ConstantWatch(self._buffer_of):
            result = function(*args, **kwargs)
        for tensor in leaves_of(result, Tensor):
            self._in_memory(tensor, Kind.CONSTANT)
        return result

    def _constant(self, value: Any) -> Any:
        if isinstance(value, Placeholder):  # A constant that was cut with a symbolic index.
            raise _NotConstant
        return value

    def _peek(self, value: Value | Wrapped) -> Tensor:
        """Computes a value, and guards the rest of the graph on it."""
        if self._has_effects:
            # A failed guard abandons the call, which must have changed nothing by then.
            raise Unreplayable("it branches on a tensor after it has changed some state")
        if isinstance(value, Wrapped):
            raise Unreplayable("it reads the values of a quantized weight")
        value.buffer.is_read = True
        outputs = self.program([value]).run(self._leaves)
        if outputs is None:
            raise Unreplayable("its tensors changed while it was being recorded")
        self._nodes.append(Node(require_values, (value, outputs[0].clone()), {}, [], is_fence=True))
        return outputs[0]

    def _add(self, node: Node) -> None:
        for value in node.reads:
            value.buffer.is_read = True
        for buffer in (value.buffer for value in node.writes):
            if buffer.kind is Kind.GROWN or buffer.leaf in self._binding.grown:
                raise Unreplayable("it changes a cache in place after adding to it")
            # `torch.Tensor(...)` and `torch.from_numpy` are not seen here, and look like weights.
            if buffer.kind is Kind.WEIGHT and buffer not in self._held:
                raise Unreplayable("it writes to a tensor that is neither its own nor an argument")
            buffer.is_written = True
            node.is_fence |= buffer.kind in (Kind.INPUT, Kind.WEIGHT)
        self._has_effects |= node.is_fence
        self._nodes.append(node)
        if len(self._nodes) > _MOST_NODES:
            raise Unreplayable(f"it runs more than {_MOST_NODES} ops")

    def _instantiate(self, template: Template, tensors: list[Tensor], actuals: list[Any]) -> Any:
        """Adds a template's nodes to the graph, and returns its result with placeholders."""
        places: dict[Buffer, Value] = {}
        for formal, actual in zip(template.formals, actuals, strict=True):
            if isinstance(formal, Value):
                places[formal.buffer] = actual
            else:
                places |= {part.buffer: actual.parts[name] for name, part in formal.parts.items()}

        def place(value: Any) -> Any:
            if type(value) is Wrapped:
                parts = {name: place(part) for name, part in value.parts.items()}
                return Wrapped(value.kind, value.context, value.layout, parts)
            if type(value) is not Value or value.buffer.kind is Kind.CONSTANT:
                return value
            if (base := places.get(old := value.buffer)) is None:
                base = places[old] = Value(Buffer(Kind.TEMPORARY, old.layout), old.layout)
            return Value(base.buffer, value.layout, base.offset + value.offset)

        def result(value: Any) -> Any:
            if type(value) not in (Value, Wrapped):
                return value
            for index, formal in enumerate(template.formals):
                if value is template.reshaped.get(index, formal):
                    return tensors[index]
            return self._placeholder(place(value))

        for node in template.nodes:
            self._add(node.mapped(place))
        for index, value in template.reshaped.items():
            tensor = tensors[index]
            if not isinstance(tensor, Placeholder) or hasattr(tensor, "_leaf"):
                raise Unreplayable("it changes the shape of a given tensor in place")
            tensor._value = place(value)
        return map_leaves(result, template.result)

    def _grows_state(self, args: Any, kwargs: Any, actuals: list[Any], template: Template) -> bool:
        """Returns whether a `cat` appends tokens to `[batch, heads, tokens, width]` of a cache."""
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        if dim not in (2, -2) or len(actuals) != 2 or any(type(x) is not Value for x in actuals):
            return False
        old, new = actuals
        return (
            old.buffer.kind is Kind.INPUT
            and old.is_whole
            and self._is_state[old.buffer.leaf]
            and old.buffer.leaf not in self._binding.grown
            and not old.buffer.is_written
            and len(old.layout.shape) == len(new.layout.shape) == 4
            and old.layout.dtype == new.layout.dtype
            and 0 not in template.result.layout.shape
        )

    def _grow(self, old: Value, new: Value, joined: Value) -> Tensor:
        """Records a `cat` as a write behind the old tokens, in a buffer that has spare room."""
        sizes, dtype = self._sizes, old.layout.dtype
        batch, heads, length, width = shape = tuple(map(sizes.simplest, joined.layout.shape))
        capacity = sizes.symbol(
            ("capacity", dtype, shape, old.layout.shape), example_capacity(sizes.example(length))
        )
        strides = contiguous_strides((batch, heads, capacity, width))
        buffer = Buffer(Kind.GROWN, sizes.layout(dtype, shape, strides), leaf=old.buffer.leaf)
        self._binding.grown[buffer.leaf] = buffer, capacity, new.layout.shape[2]
        offset = size_of(old.layout.shape[2] * width * dtype.itemsize)
        tail = Value(buffer, sizes.layout(dtype, new.layout.shape, strides), offset)
        new.buffer.is_read = True
        self._nodes.append(Node(torch.ops.aten.copy_.default, (tail, new), {}, [], [tail]))
        return self._placeholder(Value(buffer, buffer.layout))
