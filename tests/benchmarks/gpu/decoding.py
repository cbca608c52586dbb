"""Times compiled decoding with a randomly initialised model in the shape of Llama-3-8B."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from statistics import median

import torch
import transformers

import tsquant
from tsquant.cli.workloads import decode_seconds

from ..harness import at_least, print_table, print_targets

LLAMA_3_8B = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
)
KINDS = ("bfloat16", "int4")


@cache
def _model(kind, config, device):
    config = transformers.LlamaConfig.from_dict(dict(config))
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if kind == "int4":
        tsquant.quantize_(model, "int4")
    tsquant.optimize_(model)
    return model


def tokens_per_second(*about):
    return 1 / median(decode_seconds(_model(*about)) for _ in range(3))


@contextmanager
def prepared(config=LLAMA_3_8B, device="cuda"):
    """Compiles each model in its own process, and yields a function that then times them."""
    sizes = tuple((k, v) for k, v in config.to_diff_dict().items() if type(v) is int)
    spawning = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {kind: stack.enter_context(ProcessPoolExecutor(1, spawning)) for kind in KINDS}

        def start(kind):
            return pools[kind].submit(tokens_per_second, kind, sizes, device)

        def finish(after):
            for each in compiling:
                each.exception()  # The timed call raises it again, once `after` is done.
            after()
            rates = {kind: start(kind).result() for kind in KINDS}
            print_table(["Decode", "Tokens/s"], [[k, f"{rate:.1f}"] for k, rate in rates.items()])
            print_targets([at_least("Decode, int4", rates["int4"] / rates["bfloat16"], 2)])

        compiling = list(map(start, KINDS))
        yield finish
