"""The manifest: JSON in a safetensors header that describes every tensor of a checkpoint."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch

from tsquant.errors import CheckpointError, naming
from tsquant.formats import Components, Format, StoredWeight, component_specs
from tsquant.formats.format import ROTATION_WIDTH
from tsquant.formats.validation import check_shape, check_weight, check_window, filter_shape
from tsquant.tensor.quantized import FLOAT_DTYPES

METADATA_KEY = "tsquant"
VERSION = 2  # The newest checkpoint version that this release reads.
MAX_MANIFEST_CHARACTERS = 32 << 20

# A transient buffer is one that `state_dict` leaves out.
Kind = Literal["parameter", "buffer", "transient"]

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_DTYPES}


def component_key(name: str, component: str) -> str:
    """Returns the key of a component in the file, such as `layer._weight_scale`."""
    module, dot, leaf = name.rpartition(".")
    return f"{module}{dot}_{leaf}_{component}"


def _fields(value: object, **types: type | tuple[type, ...]) -> dict[str, Any]:
    if not isinstance(value, dict) or value.keys() != types.keys():
        raise ValueError(f"expected exactly the fields {', '.join(types)}")
    for name, expected in types.items():
        if not isinstance(value[name], expected):
            raise ValueError(f"its field {name!r} has the wrong type")
    return value


def _aliases(names: list[Any]) -> tuple[str, ...]:
    if not all(isinstance(name, str) for name in names):
        raise ValueError("its aliases must be names")
    return tuple(names)


@dataclass(frozen=True)
class QuantizedRecord:
    """The manifest's entry for a quantized weight. `aliases` names the weights tied to it."""

    format: Format
    shape: tuple[int, ...]  # `[experts,] out, in`
    dtype: torch.dtype
    transposed: bool
    aliases: tuple[str, ...]
    window: tuple[int, ...] = ()  # Only a convolution has one.

    @property
    def version(self) -> int:
        """The lowest checkpoint version that can hold this weight."""
        return max(self.format.version, 2 if self.window else 1)

    @property
    def outer_shape(self) -> tuple[int, ...]:
        """The shape that the model sees."""
        if self.window:
            return filter_shape(self.shape, self.window)
        *experts, rows, columns = self.shape
        return (*experts, columns, rows) if self.transposed else self.shape

    def component_keys(self, name: str) -> dict[str, str]:
        specs = component_specs(self.format, self.shape)
        return {component: component_key(name, component) for component in specs}

    def read(self, name: str, components: Components) -> StoredWeight:
        """Returns the weight that these components make, or raises if they are damaged."""
        flags = self.transposed, bool(self.window)
        weight = StoredWeight(components, self.format, self.outer_shape, *flags)
        with naming(repr(name), CheckpointError):
            check_weight(weight)
        return weight

    def _sharding(self) -> dict[str, Any]:
        """Describes how to slice the components across ranks, for loaders that lack the formats."""
        format = self.format
        whole_bytes = 8 // math.gcd(format.bits, 8)
        step = whole_bytes if format.group_size == "row" else format.group_size
        if format.rotation:
            step = math.lcm(step, ROTATION_WIDTH)
        specs, is_whole = component_specs(format, self.shape), format.permutation or self.window
        return {
            "axes": {name: list(spec.axes) for name, spec in specs.items()},
            "in_multiple": None if is_whole else format.super_group or step,
        }

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": self.format.to_dict(),
            "shape": self.shape,
            "dtype": str(self.dtype).removeprefix("torch."),
            "transposed": self.transposed,
            "aliases": self.aliases,
            "sharding": self._sharding(),
        } | ({"window": self.window} if self.window else {})

    @classmethod
    def from_dict(cls, value: object) -> "QuantizedRecord":
        types = {"format": dict, "shape": list, "dtype": str, "transposed": bool}
        types |= {"aliases": list, "sharding": dict}
        is_convolution = isinstance(value, dict) and "window" in value
        fields = _fields(value, **types, **({"window": list} if is_convolution else {}))
        if fields["dtype"] not in _DTYPES:
            raise ValueError(f"its dtype must be one of {', '.join(_DTYPES)}")
        record = cls(
            Format.from_dict(fields["format"]),
            check_shape(fields["shape"]),
            _DTYPES[fields["dtype"]],
            fields["transposed"],
            _aliases(fields["aliases"]),
        )
        if is_convolution:
            if record.transposed:
                raise ValueError("a convolution cannot be transposed")
            record = replace(record, window=check_window(fields["window"], record.shape))
        if fields["sharding"] != record._sharding():
            raise ValueError(f"its sharding does not agree with its format, {record.format}")
        return record


@dataclass(frozen=True)
class PlainRecord:
    """The manifest's entry for a tensor that is stored unquantized."""

    kind: Kind
    aliases: tuple[str, ...]
    reason: str | None  # Why the tensor was not quantized.

    def to_dict(self) -> dict[str, Any]:
        return vars(self)

    @classmethod
    def from_dict(cls, value: object) -> "PlainRecord":
        fields = _fields(value, kind=str, aliases=list, reason=(str, type(None)))
        if fields["kind"] not in get_args(Kind):
            raise ValueError(f"its kind must be one of {', '.join(get_args(Kind))}")
        return cls(fields["kind"], _aliases(fields["aliases"]), fields["reason"])


@dataclass(frozen=True)
class Manifest:
    quantized: dict[str, QuantizedRecord]
    plain: dict[str, PlainRecord]

    def records(self) -> Iterator[tuple[str, QuantizedRecord | PlainRecord]]:
        yield from self.quantized.items()
        yield from self.plain.items()

    def to_json(self) -> str:
        """Returns the manifest as JSON, marked with the lowest version that supports it."""
        document = {
            "version": max((each.version for each in self.quantized.values()), default=1),
            "quantized": {name: record.to_dict() for name, record in self.quantized.items()},
            "plain": {name: record.to_dict() for name, record in self.plain.items()},
        }
        text = json.dumps(document, separators=(",", ":"))
        _check_size(text)
        return text

    @classmethod
    def from_json(cls, text: str) -> "Manifest":
        _check_size(text)
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"its tsquant metadata is not valid JSON ({error})") from None
        _check_version(document.get("version") if isinstance(document, dict) else None)
        with naming("its tsquant metadata"):
            _fields(document, version=int, quantized=dict, plain=dict)

        def parse(section: str, record_type: Any) -> Iterator[tuple[str, Any]]:
            for name, value in document[section].items():
                with naming(repr(name)):
                    yield name, record_type.from_dict(value)

        manifest = cls(dict(parse("quantized", QuantizedRecord)), dict(parse("plain", PlainRecord)))
        uses = Counter(n for name, record in manifest.records() for n in (name, *record.aliases))
        for name, count in uses.items():
            if count > 1:
                raise ValueError(f"its tsquant metadata describes {name!r} more than once")
        return manifest


def _check_size(text: str) -> None:
    if len(text) > MAX_MANIFEST_CHARACTERS:
        raise ValueError(f"the tsquant metadata exceeds {MAX_MANIFEST_CHARACTERS >> 20} MiB")


def _check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise ValueError("its tsquant metadata has no valid version")
    if version > VERSION:
        raise ValueError(
            f"it has checkpoint version {version}, and this tsquant reads up to version {VERSION}; "
            "upgrade tsquant"
        )
