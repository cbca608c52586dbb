"""Times decoding with a randomly initialised model in the shape of Llama-3-8B."""

from contextlib import ExitStack
from functools import cache
from statistics import median

import torch
import transformers

import tsquant
from tsquant.cli.workloads import decode_seconds

from ..harness import at_least, own_process, print_table, print_targets

LLAMA_3_8B = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
)
KINDS = ("bfloat16", "int4")
TARGETS = {"after optimize_": 2, "eager": 1}
ROUNDS = 5


@cache
def _model(kind, config, device):
    config = transformers.LlamaConfig.from_dict(dict(config))
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if kind == "int4":
        tsquant.quantize_(model, "int4")
    tsquant.optimize_(model)
    return model


def tokens_per_second(mode, *about):
    return 1 / decode_seconds(_model(*about), disable_compile=mode == "eager")


def run(config=LLAMA_3_8B, device="cuda"):
    """Compiles each model in its own process, and then times them in turns."""
    sizes = tuple((k, v) for k, v in config.to_diff_dict().items() if type(v) is int)
    with ExitStack() as stack:
        pools = {kind: stack.enter_context(own_process()) for kind in KINDS}

        def start(mode, kind):
            return pools[kind].submit(tokens_per_second, mode, kind, sizes, device)

        for warming in [start(mode, kind) for mode in 2 * [*TARGETS] for kind in KINDS]:
            warming.result()
        rows, targets = [], []
        for mode, target in TARGETS.items():
            rounds = [[start(mode, kind).result() for kind in KINDS] for _ in range(ROUNDS)]
            plain, ours = map(median, zip(*rounds, strict=True))
            rows.append([mode, f"{plain:.1f}", f"{ours:.1f}"])
            targets.append(at_least(f"Decode, {mode}", ours / plain, target))
    print_table(["Tokens/s", *KINDS], rows)
    print_targets(targets)
