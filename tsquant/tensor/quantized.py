"""`QuantizedTensor`, the tensor subclass that stores a quantized weight.

The outer tensor has a shape and a dtype but no storage. Its inner tensors, called parts, store the
codes and scales in the layout of one kernel. Ops reach their handlers through `dispatch.py`.
"""

import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tsquant.algorithms import quantize_rtn
from tsquant.errors import CheckpointError, naming, warn, warn_once
from tsquant.formats import Components, Format, GroupSize, StoredWeight
from tsquant.formats.stored import rows_as_filters
from tsquant.formats.validation import check_shape, check_weight, check_window, filter_shape
from tsquant.kernels import KERNELS, Kernel, Packed, choose_kernel
from tsquant.private import disable_dynamo
from tsquant.tensor.dispatch import HANDLERS, Hook, dispatch
from tsquant.tensor.packing import for_each_matrix, pack
from tsquant.tensor.wrapper import MARK, Address, WeightWrapper, is_exporting_to_onnx, make_wrapper

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# This part stores the indices from `weight[indices]`, so the selected experts are not copied.
SELECTION = "selection"
# A pickle uses this attribute for the fields of `Spec` that the stored layout lacks.
_EXTRAS = "_tsquant_extras"
_PICKLED = "a pickled QuantizedTensor"
_LINEAR = torch.nn.functional.linear


@dataclass(frozen=True)
class Name:
    """A weight's name in its model. All names compare equal, so layers can share compiled code."""

    text: str | None = field(default=None, compare=False, repr=False)
    # In a fake copy that the ONNX exporter has made, this returns the real weight.
    origin: Callable[[], Any] | None = field(default=None, compare=False, repr=False)


class Spec(NamedTuple):
    """Everything that describes a quantized tensor, apart from its parts and its outer shape."""

    format: Format
    kernel: str
    dtype: torch.dtype
    rows: int
    columns: int
    part_names: tuple[str, ...] = ()
    # If set, the last two axes are `in, out` and not `out, in`.
    transposed: bool = False
    # If set, the first axis runs over experts. Otherwise any leading axes repeat one matrix.
    stacked: bool = False
    # If set, this is a slice that had to be copied, so a write would not reach the original.
    read_only: bool = False
    # The unsharded weight's group size, which sharding may have reduced. Only a shard has it.
    whole_group_size: GroupSize | None = None
    name: Name = Name()
    # If set, the shape is `out, in, *window`, and each filter is a row of the matrix.
    is_convolution: bool = False


