"""Forward passes that can be paused in the middle. Each has a thread, and one runs at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch

# OpenMP keeps a team for each thread that has called it, and aborts if it cannot start one.
_MAX_TEAM_THREADS = 512

# Hands a request to the lane's driver, and gives the reply.
Pause = Callable[[Any], Any]


class _Stop(BaseException):
    """No Exception, so that the model's own handlers let it through."""


class Lane:
    def __init__(self, job: Callable[[Pause], object], threads: int) -> None:
        self.request: Any = None  # What it waits for. None before it starts and once it has ended.
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._requests: SimpleQueue[Any] = SimpleQueue()
        self._thread = Thread(target=self._work, args=(job, threads), daemon=True)
        self._thread.start()

    def _wait(self) -> Any:
        if (reply := self._replies.get()) is _Stop:
            self._replies.put(_Stop)
            raise _Stop
        return reply

    def _pause(self, request: Any) -> Any:
        self._requests.put(request)
        return self._wait()

    def _work(self, job: Callable[[Pause], object], threads: int) -> None:
        try:
            self._wait()
            if threads < torch.get_num_threads():
                torch.set_num_threads(threads)
            job(self._pause)
            self._requests.put(None)
        except BaseException as error:
            self._requests.put(error)

    def advance(self, reply: Any = None) -> None:
        """Runs it to its next pause, or to its end."""
        self.request = None
        self._replies.put(reply)
        request = self._requests.get()
        if isinstance(request, BaseException):
            raise request
        self.request = request

    def stop(self) -> None:
        self.request = None
        self._replies.put(_Stop)
        self._thread.join()


@contextmanager
def running_lanes(jobs: Sequence[Callable[[Pause], object]]) -> Iterator[list[Lane]]:
    available = torch.get_num_threads()
    threads = min(available, max(1, _MAX_TEAM_THREADS // len(jobs)))
    with ExitStack() as stack:
        if threads < available:
            # A lane's setting is also the default of threads to come.
            stack.callback(torch.set_num_threads, available)
        lanes = []
        for job in jobs:
            lanes.append(Lane(job, threads))
            stack.callback(lanes[-1].stop)
        yield lanes
