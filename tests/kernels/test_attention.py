import pytest
import torch
import torch.nn.functional as F
from devices import DTYPES
from hypothesis import given, settings
from hypothesis import strategies as st

from tsquant.kernels import cpu
from tsquant.kernels.cpu import ops, take_last_attention

each_kernel = pytest.mark.parametrize("native", cpu.KERNELS, ids=lambda kernel: kernel.name)
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 2e-3}


def expected(query, key, value, mask, scale, is_causal):
    inputs = (each.double() for each in (query, key, value))
    mask = mask.double() if mask is not None and mask.is_floating_point() else mask
    return F.scaled_dot_product_attention(
        *inputs, mask, is_causal=is_causal, scale=scale, enable_gqa=True
    ).transpose(1, 2)


def heads(tokens=1, length=70, dtype=torch.float32):
    return [torch.randn(2, *sizes, 64, dtype=dtype) for sizes in ((6, tokens), *[(2, length)] * 2)]


@each_kernel
@settings(max_examples=120)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 4)),
    st.sampled_from([1, 1, 2, 5, 17, 70]),
    st.integers(1, 200),
    st.tuples(*[st.sampled_from([5, 16, 24, 64, 80])] * 2),
    st.sampled_from(DTYPES),
    st.sampled_from(["none", "causal", "random", "heads", "window", "bias"]),
)
def test_it_matches_torch(native, counts, tokens, length, widths, dtype, masking):
    batch, key_heads, group = counts
    query = torch.randn(batch, tokens, key_heads * group, widths[0]).to(dtype).transpose(1, 2)
    key, value = (
        torch.randn(batch, key_heads, length + 3, width).to(dtype)[:, :, 1:-2] for width in widths
    )
    mask = {
        "random": torch.rand(batch, 1, tokens, length) < 0.5,
        "heads": torch.rand(1, key_heads * group, 1, length) < 0.5,
        "window": (torch.arange(length) - 100).abs().lt(20).expand(batch, 1, tokens, length),
        "bias": torch.rand(batch, 1, tokens, length).sub(0.2).relu().log().to(dtype),
    }.get(masking)
    arguments = (query, key, value, mask, 0.3, masking == "causal")
    actual, tolerance = native.attention(*arguments), TOLERANCES[dtype]
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.double(), expected(*arguments), atol=tolerance, rtol=0)


@each_kernel
@pytest.mark.parametrize(("tokens", "path"), [(1, "streamed"), (40, "tiled")])
def test_both_paths_skip_the_unfilled_part_of_a_cache(native, tokens, path):
    query, key, value = heads(tokens, 300)
    mask = (torch.arange(300) < 128).view(1, 1, 1, -1)
    wanted = expected(query, key, value, mask, 0.1, False)
    key[:, :, 128:] = value[:, :, 128:] = torch.nan
    actual = native.attention(query, key, value, mask, 0.1, False)
    assert f"cpu-{take_last_attention()}" == f"{native.name} {path}"
    torch.testing.assert_close(actual, wanted.float())


@each_kernel
@pytest.mark.parametrize("tokens", [1, 40])
def test_huge_scores_stay_finite_and_nan_shows(native, tokens):
    query, key, value = heads(tokens)
    arguments = (query, key, value, None, 1e4, False)
    torch.testing.assert_close(
        native.attention(*arguments), expected(*arguments).float(), atol=1e-2, rtol=0
    )
    key[0, 1, 66, 3] = torch.nan
    broken = native.attention(*arguments).isnan()
    assert broken[0, :, 3:].all()
    assert broken.sum() == tokens * 3 * 64


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (0, torch.ones(2, 5, 1, 64), "equally many heads"),
        (0, torch.ones(2, 6, 1, 32), "do not match"),
        (0, torch.ones(6, 1, 64), "four axes"),
        (2, torch.ones(2, 2, 69, 64), "do not match"),
        (2, torch.ones(2, 2, 70, 64).half(), "one dtype"),
        (3, torch.ones(1, 1, 1, 70).half(), "must be boolean"),
        (3, torch.ones(1, 1, 1, 69).bool(), "an entry for each key"),
        (3, torch.ones(1, 2, 1, 70).bool(), "mask's sizes"),
    ],
)
def test_bad_arguments_are_refused(place, value, message):
    arguments = [*heads(), None, 1.0, False, 0]
    arguments[place] = value
    with pytest.raises((RuntimeError, ValueError), match=message):
        ops.attention(*arguments)


def test_the_op_is_well_formed():
    results = torch.library.opcheck(ops.attention, (*heads(3), None, 0.5, True, 0))
    assert set(results.values()) == {"SUCCESS"}
