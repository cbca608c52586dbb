"""The GPU kernel, written in Triton. Triton itself is imported when a weight is first used."""

from tsquant.kernels.triton.kernel import TritonKernel
from tsquant.kernels.triton.paths import take_last_path  # noqa: F401
from tsquant.kernels.triton.support import is_available, why_unsupported  # noqa: F401

KERNELS = [TritonKernel()] if is_available() else []
