"""Forward passes that can pause at a matmul. Each has a thread, and only one runs at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch
from torch._C import _AutoDispatchBelowADInplaceOrView
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tsquant.model.calibration.capture import Matmul
from tsquant.weights import Weight

# Runs a model. Its argument is a function that pauses the pass, and returns when it is resumed.
Job = Callable[[Callable[[Matmul], None]], None]


class _Cancelled(BaseException):
    """Ends a paused pass. It is not an Exception, so the model's own handlers do not catch it."""


class _OnCallingThread(TorchDispatchMode):
    """Runs all ops on one thread, to avoid an OpenMP pool or cuBLAS workspace for each thread."""

    def __init__(self, ask: Callable[[Any], Any]) -> None:
        super().__init__()
        self._ask = ask

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **kwargs or {})
        return call() if func.is_view else self._ask(call)


class PausedForward:
    def __init__(self, job: Job) -> None:
        self._paused_at: Matmul | None = None
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._requests: SimpleQueue[Any] = SimpleQueue()
        device = torch.get_default_device()
        self._thread = Thread(target=self._work, args=(job, device), daemon=True)
        self._thread.start()

    def _wait(self) -> Any:
        reply = self._replies.get()
        if isinstance(reply, _Cancelled):
            self._replies.put(reply)
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def _ask(self, request: Any) -> Any:
        self._requests.put(request)
        return self._wait()

    def _work(self, job: Job, device: torch.device) -> None:
        try:
            self._wait()
            with nullcontext() if device.type == "cpu" else device, _OnCallingThread(self._ask):
                job(self._ask)
            self._requests.put(None)
        except BaseException as error:
            self._requests.put(error)

    def matmul_with(self, weight: Weight) -> Matmul | None:
        """Returns the matmul at which the pass is paused, if that matmul uses `weight`."""
        return self._paused_at if self._paused_at and self._paused_at.weight is weight else None

    def resume(self) -> None:
        """Runs the pass to its next pause or its end, and computes its ops on this thread."""
        self._paused_at = None
        self._replies.put(None)
        while isinstance(request := self._requests.get(), partial):
            try:
                with _AutoDispatchBelowADInplaceOrView():  # The pass's thread already ran autograd.
                    self._replies.put(request())
            except Exception as error:
                self._replies.put(error)
        if isinstance(request, BaseException):
            raise request
        self._paused_at = request

    def cancel(self) -> None:
        self._paused_at = None
        self._replies.put(_Cancelled())
        self._thread.join()


@contextmanager
def paused_forwards(jobs: Sequence[Job]) -> Iterator[list[PausedForward]]:
    """Yields a paused forward pass for each job, and cancels unfinished passes at the end."""
    # A dispatch mode restores flags of the whole process as it exits, and the passes' modes exit
    # in any order. This idle mode exits last, and restores the original flags.
    with _OnCallingThread(lambda call: call()), _disable_current_modes(), ExitStack() as stack:
        passes = []
        for job in jobs:
            passes.append(PausedForward(job))
            stack.callback(passes[-1].cancel)
        yield passes
