"""Version 2 adds nested and paired scales, rotation and convolutions. Its files never change."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tampering import read_raw
from torch import nn

import tsquant

FOLDER = Path(__file__).parent / "version_2"
EXPECTED = {
    "weights": load_file(FOLDER / "expected.safetensors"),
    "budget": load_file(FOLDER / "budget-expected.safetensors"),
    "convolutions": load_file(FOLDER / "convolutions-expected.safetensors"),
}


def loaded(stem):
    model = nn.ParameterDict({name: torch.empty_like(x) for name, x in EXPECTED[stem].items()})
    tsquant.load(model, FOLDER / f"{stem}.safetensors")
    return model


@pytest.mark.parametrize(("stem", "count"), [("weights", 6), ("budget", 2), ("convolutions", 3)])
def test_every_layout_opens(kernel, stem, count):
    model, pickled = loaded(stem), torch.load(FOLDER / f"{stem}.pt", weights_only=True)
    assert len(EXPECTED[stem]) == count
    for name, expected in EXPECTED[stem].items():
        assert model[name].dequantize().equal(expected), name
        assert pickled[name].dequantize().equal(expected), name


@pytest.mark.parametrize("stem", EXPECTED)
def test_saving_again_gives_the_same_contents(stem, tmp_path):
    tsquant.save(loaded(stem), tmp_path / "again")
    before, after = read_raw(FOLDER / f"{stem}.safetensors"), read_raw(tmp_path / "again")
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1] == before[1]
    assert after[1]["version"] == 2
