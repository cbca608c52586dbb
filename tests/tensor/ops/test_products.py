"""Every way of writing a product reaches the fused kernel. A fallback would warn, and so fail."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from checks import assert_near, runs_natively
from samples import mlp, random_weight, tiny_llama

import tsquant

MODES = {
    "plain": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "dispatch-only": torch._C.DisableTorchFunctionSubclass,
}
every_mode = pytest.mark.parametrize("mode", MODES)

PRODUCTS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "linear-keywords": lambda x, w, b: F.linear(input=x, weight=w, bias=b),
    "linear-batched": lambda x, w, b: F.linear(x.view(2, 3, -1), w, b),
    "linear-permuted": lambda x, w, b: F.linear(x.view(2, 3, -1).transpose(0, 1), w, b),
    "linear-vector": lambda x, w, b: F.linear(x[0], w, b),
    "linear-wide-bias": lambda x, w, b: F.linear(x, w, b.expand(6, -1)),
    "mm": lambda x, w, b: torch.mm(x, w.t()),
    "matmul": lambda x, w, b: x.view(2, 3, -1) @ w.T,
    "weight-first": lambda x, w, b: w @ x.T,
    "weight-first-batched": lambda x, w, b: w @ x.view(2, 3, -1).mT,
    "mv": lambda x, w, b: w @ x[0],
    "addmm": lambda x, w, b: torch.addmm(b, x, w.mT),
    "addmm-scaled": lambda x, w, b: torch.addmm(b, x, w.permute(1, 0), beta=2, alpha=0.5),
    "bmm-expanded": lambda x, w, b: torch.bmm(x.view(2, 3, -1), w.T.expand(2, -1, -1)),
    "data": lambda x, w, b: F.linear(x, w.data),
    "contiguous": lambda x, w, b: x @ w.T.contiguous(),
    "rows": lambda x, w, b: F.linear(x, w[5:30]),
    "mm-out": lambda x, w, b: torch.mm(x, w[16:].t(), out=torch.empty(6, 50)[:, :24]),
    "mm-out-resized": lambda x, w, b: torch.mm(x, w.t(), out=torch.empty(0)),
    "matmul-out": lambda x, w, b: torch.matmul(x, w.T, out=torch.empty(6, 40)),
    "mv-out": lambda x, w, b: torch.mv(w, x[0], out=torch.empty(40)),
    "addmm-out": lambda x, w, b: torch.addmm(b, x, w.T, alpha=2, out=torch.empty(6, 40)),
    "addmm_": lambda x, w, b: b.repeat(6, 1).addmm_(x, w.T, beta=0.5),
    "addmm_-over-nan": lambda x, w, b: torch.full((6, 40), torch.nan).addmm_(x, w.T, beta=0),
    "addmv": lambda x, w, b: torch.addmv(b, w, x[0], alpha=3),
    "addmv_": lambda x, w, b: b.clone().addmv_(w, x[0]),
}


@every_mode
@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name, mode):
    weight, input, bias = random_weight(40, 70), torch.randn(6, 70), torch.randn(40)
    expected = PRODUCTS[name](input, weight.dequantize(), bias)
    with MODES[mode](), runs_natively():
        assert_near(PRODUCTS[name](input, weight, bias), expected)


ENDS = torch.tensor([1, 1, 5, 8], dtype=torch.int32)
CHOSEN = torch.tensor([3, 0, 3, -3])
EXPERT_PRODUCTS = {
    "one": lambda x, w: F.linear(x, w[2]),
    "by-tensor": lambda x, w: F.linear(x, w[torch.tensor(2)]),
    "unbound": lambda x, w: F.linear(x, w.unbind()[1]),
    "bmm": lambda x, w: torch.bmm(x.view(4, 2, -1), w.mT),
    "baddbmm": lambda x, w: torch.baddbmm(torch.ones(48), x.view(4, 2, -1), w.mT),
    "bmm-out": lambda x, w: torch.bmm(x.view(4, 2, -1), w.mT, out=torch.empty(4, 2, 48)),
    "baddbmm_": lambda x, w: torch.ones(4, 2, 48).baddbmm_(x.view(4, 2, -1), w.mT),
    "some": lambda x, w: x.view(2, 4, -1) @ w[1:3].mT,
    "chosen": lambda x, w: torch.bmm(w[CHOSEN], x.view(4, 2, -1).mT),
    "grouped": lambda x, w: torch._grouped_mm(x, w.transpose(-2, -1), ENDS),
}


@every_mode
@pytest.mark.parametrize("name", EXPERT_PRODUCTS)
def test_expert_products(name, mode):
    experts, input = random_weight(4, 48, 64), torch.randn(8, 64)
    expected = EXPERT_PRODUCTS[name](input, experts.dequantize())
    with MODES[mode](), runs_natively():
        assert_near(EXPERT_PRODUCTS[name](input, experts), expected)


def test_choosing_experts_copies_none():
    experts = random_weight(4, 48, 64)
    assert experts[CHOSEN].data_ptr() == experts.data_ptr()


LOOKUPS = {
    "embedding": lambda w: F.embedding(torch.tensor([[3, 0], [39, 3]]), w, padding_idx=0),
    "int32": lambda w: F.embedding(torch.tensor([3], dtype=torch.int32), w),
    "index": lambda w: w[torch.tensor([[-1, 2]])],
    "list": lambda w: w[[4, 2]],
    "index_select": lambda w: w.index_select(0, torch.tensor([7, 7])),
    "out": lambda w: torch.index_select(w, 0, torch.tensor([7]), out=torch.empty(1, 70)),
    "row": lambda w: w[-2] + 0,
}


@every_mode
@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups(name, mode):
    weight = random_weight(40, 70)
    expected = LOOKUPS[name](weight.dequantize())
    with MODES[mode]():
        assert LOOKUPS[name](weight).equal(expected)


@pytest.mark.parametrize("created_inside", [False, True])
@pytest.mark.parametrize("used_inside", [False, True])
def test_inference_mode_in_every_combination(created_inside, used_inside):
    layer, input = torch.nn.Linear(70, 40), torch.randn(3, 70)
    with torch.inference_mode(created_inside):
        tsquant.quantize_(layer)
    with torch.inference_mode(used_inside), runs_natively():
        expected = F.linear(input, layer.weight.dequantize(), layer.bias)
        assert_near(layer(input), expected)
        assert_near(input @ layer.weight[:20].t() + layer.bias[:20], expected[:, :20])
        layer.weight.copy_(layer.weight.clone())
        assert_near(layer.bfloat16()(input.bfloat16()), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["linear", "linear-keywords", "matmul", "addmm"])
def test_autocast(name, dtype):
    weight, input, bias = random_weight(40, 70), torch.randn(6, 70), torch.randn(40)
    with torch.autocast("cpu", dtype), runs_natively():
        output = PRODUCTS[name](input, weight, bias)
    assert output.dtype == dtype
    assert_near(output, PRODUCTS[name](input, weight.dequantize(), bias))


@pytest.mark.parametrize(
    ("input", "message"),
    [
        (torch.ones(2, 70).bfloat16(), "dtype torch.bfloat16"),
        (torch.ones(2, 69), r"69.*cannot be multiplied"),
        (torch.ones(2, 70, device="meta"), "meta"),
    ],
)
@pytest.mark.parametrize("mode", ["plain", "dispatch-only"])
def test_a_wrong_input_raises_what_float_raises(input, message, mode):
    with MODES[mode](), pytest.raises(RuntimeError, match=message):
        F.linear(input, random_weight(40, 70))


def test_other_ops_dequantize_and_warn_once():
    weight = random_weight(40, 70)
    with pytest.warns(tsquant.TsQuantWarning, match="aten.mul.Tensor has no fused kernel"):
        assert (weight * 2).equal(weight.dequantize() * 2)
    assert (weight * 3).equal(weight.dequantize() * 3)
    with pytest.warns(tsquant.TsQuantWarning, match="output axis"):
        assert_near(torch.ones(2, 40) @ weight, torch.ones(2, 40) @ weight.dequantize())


def test_a_product_in_a_wider_dtype():
    weight, input = random_weight(40, 70, dtype=torch.bfloat16), torch.randn(6, 70).bfloat16()
    total = torch.ones(6, 40)
    with runs_natively():
        torch.addmm(total, input, weight.T, out_dtype=torch.float32, out=total)
    assert_near(total, 1 + input.float() @ weight.dequantize().float().T)


def test_a_product_that_does_not_fit_its_destination_is_refused():
    weight, input = random_weight(40, 70), torch.randn(6, 70)
    with pytest.raises(RuntimeError, match=r"\(6, 40\) cannot be added to \(40,\)"):
        torch.zeros(40).addmm_(input, weight.T)
    with pytest.raises(RuntimeError, match=r"out has torch\.int64"):
        torch.mm(input, weight.T, out=torch.empty(6, 40, dtype=torch.int64))


COPIES = {
    "itself": lambda model: model,
    "converted": lambda model: model.bfloat16(),
    "deep": copy.deepcopy,
    "pickled": lambda model: pickle.loads(pickle.dumps(model)),
}


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize(
    "use", [lambda w: w * 2, lambda w: w.T[32:].sum(), lambda w: w[:16].abs(), lambda w: w.mul_(2)]
)
def test_a_warning_names_its_weight(how, use):
    tsquant.quantize_(model := mlp())
    for name, weight in COPIES[how](model).state_dict().items():
        if name.endswith("weight"):
            with pytest.warns(tsquant.TsQuantWarning, match=rf"[ (]{name}"):
                use(weight)


def test_a_warning_names_its_weight_under_the_compiler():
    tsquant.quantize_(model := mlp())
    with pytest.warns(tsquant.TsQuantWarning, match=r"all of 2\.weight"):
        torch.compile(lambda: model[2].weight * 2, backend="aot_eager", fullgraph=True)()


def test_like_weights_in_other_blocks_do_not_warn_again():
    tsquant.quantize_(model := tiny_llama())
    first, second = (block.mlp.up_proj.weight for block in model.model.layers)
    with pytest.warns(tsquant.TsQuantWarning, match=r"model\.layers\.0\.mlp\.up_proj\.weight"):
        first.sum()
    assert second.sum() == second.dequantize().sum()
