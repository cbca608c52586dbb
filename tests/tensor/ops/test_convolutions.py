"""A quantized convolution gives what its dequantized twin does, on the fused kernel."""

import copy
import io
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from checks import assert_near, assert_ran_on, assert_same_weight, float_twin, runs_natively
from samples import LAYOUTS, VARIANTS
from torch import nn

import tsquant
from tsquant import QuantizedTensor, TsQuantWarning
from tsquant.formats.stored import filters_as_rows
from tsquant.kernels import FORCING_VARIABLE, REFERENCE, cpu

CLASSES = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
KERNELS = [kernel.name for kernel in (*cpu.KERNELS, REFERENCE)]


def quantized(layer, choice="int8", **options):
    """An override makes even a narrow layer quantized."""
    tsquant.quantize_(layer, convolutions=choice, overrides={"weight": {}}, **options)
    return layer


def random_case(seed):
    draw = random.Random(seed)
    rank, groups = draw.randint(1, 3), draw.choice([1, 1, 2, 3])

    def each(*choices):
        return tuple(draw.choices(choices, k=rank))

    stride, padding = each(1, 1, 2, 3), each(0, 1, 2)
    if draw.random() < 0.2:
        stride, padding = 1, draw.choice(["same", "valid"])
    layer = CLASSES[rank](
        groups * draw.choice([1, 5, 16, 40]),
        groups * draw.choice([16, 24, 37, 64]),
        each(1, 2, 3),
        stride,
        padding,
        each(1, 1, 2),
        groups,
        bias=draw.random() < 0.7,
        padding_mode=draw.choice(["zeros", "zeros", "reflect", "replicate", "circular"]),
    )
    sides = each(*((5, 6, 9) if rank == 3 else (5, 8, 23)))
    input = torch.randn(draw.randint(1, 3), layer.in_channels, *sides)
    if draw.random() < 0.4:
        input = input.movedim(1, -1).contiguous().movedim(-1, 1)
    return layer, input[0] if draw.random() < 0.15 else input


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("activations", ["float", "auto"])
@torch.no_grad()
def test_any_settings_give_the_twins_values_and_memory_format(monkeypatch, kernel, activations):
    monkeypatch.setenv(FORCING_VARIABLE, kernel)
    for seed in range(60):
        layer, input = random_case(seed)
        quantized(layer, "int4" if seed % 2 else "int8", activations=activations)
        actual = layer(input)
        assert_ran_on(kernel)
        expected = float_twin(layer)(input)
        assert_near(actual, expected, 1e-5 if activations == "float" else 0.01)
        assert actual.is_contiguous() or not expected.is_contiguous()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_format_and_dtype(variant, dtype):
    layer = nn.Conv2d(48, 40, 3, padding=1, dtype=dtype)
    options = dict(VARIANTS[variant])
    quantized(layer, options.pop("format"), **options)
    input = torch.randn(2, 48, 5, 7, dtype=dtype)
    assert (type(layer), layer.weight.shape) == (nn.Conv2d, (40, 48, 3, 3))
    with runs_natively():
        assert_near(layer(input), float_twin(layer).float()(input.float()), 0.05)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_a_budget(layout):
    filters, input = torch.randn(48, 24, 3, 2), torch.randn(1, 48, 9, 9)
    matrix = QuantizedTensor._from_float(filters_as_rows(filters), LAYOUTS[layout])
    weight = matrix._as_filters(filters.shape)
    with runs_natively():
        actual = F.conv2d(input, weight, groups=2)
    assert_near(actual, F.conv2d(input, weight.dequantize(), groups=2), 0.01)
    assert_near(weight.dequantize(), filters, 0.5)


@pytest.mark.parametrize("activations", ["int8", "fp8"])
def test_all_kernels_round_each_patch_alike(monkeypatch, activations):
    layer, input, results = nn.Conv2d(32, 64, 3, 2, 1, groups=2), torch.randn(2, 32, 7, 7), []
    quantized(layer, activations=activations)
    for kernel in KERNELS:
        monkeypatch.setenv(FORCING_VARIABLE, kernel)
        results.append(copy.deepcopy(layer)(input))
        assert_ran_on(kernel)
    assert not torch.allclose(results[0], float_twin(layer)(input), atol=1e-3)
    for result in results[1:]:
        assert_near(result, results[0], 5e-4)


def test_many_pixels_few_pixels_and_none():
    layer = quantized(nn.Conv2d(32, 48, 3))
    for shape in [(3, 32, 70, 51), (1, 32, 3, 3), (2, 32, 3, 4)]:
        assert_near(layer(input := torch.randn(shape)), float_twin(layer)(input), 0.01)
    assert layer(torch.randn(0, 32, 5, 5)).shape == (0, 48, 3, 3)


def test_a_nan_reaches_only_the_pixels_whose_patch_has_it():
    layer, input = quantized(nn.Conv1d(32, 32, 3)), torch.randn(1, 32, 20)
    input[0, 4, 9] = torch.nan
    assert layer(input).isnan().equal(float_twin(layer)(input).isnan())


