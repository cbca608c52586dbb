"""Parses and checks the options that `quantize_`, `TsQuantConfig` and the command line share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from tsquant.errors import naming
from tsquant.formats import FORMATS, Activations, Format, GroupSize, ZeroPoint, named_format
from tsquant.interop import find_target
from tsquant.weights import Role

# A choice is a format's name, or a dict with any of _CHOICE_KEYS.
Choice = str | Mapping[str, Any]
Patterns = str | Sequence[str] | None
Overrides = Mapping[str, Choice] | Sequence[tuple[str, Choice]] | None

_CHOICE_KEYS = ("format", "group_size", "zero_point", "activations")
_PLACEHOLDER = "int8"  # A weight has this format until the bit budget chooses its final format.


@dataclass(frozen=True)
class Options:
    """The checked arguments of `tsquant.quantize_`, which describes them. `parse` makes one."""

    format: str | None = "int8"  # It is None if `bits` is given.
    bits: float | None = None
    group_size: GroupSize | None = None
    zero_point: ZeroPoint = None
    embeddings: Choice | None = "int8"  # With "auto", the bit budget chooses their format.
    activations: Activations = "auto"
    skip: tuple[str, ...] = ()
    # Overrides are pairs, because their order matters and a saved config sorts the keys of a dict.
    overrides: tuple[tuple[str, Choice], ...] = ()
    target: str | None = None
    calibrated: bool = False
    convolutions: Choice | None = None  # With "auto", the bit budget chooses their format.

    @classmethod
    def parse(
        cls, *, skip: Patterns = None, overrides: Overrides = None, **others: Any
    ) -> "Options":
        _check_keys(others, [field.name for field in fields(cls)])
        others = {"format": None, "embeddings": "auto"} | others
        if others.get("target") is not None:
            target = find_target("target", others["target"])
            if others["embeddings"] == "auto" and not target.quantizes_embeddings:
                others["embeddings"] = None
        if others.get("bits") is not None:
            others["bits"] = _parse_budget(others)
        else:
            if others.get("convolutions") == "auto":
                others["convolutions"] = "int8"
            for option, unset in (("format", None), ("embeddings", "auto")):
                if others[option] == unset:
                    del others[option]
        options = cls(skip=_parse_skip(skip), overrides=_parse_overrides(overrides), **others)
        if not isinstance(options.calibrated, bool):
            raise ValueError(f"calibrated={options.calibrated!r} is not valid; use True or False")
        named_format(
            _PLACEHOLDER if options.format is None else options.format,
            group_size=options.group_size,
            zero_point=options.zero_point,
            activations=options.activations,
        )
        with naming("embeddings"):
            options.resolve(Role(is_embedding=True))
        with naming("convolutions"):
            options.resolve(Role(is_convolution=True))
        if options.convolutions is not None and options.target:
            raise ValueError(
                f"target={options.target!r} has no quantized convolutions; leave out convolutions"
            )
        for pattern, choice in options.overrides:
            with naming(f"overrides[{pattern!r}]"):
                options.resolve(Role(), choice)
        return options

    def resolve(self, role: Role, override: Choice | None = None) -> tuple[Format, bool]:
        """Returns a weight's format, and whether it is a placeholder for the bit budget's choice.

        An override, like the `embeddings` and `convolutions` options, inherits each setting that it
        leaves out.
        """
        settings: dict[str, Any] = {key: getattr(self, key) for key in _CHOICE_KEYS}
        own = self.embeddings if role.is_embedding else None
        own = self.convolutions if role.is_convolution else own
        for choice in (None if own == "auto" else own, override):
            if choice is None:
                continue
            given = dict(choice) if isinstance(choice, Mapping) else {"format": choice}
            _check_keys(given, _CHOICE_KEYS)
            if "format" in given and named_format(given["format"]).element != "int":
                settings["zero_point"] = None
            settings |= given
        name = settings.pop("format")
        if name is None and (settings["group_size"] or settings["zero_point"]):
            raise ValueError("under bits, a group_size or a zero_point needs a format beside it")
        return named_format(name or _PLACEHOLDER, **settings), name is None


def _parse_budget(given: Mapping[str, Any]) -> float:
    bits = given["bits"]
    if isinstance(bits, bool) or not isinstance(bits, Real) or not 0 < float(bits) < math.inf:
        raise ValueError(
            f"bits={bits!r} is not valid; use a number of bits per weight, such as 4.5"
        )
    for option in ("format", "group_size", "zero_point"):
        if given.get(option) is not None:
            raise ValueError(
                f"bits chooses the {option} itself, so pass only one of the two; "
                "overrides can fix it for some weights"
            )
    return float(bits)


def _check_keys(given: Mapping[str, Any], known: Sequence[str]) -> None:
    for key in given:
        if key not in known:
            raise ValueError(f"unknown option {key!r}; use {', '.join(known)}")


def _parse_skip(skip: Patterns) -> tuple[str, ...]:
    patterns = [skip] if isinstance(skip, str) else [] if skip is None else skip
    if isinstance(patterns, list | tuple | set) and all(isinstance(p, str) for p in patterns):
        return tuple(patterns)
    raise ValueError(f"skip={skip!r} is not valid; use a list of name patterns")


def _parse_overrides(overrides: Overrides) -> tuple[tuple[str, Choice], ...]:
    pairs = list(overrides.items()) if isinstance(overrides, Mapping) else overrides or ()
    match pairs:
        case [*entries] if all(map(_is_override, entries)):
            return tuple((p, c if isinstance(c, str) else dict(c)) for p, c in entries)
    raise ValueError(
        f"overrides={overrides!r} is not valid; map name patterns to one of {', '.join(FORMATS)} "
        "or to a dict of options, and use skip to leave a weight float"
    )


def _is_override(entry: object) -> bool:
    match entry:
        case [str(), str() | Mapping()]:
            return True
    return False
