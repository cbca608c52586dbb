import pytest
import torch
from attending import each_kernel, expected, masks
from devices import DTYPES
from hypothesis import given, settings
from hypothesis import strategies as st

from tsquant.kernels.cpu import ops, take_last_attention

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2, torch.float16: 2e-3}


def heads(tokens=1, length=70, dtype=torch.float32):
    return [torch.randn(2, *sizes, 64, dtype=dtype) for sizes in ((6, tokens), *[(2, length)] * 2)]


@each_kernel
@settings(max_examples=120)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 4)),
    st.sampled_from([1, 1, 2, 5, 17, 70]),
    st.integers(1, 200) | st.integers(500, 900),
    st.tuples(*[st.sampled_from([5, 16, 24, 64, 80])] * 2),
    st.sampled_from(DTYPES),
    st.sampled_from(["none", "causal", "random", "heads", "window", "bias"]),
    st.booleans(),
)
def test_it_matches_torch(native, counts, tokens, length, widths, dtype, masking, has_extras):
    batch, key_heads, group = counts
    query = torch.randn(batch, tokens, key_heads * group, widths[0]).to(dtype).transpose(1, 2)
    key, value = (
        torch.randn(batch, key_heads, length + 3, width).to(dtype)[:, :, 1:-2] for width in widths
    )
    arguments = query, key, value, masks(query, length).get(masking), 0.3, masking == "causal"
    arguments += (3 * torch.randn(key_heads * group).to(dtype), 4.0) if has_extras else ()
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


@each_kernel
@pytest.mark.parametrize(
    ("tokens", "path"), [(1, "streamed split"), (12, "tiled split"), (40, "tiled")]
)
def test_a_long_cache_is_split_and_the_threads_change_no_bit(native, tokens, path):
    query, key, value = heads(tokens, 2000)
    rows, results = [native.quantize_heads(x, 8) for x in (key, value)], []
    for threads in (1, 3, 7, torch.get_num_threads()):
        torch.set_num_threads(threads)
        quantized = native.attention(query, *rows, None, 0.1, False, None, 0, (8, 8), 64)
        results.append(
            torch.cat([quantized, native.attention(query, key, value, None, 0.1, False)])
        )
    assert f"cpu-{take_last_attention()}" == f"{native.name} {path}"
    assert all(each.equal(results[0]) for each in results)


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
