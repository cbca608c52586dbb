"""The memory that diffusers takes to quantize a model as it loads, and to load the result."""

import tempfile
from pathlib import Path

import torch
from convolutions import UNET
from harness import at_most, in_own_process, memory_growth, print_table, print_targets

FLUX = {"num_layers": 2, "num_single_layers": 4, "num_attention_heads": 12}


def load(name, source, options, result):
    """Returns the bytes of the model, those of its largest layer as floats, and the peak growth."""
    import diffusers

    import tsquant.diffusers

    kind, config = getattr(diffusers, name), options and tsquant.TsQuantConfig(**options)
    with memory_growth() as growth:
        model = kind.from_pretrained(source, torch_dtype=torch.bfloat16, quantization_config=config)
    if result:
        model.save_pretrained(result)
    largest = max(2 * each.numel() for each in model.parameters())
    return tsquant.summary(model).nbytes, largest, growth.peak


def run():
    """A UNet in int8 and a Flux transformer in int4, both with random weights in bfloat16."""
    import diffusers

    cases = {
        "UNet2DConditionModel": (UNET, {"convolutions": "int8"}),
        "FluxTransformer2DModel": (FLUX, {"format": "int4"}),
    }
    rows, targets = [], []
    for name, (settings, options) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float"), Path(folder, "result")
            getattr(diffusers, name)(**settings).bfloat16().save_pretrained(source)
            size, largest, peak = in_own_process(load, name, source, options, result)
            *_, reloading = in_own_process(load, name, result, None, None)
        rows.append([name, *(f"{each / 1e6:.0f}" for each in (size, largest, peak, reloading))])
        bound = (1.3 * size + largest) / 1e6
        targets.append(at_most(f"{name}: peak", max(peak, reloading) / 1e6, bound, "{:.0f} MB"))
    print_table(["Megabytes", "Quantized", "Largest layer", "Quantizing", "Reloading"], rows)
    print_targets(targets)
