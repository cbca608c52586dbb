"""The memory that calibration from disk takes, as a model gets deeper."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from harness import at_most, in_own_process, memory_growth, print_table, print_targets
from streaming import SMOLLM_360M, write_checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

import tsquant

# A block has the widths of SmolLM2-135M's. A small vocabulary keeps the head from hiding them.
WIDTHS = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
SETTINGS = SMOLLM_360M | WIDTHS | {"num_key_value_heads": 3, "vocab_size": 4096}
EXAMPLES, TOKENS = 8, 256


def calibrate(folder, bits):
    """Returns the bytes of the result, the most that memory grew, and the CPU seconds."""
    data = torch.randint(SETTINGS["vocab_size"], (EXAMPLES, 1, TOKENS)).unbind()
    config, start = tsquant.TsQuantConfig(bits=bits, calibration=data), time.process_time()
    with memory_growth() as growth:
        model = tsquant.from_pretrained(folder, quantization_config=config)
    return tsquant.summary(model).nbytes, growth.peak, time.process_time() - start


def run(depth: int = 3, bits: float = 4.55):
    """Calibrates random models of --depth blocks, and of ten times as many."""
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
