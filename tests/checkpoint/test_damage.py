"""A damaged checkpoint is refused by both loaders, with the cause."""

import pytest
import torch
from checks import quantized_names
from safetensors.torch import save_file
from samples import tiny_llama
from tampering import editing, read_raw, write_raw
from transformers import AutoModelForCausalLM

import tsquant

NAME = "model.layers.1.mlp.up_proj.weight"
KEY = "model.layers.1.mlp.up_proj._weight_"


@pytest.fixture
def path(tmp_path):
    model = tiny_llama()
    tsquant.quantize_(model, "int4", zero_point="int")
    model.save_pretrained(tmp_path)
    return tmp_path / "model.safetensors"


def assert_refused(path, message):
    model = tiny_llama()
    with pytest.raises(tsquant.CheckpointError, match=message):
        tsquant.load(model, path)
    assert not quantized_names(model)
    with pytest.raises(tsquant.CheckpointError, match=message):
        AutoModelForCausalLM.from_pretrained(path if path.is_dir() else path.parent)


def remove_weight(tensors, manifest):
    for key in [NAME, *(key for key in tensors if key.startswith(KEY))]:
        del tensors[key]


DAMAGE = {
    "component 'scale' is missing": lambda t, m: t.pop(KEY + "scale"),
    "component 'zero_point' is missing": lambda t, m: t.pop(KEY + "zero_point"),
    "component 'qdata' is missing": remove_weight,
    "'model.norm.weight' is missing": lambda t, m: t.pop("model.norm.weight"),
    r"'scale' has shape \(79, 2\)": lambda t, m: t.update({KEY + "scale": t[KEY + "scale"][1:]}),
    "dtype torch.int8": lambda t, m: t.update({KEY + "qdata": t[KEY + "qdata"].char()}),
    "NaN or infinite": lambda t, m: t[KEY + "scale"][3].fill_(torch.nan),
    "does not describe the tensor 'stray'": lambda t, m: t.update(stray=torch.ones(1)),
    "both quantized and as a plain": lambda t, m: t.update({NAME: torch.ones(80, 64)}),
    "version 99.*upgrade tsquant": lambda t, m: m.update(version=99, future="field"),
    "no valid version": lambda t, m: m.pop("version"),
    "bits=9": lambda t, m: m["quantized"][NAME]["format"].update(bits=9),
    "at most 2.40": lambda t, m: m["quantized"][NAME].update(shape=[2**28, 2**28]),
    "more than once": lambda t, m: m["quantized"][NAME].update(aliases=["model.norm.weight"]),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(path, message):
    with editing(path) as (tensors, manifest):
        DAMAGE[message](tensors, manifest)
    assert_refused(path, message)


@pytest.mark.parametrize("kept", [0, 5, 1000, -1])
def test_a_truncated_file(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    assert_refused(path, "truncated")


def test_stripped_metadata(path):
    save_file(read_raw(path)[0], path, {"format": "pt"})
    assert_refused(path, "no tsquant metadata")


@pytest.mark.parametrize(
    ("text", "message"),
    [(lambda: "[" * 100_000, "not valid JSON"), (lambda: " " * (33 << 20), "exceeds 32 MiB")],
)
def test_oversized_metadata(path, text, message):
    write_raw(path, read_raw(path)[0], text())
    assert_refused(path, message)


def test_shards_of_different_saves(tmp_path):
    for name in ("lut4", "nf4"):
        model = tiny_llama()
        tsquant.quantize_(model, name)
        model.save_pretrained(tmp_path / name, max_shard_size="20kB")
    shard = next((tmp_path / "nf4").glob("model-00002-*"))
    shard.replace(tmp_path / "lut4" / shard.name)
    assert_refused(tmp_path / "lut4", "different saves")


def test_a_weight_of_another_shape(path):
    with editing(path) as (tensors, manifest):
        tensors.update({key: value[:16] for key, value in tensors.items() if key.startswith(KEY)})
        manifest["quantized"][NAME]["shape"][0] = 16
    # Newer versions of Transformers notice first.
    with pytest.raises((RuntimeError, ValueError), match=r"mismatched_sizes|needs \(80, 64\)"):
        AutoModelForCausalLM.from_pretrained(path.parent)
