"""The stored files are what a release wrote. They are never regenerated."""

import json
import struct
from pathlib import Path

import torch
from checks import assert_near
from safetensors.torch import load_file
from samples import logits
from tampering import read_raw
from torch import nn
from transformers import AutoModelForCausalLM

import tsquant

FOLDER = Path(__file__).parent / "version_1"
EXPECTED = load_file(FOLDER / "expected.safetensors")
WEIGHTS = {name: value for name, value in EXPECTED.items() if name != "logits"}


def skeleton():
    return nn.ParameterDict({name: torch.empty_like(value) for name, value in WEIGHTS.items()})


def test_every_field_of_the_format_opens(kernel):
    tsquant.load(model := skeleton(), FOLDER / "weights.safetensors")
    pickled = torch.load(FOLDER / "weights.pt", weights_only=True)
    for name, expected in WEIGHTS.items():
        assert model[name].dequantize().equal(expected), name
        assert pickled[name].dequantize().equal(expected), name


def test_a_pretrained_model_opens():
    model = AutoModelForCausalLM.from_pretrained(FOLDER / "llama")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_near(logits(model), EXPECTED["logits"])


def test_saving_again_gives_the_same_contents(tmp_path):
    tsquant.load(model := skeleton(), FOLDER / "weights.safetensors")
    tsquant.save(model, tmp_path / "again")
    (tensors, manifest), again = (
        read_raw(FOLDER / "weights.safetensors"),
        read_raw(tmp_path / "again"),
    )
    torch.testing.assert_close(again[0], tensors, rtol=0, atol=0)
    assert again[1] == manifest


def test_the_documented_layout_is_enough_to_read_a_weight():
    """Follows docs/reference/checkpoint.md with the standard library alone."""
    data = (FOLDER / "weights.safetensors").read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + length])
    record = json.loads(header["__metadata__"]["tsquant"])["quantized"]["int3-g16-zero-float"]
    (rows, columns), format = record["shape"], record["format"]

    def row_of(component, row):
        start, end = header[f"_int3-g16-zero-float_{component}"]["data_offsets"]
        size = (end - start) // rows
        return data[8 + length + start + row * size :][:size]

    def value(row, column):
        stream = int.from_bytes(row_of("qdata", row), "little")
        code = stream >> column * format["bits"] & 2 ** format["bits"] - 1
        at = 2 * (column // format["group_size"])
        (scale,), (zero,) = (
            struct.unpack_from("<e", row_of(part, row), at) for part in ("scale", "zero_point")
        )
        return code * scale + zero

    values = torch.tensor([[value(r, c) for c in range(columns)] for r in range(rows)])
    torch.testing.assert_close(values, WEIGHTS["int3-g16-zero-float"])


def test_the_layouts_of_a_budget_open(kernel):
    expected = load_file(FOLDER / "budget-expected.safetensors")
    model = nn.ParameterDict({name: torch.empty_like(value) for name, value in expected.items()})
    tsquant.load(model, FOLDER / "budget.safetensors")
    assert {model[name].format.name for name in expected} == {"lut3", "lut4", "int5"}
    for name, values in expected.items():
        assert model[name].dequantize().equal(values), name
