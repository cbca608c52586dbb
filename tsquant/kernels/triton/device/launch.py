"""Launches a kernel with less overhead than Triton's `kernel[grid](...)`."""

from typing import Any

from triton.runtime import driver


class Launcher:
    """One variant of a kernel. All its calls must pass the same dtypes, and the same `None`s.

    Tensors must be contiguous, 16-byte aligned and on the current device. The kernel's last
    argument is OVERLAPS, which says whether it uses programmatic dependent launch.
    """

    def __init__(self, kernel: Any, constants: tuple[Any, ...], overlaps: bool, **options: Any):
        self._kernel, self._constants = kernel, (*constants, overlaps)
        self._options = options | {"launch_pdl": overlaps}
        self._compiled: Any = None

    def __call__(self, x: int, y: int, *arguments: Any) -> None:
        """Runs a grid of x by y programs on the current stream."""
        if self._compiled is None:
            # The interpreter returns None, and so takes this branch every time.
            if kernel := self._kernel[x, y](*arguments, *self._constants, **self._options):
                gpu = driver.active
                about = (kernel.function, kernel.packed_metadata, None, None, None)  # No hooks.
                self._compiled = kernel.run, gpu.get_current_stream, gpu.get_current_device(), about
        else:
            run, stream_of, device, about = self._compiled
            run(x, y, 1, stream_of(device), *about, *arguments, *self._constants)
