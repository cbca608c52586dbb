"""A trainable weight computes with the values that will be stored, and trains a float master."""

import copy
import io
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from samples import LAYOUTS, VARIANTS, mlp, uneven_values
from torch import nn

import tsquant
from tsquant import QuantizedTensor
from tsquant.errors import TsQuantWarning
from tsquant.formats import FORMATS
from tsquant.tensor import TrainableWeight


def trainable_mlp(format="int4", **options):
    model = mlp()
    tsquant.quantize_(model, format, trainable=True, **options)
    return model


def frozen_copy(model):
    model = copy.deepcopy(model)
    tsquant.quantize_(model)
    assert not any(isinstance(each, TrainableWeight) for each in model.parameters())
    return model


def step(model, optimizer, inputs):
    optimizer.zero_grad()
    model(inputs).float().square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_format_starts_as_it_would_be_stored_and_trains(variant):
    model, inputs = mlp(), torch.randn(5, 64)
    plain, original = copy.deepcopy(model), model[0].weight.detach().clone()
    expected = tsquant.quantize_(plain, **VARIANTS[variant])
    report = tsquant.quantize_(model, **VARIANTS[variant], trainable=True)
    assert report.nbytes == expected.nbytes
    assert type(model[0]) is nn.Linear
    assert "forward" not in vars(model[0])
    assert model[0].weight._master.equal(original)
    assert model(inputs).equal(plain(inputs))
    step(model, torch.optim.Adam(model.parameters(), 0.03), inputs)
    assert not model[0].weight.dequantize().equal(plain[0].weight.dequantize())
    assert model(inputs).equal(frozen_copy(model)(inputs))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("layout", [*LAYOUTS, "permuted"])
def test_rounding_to_the_starting_scales_restores_every_layout(layout, transposed):
    format = LAYOUTS.get(layout, replace(FORMATS["int4"], permutation=True, column_scale=True))
    values = uneven_values(2, 24, 300)
    stored = QuantizedTensor._from_float(values.mT if transposed else values, format, transposed)
    stored = stored._stored()
    if format.permutation:
        stored.components["permutation"] = stored.components["permutation"].roll(7, -1)
    weight = QuantizedTensor._from_stored(stored, torch.float32)
    assert TrainableWeight._from_quantized(weight).dequantize().equal(weight.dequantize())


@pytest.mark.parametrize("layout", [*LAYOUTS, "int3", "nf4", "fp8"])
def test_scales_follow_the_master_so_that_it_can_outgrow_them(layout):
    frozen = QuantizedTensor._from_float(uneven_values(24, 300), (LAYOUTS | FORMATS)[layout])
    weight = TrainableWeight._from_quantized(frozen)
    weight[:5].mul_(4)
    expected = torch.cat([frozen.dequantize()[:5] * 4, frozen.dequantize()[5:]])
    assert weight.dequantize().equal(expected)
    weight.copy_(frozen)
    assert weight.dequantize().equal(frozen.dequantize())


@pytest.mark.parametrize("change", ["pruning", "other values"])
def test_scales_do_not_clip_what_is_written_to_the_master(change):
    values = torch.randn(64, 256)
    weight = TrainableWeight._from_quantized(tsquant.quantize(values, "int8"), values)
    values = values * (torch.rand(64, 256) < 0.5) if change == "pruning" else torch.randn(64, 256)
    weight.copy_(values)
    assert (weight.dequantize() - values).norm() < 0.012 * values.norm()


def test_a_step_too_small_for_any_code_still_reaches_the_output():
    weight = TrainableWeight._from_quantized(tsquant.quantize(torch.randn(16, 64), "int3"))
    before = weight._frozen()
    weight.mul_(1.01)
    assert weight._frozen()._components()["qdata"].equal(before._components()["qdata"])
    torch.testing.assert_close(weight.dequantize(), before.dequantize() * 1.01, rtol=1e-3, atol=0)


OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.5, "momentum": 0.9, "weight_decay": 0.1}),
    "adam": (torch.optim.Adam, {"lr": 0.004, "weight_decay": 0.01}),
    "adamw": (torch.optim.AdamW, {"lr": 0.004, "weight_decay": 1.0}),
}


@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_move_the_master_as_a_straight_through_estimator_does(name, kind):
    model, inputs = trainable_mlp(activations="float")[0], torch.randn(9, 64)
    master = model.weight._master.clone().requires_grad_()
    bias = model.bias.detach().clone().requires_grad_()

    def sizes():
        groups = master.detach().view(96, 2, 32)
        return torch.stack([groups.double().norm(dim=-1).float(), groups.abs().amax(-1)])

    first_scale, first_sizes = model.weight._scale.clone(), sizes()

    def by_hand(inputs):
        by_norm, by_peak = sizes() / first_sizes
        scale = first_scale * torch.maximum(by_norm, by_peak * 7 / 8)
        scale = scale.half().float().repeat_interleave(32, 1)
        rounded = (master / scale).round().clamp(-8, 7) * scale
        return F.linear(inputs, master + (rounded - master).detach(), bias)

    make, settings = OPTIMIZERS[name]
    ours, theirs = (make(each, **settings, **kind) for each in (model.parameters(), [master, bias]))
    for _ in range(4):
        step(model, ours, inputs)
        step(by_hand, theirs, inputs)
    torch.testing.assert_close(model.weight._master, master.detach(), atol=1e-5, rtol=0)
    assert {type(each) for each in ours.state[model.weight].values()} == {torch.Tensor}


