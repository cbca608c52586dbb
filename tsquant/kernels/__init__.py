"""Lists the kernels that run on this machine, and chooses one for each weight."""

import os

import torch

from tsquant.errors import warn_once
from tsquant.formats import Format
from tsquant.kernels import cpu, triton
from tsquant.kernels.base import Convolution, Kernel, Packed  # noqa: F401
from tsquant.kernels.cpu.descriptor import packed_nbytes  # noqa: F401
from tsquant.kernels.reference import REFERENCE

FORCING_VARIABLE = "TSQUANT_KERNEL"

# The fastest kernel comes first.
KERNELS: dict[str, Kernel] = {k.name: k for k in (*cpu.KERNELS, *triton.KERNELS, REFERENCE)}


def _candidates() -> list[Kernel]:
    forced = os.environ.get(FORCING_VARIABLE)
    if not forced:
        return list(KERNELS.values())
    for name in (forced, f"cpu-{forced}"):
        if name in KERNELS:
            return [KERNELS[name]]
    raise ValueError(
        f"{FORCING_VARIABLE}={forced!r} names no kernel that runs on this machine; "
        f"use one of {', '.join(KERNELS)}"
    )


def find_kernel(format: Format, device: torch.device, dtype: torch.dtype) -> Kernel | None:
    """Returns the fastest kernel that supports such a weight and TSQUANT_KERNEL allows."""
    return next((k for k in _candidates() if k.supports(format, device, dtype)), None)


def attention_kernel() -> cpu.CpuKernel | None:
    return next((k for k in _candidates() if isinstance(k, cpu.CpuKernel)), None)


def choose_kernel(format: Format, device: torch.device, dtype: torch.dtype) -> Kernel:
    """Returns `find_kernel`'s choice, or the slow reference kernel with a warning."""
    kernel = find_kernel(format, device, dtype) or REFERENCE
    forced = os.environ.get(FORCING_VARIABLE)
    if kernel is not REFERENCE or device.type == "meta" or forced == REFERENCE.name:
        return kernel
    if device.type != "cpu" or forced == "triton":
        cause = triton.why_unsupported(device, dtype)
        cause = cause or f"{FORCING_VARIABLE}={forced!r} does not run on {device.type}"
    else:
        cause = cpu.UNAVAILABLE_BECAUSE or f"the CPU kernel cannot run {format} in {dtype}"
    warn_once(
        cause, f"{cause}. Using the reference kernel, which saves memory but is slower than float."
    )
    return REFERENCE