@pytest.mark.parametrize(
    ("input", "message"),
    [
        (torch.ones(1, 31, 5, 5), r"cannot be convolved with an input of shape \(1, 31, 5, 5\)"),
        (torch.ones(1, 32, 2, 5), "larger than its padded input"),
        (torch.ones(1, 32, 5, 5).half(), "the input has dtype torch.float16"),
    ],
)
def test_a_bad_input_is_named(input, message):
    with pytest.raises(RuntimeError, match=message):
        quantized(nn.Conv2d(32, 32, 3, bias=False))(input)


@pytest.mark.parametrize("rank", CLASSES)
def test_gradients_reach_the_input_and_the_bias(rank):
    layer = quantized(CLASSES[rank](32, 64, 3, 2, 1, groups=2), activations="float")
    input, results = torch.randn(2, 32, *[5] * rank, requires_grad=True), []
    for each in (layer, float_twin(layer)):
        results.append(torch.autograd.grad(each(input).square().sum(), [input, each.bias]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_autocast_and_inference_mode_reach_the_kernel():
    layer, input = quantized(nn.Conv2d(32, 32, 3)), torch.randn(1, 32, 6, 6)
    expected = float_twin(layer)(input)
    with torch.autocast("cpu"), runs_natively():
        output = layer(input)
    assert output.dtype == torch.bfloat16
    assert_near(output, expected)
    with torch.inference_mode(), runs_natively():
        assert_near(layer(input), expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiling_with_any_size_and_a_backward_pass(backend):
    torch.compiler.reset()
    model = nn.Sequential(nn.Conv2d(32, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 64, 1))
    tsquant.quantize_(model, convolutions="int4", activations="float")
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for shape in [(2, 32, 9, 11), (3, 32, 14, 7)]:
        input = torch.randn(shape, requires_grad=True)
        with runs_natively():
            outputs = [compiled(input)]
        outputs.append(model(input))
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), input) for x in outputs))


@pytest.mark.parametrize("rank", CLASSES)
def test_copies_and_pickles_keep_the_weight(rank):
    layer, file = quantized(CLASSES[rank](32, 32, 3), "int4"), io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    empty = copy.deepcopy(layer).to("meta").to_empty(device="cpu")
    empty.load_state_dict(torch.load(file))
    for other in (empty, copy.deepcopy(layer), copy.deepcopy(layer).half()):
        assert_same_weight(other.weight, layer.weight)


@pytest.mark.parametrize("shape", [(1, 32, 5, 6), (2, 32, 5, 6), (2, 32, 6, 1), (2, 32, 1, 1)])
def test_every_order_of_the_inputs_axes_gives_torchs_memory_format(shape):
    layer = quantized(nn.Conv2d(32, 32, 3, padding=1))
    twin, inputs = float_twin(layer), [torch.randn(shape[0], 32, 1, 1).expand(shape)]
    for order in itertools.permutations(range(4)):
        stored = torch.randn([shape[axis] for axis in order])
        inputs.append(stored.movedim((0, 1, 2, 3), order))
    inputs.append(torch.randn(1, 30, 32).transpose(1, 2).reshape(1, 32, 5, 6))
    for input in inputs:
        assert layer(input).is_contiguous() == twin(input).is_contiguous(), input.stride()


def test_a_weight_with_its_channels_last_gives_such_an_output():
    layer, input = quantized(nn.Conv2d(32, 32, 3)), torch.randn(2, 32, 6, 6)
    expected = layer(input)
    output = layer.to(memory_format=torch.channels_last)(input)
    assert output.is_contiguous(memory_format=torch.channels_last)
    assert output.equal(expected)


@pytest.mark.parametrize(
    "op",
    [
        lambda w: w.transpose(1, 2),
        lambda w: w.flatten(1),
        lambda w: w[3:9],
        lambda w: w[2],
        lambda w: w[None].expand(2, -1, -1, -1),
        lambda w: torch.bmm(w, torch.ones(32, 3, 2)),
        lambda w: torch.bmm(torch.ones(32, 2, 32), w),
        lambda w: F.conv_transpose1d(torch.ones(1, 32, 4), w),
    ],
)
def test_filters_are_never_taken_for_a_stack_of_matrices(op):
    weight = quantized(nn.Conv1d(32, 32, 3)).weight
    with pytest.warns(TsQuantWarning, match="has no fused kernel"):
        assert (op(weight) + 0).equal(op(weight.dequantize()))


@torch.no_grad()
def test_a_write_is_rounded_and_can_be_taken_away():
    layer = quantized(nn.Conv2d(32, 32, 3))
    before, delta = layer.weight.clone(), torch.randn(32, 32, 3, 3) / 50
    with pytest.warns(TsQuantWarning, match="rounds a quantized weight again"):
        layer.weight.add_(delta)
    assert_near(layer.weight.dequantize(), before.dequantize() + delta, 0.01)
    layer.weight.data = layer.weight.dequantize() - delta
    assert_same_weight(layer.weight, before)
