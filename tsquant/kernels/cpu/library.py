"""Loads the native library, which registers its ops with torch's dispatcher."""

import ctypes
import os
import sys
from importlib.resources import files
from itertools import count, takewhile
from pathlib import Path

import torch

from tsquant.kernels.cpu import ops
from tsquant.kernels.cpu.tuning import Tuning

_SUFFIX = {"win32": "dll", "darwin": "dylib"}.get(sys.platform, "so")
_FILE_NAME = f"libtsquant_cpu.{_SUFFIX}"
if sys.platform == "win32":  # Windows finds a library that is already loaded by its name alone.
    _TORCH_LIBRARY = Path("torch_cpu.dll")
else:
    _TORCH_LIBRARY = Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{_SUFFIX}"


def _load() -> ctypes.CDLL:
    path = files(ops.__package__) / _FILE_NAME
    if not path.is_file():
        raise OSError(
            f"{path} was not built; reinstall with a C++ compiler present, and with "
            "`pip install -e .` to work inside a checkout"
        )
    library = ctypes.CDLL(str(path))
    library.tsquant_register.restype = ctypes.c_char_p
    library.tsquant_backend_name.restype = ctypes.c_char_p
    library.tsquant_backend_is_supported.restype = ctypes.c_bool
    library.tsquant_tuning.restype = ctypes.POINTER(Tuning)
    library.tsquant_take_last_product.restype = ctypes.c_char_p
    library.tsquant_take_last_attention.restype = ctypes.c_char_p
    library.tsquant_prefer_huge_pages.argtypes = (ctypes.c_void_p, ctypes.c_int64)
    address, number = ctypes.c_void_p, ctypes.c_int64
    library.tsquant_replay.argtypes = (ctypes.c_int, address, number, number, address)
    library.tsquant_replay.restype = number
    library.tsquant_replay_failure.restype = ctypes.c_char_p
    if failure := library.tsquant_register(os.fsencode(_TORCH_LIBRARY)):
        raise OSError(os.fsdecode(failure))
    return library


_library: ctypes.CDLL | None = None
UNAVAILABLE_BECAUSE: str | None = None
try:
    _library = _load()
except OSError as error:
    UNAVAILABLE_BECAUSE = f"the native CPU kernel is not available ({error})"


def supported_backends() -> list[tuple[int, str]]:
    """Returns the index and name of each instruction set that this CPU has, fastest first."""
    if _library is None:
        return []
    names = takewhile(bool, map(_library.tsquant_backend_name, count()))
    return [
        (index, name.decode())
        for index, name in enumerate(names)
        if _library.tsquant_backend_is_supported(index)
    ]


def tuning_of(backend: int) -> Tuning:
    assert _library is not None
    tuning: Tuning = _library.tsquant_tuning(backend).contents
    return tuning


def prefer_huge_pages(fresh: torch.Tensor) -> None:
    """Asks for huge pages under a tensor that is not yet written, to save TLB misses."""
    # A subclass here is a fake tensor, which has no memory.
    if _library is not None and type(fresh) is torch.Tensor:
        _library.tsquant_prefer_huge_pages(fresh.data_ptr(), fresh.nbytes)


def replay(backend: int, words: int, begin: int, end: int, table: int) -> None:
    """Runs encoded steps. The library returns early from long ones, so that Ctrl-C gets through."""
    assert _library is not None
    while 0 <= begin < end:
        begin = _library.tsquant_replay(backend, words, begin, end, table)
    if begin < 0:
        kind = (IndexError, MemoryError, RuntimeError)[-1 - begin]
        raise kind(_library.tsquant_replay_failure().decode())


def take_last_product() -> str | None:
    """Returns how this thread's latest matrix product ran, such as "avx2 int8 streamed".

    The record is then cleared, so the result is None until another native product has run.
    """
    text = _library.tsquant_take_last_product() if _library else None
    return text.decode() if text else None


def take_last_attention() -> str | None:
    """Returns and clears how this thread's latest attention ran: "avx2 tiled", say, or None."""
    text = _library.tsquant_take_last_attention() if _library else None
    return text.decode() if text else None
