"""Whole models on the Triton kernel."""

import copy

import pytest
import torch
from checks import assert_near, assert_ran_on, assert_same_weight, float_twin
from devices import may_lack_native_kernel
from samples import VARIANTS, logits, mlp, random_weight, tiny_llama, tiny_moe, token_ids

import tsquant
from tsquant.kernels import FORCING_VARIABLE
from tsquant.kernels.base import describe_weight
from tsquant.kernels.triton import take_last_path
from tsquant.kernels.triton.kernel import decode_op, input_gradient_op, linear_op
from tsquant.kernels.triton.layout import VERSION

pytestmark = pytest.mark.usefixtures("on_triton")


def quantized(model, format="int4"):
    tsquant.quantize_(model, format)
    return model


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_a_mixture_of_experts(experts):
    model = tiny_moe(num_hidden_layers=1, num_experts=4)
    model.set_experts_implementation(experts)
    actual = logits(quantized(model))
    assert_ran_on("triton")
    model = float_twin(model)
    model.set_experts_implementation("eager")
    assert_near(actual, logits(model), 1e-4)


@may_lack_native_kernel
def test_generating_saving_and_loading(tmp_path):
    quantized(model := tiny_llama(num_hidden_layers=1).half()).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path).to(model.device)
    assert_same_weight(loaded.lm_head.weight, model.lm_head.weight)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    actual = loaded.generate(token_ids(1), **options).logits
    assert take_last_path() == "sliced 16-bit"
    expected = float_twin(model).generate(token_ids(1), **options).logits
    assert_near(torch.cat(actual), torch.cat(expected), 5e-3)


@may_lack_native_kernel
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_weight_changes_kernel_and_comes_back_the_same(monkeypatch, variant):
    monkeypatch.delenv(FORCING_VARIABLE)
    device = torch.get_default_device()
    with torch.device("cpu"):
        original = random_weight(3, 20, 70, variant=variant)
    with monkeypatch.context() as forcing:
        forcing.setenv(FORCING_VARIABLE, "triton")
        there = original.to(device, copy=True)
    back = there.to("cpu", copy=True)
    assert (there.kernel, back.kernel) == ("triton", original.kernel)
    assert_same_weight(back, original)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_gradients_reach_the_input(is_compiled):
    model = quantized(mlp().half())
    twin, input = float_twin(model), torch.randn(2, 3, 64).half().requires_grad_()
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if is_compiled else model
    loss = run(input).float().square().sum()
    # On a GPU the backward pass has a thread of its own, whose path this one could not see.
    with torch.autograd.set_multithreading_enabled(False):
        (actual,) = torch.autograd.grad(loss, input)
    assert take_last_path() == "fused gradient"
    assert_near(actual, torch.autograd.grad(twin(input).float().square().sum(), input)[0], 5e-3)


@torch.no_grad()
def test_one_compiled_graph_serves_every_path():
    torch.compiler.reset()
    layer = quantized(torch.nn.Linear(1024, 48).half())
    compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, dynamic=True)
    compiled(torch.randn(3, 1024).half())
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens, path in ((9, "sliced 16-bit"), (20, "split 16-bit"), (300, "decoded")):
            output = compiled(input := torch.randn(tokens, 1024).half())
            assert take_last_path() == path
            assert_near(output, layer(input), 1e-3)


def test_the_ops_pass_opcheck():
    matrix = describe_weight(random_weight(20, 32)._packed)
    experts = describe_weight(random_weight(2, 20, 32)._packed)
    for op, arguments in (
        (linear_op, (*matrix, torch.randn(2, 3, 32), torch.randn(20), None)),
        (linear_op, (*experts, torch.randn(3, 32), None, torch.tensor([1, 3]))),
        (input_gradient_op, (*matrix, torch.randn(2, 3, 20))),
        (decode_op, (*matrix, torch.tensor([4, 1]), torch.float16)),
        (decode_op, (*matrix, None, torch.float32)),
    ):
        assert set(torch.library.opcheck(op, (*arguments, VERSION)).values()) == {"SUCCESS"}
        # This is how a program calls the op if it was exported with the first layout.
        with pytest.raises(RuntimeError, match="export it again"):
            op(*arguments)
