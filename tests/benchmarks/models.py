"""Loading a language model, beside torchao's int4, each in its own process."""

import tempfile
import time

import torch
from harness import (
    LARGE_MODEL,
    at_most,
    in_own_process,
    memory_growth,
    print_table,
    print_targets,
)
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401 (imported untimed)

import tsquant


def load(source, **options):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16, **options)


def load_with_torchao(source):
    from torchao.prototype.quantization.int4.inference_workflow import (
        PrototypeInt4WeightOnlyConfig,
    )
    from torchao.quantization import quantize_

    model = load(source)
    quantize_(model, PrototypeInt4WeightOnlyConfig(group_size=32))
    return model


def load_with_tsquant(source):
    return load(source, quantization_config=tsquant.TsQuantConfig("int4", embeddings="int4"))


def measure(loader, source, save_to=None):
    start = time.perf_counter()
    with memory_growth() as growth:
        model = loader(source)
    figures = {"load": time.perf_counter() - start, "growth": growth.peak}
    if save_to:
        figures["size"] = tsquant.summary(model).nbytes
        model.save_pretrained(save_to)
    return figures


def read_every_weight(source):
    """So that every timed load finds the checkpoint in the page cache."""
    for parameter in load(source).parameters():
        parameter.sum()


def run(model: str = LARGE_MODEL):
    """Time and memory of loading a language model, beside torchao."""
    in_own_process(read_every_weight, model)
    with tempfile.TemporaryDirectory() as folder:
        results = {
            "bf16": in_own_process(measure, load, model),
            "torchao int4": (peer := in_own_process(measure, load_with_torchao, model)),
            "tsquant int4": (ours := in_own_process(measure, load_with_tsquant, model, folder)),
            "tsquant int4, reloaded": (again := in_own_process(measure, load, folder)),
        }
    print_table(
        [model, "Load, s", "Memory growth, GB"],
        [
            [name, *(f"{x:.3g}" for x in (r["load"], r["growth"] / 1e9))]
            for name, r in results.items()
        ],
    )
    print_targets(
        [
            at_most("Time to load and quantize, against torchao", ours["load"] / peer["load"], 0.6),
            at_most("Time to reload, against the same", again["load"] / peer["load"], 1 / 3),
            at_most("Memory growth, against the result's size", ours["growth"] / ours["size"], 1.3),
        ]
    )
