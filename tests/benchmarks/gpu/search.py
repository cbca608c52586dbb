"""Times many tiles for each shipped one, and the product through cuBLAS beside them."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product

import torch
from triton.runtime.errors import OutOfResources

import tsquant
from tsquant.kernels.triton import launchers, paths
from tsquant.kernels.triton.paths import Path, Tile, tiles_for
from tsquant.kernels.triton.support import gpu_of

from ..harness import print_table
from . import timing

SPLITS = (1, 2, 4, 8)
REGIMES = {"matvec": "matvec", "decode": "decoded"}


def candidates(work, tokens):
    if tokens == 1:
        sizes = product((1, 2, 4, 8, 16), (512, 1024, 2048, 4096), [1], (2, 4, 8), [1])
    else:
        widths = (32, 64) if work == "32-bit" else (64, 128, 256)
        sizes = product((64, 128), widths, [tokens], (4, 8), (2, 3, 4))
    tiles = (Tile(*each) for each in sizes)
    # More values than this for each thread would spill.
    return [each for each in tiles if each.rows * each.width <= 128 * 32 * each.warps]


@cache
def _weight(work, size, device, dtype):
    options = {"format": "int8", "group_size": "row", "activations": "int8"}
    values = torch.randn(size, size, device=device).to(torch.float32 if work == "32-bit" else dtype)
    return tsquant.quantize(values, **options if work == "8-bit" else {"format": "int4"})


def _call(path, input, weight):
    if path.work == "gradient":
        return launchers.input_gradient(path, weight._packed, input)
    return launchers.linear(path, weight._packed, input, None, None)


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


def search(work, shipped, about, run_all=map):
    weight = _weight(work, *about)
    gpu, weights = gpu_of(weight.device), timing.copies_of(weight)
    # The largest tile also serves long prompts.
    is_last = shipped == tiles_for(gpu.capability)[work][-1] and shipped.tokens > 1
    tokens = shipped.tokens * (paths.MOST_FUSED_TILES if is_last else 1)
    splits = SPLITS if work.endswith("-bit") else (1,)
    tiles = dict.fromkeys([shipped, *candidates(work, shipped.tokens)])
    tried = [Path(REGIMES.get(work, "fused"), work, t, s) for t in tiles for s in splits]
    tried = [p for p, ok in zip(tried, run_all(partial(fits, about), tried), strict=True) if ok]
    cublas, input = paths.decoding_path(weight.shape[1], gpu), _input(tokens, weight)
    times = {p: timing.microseconds(partial(_call, p, input), weights) for p in [*tried, cublas]}
    own = min((each for each in tried if each.tile == shipped), key=times.get)
    shown = [("best", p) for p in sorted(tried, key=times.get)[:3]]
    shown += [("shipped", own), ("through cuBLAS", cublas)]
    print_table(
        [f"{work}, {tokens} rows", "Tile", "Splits", "µs"],
        [[name, p.tile, p.splits, f"{times[p]:.1f}"] for name, p in shown],
    )


def run(only):
    shipped = tiles_for(gpu_of(torch.device("cuda", 0)).capability)
    if only not in (None, *shipped):
        raise SystemExit(f"--work must be one of {', '.join(shipped)}")
    workers = min(12, multiprocessing.cpu_count())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        run_all = partial(pool.map, chunksize=len(SPLITS))
        for work in [only] if only else shipped:
            for tile in shipped[work]:
                search(work, tile, (8192, "cuda", torch.bfloat16), run_all)
