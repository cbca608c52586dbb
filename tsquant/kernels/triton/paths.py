"""Heuristics that choose the path of a product: its kernel, tile sizes and split-K factor."""

import threading
from functools import lru_cache
from typing import NamedTuple

import torch

from tsquant.errors import warn_once
from tsquant.formats import Format, stored_nbytes
from tsquant.kernels.triton.layout import CHUNK_COLUMNS, layout_of, level_step
from tsquant.kernels.triton.support import Gpu

# A fused product decodes the weight once for each tile of tokens. From a few tiles on, it costs
# less to write the weight out once, and have cuBLAS read it.
MOST_FUSED_TILES = 2
# Split-K aims at this many programs of 4 warps for each SM, which hides the latency of memory.
_PROGRAMS_PER_SM = 4
_FEW_TOKENS = 16
_MOST_OWN_8BIT_TOKENS = 64  # Beyond this, torch's tuned 8-bit products take what they can.
_MAX_SPLITS, _MIN_BLOCKS_PER_SPLIT = 8, 2

latest = threading.local()  # `latest.path` is the path that this thread took last.


class Tile(NamedTuple):
    rows: int  # BLOCK_N: the rows of the weight.
    width: int  # BLOCK_K: the columns of the weight.
    tokens: int  # BLOCK_M: the rows of the input.
    warps: int
    stages: int
    slices: int = 1  # Over 1, each warp sums its own slice of the columns, for all the rows.


# The tiles for each kind of work. They are not tuned on a GPU.
# `python -m tests.benchmarks.gpu tune` searches for better ones.
_DEFAULT = {
    "16-bit": [
        Tile(64, 1024, 1, 8, 4, 8),
        Tile(64, 1024, 8, 8, 4, 8),
        Tile(64, 512, 16, 8, 4, 8),
        Tile(64, 256, 32, 4, 3, 4),
        Tile(64, 128, 64, 4, 3),
        Tile(128, 64, 128, 8, 3),
    ],
    "32-bit": [Tile(64, 32, 16, 4, 2), Tile(64, 32, 64, 8, 2)],
    "8-bit": [Tile(64, 128, 16, 4, 3), Tile(64, 128, 64, 4, 3), Tile(128, 128, 128, 8, 3)],
    "gradient": [Tile(64, 64, 64, 4, 2)],
    "decode": [Tile(8, 512, 1, 4, 1)],
}
_HOPPER = _DEFAULT | {
    "16-bit": [
        *_DEFAULT["16-bit"][:2],
        Tile(64, 1024, 16, 8, 3, 8),
        Tile(64, 256, 32, 4, 4),
        Tile(128, 256, 64, 8, 3),
        Tile(128, 128, 128, 8, 4),
    ],
    "8-bit": [*_DEFAULT["8-bit"][:2], Tile(128, 128, 128, 8, 4)],
}
SHIPPED = {80: _DEFAULT, 90: _HOPPER}


def tiles_for(capability: int) -> dict[str, list[Tile]]:
    return SHIPPED.get(capability, _DEFAULT)


class Path(NamedTuple):
    # "fused" (our GEMM), "decoded" (dequantize, then cuBLAS), or torch's "scaled_mm" or "int_mm".
    regime: str
    work: str  # The key of the tile in `tiles_for`.
    tile: Tile
    splits: int = 1

    def __str__(self) -> str:
        if self.regime != "fused":
            return self.regime
        manner = "split" if self.splits > 1 else "sliced" if self.tile.slices > 1 else "fused"
        return f"{manner} {self.work}"


def take_last_path() -> str | None:
    """Returns and clears this thread's latest path, such as "split 16-bit". Tests use it."""
    path = vars(latest).pop("path", None)
    return path and str(path)


def _max_8bit_block(format: Format, columns: int, gpu: Gpu) -> int:
    """Returns how many columns 8-bit tensor cores may sum under one scale, or 0 if unusable."""
    if format.activations == "fp8" and format.element == "e4m3":
        fits = gpu.has_fp8_cores
        if not fits:
            warn_once(
                "no fp8 cores",
                'this GPU has no fp8 tensor cores, so activations="fp8" runs on 16-bit ones.',
            )
    elif format.activations != "int8":
        fits = False
    elif format.levels:
        fits = level_step(format) == 1
    else:
        has_room = format.zero_point is None or (format.zero_point == "int" and format.bits < 8)
        fits = format.element == "int" and has_room
    size = format.group_width(columns)
    run = 256 if size >= columns else size & -size  # The largest power of two that divides `size`.
    return run if fits and run >= 32 else 0


def next_power_of_two(columns: int) -> int:
    return max(CHUNK_COLUMNS, 1 << (columns - 1).bit_length())


