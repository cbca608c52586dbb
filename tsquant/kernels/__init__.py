"""Kernels, and the choice of one for a weight."""

import os

import torch

from tsquant.errors import warn_once
from tsquant.formats import Format
from tsquant.kernels import cpu
from tsquant.kernels.base import Kernel, Packed
from tsquant.kernels.cpu.descriptor import packed_nbytes
from tsquant.kernels.reference import ReferenceKernel

__all__ = [
    "KERNELS",
    "REFERENCE",
    "Kernel",
    "Packed",
    "attention_kernel",
    "choose_kernel",
    "packed_nbytes",
]

FORCING_VARIABLE = "TSQUANT_KERNEL"

REFERENCE = ReferenceKernel()
# Those that run on this machine, fastest first.
KERNELS: dict[str, Kernel] = {kernel.name: kernel for kernel in (*cpu.KERNELS, REFERENCE)}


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
    """The fastest allowed kernel that supports such a weight, if there is one."""
    return next((k for k in _candidates() if k.supports(format, device, dtype)), None)


def attention_kernel() -> cpu.CpuKernel | None:
    """The fastest allowed kernel that has an attention, if there is one."""
    return next((k for k in _candidates() if isinstance(k, cpu.CpuKernel)), None)


def choose_kernel(format: Format, device: torch.device, dtype: torch.dtype) -> Kernel:
    """Like `find_kernel`, but warns once where only the slow reference kernel is left."""
    kernel = find_kernel(format, device, dtype) or REFERENCE
    was_asked_for = os.environ.get(FORCING_VARIABLE) == REFERENCE.name
    if kernel is REFERENCE and device.type != "meta" and not was_asked_for:
        if device.type != "cpu":
            cause = f"there is no fused kernel for {device.type}"
        else:
            cause = cpu.UNAVAILABLE_BECAUSE or f"the CPU kernel cannot run {format} in {dtype}"
        warn_once(
            cause,
            f"{cause}. Using the reference kernel, which saves memory but is slower than float.",
        )
    return kernel
