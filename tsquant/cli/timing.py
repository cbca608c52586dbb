"""Times calls, and compares the speed of quantized and float layers."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import cycle
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from tsquant.runtime.scope import Tally

Key = TypeVar("Key")

ROTATION_BYTES = 512 << 20  # This is larger than any CPU cache.
_MAX_COPIES = 4096


class Timing(NamedTuple):
    case: str
    float_seconds: float
    quantized_seconds: float
    bytes_read: int | None = None  # The weight bytes that a memory-bound case reads.
    tally: Tally | None = None  # What one run of an optimized case did.


def median_seconds(
    calls: Mapping[Key, Callable[[], object]], rounds: int = 7, round_seconds: float = 0.05
) -> dict[Key, float]:
    """Returns each call's median time. Calls are interleaved, so system load affects all alike."""
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    for call in calls.values():
        call()
    for _ in range(rounds):
        for key, call in calls.items():
            start, count, elapsed = time.perf_counter(), 0, 0.0
            while elapsed <= round_seconds:
                call()
                count, elapsed = count + 1, time.perf_counter() - start
            samples[key].append(elapsed / count)
    return {key: statistics.median(values) for key, values in samples.items()}


def read_bandwidth() -> float:
    """Returns the read bandwidth in bytes per second, by summing a tensor too big to cache."""
    memory = torch.ones(ROTATION_BYTES // 8, dtype=torch.int64)
    return memory.nbytes / median_seconds({"": memory.sum}, rounds=5)[""]


class RotatingLinear:
    """A linear layer that cycles through copies of its weight, so each call misses the cache."""

    def __init__(self, weight: Tensor) -> None:
        copies = min(math.ceil(ROTATION_BYTES / weight.nbytes), _MAX_COPIES)
        self._weights = cycle([weight.clone() for _ in range(copies)])

    def __call__(self, input: Tensor) -> Tensor:
        return F.linear(input, next(self._weights))


def time_layer(plain: Tensor, quantized: Tensor, row_counts: list[int]) -> Iterator[Timing]:
    """Times a linear layer with each of two weights, for each number of input rows."""
    linears = [RotatingLinear(weight.detach()) for weight in (plain, quantized)]
    for rows in row_counts:
        input = torch.randn(rows, plain.shape[1], dtype=plain.dtype)
        before, after = median_seconds({each: partial(each, input) for each in linears}).values()
        if rows == 1:
            yield Timing("1 row", before, after, quantized.nbytes)
        else:
            yield Timing(f"{rows} rows", before, after)
