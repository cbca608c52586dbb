"""GPU instructions that are no part of Triton's core language. The interpreter gets equivalents."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tsquant.kernels.triton.support import IS_INTERPRETED

_IS_INTERPRETED = tl.constexpr(IS_INTERPRETED)


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Picks four of the eight bytes of two int32, by 3 bits of each low nibble of `selectors`."""
    if _IS_INTERPRETED:
        picked: tl.tensor = 0
        for place in tl.static_range(4):
            nibble = selectors >> 4 * place
            byte = tl.where((nibble & 4) == 0, low, high) >> 8 * (nibble & 3) & 255
            picked |= byte << 8 * place
    else:
        picked = libdevice.byte_perm(low, high, selectors)
    return picked


@triton.jit
def gather(places: tl.tensor) -> tl.tensor:
    """Loads float32 values. `tl.load` would move them through shared memory, at 3x the work."""
    if _IS_INTERPRETED:
        values = tl.load(places).to(tl.float32, bitcast=True)
    else:
        LOAD: tl.constexpr = "ld.global.nc.f32 $0, [$1];"
        values = tl.inline_asm_elementwise(LOAD, "=f,l", [places.to(tl.int64)], tl.float32, True, 1)
    return values


@triton.jit
def await_inputs(OVERLAPS: tl.constexpr) -> None:
    """Lets the next kernel start, and waits for the previous one. Call it before any load.

    With programmatic dependent launch, a kernel starts while the one before it still runs.
    """
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
