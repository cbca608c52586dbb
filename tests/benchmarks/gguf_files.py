"""One GGUF file, as llama.cpp's tools make it, in tsquant and in llama.cpp."""

import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import peers
import torch
from generation import DECODE, PREFILL, rates_of
from harness import (
    LARGE_MODEL,
    ROUNDS,
    at_least,
    at_most,
    folder_or_temporary,
    in_own_process,
    in_turns,
    kept,
    memory_growth,
    print_table,
    print_targets,
)

import tsquant
from tsquant.cli.workloads import DECODE_TOKENS, PREFILL_TOKENS

SPEED_TARGETS = {DECODE: 1.05, PREFILL: 2}


def first_token(path):
    """Returns the seconds from the file to a token, and the most that memory grew on the way."""
    with memory_growth() as growth:
        start = time.perf_counter()
        tsquant.optimize_(model := tsquant.from_pretrained(path))
        model.generate(torch.arange(100, 116)[None], max_new_tokens=1, do_sample=False)
        seconds = time.perf_counter() - start
    return seconds, growth.peak


def saved_bytes(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return sum(path.stat().st_size for path in Path(folder).iterdir())


def measure(path, llama_cpp, rounds):
    size = path.stat().st_size
    loads = [in_own_process(first_token, path) for _ in range(rounds)]
    seconds, peak = map(median, zip(*loads, strict=True))
    model = tsquant.from_pretrained(path)
    in_memory, on_disk = tsquant.summary(model).nbytes, saved_bytes(model)
    tsquant.optimize_(model)
    bench, ours = partial(peers.LlamaBench, llama_cpp, path), rates_of(model)
    theirs = {DECODE: bench(steps=DECODE_TOKENS), PREFILL: bench(prompt=PREFILL_TOKENS)}
    engines = {"tsquant": ours, "llama.cpp": theirs}
    rates = in_turns({(e, case): engines[e][case] for case in theirs for e in engines}, rounds)
    print_table(
        [f"{path.name}, tokens/s", *theirs],
        [[engine, *(f"{rates[engine, case]:.1f}" for case in theirs)] for engine in engines],
    )
    print_targets(
        [
            *(
                at_least(case, rates["tsquant", case] / rates["llama.cpp", case], target)
                for case, target in SPEED_TARGETS.items()
            ),
            at_most("Size in memory, against the file", in_memory / size, 1.08),
            at_most("Size as a tsquant checkpoint, against the file", on_disk / size, 1.08),
            at_most("From the file to the first token", seconds, 8, "{:.1f} s"),
            at_most("Peak memory on the way, against the file", peak / size, 1.3),
        ]
    )


def run(
    llama_cpp: Path | None = None,
    model: str = LARGE_MODEL,
    recipe: str = "Q4_K_M",
    keep: Path | None = None,
    rounds: int = ROUNDS,
):
    """--recipe goes to llama-quantize. --keep is a folder from which a later run takes the file."""
    if llama_cpp is None:
        print("GGUF files are not measured: they need --llama-cpp.")
        return
    with folder_or_temporary(keep) as folder:
        path = folder / Path(model).name / f"{recipe.lower()}.gguf"
        measure(kept(path, partial(peers.gguf_file, model, llama_cpp, recipe)), llama_cpp, rounds)
