"""Seeded damage: every case either loads what the file defines, or raises a CheckpointError."""

import random

import pytest
import torch
from checks import assert_near, float_twin
from samples import VARIANTS, mlp
from tampering import read_raw, write_raw

import tsquant
from tsquant.formats import decode

VALUES = [
    *(None, True, False, -1, 0, 1, 2, 3, 4, 8, 16, 48, 70, 96, 2**28, 2**31, 2**64, 4.0, 1e400),
    *("", "row", "int", "float", "levels", "e4m3", "e8m0", "bfloat16", "int8", "fp8", "0.bias"),
    *([], {}, [1], [96, 70, 1], [1, 96, 70], [70, 96], [[]], [0.5] * 16, [1e39] * 16, ["x"] * 16),
]
DTYPES = [torch.uint8, torch.int8, torch.int32, torch.float16, torch.bfloat16, torch.float32]


def slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


def damage_manifest(rng, tensors, manifest):
    node, key = rng.choice(list(slots(manifest)))
    if rng.random() < 0.15:
        del node[key]
    else:
        node[key] = rng.choice(VALUES)


def damage_tensor(rng, tensors, manifest):
    key = rng.choice(sorted(tensors))
    tensor = tensors.pop(key)
    changes = [
        lambda: tensor[: rng.randrange(len(tensor) + 1)],
        lambda: tensor[..., 1:],
        lambda: tensor[None],
        lambda: tensor.flatten(),
        lambda: tensor.transpose(0, -1),
        lambda: torch.cat([tensor, tensor]),
        lambda: tensor.to(rng.choice(DTYPES)),
        lambda: tensor.flip(0),
    ]
    if rng.random() < 0.9:
        tensors[key] = rng.choice(changes)().contiguous()


@pytest.mark.parametrize("variant", VARIANTS)
def test_damaged_metadata_and_shapes(tmp_path, variant):
    source, input, rng = mlp(70), torch.randn(3, 70), random.Random(variant)
    tsquant.quantize_(source, **VARIANTS[variant])
    tsquant.save(source, tmp_path / "whole")
    refusals = 0
    for _ in range(60):
        tensors, manifest = read_raw(tmp_path / "whole")
        rng.choice([damage_manifest, damage_manifest, damage_tensor])(rng, tensors, manifest)
        write_raw(tmp_path / "damaged", tensors, manifest)
        model = mlp(70)
        try:
            tsquant.load(model, tmp_path / "damaged")
        except tsquant.CheckpointError:
            refusals += 1
            continue
        stored = {key.removeprefix("0._weight_"): value for key, value in tensors.items()}
        assert model[0].weight.dequantize().equal(decode(stored, model[0].weight.format, 70))
        assert_near(model(input), float_twin(model)(input), 0.1)
    assert refusals >= 30


def test_damaged_header_bytes(tmp_path):
    source, rng = mlp(), random.Random(0)
    tsquant.quantize_(source, "nvfp4")
    tsquant.save(source, tmp_path / "whole")
    whole, refusals = (tmp_path / "whole").read_bytes(), 0
    for index in range(300):
        data = bytearray(whole)
        data[rng.randrange(8 + int.from_bytes(whole[:8], "little"))] = rng.choice(b'0129"[{,-e\xff')
        (path := tmp_path / str(index)).write_bytes(data)
        try:
            tsquant.load(model := mlp(), path)
        except tsquant.CheckpointError:
            refusals += 1
        else:
            assert model(torch.ones(64)).isfinite().all()
    assert refusals >= 200
