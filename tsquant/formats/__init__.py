"""Quantization formats: what the stored bits mean, independent of any device or kernel."""

# ruff: noqa: F401
from tsquant.formats.codec import decode
from tsquant.formats.format import Activations, Format, GroupSize, ZeroPoint
from tsquant.formats.stored import Components, StoredWeight, component_specs, stored_nbytes
from tsquant.formats.table import FORMATS, named_format