def _tile_for(work: str, tokens: int, columns: int, gpu: Gpu) -> Tile:
    tiles = tiles_for(gpu.capability)[work]
    tile = next((each for each in tiles if each.tokens >= tokens), tiles[-1])
    width = min(tile.width, max(next_power_of_two(columns), CHUNK_COLUMNS * tile.slices))
    rows = tile.rows * (tile.width // width) if work == "decode" else tile.rows
    return tile._replace(width=width, rows=rows)


def _fitted(tile: Tile, format: Format, columns: int, dtype: torch.dtype, gpu: Gpu) -> Tile:
    """Narrows a tile, and then takes stages off it, until its buffers fit in shared memory."""
    is_paired = dtype == torch.bfloat16 or layout_of(format, tile.rows, columns).fits_float16
    # A tile that is not dequantized in pairs takes more registers, and may pass through memory.
    spare = 0 if is_paired else tile.rows * dtype.itemsize
    stage = stored_nbytes(format, (tile.rows, columns)) / columns + tile.tokens * dtype.itemsize
    buffers = tile.stages - (tile.slices > 1 or not gpu.has_wide_products)
    if tile.width * (buffers * stage + spare) <= gpu.shared_bytes - 4096:
        return tile
    if tile.width > 64 * tile.slices:
        return _fitted(tile._replace(width=tile.width // 2), format, columns, dtype, gpu)
    if tile.stages > 2:
        return _fitted(tile._replace(stages=tile.stages - 1), format, columns, dtype, gpu)
    return tile


def _product_in_torch(format: Format, rows: int, columns: int, dtype: torch.dtype) -> str | None:
    """Names the 8-bit product of torch that can take the weight as it is packed, if one can."""
    is_plain = format.bits == 8 and format.group_size == "row" and not format.outer_scale
    if not is_plain or rows % 16 or columns % CHUNK_COLUMNS:
        return None
    if format.element == "e4m3":
        return "scaled_mm" if (format.scale_type, dtype) == ("float32", torch.bfloat16) else None
    # An int32 holds the sum of 2^17 products of bytes.
    return "int_mm" if "float" in format.scale_type and columns <= 1 << 17 else None


def decoding_path(columns: int, gpu: Gpu) -> Path:
    return Path("decoded", "decode", _tile_for("decode", 1, columns, gpu))


@lru_cache(maxsize=4096)
def product_path(
    format: Format, rows: int, columns: int, dtype: torch.dtype, tokens: int, experts: int, gpu: Gpu
) -> Path:
    """Chooses the path of a linear layer. `experts` is 0 for a single matrix."""
    run, per_expert = _max_8bit_block(format, columns, gpu), -(-tokens // max(1, experts))
    if experts:  # Some experts get more than their share.
        per_expert = max(per_expert, min(tokens, 8))
    if per_expert <= _FEW_TOKENS and dtype.itemsize == 2:
        run = 0  # Memory is the limit, and rounded activations are exact in 16 bits too.
    work = "8-bit" if run else f"{8 * dtype.itemsize}-bit"
    tile = _tile_for(work, per_expert, columns, gpu)
    regime = _product_in_torch(format, rows, columns, dtype) if run and not experts else None
    if regime and tokens > _MOST_OWN_8BIT_TOKENS:
        return Path(regime, work, tile)
    # Scaling the sums of short runs takes longer than the matmul, so dequantize instead.
    if not experts and run < 128 and tokens > MOST_FUSED_TILES * tile.tokens:
        return decoding_path(columns, gpu)
    tile = tile._replace(width=min(tile.width, run or tile.width))
    token_tiles = min(tokens, experts) if experts else -(-tokens // tile.tokens)
    # A sliced tile has no split-K, so it fills the GPU by taking fewer rows.
    while (
        tile.slices > 1 and tile.rows > 16 and rows * token_tiles < 0.9 * gpu.sm_count * tile.rows
    ):
        tile = tile._replace(rows=tile.rows // 2)
    if tile.slices > 1 and format.bits > 4:  # Wider codes take more registers.
        tile = tile._replace(width=max(tile.width // 2, CHUNK_COLUMNS * tile.slices))
    tile = _fitted(tile, format, columns, torch.int8 if run else dtype, gpu)
    if tile.slices > 1:
        return Path("fused", work, tile)
    programs = -(-rows // tile.rows) * token_tiles
    wanted = gpu.sm_count * (_PROGRAMS_PER_SM if tile.warps == 4 else 1) // programs
    splits = min(wanted, _MAX_SPLITS, columns // (_MIN_BLOCKS_PER_SPLIT * tile.width))
    # The number of splits is rounded down to a power of two.
    return Path("fused", work, tile, 1 if experts else 1 << (max(1, splits).bit_length() - 1))


def gradient_path(columns: int, dtype: torch.dtype, tokens: int, gpu: Gpu) -> Path:
    tile = _tile_for("gradient", tokens, columns, gpu)
    if tokens > MOST_FUSED_TILES * tile.tokens or dtype.itemsize > 2:
        return decoding_path(columns, gpu)
    return Path("fused", "gradient", tile)
