"""Expands one call of a torch function into ATen ops, by running it on fake tensors.

That takes milliseconds. But a model makes the same calls in every block, so the result is kept as
a template, which the recorder copies for each call that has equal arguments.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode

from tsquant.kernels.cpu import CpuKernel, ops
from tsquant.runtime.graph import (
    Buffer,
    Kind,
    Layout,
    Node,
    Unreplayable,
    Value,
    leaves_of,
    map_leaves,
)
from tsquant.runtime.sizes import Sizes, size_of
from tsquant.tensor import QuantizedTensor
from tsquant.tensor.ops.fallback import ReadOnlyCopy, written_tensors

aten = torch.ops.aten
WRAPPERS = (QuantizedTensor, ReadOnlyCopy)
_PLAIN_RESULTS = (type(None), int, float, str, torch.dtype, torch.device, torch.layout)


@dataclass(slots=True)
class Wrapped:
    """A tensor subclass, such as a quantized weight, whose inner tensors are values."""

    kind: Any
    context: Any
    layout: Layout
    parts: dict[str, Value]


class Template(NamedTuple):
    formals: list[Value | Wrapped]  # What stands for each tensor argument, in order.
    nodes: list[Node]
    result: Any
    reshaped: dict[int, Value]  # The arguments whose shape changes in place, as by `unsqueeze_`.


def wrapped(tensor: Any, sizes: Sizes, value_of: Callable[[Tensor], Any]) -> Wrapped:
    names, context = tensor.__tensor_flatten__()
    parts = {name: value_of(getattr(tensor, name)) for name in names}
    layout = sizes.layout(tensor.dtype, tensor.shape, tensor.stride())
    return Wrapped(type(tensor), context, layout, parts)


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
    """Runs F.linear, and reaches a quantized weight's kernel directly, as an eager call does."""
    if (
        type(weight) is QuantizedTensor
        and weight.ndim == 2
        and not weight._spec.transposed
        and type(input) is FakeTensor
        and (input.dtype, input.shape[-1:]) == (weight.dtype, weight.shape[1:])
        and (bias is None or (bias.dtype, bias.shape) == (weight.dtype, weight.shape[:1]))
    ):
        return weight._kernel.linear(weight._packed)(input.contiguous(), bias)
    return F.linear(input, weight, bias)


def _attention(
    kernel: CpuKernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Runs scaled dot-product attention, with our kernel if that can take the arguments."""
    heads, mask = (query, key, value), attn_mask
    if (
        all(each.ndim == 4 and each.dtype == query.dtype in ops.FLOAT_TYPES for each in heads)
        and all(size > 0 for each in heads for size in each.shape)
        and key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and (query.shape[1] % key.shape[1] == 0 if enable_gqa else query.shape[1] == key.shape[1])
        and (mask is None or (mask.dtype in (torch.bool, query.dtype) and not is_causal))
        and not dropout_p
    ):
        if mask is not None:
            mask = mask.expand(*query.shape[:3], key.shape[2])
        rows: Any = [x if x is None or x.stride(3) == 1 else x.contiguous() for x in (*heads, mask)]
        scale = int(query.shape[3]) ** -0.5 if scale is None else scale
        query, key, value, mask = rows
        return kernel.attention(query, key, value, mask, scale, is_causal).transpose(1, 2)
    return F.scaled_dot_product_attention(
        *heads, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _is_fence(op: Any, args: tuple[Any, ...]) -> bool:
    """Returns whether an op may have an effect that its schema does not show."""
    if op is aten.native_batch_norm.default:
        return args[5]  # In training, it updates the running statistics.
    is_foreign = op.namespace not in ("aten", "prims", "tsquant", "transformers")
    return is_foreign or torch.Tag.nondeterministic_seeded in op.tags or not op._schema.returns


def _is_on_meta(args: Any, kwargs: dict[str, Any]) -> bool:
    devices = kwargs.get("device"), *(each.device for each in leaves_of(args, Tensor))
    return torch.device("meta") in devices


class _OpLog(TorchDispatchMode):
    """Turns the ops that run on fake tensors into nodes."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._sizes = sizes
        # The tensors are kept alive, so that Python cannot reuse their ids.
        self._values: dict[int, tuple[Tensor, Value]] = {}

    def _layout(self, tensor: Tensor) -> Layout:
        if not tensor.is_cpu:
            raise Unreplayable(f"it makes a tensor on {tensor.device.type}")
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            raise Unreplayable("it makes a sparse or a conjugate tensor")
        return self._sizes.layout(tensor.dtype, tensor.shape, tensor.stride())

    def note(self, tensor: Tensor, value: Value) -> Value:
        self._values[id(tensor)] = tensor, value
        return value

    def value_of(self, tensor: Tensor) -> Value:
        if id(tensor) in self._values:
            return self._values[id(tensor)][1]
        if isinstance(tensor, FakeTensor):
            raise Unreplayable("it makes a tensor without going through torch's dispatcher")
        layout = self._layout(tensor)  # This is a literal, as in `x[[0, 2]]`.
        return self.note(tensor, Value(Buffer(Kind.CONSTANT, layout, tensor), layout))

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return float(value) if isinstance(value, torch.SymFloat) else bool(value)
        return self.value_of(value) if isinstance(value, Tensor) else size_of(value)

    def _new(self, tensor: Any) -> Value | None:
        if not isinstance(tensor, Tensor) or id(tensor) in self._values:
            return None
        layout = self._layout(tensor)
        return self.note(tensor, Value(Buffer(Kind.TEMPORARY, layout), layout))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind in WRAPPERS for kind in types):
            return NotImplemented  # The subclass then calls its kernel's ops, which arrive here.
        kwargs = kwargs or {}
        if op.namespace == "prim" or _is_on_meta(args, kwargs):
            return op(*args, **kwargs)  # It only asks for a device, or works out a shape.
        # Within a subclass's handler, torch does not split composite ops such as `reshape`.
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return op.decompose(*args, **kwargs)
        if op is aten.lift_fresh.default:
            op = aten.lift_fresh_copy.default
        if op.is_view or op is aten._unsafe_view.default or torch.Tag.inplace_view in op.tags:
            return self._view(op, args, kwargs)
        result = op(*args, **kwargs)
        results = leaves_of(result, object)
        if op._schema.returns and not any(isinstance(each, Tensor) for each in results):
            return result  # It only asks for a size or the like.
        written = leaves_of(written_tensors(op, args, kwargs), Tensor)
        if any(self._is_resized(tensor) for tensor in written):
            raise Unreplayable(f"{op} resizes its output")
        args, kwargs = map_leaves(self._argument, (args, kwargs))
        new, writes = list(map(self._new, results)), list(map(self.value_of, written))
        self.nodes.append(Node(op, args, kwargs, new, writes, _is_fence(op, args)))
        return result

    def _is_resized(self, tensor: Tensor) -> bool:
        shapes = self.value_of(tensor).layout.shape, self._layout(tensor).shape
        before, after = map_leaves(self._sizes.example, shapes)
        return before != after

    def _view(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_):
            raise Unreplayable(f"it calls {op}")
        source, start = self.value_of(args[0]), args[0].storage_offset() * args[0].itemsize
        result = op(*args, **kwargs)
        for view in leaves_of(result, Tensor):
            offset = source.offset + size_of(view.storage_offset() * view.itemsize - start)
            self.note(view, Value(source.buffer, self._layout(view), size_of(offset)))
        return result


