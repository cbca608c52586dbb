"""Encoders, which are compute-bound even at batch 1, against float32."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from harness import at_least, print_targets
from transformers import AutoModel, AutoTokenizer

import tsquant
from tsquant.model.timing import median_seconds

TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_MODEL = "google/vit-base-patch16-224"
STORY = (
    "The ferry left at dawn with eleven passengers, two bicycles and a crate of lemons. By noon "
    "the wind had turned, and the captain, who distrusted forecasts, steered for the nearer island."
)


def texts(batch):
    words = STORY.split() * 8
    sentences = [" ".join(words[start:]) for start in range(batch)]
    tokenizer = AutoTokenizer.from_pretrained(TEXT_MODEL)
    return tokenizer(sentences, max_length=128, truncation=True, return_tensors="pt")


def images(batch):
    smooth = F.interpolate(torch.randn(batch, 3, 14, 14), size=224, mode="bicubic")
    return {"pixel_values": (smooth / 2 + torch.randn_like(smooth) / 20).clamp(-1, 1)}


def compare(name, make_inputs):
    plain = AutoModel.from_pretrained(name, dtype=torch.float32)
    tsquant.quantize_(quantized := copy.deepcopy(plain))
    for batch in (1, 32):
        inputs = make_inputs(batch)
        calls = {model: partial(model, **inputs) for model in (plain, quantized)}
        seconds = median_seconds(calls, rounds=5, round_seconds=0.3)
        title = f"{name.partition('/')[2]}, batch {batch}"
        yield at_least(f"{title}: speed", seconds[plain] / seconds[quantized], 1.5)
    outputs = [call().last_hidden_state.flatten(1) for call in calls.values()]
    each = F.cosine_similarity(*outputs)
    for which, similarity in (("mean", each.mean()), ("least", each.min())):
        yield at_least(f"{title}: {which} cosine similarity", similarity.item(), 0.999, "{:.5f}")


def run():
    """A text and an image encoder after a default `quantize_`."""
    torch.manual_seed(0)
    with torch.no_grad():
        print_targets([*compare(TEXT_MODEL, texts), *compare(IMAGE_MODEL, images)])
