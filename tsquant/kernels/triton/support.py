"""Says whether the Triton kernel can run, and describes the GPU."""

import os
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

# Triton's interpreter runs kernels on a CPU, very slowly, which serves tests.
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Gpu(NamedTuple):
    capability: int  # The compute capability, such as 90 for sm_90.
    sm_count: int

    @property
    def has_fp8_cores(self) -> bool:
        return self.capability >= 89

    @property
    def has_wide_products(self) -> bool:
        """Whether several warps share one product, as on Hopper and Blackwell's server GPUs."""
        return self.capability // 10 in (9, 10)

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one program can count on."""
        return (227 if self.has_wide_products else 99) << 10


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return Gpu(90, 2)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


def is_available() -> bool:
    """Looks for Triton and CUDA without starting the driver, which would prevent forking."""
    return (IS_INTERPRETED or torch.version.cuda is not None) and find_spec("triton") is not None


def why_unsupported(device: torch.device, dtype: torch.dtype) -> str | None:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    if not (device.type == "cpu" if IS_INTERPRETED else is_nvidia):
        return f"there is no fused kernel for {'ROCm' if device.type == 'cuda' else device.type}"
    if not is_available():
        return "the GPU kernel needs Triton, which is not installed"
    if dtype not in _DTYPES:
        return f"the GPU kernel cannot run in {dtype}"
    if (capability := gpu_of(device).capability) < 80:
        return f"the GPU kernel needs compute capability 8.0, and this GPU has {capability / 10}"
    return None
