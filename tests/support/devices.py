"""Where the kernel tests run: on the CPU, unless TSQUANT_TEST_DEVICE names a GPU."""

import os

import pytest
import torch

from tsquant.formats import FORMATS
from tsquant.kernels import KERNELS

DEVICE_VARIABLE = "TSQUANT_TEST_DEVICE"
DEVICE = torch.device(os.environ.get(DEVICE_VARIABLE, "cpu"))
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def dtypes_of(kernel):
    return [each for each in DTYPES if KERNELS[kernel].supports(FORMATS["int4"], DEVICE, each)]


KERNEL_NAMES = [name for name in KERNELS if dtypes_of(name)]
needs_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason=f"needs {DEVICE_VARIABLE}=cuda")
# For a GPU's test that passes through the CPU, since the GPU's command needs no build.
may_lack_native_kernel = pytest.mark.filterwarnings("ignore:.*native CPU kernel is not available")
