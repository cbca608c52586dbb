"""The quantized tensor and its ops."""

# These modules fill the op table as they are imported.
from tsquant.tensor import assignment, collectives, products, sharing, staging, views  # noqa: F401
from tsquant.tensor.quantized import QuantizedTensor

__all__ = ["QuantizedTensor"]
