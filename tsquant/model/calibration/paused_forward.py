"""Forward passes that can be paused in the middle. Each has a thread, and one runs at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# Hands a request to the lane's driver, and returns when the driver says so.
Pause = Callable[[Any], None]


class _Stop(BaseException):
    """No Exception, so that the model's own handlers let it through."""


class _OnDriver(TorchDispatchMode):
    """Every thread that computes would keep its own team of OpenMP threads or cuBLAS workspace."""

    def __init__(self, ask: Callable[[Any], Any]) -> None:
        super().__init__()
        self._ask = ask

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **kwargs or {})
        return call() if func.is_view else self._ask(call)


class Lane:
    def __init__(self, job: Callable[[Pause], object]) -> None:
        self.request: Any = None  # What it waits for. None before it starts and once it has ended.
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._requests: SimpleQueue[Any] = SimpleQueue()
        self._thread = Thread(
            target=self._work, args=(job, torch.get_default_device()), daemon=True
        )
        self._thread.start()

    def _wait(self) -> Any:
        reply = self._replies.get()
        if isinstance(reply, _Stop):
            self._replies.put(reply)
        if isinstance(reply, BaseException):
            raise reply
        return reply

    def _ask(self, request: Any) -> Any:
        self._requests.put(request)
        return self._wait()

    def _work(self, job: Callable[[Pause], object], device: torch.device) -> None:
        try:
            self._wait()
            with nullcontext() if device.type == "cpu" else device, _OnDriver(self._ask):
                job(self._ask)
            self._requests.put(None)
        except BaseException as error:
            self._requests.put(error)

    def advance(self) -> None:
        """Runs it to its next pause, or to its end."""
        self.request = None
        self._replies.put(None)
        while isinstance(request := self._requests.get(), partial):
            try:
                with torch._C._AutoDispatchBelowADInplaceOrView():  # The lane is past that step.
                    self._replies.put(request())
            except Exception as error:
                self._replies.put(error)
        if isinstance(request, BaseException):
            raise request
        self.request = request

    def stop(self) -> None:
        self.request = None
        self._replies.put(_Stop())
        self._thread.join()


@contextmanager
def running_lanes(jobs: Sequence[Callable[[Pause], object]]) -> Iterator[list[Lane]]:
    # A mode restores flags of the whole process as it ends, and those of the lanes end in any
    # order. This idle one ends last, and puts them right.
    with _OnDriver(lambda call: call()), _disable_current_modes(), ExitStack() as stack:
        lanes = []
        for job in jobs:
            lanes.append(Lane(job))
            stack.callback(lanes[-1].stop)
        yield lanes