def test_the_inputs_gradient_comes_from_the_rounded_weight():
    layer, inputs = trainable_mlp("int2")[0], torch.randn(3, 64, requires_grad=True)
    layer(inputs).sum().backward()
    torch.testing.assert_close(inputs.grad, layer.weight.dequantize().sum(0).expand(3, -1))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_weight_is_rounded_once_for_each_change(autocast):
    model, inputs = trainable_mlp(), torch.randn(3, 64, requires_grad=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    spy = mock.patch.object(
        TrainableWeight, "_round", autospec=True, side_effect=TrainableWeight._round
    )
    with spy as rounding:
        for _ in range(3):
            for _ in range(2):
                with torch.autocast("cpu", enabled=autocast):
                    loss = model(inputs).sum()
                loss.backward()
            optimizer.step()
    assert rounding.call_count == 2 * 3


@pytest.mark.parametrize("activations", ["auto", "int8", "fp8"])
def test_autocast_and_inference_mode_give_the_stored_models_outputs(activations):
    model, inputs = trainable_mlp("int8", activations=activations), torch.randn(2, 3, 64)
    stored = frozen_copy(model)
    with torch.inference_mode():
        assert model(inputs).equal(stored(inputs))
    with torch.autocast("cpu"):
        output = model(inputs)
        assert output.equal(stored(inputs))
    output.sum().backward()
    assert model[0].weight.grad.dtype == torch.float32


def test_ops_without_a_kernel_read_the_rounded_values():
    weight = trainable_mlp()[0].weight
    rounded = weight.dequantize()
    assert not rounded.equal(weight._master)
    assert (weight * 2).equal(rounded * 2)
    assert (weight[3:9, 5] + 0).equal(rounded[3:9, 5])
    assert weight.t().contiguous().equal(rounded.t())
    assert weight.tolist() == rounded.tolist()


def test_writes_through_views_reach_the_master():
    layer = trainable_mlp()[0]
    before = layer.weight.dequantize()
    layer.weight.data[3].zero_()
    assert not layer.weight.dequantize()[3].any()
    assert layer.weight.dequantize()[4:].equal(before[4:])
    layer.weight.data = before
    assert layer.weight._master.equal(before)
    layer(torch.ones(64)).sum().backward()
    with pytest.warns(TsQuantWarning, match="Update it in place"):
        layer.weight.data = layer.weight.data - 1e-4 * layer.weight.grad
    with pytest.raises(TypeError, match="cannot be a quantized weight"):
        nn.Linear(64, 96).weight.data = layer.weight.data


def test_a_cast_keeps_the_parameter_and_its_master_while_a_graph_holds_it():
    model, inputs = trainable_mlp(), torch.randn(3, 64)
    weight, master, output = model[0].weight, model[0].weight._master.clone(), model(inputs)
    stored = frozen_copy(model).bfloat16()
    model.to("cpu").bfloat16()
    assert output.grad_fn is not None
    assert model[0].weight is weight
    assert type(weight) is TrainableWeight
    assert weight._master.equal(master)
    assert model(inputs.bfloat16()).equal(stored(inputs.bfloat16()))
    del output
    step(model, torch.optim.AdamW(model.parameters()), inputs.bfloat16())
    assert not weight._master.equal(master)
    with pytest.raises(RuntimeError, match="fused=False"):
        step(model, torch.optim.AdamW(model.parameters(), fused=True), inputs.bfloat16())
    with pytest.raises(RuntimeError, match="would make a trainable quantized weight float"):
        model.to_empty(device="cpu")


def test_a_state_dict_carries_masters_and_scales():
    model, other, frozen, file = trainable_mlp(), trainable_mlp(), mlp(), io.BytesIO()
    tsquant.quantize_(frozen, "int4")
    inputs = torch.randn(3, 64)
    other(inputs)
    torch.save(model.state_dict(), file)
    file.seek(0)
    state = torch.load(file)
    other.load_state_dict(state)
    frozen.load_state_dict(state)
    assert other[0].weight._master.equal(model[0].weight._master)
    assert other(inputs).equal(model(inputs))
    assert frozen(inputs).equal(model(inputs))


@pytest.mark.parametrize(
    ("backend", "format"),
    [("aot_eager", "int4"), pytest.param("inductor", "nf4", marks=pytest.mark.slow)],
)
def test_a_compiled_model_follows_its_masters(backend, format):
    torch.compiler.reset()
    model, inputs = trainable_mlp(format, activations="float"), torch.randn(5, 64)
    eager = copy.deepcopy(model)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for each in (compiled, eager):
        optimizer = torch.optim.SGD(each.parameters(), 1.0)
        with torch.compiler.set_stance("default"):
            step(each, optimizer, inputs)
        with torch.compiler.set_stance("fail_on_recompile"):
            step(each, optimizer, inputs)
    torch.testing.assert_close(model[0].weight._master, eager[0].weight._master)
    torch.testing.assert_close(compiled(inputs), frozen_copy(model)(inputs))


@pytest.mark.slow
def test_compiling_with_autocast_and_a_graph_break_rounds_the_wide_master():
    torch.compiler.reset()
    model, inputs = trainable_mlp(), torch.randn(5, 64)
    model[1].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    results = []
    for each in (torch.compile(model, backend="aot_eager"), model):
        model.zero_grad()
        with torch.autocast("cpu"):
            output = each(inputs)
        output.sum().backward()
        results.append((output, model[0].weight.grad))
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_a_compiled_optimizer_is_noticed():
    torch.compiler.reset()
    model, inputs = trainable_mlp(), torch.randn(5, 64)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    update = torch.compile(lambda: optimizer.step())
    for _ in range(2):
        before = model(inputs)
        before.square().mean().backward()
        update()
        assert not model(inputs).equal(before)
        assert model(inputs).equal(frozen_copy(model)(inputs))
