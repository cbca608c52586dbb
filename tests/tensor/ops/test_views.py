import pytest
import torch
from checks import assert_same_weight
from hypothesis import given
from hypothesis import strategies as st
from samples import VARIANTS, random_weight

import tsquant
from tsquant import QuantizedTensor


@given(st.sampled_from(list(VARIANTS)), st.integers(0, 49), st.integers(1, 50))
def test_slicing_rows_is_lossless(variant, start, length):
    weight = random_weight(50, 70, variant=variant)
    rows = weight[start : start + length]
    assert isinstance(rows, QuantizedTensor)
    assert rows.dequantize().equal(weight.dequantize()[start : start + length])


@pytest.mark.parametrize("variant", VARIANTS)
def test_chunk_and_cat_are_lossless(kernel, variant):
    weight = random_weight(50, 70, variant=variant)
    other = tsquant.quantize(10 * torch.randn(7, 70), **VARIANTS[variant])
    joined = torch.cat([*weight.chunk(3), other])
    assert joined.kernel == kernel
    assert joined.dequantize().equal(torch.cat([weight.dequantize(), other.dequantize()]))


def test_a_transposed_weight_is_cut_along_its_outputs():
    weight = random_weight(50, 70)
    assert_same_weight(torch.cat(weight.T.split([20, 30], dim=1), dim=1).T, weight)


@pytest.mark.parametrize(
    "op",
    [
        lambda w: w[:, 3:9],
        lambda w: w[::2],
        lambda w: w.view(-1),
        lambda w: w.reshape(5, 10, 70),
        lambda w: w[3, 4],
        lambda w: w[:0],
        lambda w: torch.cat([w, w], dim=1),
        lambda w: torch.cat([w, torch.ones(1, 70)]),
        lambda w: torch.stack([w, w]),
        lambda w: torch.einsum("bi,oi->bo", torch.eye(70), w),
        lambda w: w.norm(dim=1),
        lambda w: w.to(torch.int32),
    ],
)
@pytest.mark.filterwarnings("ignore:.*has no fused kernel")
def test_other_rearrangements_give_the_float_values(op):
    weight = random_weight(50, 70)
    assert op(weight).tolist() == op(weight.dequantize()).tolist()


def test_a_weight_describes_itself():
    weight = random_weight(64, 128, dtype=torch.bfloat16)
    assert (weight.shape, weight.dtype) == ((64, 128), torch.bfloat16)
    assert weight.nbytes == 64 * 128 * 9 // 16
    assert (weight.format.name, weight.format.group_size) == ("int4", 32)
    assert repr(weight).startswith("QuantizedTensor(int4 g32, shape=(64, 128)")
    assert type(torch.zeros_like(weight)) is torch.Tensor
