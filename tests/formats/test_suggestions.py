"""Another tool's name for a format is refused with our equivalent, and the advice works."""

import re

import pytest
from torch import nn
from typer.testing import CliRunner

import tsquant
from tsquant.cli import app
from tsquant.formats import FORMATS, named_format
from tsquant.interop.gguf.blocks import block_type


def refusal(name):
    with pytest.raises(ValueError, match=f"unknown format {name!r}; ") as error:
        tsquant.quantize_(nn.Linear(64, 64), name)
    return str(error.value)


@pytest.mark.parametrize("name", ["q4_0", "Q4_1", "Q5_0", "q5_1", "Q8_0", "IQ4_NL", "MXFP4"])
def test_a_gguf_block_type_gets_the_format_that_exports_to_it(name):
    options = dict(re.findall(r"(\w+)='(\w+)'", refusal(name)))
    assert block_type(named_format(options.pop("format"), **options), 256) == name.upper()


@pytest.mark.parametrize(
    ("name", "bits"),
    {
        "IQ2_XS": 2.5,
        "Q2_K": 3.1,
        "Q3_K_M": 4.0,
        "IQ4_XS": 4.5,
        "Q4_K_M": 4.9,
        "q4_k_m": 4.9,
        "Q5_K_S": 5.6,
        "Q6_K": 6.6,
    }.items(),
)
def test_a_mixed_type_gets_a_budget_that_can_be_met(name, bits):
    assert f"bits={bits} (--bits {bits})" in refusal(name)
    report = tsquant.quantize_(nn.Sequential(nn.Linear(512, 64, bias=False)), bits=bits)
    assert report.bits_per_weight <= bits


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        *((name.upper(), f"format={name!r} (--format {name})") for name in FORMATS),
        ("W4A16", "format='int4'"),
        ("4bit", "format='int4'"),
        ("8-bit", "format='int8'"),
        ("w8a8", "(--format int8 --activations int8)"),
        ("fp4", "format='mxfp4'"),
        ("GPTQ", "calibration='self'"),
        ("awq", "--calibration self"),
        ("float16", "--skip"),
        ("BF16", "--skip"),
        ("int9", "use one of int2, "),
    ],
)
def test_other_names(name, advice):
    assert advice in refusal(name)


def test_the_command_line_gives_the_same_advice(tmp_path):
    arguments = ["quantize", str(tmp_path), str(tmp_path / "out"), "--format", "q4_1"]
    assert "--format int4 --zero-point float" in str(CliRunner().invoke(app, arguments).exception)
