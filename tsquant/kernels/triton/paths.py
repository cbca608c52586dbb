"""Chooses how a product is computed."""

import threading
from functools import lru_cache
from typing import NamedTuple

import torch

from tsquant.errors import warn_once
from tsquant.formats import Format
from tsquant.kernels.triton.support import Gpu

# A fused product decodes the weight once for each tile of tokens. From a few tiles on, it costs
# less to write the weight out once, and have cuBLAS read it.
MOST_FUSED_TILES = 2
# Programs for each processor, which split-K aims at, so that one's waiting is another's turn.
PROGRAMS_PER_PROCESSOR = 4
_MOST_SPLITS, _LEAST_SPLIT_BLOCKS = 8, 2

latest = threading.local()


class Tile(NamedTuple):
    rows: int  # Of the weight.
    width: int  # Of its columns.
    tokens: int
    warps: int
    stages: int


# By the kind of work. A call takes the first tile that holds its tokens, or else the last.
# Within the 99 KB of shared memory that every GPU from Ampere on has.
_ANY = {
    "matvec": [Tile(4, 2048, 1, 4, 1)],
    "16-bit": [*(Tile(64, 128, tokens, 4, 3) for tokens in (16, 32, 64)), Tile(128, 64, 128, 8, 3)],
    "32-bit": [Tile(64, 32, 16, 4, 2), Tile(64, 32, 64, 8, 2)],
    "8-bit": [Tile(64, 128, 16, 4, 3), Tile(64, 128, 64, 4, 3), Tile(128, 128, 128, 8, 3)],
    "gradient": [Tile(64, 64, 64, 4, 2)],
    "decode": [Tile(8, 512, 1, 4, 1)],
}
_HOPPER = _ANY | {
    "16-bit": [*_ANY["16-bit"][:3], Tile(128, 64, 128, 8, 4)],
    "8-bit": [*_ANY["8-bit"][:2], Tile(128, 128, 128, 8, 4)],
}
SHIPPED = {80: _ANY, 90: _HOPPER}


def tiles_for(capability: int) -> dict[str, list[Tile]]:
    return SHIPPED.get(capability, _ANY)


class Path(NamedTuple):
    regime: str  # "matvec", "fused", or "decoded", after which cuBLAS multiplies.
    work: str  # The key of its tile.
    tile: Tile
    splits: int = 1

    def __str__(self) -> str:
        if self.regime != "fused":
            return self.regime
        return f"{'split' if self.splits > 1 else 'fused'} {self.work}"


def take_last_path() -> str | None:
    """How this thread's latest call was computed, such as "split 16-bit". For tests."""
    path = vars(latest).pop("path", None)
    return path and str(path)


def _byte_run(format: Format, columns: int, gpu: Gpu) -> int:
    """How many columns 8-bit tensor cores may sum under one scale, or 0 if they are of no use."""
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
        fits = all(level in range(-128, 128) for level in format.levels)
    else:
        has_room = format.zero_point is None or (format.zero_point == "int" and format.bits < 8)
        fits = format.element == "int" and has_room
    size = format.group_width(columns)
    run = 256 if size >= columns else size & -size
    return run if fits and run >= 32 else 0


def _tile_for(work: str, tokens: int, columns: int, gpu: Gpu) -> Tile:
    tiles = tiles_for(gpu.capability)[work]
    tile = next((each for each in tiles if each.tokens >= tokens), tiles[-1])
    width = min(tile.width, max(32, 1 << (columns - 1).bit_length()))
    rows = tile.rows * (tile.width // width) if tile.tokens == 1 else tile.rows
    return tile._replace(width=width, rows=rows)


def decoding_path(columns: int, gpu: Gpu) -> Path:
    return Path("decoded", "decode", _tile_for("decode", 1, columns, gpu))


@lru_cache(maxsize=4096)
def product_path(
    format: Format, rows: int, columns: int, dtype: torch.dtype, tokens: int, experts: int, gpu: Gpu
) -> Path:
    """`experts` is 0 for a single matrix."""
    if tokens <= max(1, min(experts, 16)):
        return Path("matvec", "matvec", _tile_for("matvec", 1, columns, gpu))
    run, each = _byte_run(format, columns, gpu), -(-tokens // max(1, experts))
    work = "8-bit" if run else f"{8 * dtype.itemsize}-bit"
    tile = _tile_for(work, each, columns, gpu)
    # Scaling the sums of short runs takes longer than the products do.
    if not experts and run < 128 and tokens > MOST_FUSED_TILES * tile.tokens:
        return decoding_path(columns, gpu)
    tile = tile._replace(width=min(tile.width, run or tile.width))
    programs = -(-rows // tile.rows) * -(-tokens // tile.tokens)
    wanted = gpu.processors * (PROGRAMS_PER_PROCESSOR if tile.tokens <= 64 else 1) // programs
    splits = min(wanted, _MOST_SPLITS, columns // (_LEAST_SPLIT_BLOCKS * tile.width))
    return Path("fused", work, tile, 1 if experts else 1 << max(1, splits).bit_length() - 1)


def gradient_path(columns: int, dtype: torch.dtype, tokens: int, gpu: Gpu) -> Path:
    tile = _tile_for("gradient", tokens, columns, gpu)
    if tokens > MOST_FUSED_TILES * tile.tokens or dtype.itemsize > 2:
        return decoding_path(columns, gpu)
    return Path("fused", "gradient", tile)
