"""The rate at which torch's threads can read memory."""

import ctypes
import mmap
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from harness import seconds_of

from tsquant.cli.timing import ROTATION_BYTES


def _search(memory):
    """Has each thread search its share with `memchr`, for a byte that is not there."""
    memchr, shares = ctypes.CDLL(None).memchr, memory.chunk(torch.get_num_threads())
    memchr.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
    with ThreadPoolExecutor(len(shares)) as pool:
        list(pool.map(lambda share: memchr(share.data_ptr(), 1, share.nbytes), shares))


def _readers():
    """Returns several calls that read ROTATION_BYTES. No one is fastest on every processor."""
    pages = mmap.mmap(-1, ROTATION_BYTES, mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(pages, dtype=torch.float32).fill_(1)
    return {
        "sum": memory.sum,
        "integer sum": memory.view(torch.int64).sum,
        "dot product": partial(torch.dot, *memory.chunk(2)),
        "matrix by vector": partial(torch.mv, memory.view(-1, 4096), torch.ones(4096)),
        "memchr": partial(_search, memory),
    }


def _rate_of(read):
    return ROTATION_BYTES / min(seconds_of(read) for _ in range(5))


def read_rates():
    """Returns each reader's best bytes per second."""
    return {name: _rate_of(read) for name, read in _readers().items()}


def fastest_reader():
    return max(_readers().values(), key=_rate_of)
