"""The quantized tensor and its ops."""

# These modules fill the op table as they are imported.
from tsquant.tensor.distributed import collectives, shared_memory, staging  # noqa: F401
from tsquant.tensor.ops import assignment, products, views  # noqa: F401
from tsquant.tensor.quantized import QuantizedTensor

__all__ = ["QuantizedTensor"]
