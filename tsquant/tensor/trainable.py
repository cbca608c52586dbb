"""`TrainableWeight`, the tensor subclass for quantization-aware training.

It holds a float master and the scales that it started with. An op that reads it gets the rounded
master, and an op that writes to it changes the master. Both happen below autograd, which therefore
sees an ordinary float weight and passes gradients straight through. `ops/training.py` has the ops.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tsquant.algorithms import require_finite
from tsquant.algorithms.dynamic_scales import NORM, current_scales, measure_norms
from tsquant.formats import Components, Format, StoredWeight
from tsquant.formats.codec import decode_codes, encode_codes, from_stored_basis, to_stored_basis
from tsquant.kernels import choose_kernel
from tsquant.private import disable_dynamo
from tsquant.tensor.dispatch import HANDLERS, Hook
from tsquant.tensor.quantized import Name, QuantizedTensor
from tsquant.tensor.wrapper import WeightWrapper, is_exporting_to_onnx, make_wrapper

_GET_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]


class View(NamedTuple):
    """A view op, recorded so that it can be applied to the master and to the rounded weight."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    piece: int | None = None  # This says which result is meant, if the op has several.


class TrainingSpec(NamedTuple):
    """Everything that describes a trainable weight, apart from its inner tensors."""

    format: Format
    dtype: torch.dtype  # The model sees this dtype. The master's may be wider.
    transposed: bool
    scale_names: tuple[str, ...] = ()
    views: tuple[View, ...] = ()
    # A shard has FSDP's part of the master and the scales of the whole, so it is never rounded.
    is_shard: bool = False
    name: Name = Name()
    is_convolution: bool = False


@dataclass
class Cache:
    """The latest rounding of a master, which all views of one weight share."""

    weight: QuantizedTensor | None = None
    versions: tuple[int, int] | None = None


def _nearest_master(original: Tensor, stored: StoredWeight) -> Tensor:
    """Returns values near `original` that round to the codes of a rotated weight."""
    components, format, columns = stored.components, stored.format, stored.matrix_shape[-1]
    wanted = to_stored_basis(stored.to_matrices(original), components, format)
    rounded = decode_codes(components, format, columns)
    nearest = components | {"qdata": encode_codes(wanted, components, format)}
    # Going only half of the way leaves room for rounding the result to the model's dtype.
    is_right = decode_codes(nearest, format, columns) == rounded
    master = from_stored_basis(rounded.lerp(wanted, is_right * 0.5), components, format)
    return stored.from_matrices(master).to(original.dtype)


def starting_scales(stored: StoredWeight, master: Tensor) -> Components:
    """Returns copies of the scales of `stored`, with the norms of `master` before training."""
    scales = {name: part.clone() for name, part in stored.components.items() if name != "qdata"}
    values = to_stored_basis(stored.to_matrices(master), scales, stored.format)
    return scales | {NORM: measure_norms(values, stored.format)}


