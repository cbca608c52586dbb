"""Whether the gains of calibration carry over to other models."""

import copy
import math
from pathlib import Path
from unittest import mock

import peers
import torch
from budgets import Calibrator, Point, data_free, print_points
from encoders import IMAGE_MODEL, photographs
from harness import at_most, print_table, print_targets
from quality import Yardstick
from transformers import AutoModelForImageClassification

import tsquant
from tsquant.model.calibration import pipeline

GPT2 = "openai-community/gpt2"


def rounded_down(bits):
    return math.floor(100 * bits) / 100


def language(text, llama_cpp, imatrix_text):
    yardstick = Yardstick(GPT2, text)
    ((model, bits),) = peers.llama_cpp(GPT2, llama_cpp, imatrix_text, [("Q4_K_S", True)])
    theirs = Point("llama.cpp, imatrix", "Q4_K_S", bits, yardstick.kl(model))
    free = data_free(GPT2, yardstick, rounded_down(bits))
    ours, untuned = Calibrator(GPT2, yardstick).run(rounded_down(bits))
    print_points([theirs, free, ours._replace(label="untuned", kl=untuned), ours])
    print_targets([at_most("GPT-2: KL against Q4_K_S", ours.kl / theirs.kl, 1)])


def vision():
    """Calibrates on crops of one photograph, and measures on crops of the other."""
    torch.manual_seed(0)
    crops = photographs(64)["pixel_values"]
    calibration, unseen = crops[0::2].split(2), crops[1::2]
    plain = AutoModelForImageClassification.from_pretrained(IMAGE_MODEL, dtype=torch.float32)
    with torch.no_grad():
        expected = plain(unseen).logits

    def measure(**options):
        report = tsquant.quantize_(model := copy.deepcopy(plain), **options)
        with torch.no_grad():
            error = (model(unseen).logits - expected).norm() / expected.norm()
        return report.bits_per_weight, error.item()

    bits, error = measure(format="int4")
    with mock.patch.object(pipeline, "distill", lambda model, rounded, *_: rounded):
        untuned = measure(format="int4", calibration=calibration)
    calibrated = {
        "int4, calibrated": measure(format="int4", calibration=calibration),
        "The same bits, calibrated": measure(bits=rounded_down(bits), calibration=calibration),
    }
    cases = {"int4": (bits, error), "int4, calibrated, untuned": untuned} | calibrated
    print_table(
        ["ViT-base", "Bits per weight", "Error of the logits"],
        [[name, f"{size:.2f}", f"{each:.2%}"] for name, (size, each) in cases.items()],
    )
    print_targets(
        [at_most(f"{name}: error", e / error, 2 / 3) for name, (_, e) in calibrated.items()]
    )


def run(text: Path | None = None, llama_cpp: Path | None = None, imatrix_text: Path | None = None):
    """ViT, and with the three options of `budgets` also GPT-2."""
    if text and llama_cpp and imatrix_text:
        language(text, llama_cpp, imatrix_text)
    vision()
