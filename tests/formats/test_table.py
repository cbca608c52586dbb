import pytest
import torch

from tsquant.formats import FORMATS, Format, decode, named_format, stored_nbytes

BITS_PER_WEIGHT = {f"int{bits}": bits + 0.5 for bits in range(2, 9)} | {
    "lut4": 4.5,
    "nf4": 4.5,
    "fp8": 8 + 32 / 1024,
    "mxfp4": 4.25,
    "mxfp8": 8.25,
    "nvfp4": 4.5 + 32 / 1024**2,
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats_are_densely_packed(name):
    assert 8 * stored_nbytes(FORMATS[name], (1024, 1024)) / 1024**2 == BITS_PER_WEIGHT[name]


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_survives_being_data(name):
    assert Format.from_dict(FORMATS[name].to_dict()) == FORMATS[name]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("int9", {}, "unknown format 'int9'"),
        (4, {}, "unknown format 4"),
        ("int4", {"group_size": 0}, "group_size=0"),
        ("int4", {"group_size": 24}, "group_size=24"),
        ("int4", {"group_size": 512}, "group_size=512"),
        ("int4", {"group_size": 32.0}, "group_size=32.0"),
        ("int4", {"zero_point": True}, "zero_point=True"),
        ("nf4", {"zero_point": "int"}, "zero_point needs an integer format"),
        ("int4", {"activations": "int4"}, "activations='int4'"),
    ],
)
def test_a_bad_option_is_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        named_format(name, **options)


@pytest.mark.parametrize(
    ("zero_point", "stored_zero", "expected"),
    [
        (None, None, [-3.5, 3.5, 0.0]),
        ("int", torch.tensor([[3]], dtype=torch.uint8), [-1.0, 6.0, 2.5]),
        ("float", torch.tensor([[0.25]], dtype=torch.float16), [0.75, 7.75, 4.25]),
    ],
)
def test_integer_codes_follow_the_documented_formula(zero_point, stored_zero, expected):
    components = {
        "qdata": torch.tensor([[0xF1, 0x08]], dtype=torch.uint8),
        "scale": torch.tensor([[0.5]], dtype=torch.float16),
        "zero_point": stored_zero,
    }
    assert decode(components, named_format("int4", zero_point=zero_point), 3).tolist() == [expected]
