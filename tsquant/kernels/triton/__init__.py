"""The GPU kernel. Triton itself is imported when a weight is first used."""

from tsquant.kernels.triton.kernel import TritonKernel
from tsquant.kernels.triton.paths import take_last_path
from tsquant.kernels.triton.support import is_available, why_unsupported

__all__ = ["KERNELS", "take_last_path", "why_unsupported"]

KERNELS = [TritonKernel()] if is_available() else []
