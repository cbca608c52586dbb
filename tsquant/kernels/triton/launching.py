"""Starts a kernel, with less work than Triton's own `kernel[grid](…)` does on each call."""

from typing import Any

from torch import Tensor

from tsquant.kernels.triton.tiles import Tile

_compiled: dict[Any, Any] = {}


def ready(tensor: Tensor) -> Tensor:
    """Triton compiles for the alignment that it first sees, so all tensors get the same."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def launch(
    kernel: Any,
    grid: tuple[int, int],
    tile: Tile,
    operands: tuple[Any, ...],
    count: int,
    constants: tuple[Any, ...],
    is_exact: bool = False,
) -> None:
    """`operands` are `ready`, and on the current device. `is_exact` forbids fused sums."""
    # The constants decide the types of a weight's parts.
    kinds = [
        (each.dtype, each.device) if type(each) is Tensor else each is None for each in operands
    ]
    key = (kernel.fn, tile, constants, count >> 31, *kinds)
    if compiled := _compiled.get(key):
        compiled[(*grid, 1)](*operands, count, *constants)
    else:
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        _compiled[key] = kernel[grid](
            *operands, count, *constants, **options, enable_fp_fusion=not is_exact
        )
