"""Moving, copying and pickling."""

import copy
import io
import os
import pickle
import weakref

import pytest
import torch
from checks import assert_near, assert_same_weight, float_twin, run_python, runs_natively
from safetensors.torch import load_file, save_file
from samples import VARIANTS, mlp, random_weight
from torch import nn

import tsquant


def quantized_mlp(format="int4"):
    model = mlp()
    tsquant.quantize_(model, format)
    return model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_change_of_dtype_keeps_the_codes(dtype):
    model, input = quantized_mlp(), torch.randn(3, 64)
    before, expected = model[0].weight.clone(), model(input)
    model.to(dtype)
    assert isinstance(model[0].weight, nn.Parameter)
    assert model[0].weight.dtype == dtype
    assert_same_weight(model[0].weight, before)
    with runs_natively():
        assert_near(model(input.to(dtype)), expected)


def test_float64_goes_to_the_reference_kernel_and_back():
    weight = random_weight(40, 70)
    with pytest.warns(tsquant.TsQuantWarning, match="reference kernel"):
        back = weight.double().float()
    assert back.kernel == weight.kernel
    assert_same_weight(back, weight)


def test_the_meta_device():
    model = quantized_mlp().to("meta")
    assert model[0].weight.is_meta
    assert model[0].weight.format.name == "int4"
    assert model(torch.empty(3, 64, device="meta")).shape == (3, 48)


@pytest.mark.parametrize("assign", [False, True])
def test_a_meta_model_takes_a_state_dict(assign):
    source, model, input = quantized_mlp(), quantized_mlp().to("meta"), torch.randn(3, 64)
    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict(source.state_dict(), assign=assign)
    with runs_natively():
        assert model(input).equal(source(input))


def test_a_deep_copy_shares_nothing_and_keeps_ties():
    model = nn.Sequential(nn.Embedding(40, 64), nn.Linear(64, 40, bias=False))
    model[1].weight = model[0].weight
    tsquant.quantize_(model)
    twin = copy.deepcopy(model)
    assert twin[0].weight is twin[1].weight
    assert twin[0].weight.data_ptr() != model[0].weight.data_ptr()
    assert_same_weight(twin[0].weight, model[0].weight)
    assert repr(twin) == repr(model)
    assert_same_weight(copy.copy(model[0].weight), model[0].weight)


def test_a_pickled_model():
    model, input = quantized_mlp(), torch.randn(3, 64)
    twin = pickle.loads(pickle.dumps(model))
    assert isinstance(twin[0].weight, nn.Parameter)
    assert repr(twin) == repr(model)
    assert twin(input).equal(model(input))


@pytest.mark.parametrize("variant", VARIANTS)
def test_torch_load_with_weights_only_under_another_kernel(kernel, monkeypatch, variant):
    weights = [random_weight(20, 70, variant=variant), random_weight(2, 20, 70, variant=variant).mT]
    torch.save(weights, file := io.BytesIO())
    monkeypatch.setenv("TSQUANT_KERNEL", "portable" if kernel == "reference" else "reference")
    file.seek(0)
    for loaded, weight in zip(torch.load(file, weights_only=True), weights, strict=True):
        assert loaded.kernel != kernel
        assert_same_weight(loaded, weight)


def test_torch_load_in_another_process(tmp_path):
    weight = random_weight(20, 70)
    torch.save({"weight": weight, "values": weight.dequantize()}, tmp_path / "state.pt")
    script = """
import torch, tsquant
for device in "meta", "cpu":
    state = torch.load("state.pt", weights_only=True, mmap=True, map_location=device)
    print(state["weight"].kernel)
print(state["weight"].equal(state["values"]))
"""
    environment = os.environ | {"TSQUANT_KERNEL": "portable"}
    output = run_python("-c", script, cwd=tmp_path, env=environment).stdout
    assert output.split() == ["reference", "cpu-portable", "True"]


@pytest.mark.parametrize("assign", [False, True])
def test_a_quantized_state_dict_into_a_quantized_model(assign):
    source, model = quantized_mlp(), quantized_mlp()
    model.load_state_dict(source.state_dict(), assign=assign)
    assert_same_weight(model[0].weight, source[0].weight)


@pytest.mark.parametrize("assign", [False, True])
def test_a_quantized_state_dict_into_a_float_model(assign):
    source, model, input = quantized_mlp(), mlp(), torch.randn(3, 64)
    model.load_state_dict(source.state_dict(), assign=assign)
    assert isinstance(model[0].weight, tsquant.QuantizedTensor) == assign
    assert_near(model(input), float_twin(source)(input))


def test_a_float_state_dict_is_rounded_unless_it_is_assigned():
    source, model = mlp(), quantized_mlp()
    with pytest.warns(tsquant.TsQuantWarning, match="rounds"):
        model.load_state_dict(source.state_dict())
    assert_same_weight(model[0].weight, tsquant.quantize(source[0].weight, "int4"))
    model.load_state_dict(source.state_dict(), assign=True)
    assert type(model[0].weight) is nn.Parameter
    assert "int4" not in repr(model)


def test_a_state_dict_of_another_format_is_rounded_with_a_warning():
    source, model = quantized_mlp("int4"), quantized_mlp("int8")
    with pytest.warns(tsquant.TsQuantWarning, match="rounds"):
        model.load_state_dict(source.state_dict())
    assert model[0].weight.format.name == "int8"
    assert_near(model[0].weight.dequantize(), source[0].weight.dequantize())


