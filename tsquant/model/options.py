"""The options that `quantize_`, `TsQuantConfig` and the command line share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from tsquant.errors import naming
from tsquant.formats import FORMATS, Activations, Format, GroupSize, ZeroPoint, named_format

# A format's name, or a dict with any of _CHOICE_KEYS.
Choice = str | Mapping[str, Any]
Patterns = str | Sequence[str] | None
Overrides = Mapping[str, Choice] | Sequence[tuple[str, Choice]] | None

_CHOICE_KEYS = ("format", "group_size", "zero_point", "activations")


@dataclass(frozen=True)
class Options:
    format: str = "int8"
    group_size: GroupSize | None = None
    zero_point: ZeroPoint = None
    embeddings: Choice | None = "int8"
    activations: Activations = "auto"
    skip: tuple[str, ...] = ()
    # Pairs, because their order matters and a saved config sorts the keys of a dict.
    overrides: tuple[tuple[str, Choice], ...] = ()

    @classmethod
    def parse(
        cls, *, skip: Patterns = None, overrides: Overrides = None, **others: Any
    ) -> "Options":
        _check_keys(others, [field.name for field in fields(cls)])
        options = cls(skip=_parse_skip(skip), overrides=_parse_overrides(overrides), **others)
        named_format(
            options.format,
            group_size=options.group_size,
            zero_point=options.zero_point,
            activations=options.activations,
        )
        with naming("embeddings"):
            options.resolve(is_embedding=True)
        for pattern, choice in options.overrides:
            with naming(f"overrides[{pattern!r}]"):
                options.resolve(override=choice)
        return options

    def resolve(self, is_embedding: bool = False, override: Choice | None = None) -> Format:
        """Later choices inherit what they leave out, where their format can take it."""
        settings: dict[str, Any] = {key: getattr(self, key) for key in _CHOICE_KEYS}
        for choice in (self.embeddings if is_embedding else None, override):
            if choice is None:
                continue
            given = dict(choice) if isinstance(choice, Mapping) else {"format": choice}
            _check_keys(given, _CHOICE_KEYS)
            plain = named_format(given.get("format", settings["format"]))
            if plain.element != "int":
                settings["zero_point"] = None
            settings |= given
        return named_format(settings.pop("format"), **settings)


def _check_keys(given: Mapping[str, Any], known: Sequence[str]) -> None:
    for key in given:
        if key not in known:
            raise ValueError(f"unknown option {key!r}; use {', '.join(known)}")


def _parse_skip(skip: Patterns) -> tuple[str, ...]:
    patterns = [skip] if isinstance(skip, str) else [] if skip is None else skip
    if not isinstance(patterns, list | tuple | set) or not all(
        isinstance(p, str) for p in patterns
    ):
        raise ValueError(f"skip={skip!r} is not valid; use a list of name patterns")
    return tuple(patterns)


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
