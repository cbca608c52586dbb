"""Whether the gains of calibration carry over to other models."""

import copy
import math
from pathlib import Path

import peers
import torch
from budgets import Calibrator, Point, data_free, print_points
from encoders import IMAGE_MODEL, photographs
from harness import at_most, print_table, print_targets
from PIL import Image
from quality import Yardstick
from transformers import AutoModelForImageClassification

import tsquant

GPT2 = "openai-community/gpt2"
_CALIBRATION_PICTURES, _UNSEEN_PICTURES = 128, 48


def rounded_down(bits):
    return math.floor(100 * bits) / 100


def language(text, llama_cpp, imatrix_text):
    yardstick = Yardstick(GPT2, text)
    ((model, bits),) = peers.llama_cpp(GPT2, llama_cpp, imatrix_text, [("Q4_K_S", True)])
    theirs = Point("llama.cpp, imatrix", "Q4_K_S", bits, yardstick.kl(model))
    free = data_free(GPT2, yardstick, rounded_down(bits))
    ours = Calibrator(GPT2, yardstick).run(rounded_down(bits))
    print_points([theirs, free, ours])
    print_targets([at_most("GPT-2: KL against Q4_K_S", ours.kl / theirs.kl, 1)])


def _pixels(path):
    picture = Image.open(path).convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    values = bytearray(flat.convert("RGB").resize((224, 224)).tobytes())
    return (
        torch.frombuffer(values, dtype=torch.uint8).view(224, 224, 3).permute(2, 0, 1) / 127.5 - 1
    )


def pictures(folder):
    """The largest files, which are photographs rather than icons, in a random order."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".png", ".jpg"))
    paths.sort(key=lambda path: -path.stat().st_size)
    chosen = torch.stack([_pixels(p) for p in paths[: _CALIBRATION_PICTURES + _UNSEEN_PICTURES]])
    return chosen[torch.randperm(len(chosen))]


def vision(calibration, tests):
    plain = AutoModelForImageClassification.from_pretrained(IMAGE_MODEL, dtype=torch.float32)
    with torch.no_grad():
        expected = {name: plain(images).logits for name, images in tests.items()}

    def measure(**options):
        report = tsquant.quantize_(model := copy.deepcopy(plain), **options)
        with torch.no_grad():
            errors = [(model(tests[n]).logits - e).norm() / e.norm() for n, e in expected.items()]
        return report.bits_per_weight, errors

    bits, errors = free = measure(format="int4")
    calibrated = {
        "int4, calibrated": measure(format="int4", calibration=calibration.split(2)),
        "The same bits": measure(bits=rounded_down(bits), calibration=calibration.split(2)),
    }
    print_table(
        ["ViT-base", "Bits per weight", *tests],
        [
            [name, f"{size:.2f}", *(f"{error:.1%}" for error in each)]
            for name, (size, each) in ({"int4": free} | calibrated).items()
        ],
    )
    # This is missed on images unlike those of the calibration. The inputs of ViT's last blocks
    # depend on the image, so what is learnt there carries over least. A budget does better than
    # int4, because it also has paired scales and rotations, and moves bits between layers.
    print_targets(
        at_most(f"{name}: {test}", error / baseline, 2 / 3)
        for name, (_, each) in calibrated.items()
        for test, error, baseline in zip(tests, each, errors, strict=True)
    )


def run(
    text: Path | None = None,
    llama_cpp: Path | None = None,
    imatrix_text: Path | None = None,
    images: Path | None = None,
):
    """ViT, also on a folder of --images, and with the three options of `budgets` GPT-2."""
    if text and llama_cpp and imatrix_text:
        language(text, llama_cpp, imatrix_text)
    torch.manual_seed(0)
    crops = photographs(128)["pixel_values"]
    vision(crops[:64:2], {"Other crops": crops[64::2], "Another photograph": crops[1:64:2]})
    if images:
        chosen = pictures(images)
        vision(chosen[_UNSEEN_PICTURES:], {"Other pictures": chosen[:_UNSEEN_PICTURES]})
