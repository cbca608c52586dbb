"""The quantized tensor, and the handlers of torch's ops on it."""

# The modules of `distributed` and `ops` register their handlers as they are imported.
# ruff: noqa: F401
from tsquant.tensor.distributed import communication, dcp, fsdp, masters
from tsquant.tensor.ops import (
    assignment,
    convolutions,
    functions,
    products,
    training,
    unfreezing,
    views,
)
from tsquant.tensor.quantized import QuantizedTensor
from tsquant.tensor.trainable import TrainableWeight
