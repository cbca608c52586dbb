"""The native CPU kernel. Its C++ is in `native/`, where kernels.h defines the terms."""

import os

from tsquant.kernels.cpu import library
from tsquant.kernels.cpu.kernel import CpuKernel
from tsquant.kernels.cpu.library import UNAVAILABLE_BECAUSE, take_last_attention, take_last_product
from tsquant.kernels.cpu.tuning import TUNING_VARIABLE, parse_tuning

__all__ = [
    "KERNELS",
    "UNAVAILABLE_BECAUSE",
    "CpuKernel",
    "take_last_attention",
    "take_last_product",
]

KERNELS = [CpuKernel(name, index) for index, name in library.supported_backends()]
for _kernel in KERNELS:
    _kernel.tuning.update(parse_tuning(os.environ.get(TUNING_VARIABLE, "")))
