"""The table of formats that users can ask for by name."""

from dataclasses import replace

from tsquant.formats.format import SUPER_GROUP, Activations, Format, GroupSize, ZeroPoint
from tsquant.formats.suggestions import suggestion_for

# This is the codebook of GGUF's IQ4_NL, so that lut4 and IQ4_NL convert exactly.
_LUT4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_NF4 = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)
_E2M1 = tuple(sign * value for sign in (1.0, -1.0) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6))

FORMATS = {
    format.name: format
    for format in (
        *(Format(f"int{bits}", "int", bits) for bits in range(2, 9)),
        Format("lut4", "levels", 4, levels=_LUT4),
        Format("nf4", "levels", 4, levels=_NF4),
        Format("fp8", "e4m3", 8, group_size="row", scale_type="float32"),
        Format("mxfp4", "levels", 4, scale_type="e8m0", levels=_E2M1),
        Format("mxfp8", "e4m3", 8, scale_type="e8m0"),
        Format("nvfp4", "levels", 4, 16, scale_type="e4m3", outer_scale="tensor", levels=_E2M1),
    )
}
# Only bit budgets use lut3. Its codebook comes from Lloyd's algorithm on bell-shaped weights.
LUT3 = Format("lut3", "levels", 3, levels=(-127, -77, -45, -19, 4, 27, 54, 93))


def paired(bits: int) -> Format:
    """Returns the integer format whose groups have a scale and a zero point in one byte."""
    compact = replace(FORMATS[f"int{bits}"], scale_type="int8", outer_scale="row")
    return replace(compact, zero_point="float", scale_bits=4)


def _nested(name: str, group_size: int, scale_bits: int, zero_point: ZeroPoint = None) -> Format:
    plain = replace(FORMATS[name], group_size=group_size, zero_point=zero_point)
    return replace(plain, scale_type="int8", super_group=SUPER_GROUP, scale_bits=scale_bits)


# GGUF's types with nested scales. They come from GGUF files and from bit budgets.
K_QUANTS = {
    "Q2_K": _nested("int2", 16, 4, "float"),
    "Q3_K": _nested("int3", 16, 6),
    "Q4_K": _nested("int4", 32, 6, "float"),
    "Q5_K": _nested("int5", 32, 6, "float"),
    "Q6_K": _nested("int6", 16, 8),
    "IQ4_XS": _nested("lut4", 32, 6),
}


def named_format(
    name: str,
    *,
    group_size: GroupSize | None = None,
    zero_point: ZeroPoint = None,
    activations: Activations = "auto",
) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        suggestion = suggestion_for(str(name))
        advice = f"{suggestion}. The formats are" if suggestion else "use one of"
        raise ValueError(f"unknown format {name!r}; {advice} {', '.join(FORMATS)}")
    plain = FORMATS[name]
    return replace(
        plain,
        group_size=plain.group_size if group_size is None else group_size,
        zero_point=zero_point,
        activations=activations,
    )
