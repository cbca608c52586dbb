"""Encoders in int8 after `optimize_`, beside ONNX Runtime's dynamic int8 and float32."""

import copy
from enum import StrEnum
from functools import partial
from pathlib import Path

import onnx_runtime
import torch
import torch.nn.functional as F
from harness import (
    ROUNDS,
    at_least,
    folder_or_temporary,
    in_own_process,
    in_turns,
    kept,
    print_table,
    print_targets,
    seconds_of,
)
from sklearn.datasets import load_sample_images
from transformers import AutoModel, AutoTokenizer

import tsquant

TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BASE_MODEL = "google-bert/bert-base-uncased"
IMAGE_MODEL = "google/vit-base-patch16-224"
FLOAT, EAGER, OPTIMIZED = "float32", "tsquant int8", "tsquant int8, `optimize_`"
PEER = "ONNX Runtime int8"
# For each batch size and length: the multiple of ONNX Runtime's speed, and whether float32's
# speed will do on a processor without VNNI.
TARGETS = {
    TEXT_MODEL: {(1, 16): (1, False), (32, 128): (0.85, True)},
    BASE_MODEL: {(1, 128): (0.85, True)},
}
STORY = (
    "The ferry left at dawn with eleven passengers, two bicycles and a crate of lemons. By noon "
    "the wind had turned, and the captain, who distrusted forecasts, steered for the nearer island."
)


class Model(StrEnum):
    MINILM = "minilm"
    BERT = "bert"
    VIT = "vit"


MODELS = {Model.MINILM: TEXT_MODEL, Model.BERT: BASE_MODEL, Model.VIT: IMAGE_MODEL}


class Part(StrEnum):
    SPEED = "speed"
    QUALITY = "quality"


def texts(batch, tokens=128, name=TEXT_MODEL):
    words = STORY.split() * 8
    sentences = [" ".join(words[start:]) for start in range(batch)]
    tokenizer = AutoTokenizer.from_pretrained(name)
    return tokenizer(sentences, max_length=tokens, truncation=True, return_tensors="pt")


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


def models_of(name):
    plain = AutoModel.from_pretrained(name, dtype=torch.float32)
    tsquant.quantize_(eager := copy.deepcopy(plain))
    tsquant.optimize_(optimized := copy.deepcopy(eager))
    return {FLOAT: plain, EAGER: eager, OPTIMIZED: optimized}


@torch.no_grad()
def hidden_state(model, inputs):
    return model(**inputs).last_hidden_state


def similarities(expected, actual):
    return F.cosine_similarity(expected.flatten(1), torch.as_tensor(actual).flatten(1))


def has_vnni():
    """Arm's dot product instructions do the same job."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return bool(flags & {"avx512_vnni", "avx_vnni", "asimddp"})


def time_in_turns(calls, rounds):
    for call in calls.values():
        call()  # The first call of each kind records, or allocates.
    return in_turns({who: partial(seconds_of, call) for who, call in calls.items()}, rounds)


def beside_onnx_runtime(name, folder, rounds):
    make = partial(in_own_process, onnx_runtime.convert, name)
    paths = sorted(kept(folder / Path(name).name / "onnx", make).iterdir())
    sessions = {f"{PEER}, attention {path.stem}": onnx_runtime.load(path) for path in paths}
    models = models_of(name)
    for (batch, tokens), (target, float_will_do) in TARGETS[name].items():
        inputs, title = texts(batch, tokens, name), f"{Path(name).name}, {batch}x{tokens}"
        arrays = {key: value.numpy() for key, value in inputs.items()}
        calls = {who: partial(hidden_state, model, inputs) for who, model in models.items()}
        calls |= {who: partial(session, **arrays) for who, session in sessions.items()}
        seconds, expected = time_in_turns(calls, rounds), calls[FLOAT]()
        print_table(
            [title, "ms", "Cosine similarity to float32"],
            [
                [who, f"{1e3 * seconds[who]:.1f}", f"{similarities(expected, call()).mean():.4f}"]
                for who, call in calls.items()
            ],
        )
        speedup = min(seconds[who] for who in sessions) / seconds[OPTIMIZED]
        if float_will_do and not has_vnni():
            yield f"{title}: speed, against {PEER}", f"{speedup:.2f}x", ""
            yield at_least(
                f"{title}: speed, against {FLOAT}", seconds[FLOAT] / seconds[OPTIMIZED], 1
            )
        else:
            yield at_least(f"{title}: speed, against {PEER}", speedup, target)


def beside_float(name, make_inputs, rounds):
    models = models_of(name)
    for batch in (1, 32):
        inputs = make_inputs(batch)
        calls = {who: partial(hidden_state, models[who], inputs) for who in (FLOAT, OPTIMIZED)}
        seconds = time_in_turns(calls, rounds)
        measure = f"{Path(name).name}, batch {batch}: speed, against {FLOAT}"
        yield at_least(measure, seconds[FLOAT] / seconds[OPTIMIZED], 1.5 if has_vnni() else 1)


def quality(name, *input_makers):
    models = models_of(name)
    for make_inputs in input_makers:
        inputs = make_inputs(32)
        hidden_state(models[OPTIMIZED], inputs)  # A call that records may be answered eagerly.
        each = similarities(*(hidden_state(models[who], inputs) for who in (FLOAT, OPTIMIZED)))
        for which, similarity in (("mean", each.mean()), ("least", each.min())):
            measure = f"{Path(name).name}: {which} cosine similarity, {make_inputs.__name__}"
            # ViT misses this on some images, largely because its activations are rounded.
            yield at_least(measure, similarity.item(), 0.999, "{:.4f}")


def targets(name, parts, folder, rounds):
    if Part.SPEED in parts and name in TARGETS:
        yield from beside_onnx_runtime(name, folder, rounds)
    elif Part.SPEED in parts:
        yield from beside_float(name, photographs, rounds)
    input_makers = {TEXT_MODEL: [texts], IMAGE_MODEL: [photographs, noise]}
    if Part.QUALITY in parts and name in input_makers:
        torch.manual_seed(0)
        yield from quality(name, *input_makers[name])


def run(
    keep: Path | None = None,
    model: list[Model] | None = None,
    part: list[Part] | None = None,
    rounds: int = ROUNDS,
):
    """Text and image encoders after a default `quantize_` and `optimize_`.

    A later run takes ONNX Runtime's models from the folder --keep. --model and --part can be
    repeated.
    """
    names = [MODELS[each] for each in model or Model]
    with folder_or_temporary(keep) as folder:
        print_targets(
            row for name in names for row in targets(name, part or [*Part], folder, rounds)
        )
