"""Each way to compute a product: that it is the one taken, and that it is right."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from checks import assert_near
from devices import DEVICE, needs_cuda
from samples import LAYOUTS, VARIANTS, random_weight, uneven_values

from tsquant import QuantizedTensor
from tsquant.algorithms import quantize_rtn
from tsquant.formats import FORMATS, StoredWeight, decode
from tsquant.kernels import KERNELS, REFERENCE
from tsquant.kernels.triton import take_last_path
from tsquant.kernels.triton.support import gpu_of

pytestmark = pytest.mark.usefixtures("on_triton")


def expected_product(input, weight, bias=None):
    stored = weight._packed._replace(parts=weight._components())
    return REFERENCE.linear(stored)(input.float(), None if bias is None else bias.float())


def permuted_weight(layout, *shape, **changes):
    format = replace(LAYOUTS[layout], permutation=True, **changes)
    components, format, *_ = quantize_rtn(uneven_values(*shape), format)
    components["permutation"] = torch.rand(components["permutation"].shape).argsort().int()
    return QuantizedTensor._from_stored(StoredWeight(components, format, shape), torch.float16)


@pytest.mark.parametrize(
    ("variant", "activations", "tokens", "columns", "path"),
    [
        ("int4", "auto", 1, 4500, "sliced 16-bit"),
        ("int4", "auto", 2, 200, "sliced 16-bit"),
        ("int4", "auto", 16, 1100, "sliced 16-bit"),
        ("int4", "int8", 5, 100, "sliced 16-bit"),
        ("nf4", "auto", 17, 1024, "split 16-bit"),
        ("int3", "auto", 32, 1024, "split 16-bit"),
        ("int4", "auto", 250, 100, "fused 16-bit"),
        ("int4", "auto", 257, 200, "decoded"),
        ("int4", "int8", 257, 200, "decoded"),
        ("nf4", "fp8", 257, 200, "decoded"),
        ("int4", "int8", 20, 100, "fused 8-bit"),
        ("int4-zero-int", "int8", 20, 300, "split 8-bit"),
        ("lut4-row", "int8", 1300, 200, "fused 8-bit"),
        ("int4-zero-float", "int8", 20, 100, "fused 16-bit"),
        ("fp8", "fp8", 40, 600, "split 8-bit"),
        ("fp8", "fp8", 300, 200, "fused 8-bit"),
    ],
)
def test_the_path_follows_the_batch_and_the_format(variant, activations, tokens, columns, path):
    if variant == "fp8" and not gpu_of(DEVICE).has_fp8_cores:
        pytest.skip("needs fp8 tensor cores")
    weight = random_weight(
        140, columns, variant=variant, dtype=torch.float16, activations=activations
    )
    input, bias = torch.randn(tokens, columns).half(), torch.randn(140).half()
    output = F.linear(input, weight, bias)
    assert take_last_path() == path
    errors = (output - expected_product(input, weight, bias)).norm(dim=1)
    assert errors.max() < 2e-3 * 140**0.5


# The largest error of a product in each type: that of a few roundings.
HALF_TYPES = {torch.float16: 8e-4, torch.bfloat16: 6e-3}
every_half_type = pytest.mark.parametrize("dtype", HALF_TYPES, ids=["half", "bfloat"])


@every_half_type
@pytest.mark.parametrize("name", FORMATS)
def test_every_code_reaches_its_column_in_pairs(name, dtype):
    """A product with the identity returns the weight, so no error can hide in a sum."""
    components, format, *_ = quantize_rtn(torch.randn(32, 64), FORMATS[name])
    codes = torch.randint_like(components["qdata"], 256)
    components["qdata"] = codes - (codes % 128 == 127).byte() * (format.element == "e4m3")
    weight = QuantizedTensor._from_stored(StoredWeight(components, format, (32, 64)), dtype)
    output, info = F.linear(torch.eye(64, dtype=dtype), weight).T.float(), torch.finfo(dtype)
    assert take_last_path() == "fused 16-bit"
    expected = decode(components, format, 64)
    torch.testing.assert_close(output, expected, rtol=1.5 * info.eps, atol=info.tiny)


@every_half_type
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_in_pairs(layout, dtype):
    weight = QuantizedTensor._from_float(uneven_values(40, 300).to(dtype), LAYOUTS[layout])
    for tokens, path in ((3, "sliced"), (40, "16-bit")):
        input = torch.randn(tokens, 300, dtype=dtype)
        assert_near(F.linear(input, weight), expected_product(input, weight), HALF_TYPES[dtype])
        assert path in take_last_path()


@pytest.mark.parametrize("format", [FORMATS["mxfp8"], LAYOUTS["int8-zero-int"]], ids=str)
@pytest.mark.parametrize("magnitude", [1e-4, 1e3])
def test_scales_beyond_the_range_of_half(format, magnitude):
    weight = QuantizedTensor._from_float((torch.randn(32, 64) * magnitude).half(), format)
    input = (torch.randn(2, 64) / magnitude**0.5 / 8).half()
    assert_near(F.linear(input, weight), expected_product(input, weight), 1e-3)


@pytest.mark.parametrize("has_bias", [False, True])
def test_int8_rows_take_torchs_product(has_bias):
    options = {"variant": "int8", "group_size": "row", "activations": "int8"}
    weight = random_weight(48, 96, dtype=torch.float16, **options)
    input, bias = torch.randn(2, 33, 96).half(), torch.randn(48).half() if has_bias else None
    for _ in range(2):
        assert_near(F.linear(input, weight, bias), expected_product(input, weight, bias), 5e-4)
        assert take_last_path() == "int_mm"


@needs_cuda
@pytest.mark.parametrize("has_bias", [False, True])
def test_fp8_rows_take_torchs_product(has_bias):
    if not gpu_of(DEVICE).has_fp8_cores:
        pytest.skip("needs fp8 tensor cores")
    weight = random_weight(48, 2048, variant="fp8", dtype=torch.bfloat16, activations="fp8")
    input, bias = torch.randn(2, 150, 2048).bfloat16(), torch.randn(48).bfloat16()
    output = F.linear(input, weight, bias := bias if has_bias else None)
    assert take_last_path() == "scaled_mm"
    assert_near(output, expected_product(input, weight, bias), 3e-3)


@pytest.mark.parametrize("activations", ["auto", "int8"])
@pytest.mark.parametrize(("tokens", "path"), [(5, "sliced 16-bit"), (300, "decoded")])
def test_a_rotated_input_does_not_overflow_float16(activations, tokens, path):
    format = replace(LAYOUTS["int4-paired-rotated"], activations=activations)
    weight = QuantizedTensor._from_float(uneven_values(40, 100).half() / 64, format)
    input = (torch.rand(tokens, 100) * (60_000 if activations == "auto" else 1)).half()
    output = F.linear(input, weight)
    assert take_last_path() == path
    assert_near(output, expected_product(input, weight), 5e-3)


@pytest.mark.parametrize("activations", ["auto", "int8", "fp8"])
def test_cublas_gets_the_columns_in_order(activations):
    weight = permuted_weight("lut3-compact", 40, 100, activations=activations)
    input = torch.randn(300, 100).half()
    output = F.linear(input, weight)
    assert take_last_path() == "decoded"
    assert_near(output, expected_product(input, weight), 2e-3)


@pytest.mark.parametrize("activations", ["auto", "int8"])
@pytest.mark.parametrize("counts", [(0, 1, 0, 2), (70, 0, 1, 33), (0, 0, 0, 0)], ids=str)
def test_experts_take_their_own_tokens(activations, counts):
    experts = permuted_weight("int2-columns", 4, 70, 100, activations=activations)
    input, ends = torch.randn(sum(counts) + 1, 100).half(), torch.tensor(counts).cumsum(0).int()
    output = KERNELS["triton"].grouped_linear(input, experts._packed, ends)
    assert take_last_path().startswith("sliced") == (len(input) <= 4)
    stored = experts._packed._replace(parts=experts._components())
    expected = REFERENCE.grouped_linear(input.float(), stored, ends)
    torch.testing.assert_close(output.float(), expected, rtol=5e-3, atol=2e-2)
    assert not output[-1].any()


@pytest.mark.parametrize("variant", [*VARIANTS, "permuted"])
def test_the_input_gradient(variant):
    if variant == "permuted":
        weight = permuted_weight("int5-zero-float", 70, 100)
    else:
        weight = random_weight(70, 100, variant=variant, dtype=torch.float16)
    values = decode(weight._components(), weight.format, 100)
    for tokens, path in ((3, "fused gradient"), (130, "decoded")):
        gradient = torch.randn(tokens, 70).half()
        result = KERNELS["triton"].input_gradient(gradient, weight._packed)
        assert take_last_path() == path
        assert_near(result, gradient.float() @ values, 1e-3)


def test_an_unaligned_input_after_an_aligned_one():
    weight, memory = random_weight(40, 64, dtype=torch.float16), torch.randn(321).half()
    for input in (memory[:320].view(5, 64), memory[1:].view(5, 64)):
        assert_near(F.linear(input, weight), expected_product(input, weight), 2e-3)


def test_sums_are_kept_in_float32():
    """In float16, a sum of ones would stop at 2048."""
    components, format, *_ = quantize_rtn(torch.ones(16, 8192), LAYOUTS["fp8-columns"])
    weight = QuantizedTensor._from_stored(
        StoredWeight(components, format, (16, 8192)), torch.float16
    )
    for tokens in (1, 2):
        assert_near(
            F.linear(torch.ones(tokens, 8192).half(), weight), torch.full((tokens, 16), 8192), 1e-3
        )


@pytest.mark.parametrize(
    ("input", "bias", "cause"),
    [((2, 63), None, "last size is not 64"), ((2, 64), (39,), "one value for each output")],
)
def test_the_op_checks_its_operands(input, bias, cause):
    linear = KERNELS["triton"].linear(random_weight(40, 64)._packed)
    with pytest.raises(RuntimeError, match=cause):
        linear(torch.randn(input), bias and torch.randn(bias))
