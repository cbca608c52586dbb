"""Single PTX instructions that Triton has no operation for. The interpreter gets equivalents.

A "pair" is an int32 that holds two 16-bit floats, the first in its low half.
"""

import triton
import triton.language as tl

from tsquant.kernels.triton.support import IS_INTERPRETED

_IS_INTERPRETED = tl.constexpr(IS_INTERPRETED)


@triton.jit
def _ternary(OPERATION: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(OPERATION, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def mask_and_flip(words: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Returns `words & MASK ^ BITS` in one instruction, where the compiler would use two."""
    if _IS_INTERPRETED or BITS == 0:
        result = words & MASK ^ BITS
    else:
        result = _ternary("lop3.b32 $0, $1, $2, $3, 0x6a;", words, MASK, BITS)
    return result


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, selectors: tl.tensor) -> tl.tensor:
    """Picks four of the eight bytes of two words, by the four lowest nibbles of `selectors`.

    A nibble of 8 or more fills its byte with the sign of the byte that it picks.
    """
    if _IS_INTERPRETED:
        picked: tl.tensor = 0
        for place in tl.static_range(4):
            nibble = selectors >> 4 * place
            byte = tl.where((nibble & 4) == 0, low, high) >> 8 * (nibble & 3) & 255
            picked |= tl.where((nibble & 8) == 0, byte, (byte >> 7) * 255) << 8 * place
    else:
        picked = _ternary("prmt.b32 $0, $1, $2, $3;", low, high, selectors)
    return picked


@triton.jit
def halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns the two floats of each pair on a new last axis. This costs no instruction."""
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def twice(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds each float32 to DTYPE, and returns it in both halves of a pair."""
    if _IS_INTERPRETED:
        pairs = values.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001
    else:
        if DTYPE == tl.bfloat16:  # This converts two at a time.
            OPERATION: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
            values = tl.inline_asm_elementwise(OPERATION, "=r,r,r", [values], tl.bfloat16, True, 2)
        half = values.to(DTYPE).to(tl.int16, bitcast=True)
        pairs = tl.inline_asm_elementwise(
            "mov.b32 $0, {$1, $1};", "=r,h", [half], tl.int32, True, 1
        )
    return pairs


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Returns `a * b + c` for each half of three pairs, with one rounding."""
    if _IS_INTERPRETED:
        zeros = a * 0
        exact = halves(a, DTYPE).to(tl.float32) * halves(zeros + b, DTYPE).to(tl.float32)
        exact += halves(zeros + c, DTYPE).to(tl.float32)
        first, second = tl.split(exact.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32))
        result = first | second << 16
    elif DTYPE == tl.bfloat16:
        result = _ternary("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)
    else:
        result = _ternary("fma.rn.f16x2 $0, $1, $2, $3;", a, b, c)
    return result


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
def prefetch(places: tl.tensor, SIZE: tl.constexpr) -> None:
    """Asks for SIZE bytes from each place to be brought into the L2 cache. It needs sm_90."""
    OPERATION: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; // $0"
    tl.inline_asm_elementwise(OPERATION, "=r,l,r", [places.to(tl.int64), SIZE], tl.int32, False, 1)


@triton.jit
def await_inputs(OVERLAPS: tl.constexpr) -> None:
    """Lets the next kernel start, and waits for the previous one. Call it before any load.

    With programmatic dependent launch, a kernel starts while the one before it still runs.
    """
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
