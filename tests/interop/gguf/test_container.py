"""Opening GGUF files: whole, split and damaged."""

import struct
import subprocess
import sys

import gguf
import numpy
import pytest
import torch

from tsquant.errors import CheckpointError
from tsquant.interop.gguf.container import open_gguf

Q8_0 = gguf.GGMLQuantizationType.Q8_0
RANDOM = numpy.random.default_rng(0)
TENSORS = {
    "norm": RANDOM.normal(size=5).astype("float32"),
    "experts": gguf.quantize(RANDOM.normal(size=(2, 3, 64)).astype("float32"), Q8_0),
    "head": RANDOM.normal(size=(4, 16)).astype("float16"),
}


def write(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("words", ["a", "", "größer"])
    writer.add_array("numbers", [1, -2])
    writer.add_float32("half", 0.5)
    writer.add_bool("flag", True)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, values in TENSORS.items():
        writer.add_tensor(name, values, raw_dtype=Q8_0 if name == "experts" else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob(f"{path.stem}*"))


@pytest.mark.parametrize("options", [{}, {"alignment": 256}, {"split_max_tensors": 1}])
def test_reads_what_the_gguf_package_writes(tmp_path, options):
    paths = write(tmp_path / "m.gguf", **options)
    file = open_gguf(paths[-1])
    assert file.path == paths[0]
    expected = {"words": ["a", "", "größer"], "numbers": [1, -2], "half": 0.5, "flag": True}
    assert {key: file.metadata[key] for key in expected} == expected
    assert {name: (info.type, info.shape) for name, info in file.tensors.items()} == {
        "norm": ("F32", (5,)),
        "experts": ("Q8_0", (2, 3, 64)),
        "head": ("F16", (4, 16)),
    }
    for name, values in TENSORS.items():
        assert torch.equal(file.read(name), torch.from_numpy(values.view("uint8")))


@pytest.mark.parametrize(
    ("after", "skip", "code", "value", "message"),
    [
        (b"", 0, "4s", b"PK\3\4", "not a GGUF file"),
        (b"", 0, "60s", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"GGUF", 0, "I", 1, "version 1"),
        (b"GGUF", 0, "I", 4, "version 4"),
        (b"GGUF", 0, "I", 3 << 24, "big-endian"),
        (b"GGUF", 4, "Q", 2**40, "1,099,511,627,776 tensors"),
        (b"GGUF", 12, "Q", 2**63, "metadata keys"),
        (b"words", 0, "I", 77, "'words'.*unknown type 77"),
        (b"words", 8, "Q", 2**33, "'words'.*items in a list"),
        (b"words", 16, "Q", 2**33, "'words'.*bytes of text"),
        (b"flag", -4, "4s", b"half", "'half'.*twice"),
        (b"general.alignment", 4, "I", 0, "power of two"),
        (b"head", -4, "4s", b"norm", "'norm'.*twice"),
        (b"norm", 0, "I", 9, "9 dimensions"),
        (b"norm", 4, "Q", 0, "empty"),
        (b"norm", 4, "Q", 2**62, "truncated or damaged"),
        (b"norm", 4, "Q", 20, "'norm' and 'experts' overlap"),
        (b"norm", 12, "I", 31, "GGML type 31"),
        (b"norm", 16, "Q", 4, "no multiple of 32"),
        (b"experts", 4, "Q", 48, "Q8_0's blocks of 32"),
    ],
)
def test_a_damaged_header_is_refused(tmp_path, after, skip, code, value, message):
    (path,) = write(tmp_path / "m.gguf", alignment=32)
    data = bytearray(path.read_bytes())
    struct.pack_into(f"<{code}", data, data.index(after) + len(after) + skip, value)
    path.write_bytes(data)
    with pytest.raises(CheckpointError, match=f"m.gguf: .*{message}"):
        open_gguf(path)


def test_every_truncation_is_refused(tmp_path):
    (path,) = write(tmp_path / "m.gguf")
    data, opened = path.read_bytes(), open_gguf(path)
    for size in range(len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(CheckpointError, match="truncated"):
            open_gguf(path)
    with pytest.raises(CheckpointError, match="become shorter"):
        opened.read("head")


def test_a_split_file_needs_all_its_own_parts(tmp_path):
    first, second, third = write(tmp_path / "m.gguf", split_max_tensors=1)
    second.unlink()
    with pytest.raises(CheckpointError, match=r"m-00002-of-00003\.gguf is missing"):
        open_gguf(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(CheckpointError, match=r"part 2 of 3, and its header has split\.no=2"):
        open_gguf(first)
    with pytest.raises(CheckpointError, match="must keep their names"):
        open_gguf(first.rename(tmp_path / "renamed.gguf"))


FUZZ = """
import os, random, resource, sys
import psutil
from tsquant.errors import CheckpointError
from tsquant.interop.gguf.container import open_gguf

limit = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
path, chooser, refused = sys.argv[1], random.Random(0), 0
original = open(path, "rb").read()
header = min(info.offset for info in open_gguf(path).tensors.values())
for _ in range(1000):
    data = bytearray(original)
    for _ in range(chooser.randint(1, 3)):
        width, at = chooser.choice([1, 4, 8]), chooser.randrange(header)
        value = 2 ** chooser.randrange(8 * width) - chooser.randrange(2)
        data[at : at + width] = value.to_bytes(width, "little")
    with open(path, "wb") as out:
        out.write(data)
        out.truncate(2**33)  # In a large file, even absurd lengths fit.
    try:
        open_gguf(path)
    except CheckpointError:
        refused += 1
print(refused)
"""


@pytest.mark.slow
def test_random_damage_needs_little_memory(tmp_path):
    (path,) = write(tmp_path / "m.gguf")
    run = subprocess.run([sys.executable, "-c", FUZZ, path], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert 500 < int(run.stdout) < 1000
