"""Finds a model's parameters, groups those that are tied, and tells how each one is used."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tsquant.tensor import QuantizedTensor, TrainableWeight

_REASONS = "_tsquant_float_reasons"
_ATTENTION_LEAVES = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *TRANSPOSED_CONVOLUTIONS)


class Place(NamedTuple):
    """One attribute of one module that stores a parameter. Tied weights have several places."""

    name: str
    # These are the named modules from the model down to the module that owns the parameter.
    lineage: tuple[tuple[str, nn.Module], ...]
    leaf: str  # The attribute's name, such as "weight".

    @property
    def module(self) -> nn.Module:
        return self.lineage[-1][1]

    @property
    def module_name(self) -> str:
        return self.lineage[-1][0]


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter's places. It keeps no tensor, so that a replaced tensor is freed at once."""

    places: tuple[Place, ...]

    @property
    def name(self) -> str:
        return self.places[0].name

    @property
    def value(self) -> Tensor:
        return getattr(self.places[0].module, self.places[0].leaf)

    def assign(self, value: Tensor, requires_grad: bool) -> None:
        """Replaces the parameter in all its places, and keeps the attributes that it carries."""
        parameter = nn.Parameter(value, requires_grad)
        # Copy other libraries' attributes: Transformers reinitialises a parameter without its flag.
        marks = getattr(self.value, "_foreign_attributes", lambda: vars(self.value))()
        vars(parameter).update({k: v for k, v in marks.items() if k != "_is_param"})
        for place in self.places:
            setattr(place.module, place.leaf, parameter)

    @property
    def noted_reason(self) -> str | None:
        """The reason why the weight is float or uncalibrated, if the model alone cannot tell."""
        return vars(self.places[0].module).get(_REASONS, {}).get(self.places[0].leaf)

    def note_reason(self, reason: str | None) -> None:
        for place in self.places:
            reasons = vars(place.module).setdefault(_REASONS, {})
            reasons[place.leaf] = reason
            if not reason:
                del reasons[place.leaf]
            if not reasons:
                del vars(place.module)[_REASONS]


def assign(model: nn.Module, name: str, value: Tensor) -> None:
    """Sets the parameter or buffer that has this name in the model."""
    owner, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(owner), leaf, value)


def identity(tensor: Tensor) -> Hashable:
    """Returns a key that is equal for tied tensors, even if each has its own Python object."""
    if isinstance(tensor, TrainableWeight) and not tensor._spec.views:
        tensor = tensor._master
    is_known = type(tensor) in (Tensor, nn.Parameter, QuantizedTensor)
    if not is_known or tensor.is_meta or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    memory = tensor._first_part if isinstance(tensor, QuantizedTensor) else tensor
    return tensor.device, memory.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def group_ties(tensors: Mapping[str, Tensor], pending: Mapping[str, str] = {}) -> list[list[str]]:
    """Groups the names that refer to one tensor, in the order in which they come.

    Weights on the meta device are not tied yet, so `pending` maps a weight's name to the name of
    the weight that it will be tied to.
    """
    groups: dict[Hashable, list[str]] = {}
    for name, tensor in tensors.items():
        groups.setdefault(identity(tensors.get(pending.get(name, name), tensor)), []).append(name)
    return list(groups.values())


def _places(*lineage: tuple[str, nn.Module]) -> Iterator[Place]:
    name, module = lineage[-1]
    prefix = f"{name}." if name else ""
    for leaf, parameter in module._parameters.items():
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError(f"{prefix}{leaf} is lazy and has no values yet; run the model once")
        if parameter is not None:
            yield Place(prefix + leaf, lineage, leaf)
    for child_name, child in module._modules.items():
        if child is not None and all(child is not ancestor for _, ancestor in lineage):
            yield from _places(*lineage, (prefix + child_name, child))


def find_weights(model: nn.Module, pending_ties: Mapping[str, str] | None = None) -> list[Weight]:
    """Returns each distinct parameter once. `pending_ties` is `pending` in `group_ties`."""
    if not isinstance(model, nn.Module):
        hint = "; use tsquant.quantize for one tensor" if isinstance(model, Tensor) else ""
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}{hint}")
    places = {place.name: place for place in _places(("", model))}
    tensors = {name: getattr(place.module, place.leaf) for name, place in places.items()}
    groups = group_ties(tensors, pending_ties or {})
    return [Weight(tuple(places[name] for name in group)) for group in groups]


class Role(NamedTuple):
    is_known: bool = False  # The weight is used in an op that a kernel supports.
    is_embedding: bool = False  # True for an embedding table, and for the output head too.
    transposed: bool = False  # Its last two axes are `in, out`, as in GPT-2's Conv1D.
    is_head: bool = False
    is_convolution: bool = False


def _is_output_head(place: Place) -> bool:
    def output_head(module: nn.Module) -> object:
        try:
            return module.get_output_embeddings()  # type: ignore[operator]
        except (AttributeError, NotImplementedError):
            return None

    return place.module_name.rpartition(".")[2] == "lm_head" or any(
        output_head(ancestor) is place.module for _, ancestor in place.lineage
    )


def _are_experts_transposed(module: nn.Module) -> bool:
    if hasattr(module, "is_transposed"):
        return bool(module.is_transposed)
    up, down = (module._parameters.get(leaf) for leaf in ("gate_up_proj", "down_proj"))
    if up is not None and down is not None:
        return up.shape[-1] == 2 * down.shape[-2]
    sides = (getattr(module, "in_features", None), getattr(module, "out_features", None))
    return None not in sides and any(w.shape[1:] == sides for w in module.parameters(recurse=False))


def role_at(place: Place) -> Role:
    module, rank = place.module, getattr(place.module, place.leaf).ndim
    if isinstance(module, CONVOLUTIONS):
        is_filters = place.leaf == "weight" and rank == 2 + len(module.kernel_size)
        is_filters &= not isinstance(module, TRANSPOSED_CONVOLUTIONS)
        return Role(is_filters, is_convolution=is_filters)
    if rank == 3 and "bias" not in place.leaf:
        is_expert = "expert" in f"{type(module).__name__} {place.name}".lower()
        return Role(is_expert, transposed=is_expert and _are_experts_transposed(module))
    if isinstance(module, nn.MultiheadAttention):
        return Role(place.leaf in _ATTENTION_LEAVES)
    if rank != 2 or place.leaf != "weight":
        return Role()
    if isinstance(module, nn.Embedding):
        return Role(True, is_embedding=True)
    if any(cls.__name__ == "Conv1D" for cls in type(module).__mro__) and hasattr(module, "nf"):
        return Role(True, transposed=True)
    if not isinstance(module, nn.Linear):
        return Role()
    is_head = _is_output_head(place)
    return Role(True, is_embedding=is_head, is_head=is_head)


def role_of(weight: Weight) -> Role:
    """Returns the weight's role, in which a flag is set if any of its places sets it."""
    return Role(*map(any, zip(*map(role_at, weight.places), strict=True)))


def is_stack(weight: Weight) -> bool:
    """Tells whether a weight has a matrix for each expert."""
    return weight.value.ndim == 3 and not isinstance(weight.places[0].module, CONVOLUTIONS)