class Tracer:
    """Makes templates. Recordings of calls with equal sizes, as of a model's blocks, share one."""

    def __init__(self, kernel: CpuKernel) -> None:
        self.sizes = Sizes()
        self.templates: dict[Any, Template] = {}
        self.kernel = kernel
        self._fakes = FakeTensorMode(shape_env=self.sizes.environment, allow_fallback_kernels=False)
        self._fakes.cache_enabled = False  # Templates already are a cache.

    def _geometry(self, layout: Layout) -> Any:
        return map_leaves(self.sizes.symint, (layout.shape, layout.strides))

    def _fake(self, actual: Value | Wrapped, log: _OpLog) -> Tensor:
        if isinstance(actual, Wrapped):
            parts = {name: self._fake(part, log) for name, part in actual.parts.items()}
            geometry = self._geometry(actual.layout)
            return actual.kind.__tensor_unflatten__(parts, actual.context, *geometry)
        layout = actual.layout
        fake = torch.empty_strided(*self._geometry(layout), dtype=layout.dtype, device="cpu")
        log.note(fake, Value(Buffer(Kind.INPUT, layout), log._layout(fake)))
        return fake

    def trace(
        self, function: Any, args: Any, kwargs: Any, tensors: list[Tensor], actuals: list[Any]
    ) -> Template:
        """Returns the template of a call. `actuals` has the value of each of its `tensors`."""
        log = _OpLog(self.sizes)
        described: dict[int, Any] = {}

        def describe(value: Any) -> Any:
            if type(value) in WRAPPERS:
                return described.get(id(value)) or wrapped(value, self.sizes, log.value_of)
            if isinstance(value, Tensor):
                return log.value_of(value)
            if isinstance(value, (*_PLAIN_RESULTS, torch.SymInt, torch.SymFloat, torch.SymBool)):
                return value
            if value is NotImplemented:
                return value
            raise Unreplayable(f"it gets a {type(value).__name__} from {function.__name__}")

        with self._fakes, enable_python_dispatcher():
            distinct = {id(x): actual for x, actual in zip(tensors, actuals, strict=True)}
            made = {key: self._fake(actual, log) for key, actual in distinct.items()}
            fakes = [made[id(each)] for each in tensors]
            formals = list(map(describe, fakes))
            described = dict(zip(map(id, fakes), formals, strict=True))
            args, kwargs = map_leaves(
                lambda each: made[id(each)] if isinstance(each, Tensor) else each, (args, kwargs)
            )
            if function is F.scaled_dot_product_attention:
                function, args = _attention, (self.kernel, *args)
            try:
                with log:
                    result = (_linear if function is F.linear else function)(*args, **kwargs)
            except (DataDependentOutputException, DynamicOutputShapeException) as error:
                raise Unreplayable(f"its shapes depend on values, through {error.func}") from None
            now = list(map(describe, fakes))
            reshaped = {i: value for i, value in enumerate(now) if value is not formals[i]}
            return Template(formals, log.nodes, map_leaves(describe, result), reshaped)
