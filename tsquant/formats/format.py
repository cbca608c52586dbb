"""`Format`, which describes a quantization format. `codec.decode` defines what its fields mean."""

import math
import re
from dataclasses import Field, dataclass, field, fields, replace
from typing import Any, Literal, get_args

Element = Literal["int", "levels", "e4m3"]
GroupSize = int | Literal["row"]
ZeroPoint = Literal["int", "float"] | None
ScaleType = Literal["float16", "bfloat16", "float32", "e4m3", "e8m0", "int8"]
OuterScale = Literal["row", "tensor"] | None
Activations = Literal["auto", "float", "int8", "fp8"]

E4M3_MAX = 448.0
SUPER_GROUP = 256  # The width of a super-group, unless sharding has split it.
ROTATION_WIDTH = 16  # Columns are rotated in runs of this many. A shorter last run is not rotated.
_BITS_BY_ELEMENT = {"int": range(2, 9), "levels": (3, 4), "e4m3": (8,)}
_LARGEST_LEVEL = 2.0**15


def _require_one_of(option: str, value: object, allowed: tuple[Any, ...]) -> None:
    # Types are compared too, because True == 1 and 4.0 == 4.
    if not any(type(value) is type(choice) and value == choice for choice in allowed):
        choices = ", ".join(map(repr, allowed))
        raise ValueError(f"{option}={value!r} is not valid; use one of {choices}")


def _added_in(declared: Field[Any]) -> int:
    return declared.metadata.get("version", 1)


