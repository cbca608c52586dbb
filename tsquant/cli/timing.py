"""Times calls, and compares the speed of quantized and float layers."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.runtime.scope import Tally

Key = TypeVar("Key")

ROTATION_BYTES = 512 << 20  # This is larger than any cache.
_MAX_COPIES = 4096


class Timing(NamedTuple):
    case: str
    float_seconds: float
    quantized_seconds: float
    bytes_read: int | None = None  # The weight bytes that a memory-bound case reads.
    tally: Tally | None = None  # What one run of an optimized case did.


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def median_seconds(
    calls: Mapping[Key, Callable[[], object]], rounds: int = 7, round_seconds: float = 0.05
) -> dict[Key, float]:
    """Returns each call's median time. Calls are interleaved, so system load affects all alike."""
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    for call in calls.values():
        call()
    for _ in range(rounds):
        for key, call in calls.items():
            _wait_for_gpu()
            start, count = time.perf_counter(), 0
            while not count or time.perf_counter() - start <= round_seconds:
                call()
                count += 1
            _wait_for_gpu()
            samples[key].append((time.perf_counter() - start) / count)
    return {key: statistics.median(values) for key, values in samples.items()}


def graph_seconds(calls: Sequence[Callable[[], object]], rounds: int = 7) -> float:
    """Returns the GPU's mean time for the calls. A CUDA graph leaves the host's time out."""
    graph, stream, samples = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
        for _ in range(rounds):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # The GPU is busy with this one while the host queues the next.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) / 1000 / len(calls))
    return statistics.median(samples)


def read_bandwidth(device: torch.device) -> float:
    """Returns the read bandwidth in bytes per second, by summing a tensor too big to cache."""
    memory = torch.ones(ROTATION_BYTES // 8, dtype=torch.int64, device=device)
    return memory.nbytes / median_seconds({"": memory.sum}, rounds=5)[""]


class RotatingLinear:
    """A linear layer that cycles through copies of its weight, so each call misses the cache."""

    def __init__(self, weight: Tensor) -> None:
        copies = min(math.ceil(ROTATION_BYTES / weight.nbytes), _MAX_COPIES)
        self.weights = [weight.clone() for _ in range(copies)]
        self._weights = cycle(self.weights)

    def __call__(self, input: Tensor) -> Tensor:
        return F.linear(input, next(self._weights))

    def gpu_seconds(self, input: Tensor) -> float:
        return graph_seconds([partial(F.linear, input, each) for each in self.weights])


def time_layer(plain: Tensor, quantized: Tensor, row_counts: list[int]) -> Iterator[Timing]:
    """Times a linear layer with each of two weights, for each number of input rows.

    On a GPU, each is timed in eager calls, which may wait for the host, and in a CUDA graph.
    """
    linears = [RotatingLinear(weight.detach()) for weight in (plain, quantized)]
    for rows in row_counts:
        input = torch.randn(rows, plain.shape[1], dtype=plain.dtype, device=plain.device)
        case, nbytes = ("1 row", quantized.nbytes) if rows == 1 else (f"{rows} rows", None)
        before, after = median_seconds({each: partial(each, input) for each in linears}).values()
        yield Timing(case, before, after, nbytes)
        if plain.is_cuda:
            before, after = (each.gpu_seconds(input) for each in linears)
            yield Timing(f"{case}, CUDA graph", before, after, nbytes)
