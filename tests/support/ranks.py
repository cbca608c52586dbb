"""Runs tests on two gloo processes. One pair serves them all, since starting it is the cost."""

import atexit
import functools
import multiprocessing
import os
import runpy
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

import pytest
import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
_HAS_TRITON = sys.platform == "linux"
_PATIENCE = 600
_PATIENCE_AFTER_FAILURE = 10

# Imported once, by the process from which both ranks are forked.
_PRELOADED = [
    "tsquant",
    "peft",
    "pytest",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "transformers.models.llama.modeling_llama",
]
_needs_triton = pytest.mark.skipif(not _HAS_TRITON, reason="Triton is made for Linux only")


def _layouts(*marks):
    reference = pytest.param("reference", marks=marks)
    triton = pytest.param("triton", marks=(_needs_triton, *marks))
    return pytest.mark.parametrize("layout", ["cpu", reference, triton])


each_layout = _layouts()
each_layout_in_the_sweep = _layouts(pytest.mark.sweep)


def swept(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


def _run(test, arguments):
    from tsquant import errors
    from tsquant.kernels import FORCING_VARIABLE
    from tsquant.kernels.cpu import take_last_product
    from tsquant.kernels.triton import take_last_path

    layout = arguments.get("layout", "cpu")
    os.environ[FORCING_VARIABLE] = "" if layout == "cpu" else layout
    torch.manual_seed(0)
    errors._already_warned.clear()
    take_last_product()
    take_last_path()
    with warnings.catch_warnings():
        warnings.simplefilter("error", errors.TsQuantWarning)
        test.__wrapped__(**arguments)


def _serve(rank, store, connection):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    torch.set_num_threads(1)
    if _HAS_TRITON:
        import interpreter

        interpreter.speed_up()
    timeout = timedelta(seconds=_PATIENCE)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    load = functools.cache(runpy.run_path)
    while True:
        try:
            path, name, arguments = connection.recv()
        except EOFError:
            return
        try:
            _run(load(path)[name], arguments)
            connection.send(None)
        except BaseException:
            connection.send(f"rank {rank}: {traceback.format_exc()}")


class _Pair:
    def __init__(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._folder, self._processes, self._connections = tempfile.TemporaryDirectory(), [], []
        settings = LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}
        if _HAS_TRITON:
            settings["TRITON_INTERPRET"] = "1"
        for rank in range(2):
            ours, theirs = context.Pipe()
            arguments = (rank, f"{self._folder.name}/store", theirs)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._connections.append(ours)
            with mock.patch.dict(os.environ, settings):
                self._processes[-1].start()
        atexit.register(self.stop)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()
        _pair.cache_clear()

    def run(self, *request):
        for connection in self._connections:
            connection.send(request)
        waiting, failures = list(self._connections), []
        while waiting and (
            ready := wait(waiting, _PATIENCE_AFTER_FAILURE if failures else _PATIENCE)
        ):
            for connection in ready:
                waiting.remove(connection)
                try:
                    failures += filter(None, [connection.recv()])
                except (EOFError, ConnectionError):
                    self.stop()
                    pytest.fail("\n".join([*failures, "a rank died"]), pytrace=False)
        if waiting:
            self.stop()
            failures.append("a rank is still waiting")
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)


_pair = functools.cache(_Pair)


def on_two_ranks(test):
    """The body runs in both processes. A `layout` argument forces that kernel."""

    @functools.wraps(test)
    def run(**arguments):
        _pair().run(test.__code__.co_filename, test.__name__, arguments)

    return run


def on_first_rank(action):
    """Both ranks return once it is done."""
    if dist.get_rank() == 0:
        action()
    dist.barrier()


@functools.cache
def mesh():
    return dist.init_device_mesh("cpu", (2,))