@dataclass(frozen=True)
class Format:
    """How one weight is encoded, and how its kernel may quantize activations.

    Declare a new field as `field(default=..., metadata={"version": 2})`, with the checkpoint
    version that adds it. Its default must mean what older files mean, and can never change.
    """

    name: str
    element: Element  # A code is an integer, an index into the codebook, or an fp8 number.
    bits: int
    group_size: GroupSize = 32  # The number of neighbouring input channels that share a scale.
    zero_point: ZeroPoint = None
    scale_type: ScaleType = "float16"
    outer_scale: OuterScale = None  # A second-level scale (double quantization).
    levels: tuple[float, ...] | None = None  # The codebook: the unscaled value of each code.
    column_scale: bool = False  # Each input channel has a scale too, as in AWQ.
    permutation: bool = False  # Columns are stored reordered, as in GPTQ's act-order.
    activations: Activations = "auto"
    # Nested scales, as in GGUF's K-quants: each group's scale and zero point are integers of
    # `scale_bits` bits, times float16 factors that `super_group` input channels share.
    super_group: int | None = field(default=None, metadata={"version": 2})
    # Without a super-group, 4 bits mean paired scales, which `codec.decode_pairs` defines.
    scale_bits: int = field(default=8, metadata={"version": 2})
    # Columns are stored after a Hadamard rotation, which spreads outliers over their neighbours.
    rotation: bool = field(default=False, metadata={"version": 2})

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[a-z0-9_+-]{1,32}", self.name):
            raise ValueError(f"name={self.name!r} is not a valid format name")
        _require_one_of("element", self.element, get_args(Element))
        _require_one_of("bits", self.bits, tuple(_BITS_BY_ELEMENT[self.element]))
        _require_one_of("zero_point", self.zero_point, (None, "int", "float"))
        _require_one_of("scale_type", self.scale_type, get_args(ScaleType))
        _require_one_of("outer_scale", self.outer_scale, (None, "row", "tensor"))
        _require_one_of("column_scale", self.column_scale, (False, True))
        _require_one_of("permutation", self.permutation, (False, True))
        _require_one_of("rotation", self.rotation, (False,) if self.permutation else (False, True))
        _require_one_of("activations", self.activations, get_args(Activations))
        size = self.group_size
        if size != "row" and not (type(size) is int and size in range(16, 257, 16)):
            raise ValueError(
                f"group_size={size!r} is not valid; use a multiple of 16 from 16 to 256, or 'row'"
            )
        if self.zero_point and self.element != "int":
            raise ValueError(f"zero_point needs an integer format, and {self.name} is not one")
        self._check_levels()
        _require_one_of("super_group", self.super_group, (None, 16, 32, 64, 128, SUPER_GROUP))
        if self.super_group:
            self._check_nesting(self.super_group)
        else:
            is_compact = self.scale_type == "int8" and self.outer_scale == "row"
            may_pair = is_compact and self.zero_point == "float"
            _require_one_of("scale_bits", self.scale_bits, (4, 8) if may_pair else (8,))

    def _check_nesting(self, super_group: int) -> None:
        _require_one_of("scale_bits", self.scale_bits, (4, 6) if self.zero_point else (4, 6, 8))
        _require_one_of("scale_type", self.scale_type, ("int8",))
        _require_one_of("outer_scale", self.outer_scale, (None,))
        _require_one_of("zero_point", self.zero_point, (None, "float"))
        if self.group_size == "row" or super_group % self.group_size:
            raise ValueError(f"group_size={self.group_size!r} does not divide the super-group")

    def _check_levels(self) -> None:
        if self.element != "levels":
            _require_one_of("levels", self.levels, (None,))
        elif not (
            isinstance(self.levels, tuple)
            and len(self.levels) == 2**self.bits
            and all(type(x) in (int, float) and abs(x) <= _LARGEST_LEVEL for x in self.levels)
        ):
            raise ValueError(f"levels must be {2**self.bits} numbers within ±{_LARGEST_LEVEL:g}")

    @property
    def version(self) -> int:
        """The lowest checkpoint version that supports this format."""
        return max(_added_in(f) for f in fields(self) if getattr(self, f.name) != f.default)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields, without those added after version 1 that have their default."""
        kept = (f for f in fields(self) if _added_in(f) == 1 or getattr(self, f.name) != f.default)
        return {each.name: getattr(self, each.name) for each in kept}

    @classmethod
    def from_dict(cls, values: object) -> "Format":
        """Builds a format from untrusted data, which must have every field of version 1."""
        required = {each.name for each in fields(cls) if _added_in(each) == 1}
        if not isinstance(values, dict) or not required <= values.keys():
            raise ValueError(f"a format must have the fields {', '.join(sorted(required))}")
        if unknown := values.keys() - {each.name for each in fields(cls)}:
            raise ValueError(
                f"the format has the unknown field {min(map(repr, unknown))[:80]}; "
                "if a newer release wrote it, upgrade tsquant"
            )
        if isinstance(values["levels"], list):
            values = values | {"levels": tuple(values["levels"])}
        return cls(**values)

    def __getstate__(self) -> dict[str, Any]:
        return self.to_dict()  # Pickles are versioned in the same way as files.

    def __setstate__(self, state: object) -> None:
        vars(self).update(vars(self.from_dict(state)))

    @property
    def midpoint(self) -> int:
        """The code that means zero in a symmetric integer format."""
        return 1 << (self.bits - 1)

    @property
    def largest_magnitude(self) -> float:
        """The largest absolute value that a code represents, before scaling."""
        if self.levels:
            return max(map(abs, self.levels))
        return E4M3_MAX if self.element == "e4m3" else self.midpoint

    @property
    def groups_per_super_group(self) -> int:
        return self.super_group // self.group_width(0) if self.super_group else 1

    @property
    def scale_range(self) -> tuple[int, int]:
        """The least and the greatest nested scale. It is signed unless there is a zero point."""
        least = 0 if self.zero_point else -(1 << (self.scale_bits - 1))
        return least, least + (1 << self.scale_bits) - 1

    @property
    def shares_scale_byte(self) -> bool:
        """Whether a group's scale and zero point are the low and the high half of one byte."""
        return self.scale_bits == 4 and self.zero_point is not None

    @property
    def has_paired_scales(self) -> bool:
        return self.scale_bits == 4 and self.super_group is None

    def with_plain_scales(self, scale_type: ScaleType) -> "Format":
        """Returns this format with scales of `scale_type`, and no second level of scales."""
        return replace(
            self, scale_type=scale_type, outer_scale=None, super_group=None, scale_bits=8
        )

    def group_width(self, columns: int) -> int:
        return columns if self.group_size == "row" else self.group_size

    def group_count(self, columns: int) -> int:
        return math.ceil(columns / self.group_width(columns))

    def __str__(self) -> str:
        words = [self.name, "per-row" if self.group_size == "row" else f"g{self.group_size}"]
        if self.has_paired_scales:
            words.append("paired")
        elif self.zero_point:
            words.append(f"zero_point={self.zero_point}")
        if self.super_group:
            is_split = self.super_group != SUPER_GROUP
            words.append(f"nested in {self.super_group}" if is_split else "nested")
        elif self.scale_type == "int8" and not self.has_paired_scales:
            words.append("compact")
        if self.rotation:
            words.append("rotated")
        if self.column_scale:
            words.append("column_scale")
        if self.activations != "auto":
            words.append(f"activations={self.activations}")
        return " ".join(words)