class QuantizedTensor(WeightWrapper):
    """A quantized weight, with the shape and dtype of the float weight that it represents.

    Make one with `tsquant.quantize`. Matrix products and lookups run on fused kernels. Any other
    op dequantizes the weight, and warns once.

    Example:
        >>> import torch, tsquant
        >>> weight = tsquant.quantize(torch.randn(32, 64), "int8")
        >>> weight.format.name, weight.dequantize().shape
        ('int8', torch.Size([32, 64]))
    """

    _spec: Spec
    _linear: Callable[..., Tensor | None] | None  # The shortcut for F.linear, once it is bound.
    _floats: Tensor | None = None  # A float copy, which only `storage` makes.

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        # accelerate calls the class with these arguments to rebuild a parameter that it has moved.
        if not isinstance(data, cls) and not data.is_meta:
            warn_once(
                "rebuilt as float",
                "a quantized weight was rebuilt from float values, and is now float. Offloading to "
                "disk does this; offload to the CPU to keep it quantized.",
            )
        return torch.nn.Parameter(data, requires_grad)

    @classmethod
    def _wrap(
        cls,
        parts: dict[str, Tensor],
        spec: Spec,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
    ) -> Self:
        """Builds a tensor around parts that are already packed. Nothing is copied."""
        self = make_wrapper(cls, shape, strides, spec.dtype, next(iter(parts.values())).device)
        self._spec = spec._replace(part_names=tuple(parts))
        self._linear = None
        for name, part in parts.items():
            setattr(self, f"_{name}", part)
        return self

    @classmethod
    def _from_stored(
        cls, weight: StoredWeight, dtype: torch.dtype, kernel: Kernel | None = None
    ) -> Self:
        """Packs a weight that has been checked, by default for the fastest kernel on its device."""
        kernel = kernel or choose_kernel(weight.format, weight.device, dtype)
        *experts, rows, columns = weight.matrix_shape
        spec = Spec(weight.format, kernel.name, dtype, rows, columns)
        spec = spec._replace(transposed=weight.transposed, stacked=bool(experts))
        spec = spec._replace(is_convolution=weight.is_convolution)
        return cls._wrap(pack(kernel, weight).parts, spec, weight.shape)

    @classmethod
    def _from_float(
        cls,
        weight: Tensor,
        format: Format,
        transposed: bool = False,
        is_rewrite: bool = False,
    ) -> Self:
        """Quantizes by RTN, in groups along the last axis, or the one before if `transposed`."""
        if weight.dtype not in FLOAT_DTYPES:
            raise ValueError(f"only floating-point weights can be quantized, not {weight.dtype}")
        check_shape(tuple(weight.shape))
        oriented = weight.detach().mT if transposed else weight.detach()
        stored = quantize_rtn(oriented, format, is_rewrite).with_transposed(transposed)
        return cls._from_stored(stored, weight.dtype)

    @property
    def format(self) -> Format:
        return self._spec.format

    @property
    def kernel(self) -> str:
        """The name of the kernel that this weight is packed for."""
        return self._spec.kernel

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The bytes of the packed codes and scales, without what a kernel derives from them."""
        parts = self._parts.items()
        return sum(part.nbytes for name, part in parts if name not in self._kernel.derived_parts)

    def dequantize(self) -> Tensor:
        """Returns the float tensor that this one represents."""
        if torch.compiler.is_dynamo_compiling():
            return torch.ops.aten.dequantize.self(self)
        return self._dequantize()

    def _dequantize(self) -> Tensor:
        def decode(matrix: Packed) -> dict[str, Tensor]:
            return {"floats": self._kernel.dequantize(matrix, self.dtype)}

        weight = for_each_matrix(self._kernel, decode, self._packed, self._spec.stacked)["floats"]
        if self._spec.is_convolution:
            return rows_as_filters(weight, self.shape).contiguous()
        return (weight.mT if self._spec.transposed else weight).expand(self.shape).contiguous()

    @property
    def _label(self) -> str:
        return self._spec.name.text or f"the {self.format} weight of shape {tuple(self.shape)}"

    @property
    def _is_shard(self) -> bool:
        return self._spec.whole_group_size is not None

    def _warn_once(self, cause: str, message: str) -> None:
        """Warns once per cause and weight name. Names that differ only by block count as one."""
        warn_once((cause, re.sub(r"\.\d+\.(?=.*\.)", ".*.", self._label)), message)

    def _warn_of_rounding(self, cause: str) -> None:
        self._warn_once(
            f"rounding by {cause}",
            f"{cause} rounds a quantized weight again ({self._label}), which loses any change "
            "smaller than its step. Call tsquant.dequantize_(model) first to keep the change "
            "exactly. Subtracting all that was added restores the weight.",
        )

    def _pack_like(self, weight: StoredWeight) -> Self:
        """Packs another weight, and gives it this one's dtype, name and status as a shard."""
        spec = self._spec
        packed = self._from_stored(weight, spec.dtype)
        return packed._alias(whole_group_size=spec.whole_group_size, name=spec.name)

    def _zeros(self, device: torch.device) -> Self:
        spec = self._spec
        flags = spec.transposed, spec.is_convolution
        return self._pack_like(StoredWeight.zeros(spec.format, self.shape, device, *flags))

    def _as_matrix(self) -> Self:
        """Returns the matrix of a convolution's filters, which shares its parts."""
        return self._wrap(
            self._parts, self._spec._replace(is_convolution=False), self._stored_shape
        )

    def _as_filters(self, shape: Sequence[int]) -> Self:
        """Undoes `_as_matrix`, for a convolution's weight of the given shape."""
        return self._wrap(self._parts, self._spec._replace(is_convolution=True), shape)

    @property
    def _is_repeated(self) -> bool:
        """Whether leading axes repeat one matrix, as after `expand`."""
        return not self._spec.is_convolution and self.ndim != 2 + self._spec.stacked

    @property
    def _kernel(self) -> Kernel:
        return KERNELS[self._spec.kernel]

    @property
    def _parts(self) -> dict[str, Tensor]:
        return {name: getattr(self, f"_{name}") for name in self._spec.part_names}

    @property
    def _first_part(self) -> Tensor:
        return getattr(self, f"_{self._spec.part_names[0]}")

    @property
    def _packed(self) -> Packed:
        parts, spec = self._parts, self._spec
        if (selection := parts.pop(SELECTION, None)) is not None:
            parts = {name: part[selection] for name, part in parts.items()}
        return Packed(parts, spec.format, spec.rows, spec.columns)

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self._spec.stacked], self._spec.rows, self._spec.columns)

    def _components(self) -> Components:
        return for_each_matrix(self._kernel, self._kernel.unpack, self._packed, self._spec.stacked)

    def _stored(self) -> StoredWeight:
        """Unpacks the weight. Axes that only repeat one matrix are left out."""
        stored = StoredWeight(self._components(), self.format, self._stored_shape)
        if self._spec.is_convolution:
            return stored._replace(shape=tuple(self.shape), is_convolution=True)
        return stored.with_transposed(self._spec.transposed)

    def _take_parts(self, source: "QuantizedTensor") -> None:
        """Overwrites this tensor and its aliases with a weight of the same format and shape."""
        packed = source._packed
        if source._kernel is not self._kernel or packed.parts.keys() != self._parts.keys():
            packed = pack(self._kernel, source._stored().to(self.device))
        for name, part in self._parts.items():
            part.copy_(packed.parts[name])

    def _alias(self, **changes: Any) -> Self:
        """Returns a tensor that shares this one's parts, with the given changes to its `Spec`."""
        return self._wrap(self._parts, self._spec._replace(**changes), self.shape, self.stride())

    def storage(self) -> Any:
        """Returns the storage of a float copy, which safetensors then reads through `data_ptr`."""
        # Warn once per weight, so that an earlier save of another model cannot silence this.
        if self._floats is None:
            warn(
                "a quantized weight is being stored as floats, at full size. To store it "
                'quantized, use tsquant.save, or call tsquant.quantize_(model, skip="*") on the '
                "very model whose save_pretrained you call. That changes no weight. A diffusers "
                "model needs `import tsquant.diffusers` before that call."
            )
        values = self._dequantize()
        self._floats = values if self._floats is None else self._floats.copy_(values)
        return self._floats.untyped_storage()

    def data_ptr(self) -> int:
        if self._floats is not None:
            return self._floats.data_ptr()
        address = Address(self._first_part.data_ptr())
        address.weight = weakref.ref(self)
        return address

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        HANDLERS[Hook.SET_DATA](self, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"QuantizedTensor({self.format}, shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device={self.device}, kernel={self.kernel})"
        )

    def _foreign_attributes(self) -> dict[str, Any]:
        """Returns the attributes that other code has set on this tensor."""
        own = {"_spec", "_linear", "_floats", *(f"_{name}" for name in self._spec.part_names)}
        return {k: v for k, v in vars(self).items() if k not in own and not k.startswith(MARK)}

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Pickle the kernel-independent stored layout, so that the weight loads under any kernel.
        spec = self._spec
        stored = (self._components(), spec.format.to_dict(), self._stored_shape, spec.dtype)
        attributes = self._foreign_attributes() | {_EXTRAS: (spec.name.text, spec.whole_group_size)}
        outer = (tuple(self.shape), self.requires_grad, attributes)
        if spec.is_convolution:
            return _rebuild_convolution_v2, stored + outer
        return _rebuild_v1, (*stored, spec.transposed, *outer)

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: Sequence[int], outer_stride: Any, module: Any, mp_policy: Any
    ) -> Any:
        return HANDLERS[Hook.FSDP_PRE_ALL_GATHER](self, mesh.size(), outer_size)

    def fsdp_post_all_gather(self, *args: Any, out: Any = None) -> Any:
        return HANDLERS[Hook.FSDP_POST_ALL_GATHER](self, *args, out)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        """Returns the tensor that torch.distributed.checkpoint saves from and loads into."""
        return HANDLERS[Hook.DCP_SHARD](self, index.fqn, (0,) * self.ndim, self.shape)

    def __tensor_flatten__(self) -> tuple[list[str], Spec]:
        spec = self._spec
        if is_exporting_to_onnx() and type(self._first_part) is Tensor:
            spec = spec._replace(name=Name(spec.name.text, weakref.ref(self)))
        return [f"_{name}" for name in spec.part_names], spec

    def _origin(self) -> "QuantizedTensor":
        """Returns the real weight that the ONNX exporter has made this fake copy of."""
        origin = self._spec.name.origin
        return self if origin is None else origin()

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], spec: Spec, shape: Sequence[int], strides: Sequence[int]
    ) -> Self:
        parts = {name: inner[f"_{name}"] for name in spec.part_names}
        return cls._wrap(parts, spec, shape, strides)

    def _stable_hash_for_caching(self) -> str:
        parts = [(part.shape, part.stride()) for part in self._parts.values()]
        outer = (self.shape, self.stride(), self.device, self.requires_grad)
        return repr((self._spec, self._kernel.revision, outer, parts))

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # This runs for every layer of every token, so the commonest call comes first.
        if func is _LINEAR and not kwargs and type(args[1]) is cls and not is_compiling():
            output = (args[1]._linear or HANDLERS[Hook.BIND_LINEAR](args[1]))(*args)
            if output is not None:
                return output
        with torch._C.DisableTorchFunctionSubclass():
            if is_compiling():
                if not torch.compiler.is_dynamo_compiling() and is_exporting_to_onnx():
                    return HANDLERS[Hook.ONNX_EXPORT](func, args, kwargs or {})
                return func(*args, **(kwargs or {}))
            return dispatch(func, Hook.FUNCTION_FALLBACK, func, args, kwargs or {})

    @classmethod
    @disable_dynamo  # After a graph break, Dynamo would trace into half-built wrappers.
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return dispatch(func.name(), Hook.OP_FALLBACK, func, args, kwargs or {})


