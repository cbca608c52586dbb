"""Reads GPTQ checkpoints, as AutoGPTQ, GPTQModel and Optimum write them."""

import torch
from torch import Tensor

from tsquant.errors import warn
from tsquant.formats import StoredWeight
from tsquant.interop import unpacking
from tsquant.interop.gptq.zero_points import read_zeros
from tsquant.interop.reading import ForeignModel, Found, ModuleInfo, Parts, Settings, positive, take
from tsquant.interop.unpacking import INDEX_DTYPES, SCALE_DTYPES, word_count

_BITS = (2, 3, 4, 8)
_LAYOUTS = ("gptq", "gptq_v2")
_WORD_DTYPES = (torch.int32, torch.int16, torch.int8, torch.int64)  # GPTQModel's `pack_dtype`.


def _layout(settings: Settings) -> str:
    if settings.get("is_marlin_format"):
        return "marlin"
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def read_even_groups(
    settings: Settings, parts: Parts, rows: int, columns: int
) -> tuple[Tensor, Tensor]:
    """Returns the scales and each column's group, for a GPTQ or AWQ layer with no `g_idx`."""
    size = columns if settings.get("group_size") == -1 else positive(settings, "group_size")
    scale = take(parts, "scales", (unpacking.ceil_div(columns, size), rows), SCALE_DTYPES)
    return scale, unpacking.even_groups(columns, size)


def _bits(settings: Settings, words: int, word_bits: int, columns: int) -> int:
    """Infers a layer's bits from its shapes, since `dynamic` lets each layer have its own."""
    for bits in (settings["bits"], *(_BITS if settings.get("dynamic") else ())):
        if word_count(columns, bits, word_bits) == words:
            return bits
    raise ValueError(f"its qweight has {words} words for {columns} inputs, which bits does not fit")


def _convert(settings: Settings, parts: Parts, module: ModuleInfo) -> StoredWeight:
    if "Embedding" in module.classes:
        raise ValueError("its groups run across tokens, and an embedding's must run along a row")
    words, rows = take(parts, "qweight", (None, None), _WORD_DTYPES).shape
    dtype = parts["qweight"].dtype
    word_bits = 8 * dtype.itemsize
    if "g_idx" in parts:
        scale = take(parts, "scales", (None, rows), SCALE_DTYPES)
        groups = take(parts, "g_idx", (None,), INDEX_DTYPES)
    elif settings.get("desc_act"):
        raise ValueError("its g_idx is missing, which desc_act needs")
    else:
        columns = words * word_bits // settings["bits"]
        scale, groups = read_even_groups(settings, parts, rows, columns)
    bits = _bits(settings, words, word_bits, len(groups))
    if 3 in (bits, settings["bits"]) and dtype != torch.int32:
        raise ValueError(
            f"it has 3 bits in words of {dtype}, and GPTQModel packs them correctly only in int32; "
            "quantize the float model again"
        )
    zero_words = take(parts, "qzeros", (len(scale), word_count(rows, bits, word_bits)), [dtype])
    zero = read_zeros(zero_words, bits, rows, _layout(settings), settings, module)
    stream = unpacking.as_stream(parts.pop("qweight").T, bits, len(groups))
    return unpacking.integer_weight(stream, bits, scale.T, zero.T, groups)


def find_gptq_layers(source: ForeignModel) -> Found:
    settings = source.settings
    if (layout := _layout(settings)) not in _LAYOUTS:
        raise ValueError(f"its GPTQ layout is {layout!r}, and not {' or '.join(_LAYOUTS)}")
    if positive(settings, "bits") not in _BITS:
        raise ValueError(f"it has {settings['bits']} bits, and GPTQ converts at 2, 3, 4 or 8")
    if settings.get("rotation") or settings.get("adapter"):
        raise ValueError("it needs a rotation or an adapter at run time, which no weight holds")
    if rounding := settings.get("activation"):
        mode = rounding.get("mode") if isinstance(rounding, dict) else rounding
        warn(
            f"the source rounds its activations to {mode!r}, within layers and between them. The "
            "weights convert exactly, and the result runs without that rounding."
        )
    return Found(source.claim_layers(["qweight"], ["qzeros", "scales", "g_idx"], _convert))
