"""What the benchmarks share."""

import multiprocessing
import os
import re
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from tsquant.kernels import KERNELS

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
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


def in_own_process(function, *arguments, **environment):
    """Peers change global settings, and memory figures need a clean heap."""
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def _anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextmanager
def memory_growth():
    """Samples the anonymous resident memory, which leaves out mapped checkpoints."""
    start, growth, stop = _anonymous_bytes(), SimpleNamespace(peak=0), threading.Event()

    def sample():
        while not stop.wait(0.01):
            growth.peak = max(growth.peak, _anonymous_bytes() - start)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield growth
    finally:
        stop.set()
        thread.join()