def _rebuild_v1(
    components: Components,
    format_fields: dict[str, Any],
    stored_shape: Sequence[int],
    dtype: torch.dtype,
    transposed: bool,
    shape: Sequence[int],
    requires_grad: bool,
    attributes: dict[str, Any],
) -> Tensor:
    """Unpickles a weight. Released pickles name this function, so its path and arguments stay."""
    stored = _unpickle_matrices(components, format_fields, stored_shape)
    weight = QuantizedTensor._from_stored(stored.with_transposed(transposed), dtype)
    if weight.shape != tuple(shape):
        weight = weight.expand(*shape).detach()  # type: ignore[assignment]
    return _restore_attributes(weight, requires_grad, attributes)


def _rebuild_convolution_v2(
    components: Components,
    format_fields: dict[str, Any],
    stored_shape: Sequence[int],
    dtype: torch.dtype,
    shape: Sequence[int],
    requires_grad: bool,
    attributes: dict[str, Any],
) -> Tensor:
    """Unpickles a convolution's weight. Its path and arguments stay too."""
    stored = _unpickle_matrices(components, format_fields, stored_shape)
    with naming(_PICKLED, CheckpointError):
        shape = filter_shape(stored.shape, check_window(shape[2:], stored.shape))
    weight = QuantizedTensor._from_stored(stored, dtype)._as_filters(shape)
    return _restore_attributes(weight, requires_grad, attributes)


def _unpickle_matrices(
    components: Components, format_fields: dict[str, Any], shape: Sequence[int]
) -> StoredWeight:
    with naming(_PICKLED, CheckpointError):
        stored = StoredWeight(components, Format.from_dict(format_fields), check_shape(shape))
        check_weight(stored)
    return stored


def _restore_attributes(
    weight: QuantizedTensor, requires_grad: bool, attributes: dict[str, Any]
) -> Tensor:
    weight.requires_grad_(requires_grad)  # PEFT's call would make a parameter float.
    vars(weight).update(attributes | vars(weight))
    name, whole_group_size = vars(weight).pop(_EXTRAS, (None, None))
    weight._spec = weight._spec._replace(name=Name(name), whole_group_size=whole_group_size)
    return weight


torch.serialization.add_safe_globals([_rebuild_v1, _rebuild_convolution_v2])
