"""Every kernel against a float64 product with the values that the codec defines."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from checks import assert_near, assert_ran_on, relative_error
from devices import DEVICE, DTYPES, KERNEL_NAMES
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import VARIANTS, random_weight

import tsquant
from tsquant.algorithms import quantize_rtn
from tsquant.formats import FORMATS, StoredWeight, decode, named_format, stored_nbytes
from tsquant.kernels import KERNELS
from tsquant.kernels.reference import round_activations

every_variant = pytest.mark.parametrize("variant", VARIANTS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
ROUNDING = {torch.float32: 2e-6, torch.bfloat16: 6e-3, torch.float16: 8e-4}
# Both sides of every change of path, and strips that are whole and ragged.
ROW_COUNTS = (1, 2, 4, 5, 8, 9, 17)
# Its further paths have tests of their own.
TRITON_ROW_COUNTS = (1, 9)


def values_of(weight):
    return decode(weight._components(), weight.format, weight.shape[-1])


def exact_product(input, weight, bias=None):
    rounded = round_activations(input, weight.format.activations).double()
    return F.linear(rounded, values_of(weight).double(), None if bias is None else bias.double())


def tolerance(weight):
    # fp8 tensor cores keep about 14 bits of a block's sum.
    rounded = {"auto": 0.008, "fp8": 0.001 * (weight.is_cuda and weight.format.element == "e4m3")}
    return ROUNDING[weight.dtype] + rounded.get(weight.format.activations, 0)


@every_variant
@pytest.mark.parametrize("shape", [(1, 1), (16, 32), (37, 301)], ids=str)
def test_packing_and_decoding_are_exact(kernel, variant, shape):
    options = dict(VARIANTS[variant])
    format = named_format(options.pop("format"), **options)
    components, format, *_ = quantize_rtn(torch.randn(shape), format)
    packed = KERNELS[kernel].pack(components, format, *shape)
    torch.testing.assert_close(KERNELS[kernel].unpack(packed), components, rtol=0, atol=0)
    indices = torch.randint(shape[0], (2, 5))
    for dtype in DTYPES:
        expected = decode(components, format, shape[1]).to(dtype)
        assert KERNELS[kernel].dequantize(packed, dtype).equal(expected)
        assert KERNELS[kernel].lookup(indices, packed, dtype).equal(expected[indices])


@pytest.mark.parametrize("name", FORMATS)
def test_every_code_decodes_exactly(kernel, name):
    components, format, *_ = quantize_rtn(torch.randn(16, 512), FORMATS[name])
    codes = torch.randint_like(components["qdata"], 256)
    components["qdata"] = codes - (codes % 128 == 127).byte() * (format.element == "e4m3")
    packed = KERNELS[kernel].pack(components, format, 16, 512)
    assert KERNELS[kernel].dequantize(packed, torch.float32).equal(decode(components, format, 512))


@every_variant
def test_the_packed_form_is_at_most_five_percent_larger(variant):
    weight = random_weight(192, 576, variant=variant)
    assert 1 <= weight.nbytes / stored_nbytes(weight.format, weight.shape) <= 1.05


@every_variant
@every_dtype
def test_products(kernel, variant, dtype):
    plain = random_weight(75, 333, variant=variant, dtype=dtype)
    bias = torch.randn(75, dtype=dtype) / 4
    for activations in ("auto", "float", "int8", "fp8"):
        format = replace(plain.format, activations=activations)
        weight = plain._from_stored(StoredWeight(plain._components(), format, plain.shape), dtype)
        for rows in TRITON_ROW_COUNTS if kernel == "triton" else ROW_COUNTS:
            input = torch.randn(rows, 333, dtype=dtype)
            output = F.linear(input, weight, bias)
            assert output.dtype == dtype
            assert_ran_on(kernel)
            assert_near(output, exact_product(input, weight, bias), tolerance(weight))


@pytest.mark.parametrize("name", KERNEL_NAMES)
@settings(max_examples=30)
@given(
    st.sampled_from(list(FORMATS)),
    st.sampled_from([*range(16, 257, 16), "row"]),
    st.tuples(st.integers(1, 40), st.integers(1, 150), st.integers(1, 1700)),
    st.sampled_from(["auto", "float"]),
)
def test_any_shape_and_group_size(name, format_name, group_size, sizes, activations):
    torch.manual_seed(0)
    rows, *shape = sizes
    format = named_format(format_name, group_size=group_size, activations=activations)
    components, format, *_ = quantize_rtn(torch.randn(shape), format)
    input, values = torch.randn(rows, shape[1]), decode(components, format, shape[1])
    output = KERNELS[name].linear(KERNELS[name].pack(components, format, *shape))(input, None)
    # Measured against the operands, because a single output may cancel to nearly nothing.
    bound = input.norm(dim=1)[:, None] * values.norm(dim=1)
    allowed = 0.01 if activations == "auto" else 2e-6
    assert ((output - input.double() @ values.double().T).abs() <= allowed * bound).all()


@pytest.mark.parametrize("variant", ["int4", "nf4"])
@pytest.mark.parametrize("shape", [(16, 4100), (2100, 48)], ids=str)
def test_more_rows_than_one_block(kernel, variant, shape):
    weight = random_weight(*shape, variant=variant)
    input = torch.randn(811, shape[1])
    errors = (F.linear(input, weight) - exact_product(input, weight)).norm(dim=1)
    assert errors.max() <= 0.02 * shape[0] ** 0.5


LAYOUTS = {
    "vector": lambda: torch.randn(70),
    "batched": lambda: torch.randn(2, 3, 4, 70),
    "transposed": lambda: torch.randn(70, 5).T,
    "every-other": lambda: torch.randn(10, 140)[::2, ::2],
    "offset": lambda: torch.randn(5, 90)[1:, 3:73],
    "repeated": lambda: torch.randn(1, 70).expand(6, 70),
    "permuted": lambda: torch.randn(3, 4, 70).transpose(0, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs_equal_contiguous_ones(kernel, layout):
    weight, input, bias = random_weight(40, 70), LAYOUTS[layout](), torch.randn(80)[::2]
    output = F.linear(input, weight, bias)
    assert_ran_on(kernel)
    torch.testing.assert_close(output, F.linear(input.contiguous(), weight, bias.contiguous()))
    assert_near(output, exact_product(input, weight, bias))


@pytest.mark.parametrize("shape", [(0, 70), (3, 0, 70)], ids=str)
def test_empty_batches(kernel, shape):
    weight = random_weight(40, 70)
    assert F.linear(torch.empty(shape), weight).shape == (*shape[:-1], 40)
    assert F.embedding(torch.empty(0, 2, dtype=torch.long), weight).shape == (0, 2, 70)


@every_variant
@pytest.mark.parametrize("magnitude", [1e-30, 1e-7, 1.0, 1e6, 1e30])
def test_zero_constant_tiny_and_huge_groups(kernel, variant, magnitude):
    values = torch.randn(16, 512)
    values[0], values[1], values[2], values[3, :256] = 0, 0.7, -1.5, 0
    values *= magnitude
    weight = tsquant.quantize(values, **VARIANTS[variant])
    decoded = weight.dequantize()
    assert not decoded[0].any()
    assert_near(decoded[1:3], values[1:3], 0.2)  # Halfway between the levels 4 and 6 of mxfp4.
    assert_near(decoded, values, 3 * 2.0 ** -min(weight.format.bits, 6))
    for rows in (1, 9):
        input = torch.randn(rows, 512)
        assert_near(F.linear(input, weight), exact_product(input, weight))


@every_variant
@pytest.mark.parametrize("activations", ["auto", "float"])
def test_large_float16_inputs_overflow_only_where_float_does(kernel, variant, activations):
    values = torch.randn(32, 256) / 100
    values[0] = 1
    weight = tsquant.quantize(values.half(), **VARIANTS[variant], activations=activations)
    for rows in (1, 9):
        input = (30000 + 30000 * torch.rand(rows, 256)).half()
        output, expected = F.linear(input, weight), exact_product(input, weight)
        assert output.isinf().equal(expected.half().isinf())
        assert output[:, 0].isinf().all()
        assert_near(output[:, 1:], expected[:, 1:])


@every_variant
@pytest.mark.parametrize("activations", ["auto", "float", "int8", "fp8"])
def test_nan_stays_in_its_own_row(kernel, variant, activations):
    weight = random_weight(20, 100, variant=variant, activations=activations)
    for rows in (3, 14):
        input = torch.randn(rows, 100)
        clean = F.linear(input, weight)
        input[1, 97], input[2, 5] = torch.nan, torch.inf
        output = F.linear(input, weight)
        assert output[1].isnan().all()
        assert not output[2].isfinite().any()
        assert output[0].equal(clean[0])
        assert output[3:].equal(clean[3:])


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("outlier", [1, 30, 1000])
def test_auto_adds_at_most_one_percent(kernel, name, outlier):
    """The huge channels meet zero weights, so that they cannot mask the error of the rest."""
    values, channels = torch.randn(64, 2048), torch.randperm(2048)[:4]
    values[:, channels] = 0
    weight = tsquant.quantize(values, name)
    for rows in (1, 16):
        input = torch.randn(rows, 2048)
        input[:, channels] = outlier
        assert relative_error(F.linear(input, weight), exact_product(input, weight)) <= 0.01


@pytest.mark.parametrize("variant", ["int4", "nf4", "nvfp4", "int8-zero-int"])
def test_grouped_products(kernel, variant):
    experts = random_weight(5, 40, 70, variant=variant)
    input, ends = torch.randn(24, 70), torch.tensor([3, 3, 4, 21, 21], dtype=torch.int32)
    output = KERNELS[kernel].grouped_linear(input, experts._packed, ends)
    assert_ran_on(kernel)
    chosen = torch.tensor([0] * 3 + [2] + [3] * 17)
    assert_near(output[:21], (values_of(experts)[chosen] @ input[:21, :, None])[..., 0])
    assert not output[21:].any()


@pytest.mark.parametrize("index", [-1, 40, 2**40])
@pytest.mark.skipif(DEVICE.type == "cuda", reason="torch's own check ends a GPU's context")
def test_a_lookup_out_of_range_is_refused(kernel, index):
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        F.embedding(torch.tensor([index]), random_weight(40, 70))


@every_variant
@pytest.mark.parametrize("magnitude", [1e-25, 100, 1e30])
def test_tiny_and_huge_inputs(kernel, variant, magnitude):
    weight = random_weight(20, 100, variant=variant)
    for rows in (1, 9):
        input = magnitude * torch.randn(rows, 100)
        assert_near(F.linear(input, weight), exact_product(input, weight))
