"""Attention on a quantized KV cache, against a decoder that is written from the rows' layout."""

import pytest
import torch
from attending import each_kernel, expected, masks
from checks import relative_error
from devices import DTYPES
from hypothesis import given, settings
from hypothesis import strategies as st

from tsquant.kernels.cpu import ops, take_last_attention

each_format = pytest.mark.parametrize("bits", [(8, 8), (5, 4)], ids=["int8", "int4"])
TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 2e-2, torch.float16: 4e-3}


def hadamard(width):
    block = torch.ones(1, 1).double()
    while len(block) < width & -width:
        block = torch.kron(block, torch.tensor([[1, 1], [1, -1]]) / 2**0.5)
    return torch.block_diag(*[block] * (width // len(block)))


def decoded(rows, bits, width):
    padded, data = (rows.shape[-1] - 1) // bits * 32, rows.contiguous().view(torch.int8).long()
    if bits == 8:
        codes = torch.cat([data[..., 0:padded:2], data[..., 1:padded:2]], -1)
    else:
        units = data[..., : padded // 2]
        codes = torch.cat([(units & 15 ^ 8) - 8, units >> 4], -1)
    if bits == 5:
        words = rows[..., padded // 8 : -1, None]
        lowest = [(words >> torch.arange(16) + start & 1).flatten(-2) for start in (0, 16)]
        codes = 2 * codes + torch.cat(lowest, -1)
    scale = rows[..., -1:].contiguous().view(torch.float32)
    return (codes * scale.double() @ hadamard(padded))[..., :width]


def attend(native, query, key, value, bits, *options, **named):
    rows = [native.quantize_heads(x, n) for x, n in zip((key, value), bits, strict=True)]
    return native.attention(query, *rows, *options, bits=bits, value_width=value.shape[3], **named)


@each_kernel
@pytest.mark.parametrize(("bits", "error"), [(8, 0.0075), (5, 0.06), (4, 0.12)])
@pytest.mark.parametrize("width", [24, 64, 80, 256])
def test_rows_round_evenly_whatever_their_outliers_and_sizes(native, bits, error, width):
    heads = torch.randn(2, 50, 3, width).transpose(1, 2)
    heads[0, :, :, 7] *= 50
    sizes = 10.0 ** torch.linspace(-25, 25, 50)[:, None]
    rows = native.quantize_heads(heads * sizes, bits)
    assert rows.shape == (2, 3, 50, -(-width // 32) * bits + 1)
    actual = decoded(rows, bits, width) / sizes
    assert max(map(relative_error, actual, heads)) < error
    # The error is orthogonal to the row.
    torch.testing.assert_close(
        (actual * heads).sum(-1).float(), heads.square().sum(-1), rtol=1e-4, atol=0
    )


@each_kernel
@settings(max_examples=80)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 4)),
    st.sampled_from([1, 1, 2, 5, 17, 70]),
    st.integers(1, 200) | st.integers(500, 900),
    st.tuples(*[st.sampled_from([16, 64, 80, 128])] * 2),
    st.sampled_from(DTYPES),
    st.sampled_from(["none", "causal", "random", "heads", "window", "bias"]),
    st.sampled_from([(8, 8), (5, 4)]),
    st.booleans(),
)
def test_it_matches_torch_on_the_decoded_rows(
    native, counts, tokens, length, widths, dtype, masking, bits, has_extras
):
    batch, key_heads, group = counts
    query = torch.randn(batch, tokens, key_heads * group, widths[0]).to(dtype).transpose(1, 2)
    rows = [
        native.quantize_heads(torch.randn(batch, key_heads, length + 3, width), n)[:, :, 1:-2]
        for width, n in zip(widths, bits, strict=True)
    ]
    options = masks(query, length).get(masking), 0.3, masking == "causal"
    options += (3 * torch.randn(key_heads * group).to(dtype), 4.0) if has_extras else (None, 0.0)
    actual = native.attention(query, *rows, *options, bits, widths[1])
    assert "int16" in take_last_attention()
    wanted = expected(query, *map(decoded, rows, bits, widths), *options)
    torch.testing.assert_close(actual.double(), wanted, atol=TOLERANCES[dtype], rtol=0)


@each_kernel
@pytest.mark.parametrize(
    ("tokens", "path"), [(1, "streamed split"), (12, "tiled split"), (40, "tiled")]
)
def test_a_sink_token_does_not_drown_the_many_small_weights(native, tokens, path):
    query, key = torch.ones(1, 2, tokens, 64), torch.zeros(1, 1, 4096, 64)
    key[:, :, 0] = 12 / 64  # Every other weight is below 2^-17 of this key's.
    value = torch.ones(1, 1, 4096, 64)
    value[:, :, 0] = 0
    actual = attend(native, query, key, value, (8, 8), None, 1.0, False)
    assert f"cpu-{take_last_attention()}" == f"{native.name} int16 {path}"
    assert relative_error(actual, expected(query, key, value, None, 1.0, False)) < 0.02


@each_kernel
@each_format
@pytest.mark.parametrize("tokens", [1, 40])
def test_the_largest_codes_do_not_overflow(native, bits, tokens):
    # Rotated, each of these rows has one value in all places.
    query, key, value = (torch.zeros(1, 1, count, 1024) for count in (tokens, 64, 64))
    query[..., 0], key[..., 0], value[..., 0] = 1, 1, 3
    key[:, :, 32:], value[:, :, 32:] = 0, 0
    options = None, 2.0, False
    wanted = expected(query, key, value, *options)
    assert relative_error(attend(native, query, key, value, bits, *options), wanted) < 1e-3


@each_kernel
@each_format
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", range(3))
def test_a_value_that_is_not_finite_shows(native, bits, tokens, broken, place):
    heads = [torch.randn(1, 2, count, 64) for count in (tokens, 70, 70)]
    heads[place][0, 1, :, 3] = broken
    is_finite = attend(native, *heads, bits, None, 0.1, False).isfinite()
    assert is_finite[0, :, 0].all()
    assert not is_finite[0, :, 1].any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({9: 4}, "8 and 8 bits, or 5 and 4"),
        ({9: 5, 10: 4}, "do not match"),
        ({11: 128}, "do not match"),
        ({11: -64}, "do not match"),
        ({1: torch.ones(1, 1, 5, 17)}, "int32 if quantized"),
        ({7: torch.ones(3)}, "one value for each of their heads"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    rows = ops.quantize_heads(torch.ones(1, 1, 5, 64), 8, 0)
    arguments = [torch.ones(1, 2, 1, 64), rows, rows, None, 1.0, False, 0, None, 0.0, 8, 8, 64]
    with pytest.raises((RuntimeError, ValueError), match=message):
        ops.attention(*(changes.get(place, each) for place, each in enumerate(arguments)))


def test_the_ops_are_well_formed():
    heads = torch.randn(2, 2, 3, 80)
    rows = [ops.quantize_heads(heads, bits, 0) for bits in (5, 4)]
    for op, arguments in (
        (ops.quantize_heads, (heads, 5, 0)),
        (ops.attention, (heads, *rows, None, 0.5, True, 0, torch.ones(2), 9.0, 5, 4, 80)),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
