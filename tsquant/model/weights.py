"""A model's parameters, with every place in which each one is used."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from tsquant.checkpoint import identity

_REASONS = "_tsquant_float_reasons"


class Place(NamedTuple):
    name: str
    # From the model down to the parameter's own module, each with its name.
    lineage: tuple[tuple[str, nn.Module], ...]
    leaf: str

    @property
    def module(self) -> nn.Module:
        return self.lineage[-1][1]

    @property
    def module_name(self) -> str:
        return self.lineage[-1][0]


@dataclass(frozen=True, eq=False)
class Weight:
    """Holds no tensor, so that a float weight is freed as soon as it is replaced."""

    places: tuple[Place, ...]

    @property
    def name(self) -> str:
        return self.places[0].name

    @property
    def value(self) -> Tensor:
        return getattr(self.places[0].module, self.places[0].leaf)

    def assign(self, value: Tensor, requires_grad: bool) -> None:
        parameter = nn.Parameter(value, requires_grad)
        # Libraries mark parameters, and Transformers initialises an unmarked one again.
        marks = getattr(self.value, "_foreign_attributes", lambda: vars(self.value))()
        vars(parameter).update({k: v for k, v in marks.items() if k != "_is_param"})
        for place in self.places:
            setattr(place.module, place.leaf, parameter)

    @property
    def noted_reason(self) -> str | None:
        """Why it was left float or uncalibrated, where the model alone would not tell."""
        return vars(self.places[0].module).get(_REASONS, {}).get(self.places[0].leaf)

    def note_reason(self, reason: str | None) -> None:
        for place in self.places:
            reasons = vars(place.module).setdefault(_REASONS, {})
            reasons[place.leaf] = reason
            if not reason:
                del reasons[place.leaf]
            if not reasons:
                del vars(place.module)[_REASONS]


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
    """`pending_ties` maps a name to the one whose parameter it is going to share."""
    if not isinstance(model, nn.Module):
        hint = "; use tsquant.quantize for one tensor" if isinstance(model, Tensor) else ""
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}{hint}")
    places = {place.name: place for place in _places(("", model))}
    groups: dict[Hashable, list[Place]] = {}
    for name, place in places.items():
        source = places.get((pending_ties or {}).get(name, name), place)
        groups.setdefault(identity(getattr(source.module, source.leaf)), []).append(place)
    return [Weight(tuple(group)) for group in groups.values()]
