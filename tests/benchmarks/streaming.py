"""The memory and time of `tsquant quantize` on checkpoints larger than its memory."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated

import torch
import typer
from harness import at_most, print_table, print_targets
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.core_model_loading import revert_weight_conversion

SMOLLM_360M = {
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
    "architectures": ["LlamaForCausalLM"],
}
# By multiple of its size. Only the depth grows, which keeps the memory target at its smallest.
DEPTHS = {1: 32, 3: 106, 10: 364}
LARGEST_BYTES = 2 * SMOLLM_360M["vocab_size"] * SMOLLM_360M["hidden_size"]
CAP_BYTES = 3 * LARGEST_BYTES + 10**9
TENSORS_IN_A_SHARD = 900  # About 2 GB.
# Equal runs differ by a fifth on a shared machine, and a slope is a difference of two of them.
ROUNDS = 5


def dense(depth):
    return LlamaForCausalLM, LlamaConfig(**SMOLLM_360M, num_hidden_layers=depth)


def sparse():
    """One layer, with as many bytes of experts as the cap allows in all."""
    experts = {"num_experts": 256, "moe_intermediate_size": 896, "num_hidden_layers": 1}
    settings = SMOLLM_360M | experts | {"architectures": ["Qwen3MoeForCausalLM"]}
    return Qwen3MoeForCausalLM, Qwen3MoeConfig(**settings)


def write_checkpoint(folder, model_class, config):
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = model_class(config)
        stored = revert_weight_conversion(model, dict(model.named_parameters()))
    shapes = [(name, tensor.shape) for name, tensor in stored.items()]
    # Each tensor is another window on the same numbers, since drawing them all would take longest.
    pool, weight_map = (0.05 * torch.randn(LARGEST_BYTES // 2 + len(shapes))).bfloat16(), {}
    for first in range(0, len(shapes), TENSORS_IN_A_SHARD):
        some = enumerate(shapes[first : first + TENSORS_IN_A_SHARD], first)
        tensors = {n: pool[i : i + shape.numel()].view(shape).clone() for i, (n, shape) in some}
        save_file(tensors, folder / f"{first}.safetensors", {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, f"{first}.safetensors")
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return 2 * sum(shape.numel() for _, shape in shapes)


# The peak is read from /proc, because a child's ru_maxrss starts from that of its parent.
CAPPED = """
import atexit, pathlib, resource, sys, time
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv.pop(1)),) * 2)
import tsquant.cli
start, status = time.process_time(), pathlib.Path("/proc/self/status")
atexit.register(lambda: print(status.read_text(), time.process_time() - start))
tsquant.cli.main()
"""


def quantize_under_cap(folder, flags):
    """The peak resident bytes of the whole process, and its CPU seconds after the imports."""
    command = [sys.executable, "-c", CAPPED, str(CAP_BYTES), "quantize", "float", "out", *flags]
    # Every thread's stack and arena count against the cap, whether they are used or not.
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(command, cwd=folder, env=environment, text=True)
    words = output.partition("VmHWM:")[2].split()
    return 1024 * int(words[0]), float(words[-1])


def measure(folder, flags):
    peak, seconds = quantize_under_cap(folder, flags)
    written = sum(path.stat().st_size for path in (folder / "out").iterdir())
    shutil.rmtree(folder / "out")
    return written, peak, seconds


def run(flags: Annotated[str, typer.Option(help="For tsquant quantize.")] = "--format int4"):
    """Needs 16 GB in the temporary folder."""
    rows, figures = [], []
    models = {f"{multiple}x": dense(depth) for multiple, depth in DEPTHS.items()}
    models["256 experts"] = sparse()
    with TemporaryDirectory() as name:
        folders = {label: Path(name) / label for label in models}
        stored = {k: write_checkpoint(folders[k] / "float", *models[k]) for k in models}
        # In turns, so that a busy minute slows all sizes alike.
        rounds = [{k: measure(folders[k], flags.split()) for k in models} for _ in range(ROUNDS)]
    for label, size in stored.items():
        written, peaks, times = zip(*(each[label] for each in rounds), strict=True)
        gigabytes = [f"{nbytes / 1e9:.2f} GB" for nbytes in (size, max(written), max(peaks))]
        spread = f"{median(times):.1f} ({min(times):.1f} to {max(times):.1f})"
        rows.append([label, *gigabytes, spread])
        figures.append((max(peaks), size, median(times)))
    print_table(["SmolLM2-360M", "Source", "Result", "Peak memory", "CPU seconds"], rows)
    peaks, sizes, times = zip(*figures, strict=True)
    early, late = ((times[i + 1] - times[i]) / (sizes[i + 1] - sizes[i]) for i in (0, 1))
    print_targets(
        [
            at_most("Peak resident memory", max(peaks) / 1e9, CAP_BYTES / 1e9, "{:.2f} GB"),
            # A Zen 3 gives 1.23, and its runs vary by more than the margin.
            at_most("Time for a further GB, late against early", late / early, 1.25),
        ]
    )


if __name__ == "__main__":
    typer.run(run)
