"""Times many tiles beside the shipped path, and the product through cuBLAS."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product

import torch
from triton.runtime.errors import OutOfResources

import tsquant
from tsquant.kernels.triton import paths, plans
from tsquant.kernels.triton.paths import Path, Tile, tiles_for
from tsquant.kernels.triton.support import gpu_of

from ..harness import print_table
from . import timing

SPLITS = (1, 2, 4, 8)


def candidates(work, tokens):
    if work == "decode":
        tiles = [Tile(*each) for each in product((1, 4, 16), (512, 2048), [1], (4, 8), [1])]
    else:
        tokens = max(8, min(128, 1 << (tokens - 1).bit_length()))
        widths = (32, 64) if work == "32-bit" else (64, 128, 256)
        tiles = [Tile(*each) for each in product((64, 128), widths, [tokens], (4, 8), (3, 4, 5))]
    if work == "16-bit" and tokens <= 32:
        sizes = product((16, 32, 64), (64, 128, 256), (4, 8), (3, 4, 5))
        tiles += [Tile(rows, n * width, tokens, n, stages, n) for rows, width, n, stages in sizes]
    # More values than this for each thread would spill.
    return [each for each in tiles if each.rows * each.width <= 128 * 32 * each.warps]


@cache
def _weight(work, size, device, dtype):
    options = {"format": "int8", "group_size": "row", "activations": "int8"}
    values = torch.randn(size, size, device=device).to(torch.float32 if work == "32-bit" else dtype)
    return tsquant.quantize(values, **options if work == "8-bit" else {"format": "int4"})


def _call(path, input, weight):
    if path.work == "gradient":
        return plans.input_gradient(path, weight._packed, input)
    return plans.linear(path, weight._packed, input, None, None)


def _input(tokens, weight):
    return torch.randn(tokens, weight.shape[1], device=weight.device).to(weight.dtype)


def fits(about, path):
    """Says whether the tile fits the GPU, and leaves its compiled kernel in Triton's cache."""
    weight = _weight(path.work, *about)
    try:
        _call(path, _input(path.tile.tokens, weight), weight)
    except OutOfResources:
        return False
    return True


def _shipped(work, tokens, weight):
    gpu, about = gpu_of(weight.device), weight._packed[1:]
    if work == "gradient":
        return paths.gradient_path(weight.shape[1], weight.dtype, tokens, gpu)
    return paths.product_path(*about, weight.dtype, tokens, 0, gpu)


def search(work, tokens, about, run_all=map):
    weight = _weight(work, *about)
    regime, weights = "decoded" if work == "decode" else "fused", timing.copies_of(weight)
    tried = [
        Path(regime, work, tile, splits)
        for tile in candidates(work, tokens)
        for splits in (SPLITS if work.endswith("-bit") and tile.slices == 1 else (1,))
    ]
    tried = [p for p, ok in zip(tried, run_all(partial(fits, about), tried), strict=True) if ok]
    shipped, input = _shipped(work, tokens, weight), _input(tokens, weight)
    cublas = paths.decoding_path(weight.shape[1], gpu_of(weight.device))
    every = [*tried, shipped, cublas]
    times = {path: timing.microseconds(partial(_call, path, input), weights) for path in every}
    shown = [("best", path) for path in sorted(tried, key=times.get)[:5]]
    shown += [("shipped", shipped), ("through cuBLAS", cublas)]
    print_table(
        [f"{work}, {tokens} rows", "Path", "Tile", "Splits", "µs"],
        [[name, p, tuple(p.tile), p.splits, f"{times[p]:.1f}"] for name, p in shown],
    )


def run(work, tokens, size):
    if work not in (kinds := tiles_for(gpu_of(torch.device("cuda", 0)).capability)):
        raise SystemExit(f"the kind of work must be one of {', '.join(kinds)}")
    workers = min(12, multiprocessing.cpu_count())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        run_all = partial(pool.map, chunksize=len(SPLITS))
        search(work, tokens, (size, "cuda", torch.bfloat16), run_all)
