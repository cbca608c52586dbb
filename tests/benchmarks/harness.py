"""What the benchmarks share."""

import multiprocessing
import os
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from unittest import mock

import torch

from tsquant.kernels import KERNELS

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ROUNDS, TURN_SECONDS = 3, 1
_MISSED = " (**missed**)"
_missed_measures = []


def describe_machine():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = ", ".join(f"{each} {version(each)}" for each in ("torch", "transformers"))
    threads = f"{torch.get_num_threads()} threads"
    return f"{name[1] if name else 'CPU'}, {threads}, {next(iter(KERNELS))}, {versions}"


def print_table(titles, rows):
    """Prints a table in Markdown, so that it can be pasted into the docs."""
    for cells in (titles, ["---"] * len(titles), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")
    print(flush=True)


def at_least(measure, figure, target, style="{:.2f}x"):
    return _judged(measure, style.format(figure), f"≥ {style.format(target)}", figure >= target)


def at_most(measure, figure, target, style="{:.2f}x"):
    return _judged(measure, style.format(figure), f"≤ {style.format(target)}", figure <= target)


def _judged(measure, figure, target, is_met):
    return measure, figure, target + ("" if is_met else _MISSED)


def print_targets(rows):
    print_table(["Measure", "Figure", "Target"], rows := list(rows))
    _missed_measures.extend(measure for measure, _, target in rows if target.endswith(_MISSED))


def exit_if_missed():
    """Ends the program with a failure if any target that it printed was missed."""
    if _missed_measures:
        sys.exit("\n".join(["These missed their targets:", *_missed_measures]))


@contextmanager
def folder_or_temporary(folder):
    with tempfile.TemporaryDirectory() as temporary:
        yield folder or Path(temporary)


def kept(path, make):
    """Returns `path`. If nothing is there yet, `make` writes a file or folder at a given path."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # An interrupted run must not leave something that the next one takes for a result.
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            make(draft := Path(drafts) / path.name)
            draft.rename(path)
    return path


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _wait_until_idle():
    """Waits up to 2 s for this process's thread pools, which spin for a while after their work."""
    for _ in range(100):
        start = time.process_time()
        time.sleep(0.02)
        if time.process_time() - start < 0.002:
            return


def turn(measure):
    """Returns the median of `measure` over a second or more, and leaves the cores idle."""
    end, samples = time.perf_counter() + TURN_SECONDS, [measure()]
    while time.perf_counter() < end:
        samples.append(measure())
    _wait_until_idle()
    return median(samples)


def in_turns(measures, rounds=ROUNDS):
    """Returns each measure's median. They take turns, so that the machine's drift affects all."""
    _wait_until_idle()
    samples = [{key: turn(measure) for key, measure in measures.items()} for _ in range(rounds)]
    return {key: median(each[key] for each in samples) for key in measures}


def own_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_own_process(function, *arguments, **environment):
    """Peers change global settings, and memory figures need a clean heap."""
    with mock.patch.dict(os.environ, environment), own_process() as pool:
        return pool.submit(function, *arguments).result()


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def memory_growth():
    """Samples the anonymous resident memory, which leaves out mapped checkpoints."""
    start, growth, stop = anonymous_bytes(), SimpleNamespace(peak=0), threading.Event()

    def sample():
        while not stop.wait(0.01):
            growth.peak = max(growth.peak, anonymous_bytes() - start)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield growth
    finally:
        stop.set()
        thread.join()
