"""Content hashes: loading refuses a foreign shard, and `tsquant inspect` finds damaged data."""

import hashlib
import json
import shutil
import tracemalloc
from functools import partial
from pathlib import Path

import pytest
import torch
from commands import run_command
from safetensors import safe_open
from samples import tiny_llama, tiny_moe
from tampering import flip_bit, read_raw, write_raw
from torch import nn
from transformers import AutoModelForCausalLM

import tsquant
from tsquant.checkpoint import checkpoint_files, hashes, shards


@pytest.fixture
def run(monkeypatch, capsys):
    return partial(run_command, monkeypatch, capsys)


@pytest.fixture
def write(run, monkeypatch, tmp_path):
    """Quantizes a model with new random weights, and returns the folder that holds it."""
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)

    def write(writer, name="out", build=tiny_llama):
        model, folder = build(), tmp_path / name
        if writer == "streaming":
            model.save_pretrained(tmp_path / f"{name}-float")
            run("quantize", tmp_path / f"{name}-float", folder)
            return folder
        tsquant.quantize_(model)
        if writer == "save":
            tsquant.save(model, folder / "model.safetensors")
        else:
            model.save_pretrained(folder, max_shard_size=20_000)
        return folder

    return write


every_writer = pytest.mark.parametrize("writer", ["save", "save_pretrained", "streaming"])


def remove_hashes(*paths):
    """Makes the files what a writer without hashes would have left."""
    for path in paths:
        write_raw(path, *read_raw(path))


@every_writer
@pytest.mark.parametrize("build", [tiny_llama, tiny_moe])
def test_every_header_has_the_hash_of_every_tensor(write, run, writer, build):
    files = checkpoint_files(folder := write(writer, build=build))
    data = {k: t.numpy().tobytes() for path in files for k, t in read_raw(path)[0].items()}
    for path in files:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
        assert json.loads(metadata["tsquant"])["version"] == 1
        assert json.loads(metadata["tsquant_sha256"]) == {
            "metadata": hashlib.sha256(metadata["tsquant"].encode()).hexdigest(),
            "tensors": {key: hashlib.sha256(value).hexdigest() for key, value in data.items()},
        }
    verified = {"hash": "sha256", "tensors": len(data), "nbytes": sum(map(len, data.values()))}
    assert json.loads(run("inspect", folder, "--json"))["verified"] == verified
    assert f"Verified: all {len(data)} stored tensors" in run("inspect", folder)


@pytest.mark.parametrize("writer", ["save_pretrained", "streaming"])
@pytest.mark.parametrize(("index", "unhashed"), [(0, None), (-1, None), (1, "own"), (1, "other")])
def test_a_foreign_shard_is_refused_by_name(write, run, tmp_path, writer, index, unhashed):
    folders = {name: write(writer, name) for name in ("own", "other")}
    if unhashed:
        remove_hashes(*checkpoint_files(folders[unhashed]))
    own, shard = folders["own"], checkpoint_files(folders["other"])[index]
    shutil.copy(shard, own)
    message = f"metadata of {shard.name} differs from that of the other"
    with pytest.raises(tsquant.CheckpointError, match=message):
        AutoModelForCausalLM.from_pretrained(own)
    with pytest.raises(tsquant.CheckpointError, match=message):
        tsquant.load(tiny_llama(), own)
    assert message in run("inspect", own, status=1)
    assert message in run("export", own, tmp_path / "to", "--to", "compressed-tensors", status=1)


def test_quantize_refuses_a_quantized_shard_among_float_ones(write, run, tmp_path):
    tiny_llama().save_pretrained(source := tmp_path / "float", max_shard_size=50_000)
    shard = checkpoint_files(source)[1]
    shutil.copy(checkpoint_files(write("save_pretrained"))[1], shard)
    assert f"of {shard.name} differs" in run("quantize", source, tmp_path / "again", status=1)


def test_of_two_shards_both_are_named():
    headers = {Path(name): {"tsquant": "{}", "tsquant_sha256": name} for name in ("one", "two")}
    with pytest.raises(tsquant.CheckpointError, match="of two differs from that of one"):
        hashes.require_one_save(headers)


def test_loading_hashes_nothing(write, monkeypatch):
    folder = write("save_pretrained")
    monkeypatch.delattr(hashes, "hashlib")
    report = tsquant.load(tiny_llama(), folder)
    assert tsquant.summary(AutoModelForCausalLM.from_pretrained(folder)) == report


@every_writer
def test_inspect_names_each_damaged_tensor(write, run, writer):
    folder = write(writer)
    keys = ["model.layers.1.mlp.up_proj._weight_qdata", "model.norm.weight"]
    files = {key: path for path in checkpoint_files(folder) for key in read_raw(path)[0]}
    for key in keys:
        flip_bit(files[key], key)
    for flags in ([], ["--json"]):
        listed = run("inspect", folder, *flags, status=1).splitlines()[1:]
        assert sorted(listed) == [f"  {key!r} in {files[key]}" for key in keys]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"float32", b"float16", "its metadata does not match its hash"),
        (b'"tensors', b'"tensorz', "its list of hashes is not valid"),
    ],
)
def test_inspect_finds_a_damaged_header(write, run, old, new, message):
    path = write("save") / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert message in run("inspect", path, status=1)


def test_inspect_says_when_there_are_no_hashes(run):
    folder = Path(__file__).parent / "version_1/llama"
    assert "Not verified: the checkpoint has no hashes" in run("inspect", folder)
    verified = json.loads(run("inspect", folder, "--json"))["verified"]
    assert verified == {"hash": None, "tensors": 0, "nbytes": 0}


def test_odd_tensors_are_verified_a_chunk_at_a_time(tmp_path, monkeypatch):
    model, path = nn.Module(), tmp_path / "file"
    buffers = {
        "large": torch.randn(1_000_003),
        "scalar": torch.tensor(1.5, dtype=torch.bfloat16),
        "empty": torch.empty(3, 0),
        "strided": torch.randn(4, 5)[:, 1],
        "one_element": torch.randn(1, 5)[:, 1],
        "offset": torch.arange(9)[4:],
        "flags": torch.tensor([True, False]),
        "complex": torch.randn(3, dtype=torch.complex64),
    }
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    tsquant.save(model, path)
    monkeypatch.setattr(hashes, "CHUNK_BYTES", 1 << 16)
    tracemalloc.start()
    try:
        assert hashes.verify([path]).tensors == len(buffers)
        assert tracemalloc.get_traced_memory()[1] < 1 << 18
    finally:
        tracemalloc.stop()
