"""What calibration costs: memory against depth, time against a release, and a large model."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import peers
import torch
from harness import (
    LARGE_MODEL,
    SMALL_MODEL,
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
from quality import Yardstick
from streaming import SMOLLM_360M, write_checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

import tsquant
from tsquant.cli.workloads import decode_seconds

# A block has the widths of SmolLM2-135M's. A small vocabulary keeps the head from hiding them.
WIDTHS = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
SETTINGS = SMOLLM_360M | WIDTHS | {"num_key_value_heads": 3, "vocab_size": 4096}
EXAMPLES, TOKENS = 8, 256
LARGE_BITS, LARGE_PEER = 3.5, "--token-embedding-type q4_K IQ3_S"  # These have the same size.
TIMED = f"""
import sys, time, torch, transformers, tsquant
model = transformers.AutoModelForCausalLM.from_pretrained("{SMALL_MODEL}", dtype=torch.float32)
start = time.perf_counter()
tsquant.quantize_(model, bits=4.55, calibration="self")
print(time.perf_counter() - start)
model.save_pretrained(sys.argv[1])
"""
MEASURED = """
import atexit, pathlib, time, tsquant.cli
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print(status.read_text(), time.process_time()))
tsquant.cli.main()
"""


def calibrate(folder, bits):
    """Returns the bytes of the result, the most that memory grew, and the CPU seconds."""
    data = torch.randint(SETTINGS["vocab_size"], (EXAMPLES, 1, TOKENS)).unbind()
    config, start = tsquant.TsQuantConfig(bits=bits, calibration=data), time.process_time()
    with memory_growth() as growth:
        model = tsquant.from_pretrained(folder, quantization_config=config)
    return tsquant.summary(model).nbytes, growth.peak, time.process_time() - start


def against_depth(depth, bits=4.55):
    rows, figures = [], []
    for layers in (depth, 10 * depth):
        with TemporaryDirectory() as folder:
            config = LlamaConfig(**SETTINGS, num_hidden_layers=layers)
            stored = write_checkpoint(Path(folder), LlamaForCausalLM, config)
            result, peak, seconds = in_own_process(calibrate, folder, bits)
        megabytes = (f"{nbytes / 1e6:.0f} MB" for nbytes in (stored, result, peak))
        rows.append([str(layers), *megabytes, f"{seconds:.0f}"])
        figures.append((result, peak))
    print_table(["Blocks", "Source", "Result", "Peak growth", "CPU seconds"], rows)
    results, peaks = (deep - shallow for shallow, deep in zip(*figures, strict=True))
    print_targets([at_most("Growth of the peak, against that of the result", peaks / results, 1)])


def decode_against_int4(folder):
    tsquant.quantize_(plain := peers.load_float(SMALL_MODEL).bfloat16(), "int4", embeddings="int4")
    models = {"int4": plain, "budget": tsquant.from_pretrained(folder, dtype=torch.bfloat16)}
    for model in models.values():
        tsquant.optimize_(model)
        decode_seconds(model)
    seconds = in_turns({name: partial(decode_seconds, each) for name, each in models.items()}, 9)
    print_table(["Decode", "Tokens per second"], [[n, f"{1 / s:.0f}"] for n, s in seconds.items()])
    print_targets([at_least("Decode against int4", seconds["int4"] / seconds["budget"], 0.9)])


def against_release(release, folder):
    def seconds(checkout, name):
        command = [sys.executable, "-c", TIMED, folder.resolve() / name]
        environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        return float(subprocess.check_output(command, cwd=checkout, env=environment))

    ours = seconds(Path(tsquant.__file__).parents[1], "today")
    theirs = seconds(release, "release")
    print_table(["Code", "Seconds"], [["Today", f"{ours:.0f}"], ["Release", f"{theirs:.0f}"]])
    print_targets([at_most('Time with `"self"`, against the release', ours / theirs, 0.6)])
    decode_against_int4(folder / "today")


def calibrate_large(folder):
    flags = ["--bits", str(LARGE_BITS), "--calibration", "self"]
    command = [sys.executable, "-c", MEASURED, "quantize", LARGE_MODEL, folder, *flags]
    words = subprocess.check_output(command, text=True).partition("VmHWM:")[2].split()
    print(f"It took {float(words[-1]) / 60:.0f} core minutes.")
    print_targets([at_most("Peak resident memory", 1024 * int(words[0]) / 1e9, 5, "{:.2f} GB")])


def large(text, llama_cpp, imatrix_text, folder):
    saved = kept(folder / "large", calibrate_large)
    yardstick = Yardstick(LARGE_MODEL, text)
    del yardstick.plain
    ((model, bits),) = peers.llama_cpp(LARGE_MODEL, llama_cpp, imatrix_text, [(LARGE_PEER, True)])
    theirs = yardstick.kl(model)
    ours = yardstick.kl(model := tsquant.from_pretrained(saved, dtype=torch.float32))
    sizes = {"llama.cpp": (bits, theirs), "tsquant": (tsquant.summary(model).bits_per_weight, ours)}
    rows = [[name, f"{size:.2f}", f"{kl:.3f}"] for name, (size, kl) in sizes.items()]
    print_table(["SmolLM2-1.7B", "Bits per weight", "KL"], rows)
    print_targets([at_most("KL against llama.cpp with an imatrix", ours / theirs, 0.5)])


def run(
    depth: int = 3,
    release: Path | None = None,
    text: Path | None = None,
    llama_cpp: Path | None = None,
    imatrix_text: Path | None = None,
    keep: Path | None = None,
):
    """Calibrates random models of --depth blocks, and of ten times as many.

    --release is a checkout of 4c53aac with its kernel built, to compare the time with. The three
    options of `budgets` add SmolLM2-1.7B, which takes an hour. --keep is a folder for the models.
    """
    against_depth(depth)
    with folder_or_temporary(keep) as folder:
        if release:
            against_release(release, folder)
        if text and llama_cpp and imatrix_text:
            large(text, llama_cpp, imatrix_text, folder)
