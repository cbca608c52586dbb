"""Zero points as each release of GPTQModel stores them, written here with Python's integers."""

from itertools import product

import pytest
import torch
from converting import assert_exact_and_fused, converted, write_source
from samples import tiny_llama

from tsquant.errors import TsQuantWarning
from tsquant.formats import decode
from tsquant.interop import ModuleInfo, find_layers

BITS = (2, 3, 4, 8)
ROWS, COLUMNS = 96, 64
GATE = "model.layers.0.mlp.gate_proj"
# For each way of subtracting: whether it goes by the config's bits, and by words at 3 bits.
OLD, MIDDLE, NEW = (True, True), (True, False), (False, False)


def join(fields, bits):
    return sum(field % 2**bits << bits * place for place, field in enumerate(fields))


def split(number, bits, count):
    return [number >> bits * place & 2**bits - 1 for place in range(count)]


def words(rows, bits, change=lambda number, width: number):
    width = rows.shape[1] * bits
    numbers = [change(join(row, bits), width) for row in rows.tolist()]
    return torch.tensor([split(number, 32, width // 32) for number in numbers]).int()


def subtraction(bits, by_words_at_3_bits):
    def change(number, width):
        if bits == 3 and not by_words_at_3_bits:
            return join([field - 1 for field in split(number, 3, width // 3)], 3)
        ones = [join([1] * (32 // bits), bits)] * 3
        offsets = [0x24924924, 0x92492492, 0x49249249] if bits == 3 else ones
        pieces = enumerate(split(number, 32, width // 32))
        return join([word - offsets[place % 3] for place, word in pieces], 32)

    return change


def layer(way, config_bits, bits, sym, kept=ROWS):
    """Returns the stored parts and the values. Without a `way`, the layout is gptq_v2."""
    codes, groups = torch.randint(2**bits, (ROWS, COLUMNS)), torch.arange(COLUMNS) // 32
    scale = 2.0 ** torch.randint(-9, -5, (2, ROWS))
    zero = torch.full((2, ROWS), 2 ** (bits - 1))
    if not sym:
        zero.random_(2**bits)[0, :13] = 0  # These borrow from the fields above them.
    zero[:, kept:] = 0
    changes = [subtraction(config_bits if way[0] else bits, way[1])] if way else []
    parts = {"qweight": words(codes, bits).T, "qzeros": words(zero, bits, *changes)}
    parts |= {"scales": scale.half(), "g_idx": groups.int()}
    return parts, (codes - zero[groups].T) * scale[groups].T


def config(quantizer, config_bits, bits, sym, **others):
    settings = {"quant_method": "gptq", "bits": config_bits, "group_size": 32, "sym": sym}
    if bits != config_bits:
        settings["dynamic"] = {r"+:.*\.gate_proj": {"bits": bits}}
    return settings | {"meta": quantizer and {"quantizer": quantizer}} | others


def read(parts, settings):
    found = find_layers({f"{GATE}.{name}": part for name, part in parts.items()}, settings, str)
    weight = found.layers[f"{GATE}.weight"].convert(dict(parts), ModuleInfo([GATE], ["Linear"]))
    return decode(weight.components, weight.format, COLUMNS)


@pytest.mark.parametrize(
    ("quantizer", "way"),
    [
        ("gptqmodel:1.0.1", OLD),
        (["optimum:7.4.0", "GPTQModel:2.2.0+cu126torch2.7"], OLD),
        (["gptqmodel:4.0.0-dev", "another:8.0"], OLD),
        (["gptqmodel:6.0.3"], OLD),
        (["gptqmodel:7.0.0"], MIDDLE),
        (["gptqmodel:7.2.0rc1"], MIDDLE),
        (["gptqmodel:7.3.1"], MIDDLE),
        (["gptqmodel:7.3.2"], NEW),
        (["gptqmodel:7.10.0.dev0"], NEW),
        (["gptqmodel:10.0"], NEW),
        (["gptqmodel:2.2.0"], None),
    ],
    ids=str,
)
def test_every_release_at_every_pair_of_widths(quantizer, way):
    for case in product(BITS, BITS, (True, False)):
        parts, expected = layer(way, *case)
        settings = config(quantizer, *case, checkpoint_format="gptq" if way else "gptq_v2")
        assert read(parts, settings).equal(expected), case


def test_an_old_file_with_an_override(tmp_path):
    parts, expected = layer(OLD, 3, 8, False)
    model = tiny_llama(hidden_size=COLUMNS, intermediate_size=ROWS, num_hidden_layers=1).half()
    tensors = model.state_dict() | {f"{GATE}.{name}": part for name, part in parts.items()}
    del tensors[f"{GATE}.weight"]
    write_source(tmp_path, model, tensors, config(["gptqmodel:5.8.0"], 3, 8, False))
    assert_exact_and_fused(converted(tmp_path).get_submodule(GATE).weight, expected.half())


@pytest.mark.parametrize(
    ("quantizer", "bits", "likelier", "other"),
    [
        ("gptqmodel:6.1.0-dev", 3, OLD, MIDDLE),
        ("gptqmodel:7.0.0rc1", 3, MIDDLE, OLD),
        ("gptqmodel:7.3.2.dev0", 4, NEW, MIDDLE),
        ("gptqmodel", 3, NEW, OLD),
    ],
)
def test_a_build_between_releases(quantizer, bits, likelier, other):
    for way in (likelier, other):  # The midpoint settles it.
        parts, expected = layer(way, 3, bits, True)
        assert read(parts, config([quantizer], 3, bits, True)).equal(expected)
    parts, expected = layer(other, 4, 4, False)  # Both ways agree.
    assert read(parts, config([quantizer], 4, 4, False)).equal(expected)
    parts, expected = layer(likelier, 3, bits, False)
    with pytest.warns(TsQuantWarning, match="names no single release"):
        assert read(parts, config([quantizer], 3, bits, False)).equal(expected)


@pytest.mark.parametrize("quantizer", [None, ["optimum:1.24.0", "auto_gptq:0.7.1"]], ids=str)
@pytest.mark.parametrize("bits", BITS)
def test_other_writers_subtract_from_each_field(quantizer, bits):
    parts, expected = layer(NEW, bits, bits, True)
    assert read(parts, config(quantizer, bits, bits, True)).equal(expected)


@pytest.mark.parametrize(
    ("way", "sym", "settings"),
    [
        (OLD, True, config(None, 3, 3, True)),
        (OLD, True, config(["gptqmodel:7.7.0"], 3, 3, True)),
        (NEW, False, config(["gptqmodel:7.7.0"], 3, 3, True)),
        (None, False, config(None, 3, 3, True, checkpoint_format="gptq_v2")),
        (NEW, False, config(["gptqmodel:7.7.0"], 3, 3, False, dynamic={".*": {"sym": True}})),
        (NEW, False, config(["gptqmodel:7.7.0"], 3, 3, True, dynamic={".*up_": {"sym": False}})),
    ],
)
def test_a_symmetric_layer_off_the_midpoint_is_refused(way, sym, settings):
    with pytest.raises(ValueError, match="not all the midpoint, 4"):
        read(layer(way, 3, 3, sym)[0], settings)


@pytest.mark.parametrize(
    "others",
    [
        {"dynamic": {"-:.*up_proj": {}, "+:.*gate_proj": {"sym": False}, ".*": {"sym": True}}},
        {"meta": {"quantizer": ["gptqmodel:7.7.0"], "fallback": {"strategy": "mean"}}},
    ],
)
def test_a_symmetric_config_may_exempt_a_layer(others):
    parts, expected = layer(NEW, 4, 4, False)
    assert read(parts, config(["gptqmodel:7.7.0"], 4, 4, True, **others)).equal(expected)


@pytest.mark.parametrize("way", [OLD, None])
@pytest.mark.parametrize("sym", [True, False])
def test_zero_points_that_the_writer_lost_are_refused(way, sym):
    settings = config(["gptqmodel:1.9.0"], 3, 3, sym, format="gptq" if way else "gptq_v2")
    with pytest.raises(ValueError, match="only for its first 32 outputs"):
        read(layer(way, 3, 3, sym, kept=32)[0], settings)