class TrainableWeight(WeightWrapper):
    """A quantized weight that an optimizer can update, through a float master."""

    _spec: TrainingSpec
    _master: Tensor
    _cache: Cache

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        # accelerate calls the class with these arguments to rebuild a parameter that it has moved.
        return torch.nn.Parameter(data, requires_grad)

    @classmethod
    def _wrap(
        cls,
        master: Tensor,
        scales: Components,
        spec: TrainingSpec,
        outline: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Self:
        """Builds a tensor with the shape and strides of `outline`, by default the master's."""
        outline = master if outline is None else outline
        self = make_wrapper(cls, outline.shape, outline.stride(), spec.dtype, master.device)
        self._master, self._cache = master, cache or Cache()
        self._spec = spec._replace(scale_names=tuple(scales))
        vars(self).update({f"_{name}": part for name, part in scales.items()})
        return self

    @classmethod
    @torch.no_grad()
    def _from_quantized(cls, weight: QuantizedTensor, original: Tensor | None = None) -> Self:
        """Returns a trainable weight that starts with the values and the scales of `weight`.

        The master keeps each value of `original` that rounds to the right code. Calibration chooses
        other codes than the nearest for some, and those start at their quantized value.
        """
        stored, values = weight._stored(), weight._dequantize()
        spec = TrainingSpec(stored.format, weight.dtype, stored.transposed, name=weight._spec.name)
        spec = spec._replace(is_convolution=stored.is_convolution)

        def starting_at(master: Tensor) -> Any:
            return cls._wrap(master, starting_scales(stored, master), spec)

        if original is not None:
            start = original.detach()
            start = _nearest_master(start, stored) if stored.format.rotation else start
            is_right = starting_at(start)._round(start)._dequantize() == values
            if stored.format.rotation:  # There a value depends on the codes of its neighbours too.
                axes = range(1, values.ndim) if stored.is_convolution else [stored.input_axis]
                is_right = is_right.all(tuple(axes), keepdim=True)
            torch.where(is_right, start, values, out=values)
        return starting_at(values)

    @property
    def format(self) -> Format:
        return self._spec.format

    def dequantize(self) -> Tensor:
        """Returns the rounded values that the forward pass uses, as floats."""
        return torch.ops.aten.dequantize.self(self.detach())

    @property
    def _scales(self) -> Components:
        return {name: getattr(self, f"_{name}") for name in self._spec.scale_names}

    def _round(self, master: Tensor) -> QuantizedTensor:
        """Rounds a whole master under its current scales, and packs it for the fastest kernel."""
        spec = self._spec
        flags = spec.transposed, spec.is_convolution
        stored = StoredWeight({}, spec.format, tuple(master.shape), *flags)
        values = to_stored_basis(stored.to_matrices(master), self._scales, spec.format)
        scales = current_scales(values, self._scales, spec.format)
        stored.components.update(qdata=encode_codes(values, scales, spec.format), **scales)
        return QuantizedTensor._from_stored(stored, spec.dtype)._alias(name=spec.name)

    def _rounded(self) -> QuantizedTensor:
        """Returns the whole weight as it would be stored. It is rounded again only if stale."""
        if type(self._master) is not Tensor:  # The compiler is tracing, and must see the rounding.
            return self._round(self._master)
        # A compiled optimizer writes to the master directly, and counts that on the outer tensor.
        cache, versions = self._cache, (self._master._version, self._version)
        if cache.weight is None or cache.versions != versions:
            with torch.inference_mode(False), torch.no_grad():
                cache.weight, cache.versions = self._round(self._master), versions
        return cache.weight

    def _frozen(self, master: Tensor | None = None) -> QuantizedTensor:
        """Returns the weight to store. A shard must be given the whole `master`."""
        master = self._master if master is None else master.to(self.device)
        require_finite(master)
        return self._round(master)

    def _viewed(self, whole: Tensor) -> Tensor:
        """Applies the view ops that made this tensor to its master, or to its rounded weight."""
        for op, args, kwargs, piece in self._spec.views:
            result = op(whole, *args, **kwargs)
            whole = result if piece is None else result[piece]
        return whole

    def storage(self) -> Any:
        """Returns the master's storage, which safetensors then reads through `data_ptr`."""
        if self._master.dtype != self.dtype:
            raise RuntimeError(
                f"this {self.dtype} weight has a {self._master.dtype} master, so it has no storage "
                "to read. Use tsquant.save or torch.save."
            )
        return self._master.untyped_storage()

    def data_ptr(self) -> int:
        return self._viewed(self._master).data_ptr()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        HANDLERS[Hook.TRAINING_SET_DATA](self, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"TrainableWeight({self.format}, shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device={self.device})"
        )

    def _foreign_attributes(self) -> dict[str, Any]:
        """Returns the attributes that other code has set on this tensor."""
        own = {"_spec", "_cache", *self.__tensor_flatten__()[0]}
        return {name: value for name, value in vars(self).items() if name not in own}

    def __reduce_ex__(self, protocol: Any) -> Any:
        spec = self._spec
        if spec.views and not spec.is_shard:
            return self.dequantize().__reduce_ex__(protocol)
        fields = (spec.format.to_dict(), spec.dtype, spec.transposed, spec.is_shard, spec.name.text)
        outer = (self.requires_grad, self._foreign_attributes(), spec.is_convolution)
        return _rebuild_v1, (self._viewed(self._master), self._scales, *fields, *outer)

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: Sequence[int], outer_stride: Any, module: Any, mp_policy: Any
    ) -> Any:
        return HANDLERS[Hook.TRAINING_PRE_ALL_GATHER](self, mesh.size(), outer_size)

    def fsdp_post_all_gather(self, *args: Any, out: Any = None) -> Any:
        return HANDLERS[Hook.TRAINING_POST_ALL_GATHER](self, *args, out)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        """Returns the master, which torch.distributed.checkpoint saves from and loads into."""
        return self._viewed(self._master)

    def __tensor_flatten__(self) -> tuple[list[str], TrainingSpec]:
        return ["_master", *(f"_{name}" for name in self._spec.scale_names)], self._spec

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], spec: TrainingSpec, shape: Any, strides: Any
    ) -> Self:
        scales = {name: inner[f"_{name}"] for name in spec.scale_names}
        outline = torch.empty_strided(shape, strides, device="meta")
        return cls._wrap(inner["_master"], scales, spec, outline)

    def _stable_hash_for_caching(self) -> str:
        outer = (self.shape, self.stride(), self.device, self.requires_grad)
        kernel = choose_kernel(self.format, self.device, self.dtype)
        inner = (self._master.shape, self._master.dtype)
        return repr((self._spec, kernel.name, kernel.revision, outer, inner))

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if not torch.compiler.is_dynamo_compiling() and is_exporting_to_onnx():
                raise ValueError(
                    "a trainable quantized weight cannot be exported to ONNX. Call "
                    "tsquant.quantize_(model) first, which drops the masters."
                )
            # Compiled code reads `.grad` again, so compiling that read would recurse without end.
            if torch.compiler.is_compiling() and func != _GET_GRAD:
                return func(*args, **(kwargs or {}))
            return HANDLERS[Hook.TRAINING_FUNCTION](func, args, kwargs or {})

    @classmethod
    @disable_dynamo  # After a graph break, Dynamo would trace into half-built wrappers.
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return HANDLERS[Hook.TRAINING_OP](func, args, kwargs or {})


def _rebuild_v1(
    master: Tensor,
    scales: Components,
    format_fields: dict[str, Any],
    dtype: torch.dtype,
    transposed: bool,
    is_shard: bool,
    name: str | None,
    requires_grad: bool,
    attributes: dict[str, Any],
    is_convolution: bool,
) -> Tensor:
    """Unpickles a weight. Pickles name this function, so its path and arguments stay."""
    format = Format.from_dict(format_fields)
    spec = TrainingSpec(format, dtype, transposed, is_shard=is_shard, name=Name(name))
    weight = TrainableWeight._wrap(master, scales, spec._replace(is_convolution=is_convolution))
    vars(weight).update(attributes | vars(weight))
    return weight.requires_grad_(requires_grad)


torch.serialization.add_safe_globals([_rebuild_v1])