_SPAWNING = """
import torch, torch.multiprocessing as mp, tsquant
from tsquant.kernels.cpu import take_last_product

def child(rank, model, input, expected, row):
    assert model(input).equal(expected) and take_last_product()
    assert isinstance(model[0].weight, torch.nn.Parameter) and model[0].weight is model[1].weight
    assert row.equal(model[0].weight.dequantize()[3])
    model[0].weight.copy_(tsquant.quantize(torch.eye(64), "lut4"))

if __name__ == "__main__":
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
    model[1].weight = model[0].weight
    tsquant.quantize_(model, "lut4")
    model[:2].share_memory()
    assert model[0].weight.is_shared() and not model[2].weight.is_shared()
    input = torch.randn(2, 64)
    mp.spawn(child, (model, input, model(input).detach(), model[0].weight[3]))
    print(model[0].weight.equal(tsquant.quantize(torch.eye(64), "lut4")))
"""


def test_a_spawned_process_shares_the_weights(tmp_path):
    (tmp_path / "spawning.py").write_text(_SPAWNING)
    assert run_python(tmp_path / "spawning.py").stdout.strip() == "True"


def compiled(model):
    function = torch.compile(model, backend="aot_eager")
    function(torch.randn(3, 64))
    return function


HOLDERS = {
    "weak reference": lambda model: weakref.ref(model[2].weight),
    "view": lambda model: model[2].weight[:16].T,
    "autograd": lambda model: model(torch.randn(3, 64)),
    "compiler": compiled,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_model_converts_while_something_holds_a_weight(holder):
    model, input = quantized_mlp(), torch.randn(3, 64)
    weight, expected, held = model[2].weight, model(input).detach(), HOLDERS[holder](model)
    for target in ("cpu", torch.bfloat16, torch.float16):
        model.to(target)
        assert model[2].weight is weight
        assert type(weight) is tsquant.QuantizedTensor
        with runs_natively():
            run = held if holder == "compiler" else model
            assert_near(run(input.to(model[0].bias.dtype)), expected)
    assert weight.dtype == torch.float16
    assert all(parameter.is_meta for parameter in model.to("meta").parameters())
    assert type(model[2].weight) is tsquant.QuantizedTensor


@pytest.mark.filterwarnings("ignore:.*has no fused kernel")
@pytest.mark.parametrize("swap", [False, True])
def test_a_live_graph_outlasts_a_conversion_and_breaks_no_tie(monkeypatch, swap):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", swap)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    tsquant.quantize_(model)
    input, values = torch.randn(3, 64, requires_grad=True), model[0].weight.dequantize()
    output = model[0](input) + input @ model[1].weight
    model.bfloat16().to("meta")
    assert model[0].weight is model[1].weight
    output.sum().backward()
    assert_near(input.grad, torch.ones(3, 64) @ (values + values.T))


@pytest.mark.parametrize("flag", [None, "swap", "overwrite"])
def test_to_empty_keeps_the_format(monkeypatch, flag):
    if flag:
        monkeypatch.setattr(torch.__future__, f"_{flag}_module_params_on_conversion", True)
    source, model = quantized_mlp(), quantized_mlp().bfloat16().float().to_empty(device="cpu")
    assert not model[0].weight.dequantize().any()
    model[0].weight.copy_(source[0].weight)
    assert_same_weight(model[0].weight, source[0].weight)


@pytest.mark.parametrize(
    "caller", ["user", "torch.distributed.tensor.x", "torch.nn.modules.module"]
)
@pytest.mark.parametrize(
    "call",
    [
        "torch.empty_like(w)",
        "torch.empty_like(w, device=w.device)",
        "torch.zeros_like(w, device='cpu')",
        "w.new_empty(w.size(), device='cpu')",
        "w.new_zeros(torch.chunk(w, 2)[0].size())",
    ],
)
def test_a_buffer_made_from_a_weight_is_float_for_every_caller(caller, call):
    buffer = eval(call, {"__name__": caller, "torch": torch, "w": quantized_mlp()[0].weight})
    assert type(buffer) is torch.Tensor
    assert buffer.copy_(values := torch.randn(buffer.shape)).equal(values)


@pytest.mark.parametrize("part", [lambda w: w, lambda w: w.T, lambda w: w[3]])
@pytest.mark.parametrize("inference", [False, True])
def test_a_float_parameter_refuses_quantized_data_and_stays_whole(part, inference):
    model, input = mlp(), torch.randn(3, 64)
    expected = model(input)
    with torch.inference_mode(inference), pytest.raises(TypeError, match=r"nn\.Parameter\("):
        model[0].weight.data = part(random_weight(96, 64))
    assert model(input).equal(expected)


def test_safetensors_writes_current_floats_and_warns(tmp_path):
    state, other = quantized_mlp().state_dict(), quantized_mlp()
    with pytest.warns(tsquant.TsQuantWarning, match="stored as floats"):
        save_file(state, tmp_path / "first")
    state["0.weight"].copy_(other[0].weight)
    save_file(state, tmp_path / "second")
    assert load_file(tmp_path / "second")["0.weight"].equal(other[0].weight.dequantize())


def test_dlpack_never_shares_missing_memory():
    weight = random_weight(40, 70)
    with pytest.raises(BufferError, match="dequantize"):
        torch.from_dlpack(weight)
    assert torch.from_dlpack(weight[3]).equal(weight.dequantize()[3])
