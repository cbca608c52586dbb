"""What the bits of a quantized weight mean."""

from tsquant.formats.codec import decode
from tsquant.formats.format import Activations, Format, GroupSize, ZeroPoint
from tsquant.formats.stored import Components, StoredWeight, component_specs, stored_nbytes
from tsquant.formats.table import FORMATS, named_format

__all__ = [
    "FORMATS",
    "Activations",
    "Components",
    "Format",
    "GroupSize",
    "StoredWeight",
    "ZeroPoint",
    "component_specs",
    "decode",
    "named_format",
    "stored_nbytes",
]
