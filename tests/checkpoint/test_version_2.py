"""Version 2 adds nested scales. The stored files are never regenerated."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from tampering import read_raw
from torch import nn

import tsquant

FOLDER = Path(__file__).parent / "version_2"
EXPECTED = load_file(FOLDER / "expected.safetensors")


def loaded():
    model = nn.ParameterDict({name: torch.empty_like(value) for name, value in EXPECTED.items()})
    tsquant.load(model, FOLDER / "weights.safetensors")
    return model


def test_every_k_quant_opens(kernel):
    model, pickled = loaded(), torch.load(FOLDER / "weights.pt", weights_only=True)
    assert len(EXPECTED) == 6
    for name, expected in EXPECTED.items():
        assert model[name].dequantize().equal(expected), name
        assert pickled[name].dequantize().equal(expected), name


def test_saving_again_gives_the_same_contents(tmp_path):
    tsquant.save(loaded(), tmp_path / "again")
    before, after = read_raw(FOLDER / "weights.safetensors"), read_raw(tmp_path / "again")
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1] == before[1]
    assert after[1]["version"] == 2
