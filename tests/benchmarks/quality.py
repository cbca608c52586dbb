"""KL divergence from the float32 model, on the real kernels."""

import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from harness import SMALL_MODEL, at_most, print_table, print_targets
from transformers import AutoModelForCausalLM, AutoTokenizer

import tsquant
from tsquant.cli.texts import read_windows
from tsquant.formats import FORMATS

WINDOWS, WINDOW_TOKENS = 8, 512
CASES = {name: {"format": name} for name in FORMATS} | {
    'int4, zero_point="int"': {"format": "int4", "zero_point": "int"},
    'int4, zero_point="float"': {"format": "int4", "zero_point": "float"},
}


class Yardstick:
    """What `tsquant eval` measures, with the float model's part done once."""

    def __init__(self, name, text):
        self.plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name)
        self._windows = read_windows(text, tokenizer, WINDOWS, WINDOW_TOKENS)
        self._expected = list(self._log_probabilities(self.plain))

    @torch.no_grad()
    def _log_probabilities(self, model):
        for window in self._windows:
            yield model(window[None], use_cache=False).logits[0].float().log_softmax(-1)

    def kl(self, model):
        pairs = zip(self._log_probabilities(model), self._expected, strict=True)
        each = [F.kl_div(q, p, log_target=True, reduction="batchmean") for q, p in pairs]
        return torch.stack(each).mean().item()


def run(text: Path | None = None, model: str = SMALL_MODEL):
    """Every format's quality. The targets are for the test split of WikiText-2 as --text."""
    if text is None:
        print("Quality is not measured: it needs `quality --text FILE`.")
        return
    yardstick, bits, auto, exact = Yardstick(model, text), {}, {}, {}
    for name, options in CASES.items():
        quantized = copy.deepcopy(yardstick.plain)
        bits[name] = tsquant.quantize_(quantized, **options).bits_per_weight
        auto[name] = yardstick.kl(quantized)
        tsquant.dequantize_(quantized)
        exact[name] = yardstick.kl(quantized)
    print_table(
        ["Format", "Bits per weight", "KL", "KL, dequantized"],
        [[name, f"{bits[name]:.2f}", f"{auto[name]:.4f}", f"{exact[name]:.4f}"] for name in CASES],
    )
    worst = max(CASES, key=lambda name: auto[name] - exact[name])
    added = auto[worst] - exact[worst]
    print_targets(
        [
            at_most("KL of int8", auto["int8"], 0.003, "{:.4f}"),
            at_most("KL of int4", auto["int4"], 0.19, "{:.4f}"),
            at_most("Bits per weight of int4", bits["int4"], 5.4, "{:.2f}"),
            # int2 misses this, but what it adds is about a thousandth of that format's own KL.
            at_most(f"KL added by rounding activations (worst: {worst})", added, 0.002, "{:.4f}"),
        ]
    )
