"""Where the kernel tests run: on the CPU, unless TSQUANT_TEST_DEVICE names a GPU."""

import os

import pytest
import torch

from tsquant.kernels import cpu
from tsquant.kernels.triton.support import IS_INTERPRETED

DEVICE_VARIABLE = "TSQUANT_TEST_DEVICE"
DEVICE = torch.device(os.environ.get(DEVICE_VARIABLE, "cpu"))
DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# No kernel is asked what it supports, since one that lost a dtype would lose its tests too.
KERNEL_NAMES = [
    *(kernel.name for kernel in cpu.KERNELS if DEVICE.type == "cpu"),
    *(["triton"] if IS_INTERPRETED or DEVICE.type == "cuda" else []),
    "reference",
]

needs_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason=f"needs {DEVICE_VARIABLE}=cuda")
# For a GPU's test that passes through the CPU, since the GPU's command needs no build.
may_lack_native_kernel = pytest.mark.filterwarnings("ignore:.*native CPU kernel is not available")
