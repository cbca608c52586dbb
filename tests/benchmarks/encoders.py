"""Encoders, which are compute-bound even at batch 1, against float32."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from harness import at_least, print_targets
from sklearn.datasets import load_sample_images
from transformers import AutoModel, AutoTokenizer

import tsquant
from tsquant.cli.timing import median_seconds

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


def photographs(batch):
    """Random square crops of the two that come with scikit-learn."""
    photos = [torch.tensor(image).permute(2, 0, 1) for image in load_sample_images().images]
    crops = []
    for index in range(batch):
        photo = photos[index % len(photos)] / 127.5 - 1
        side = torch.randint(224, min(photo.shape[1:]), ())
        top, left = (torch.randint(length - side, ()) for length in photo.shape[1:])
        crop = photo[None, :, top : top + side, left : left + side]
        crops.append(F.interpolate(crop, size=224, mode="bilinear", antialias=True))
    return {"pixel_values": torch.cat(crops)}


def noise(batch):
    smooth = F.interpolate(torch.randn(batch, 3, 14, 14), size=224, mode="bicubic")
    return {"pixel_values": (smooth / 2 + torch.randn_like(smooth) / 20).clamp(-1, 1)}


def compare(name, *input_makers):
    """The first kind of input is also timed."""
    plain = AutoModel.from_pretrained(name, dtype=torch.float32)
    tsquant.quantize_(quantized := copy.deepcopy(plain))
    models, title = (plain, quantized), name.partition("/")[2]
    for batch in (1, 32):
        inputs = input_makers[0](batch)
        calls = {model: partial(model, **inputs) for model in models}
        seconds = median_seconds(calls, rounds=5, round_seconds=0.3)
        # A Zen 3, which has only AVX2, misses this target.
        yield at_least(f"{title}: speed, batch {batch}", seconds[plain] / seconds[quantized], 1.5)
    for make_inputs in input_makers:
        inputs = make_inputs(32)
        each = F.cosine_similarity(*(m(**inputs).last_hidden_state.flatten(1) for m in models))
        for which, similarity in (("mean", each.mean()), ("least", each.min())):
            measure = f"{title}: {which} cosine similarity, {make_inputs.__name__}"
            # ViT misses this on some images, largely because its activations are rounded.
            yield at_least(measure, similarity.item(), 0.999, "{:.4f}")


def run():
    """A text and an image encoder after a default `quantize_`."""
    torch.manual_seed(0)
    with torch.no_grad():
        print_targets([*compare(TEXT_MODEL, texts), *compare(IMAGE_MODEL, photographs, noise)])
