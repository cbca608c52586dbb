"""No change to an optimized module is served stale, and none leaks memory."""

import copy
import functools
import gc
import pickle
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from checks import assert_near
from replays import replayed
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import tsquant
from tsquant.runtime.scope import tallying

SHIFT, TABLE, OPTIONS = 0.0, {"shift": 0.0}, SimpleNamespace(shift=0.0)


def helper(x):
    return torch.nn.functional.elu(x) + SHIFT + TABLE["shift"] + OPTIONS.shift


@dataclass(slots=True)
class Slotted:
    shift: float = 0.0

    def apply(self, x):
        return x + self.shift


class Block(nn.Module):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.act = nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU()
        self.register_buffer("offset", torch.zeros(64))
        self.scale, self.terms, self.plain = 1.0, [0.0], torch.ones(64)
        self.slotted, self.array = Slotted(), numpy.zeros(1)
        self.config = SimpleNamespace(options={"gain": 1.0})

    def finish(self, x):
        x = self.slotted.apply(x) + float(self.array[0])
        return F.silu(x) * self.config.options["gain"] * self.factor

    def forward(self, x):
        x = self.act(self.norm(self.linear(x))) * self.scale + self.offset * self.plain
        return self.finish(helper(x) + sum(self.terms) + self.plain)


class Negating(Block):
    def forward(self, x):
        return -super().forward(x)


def optimized(*modules):
    model = nn.Sequential(*modules).eval()
    tsquant.quantize_(model, "int8", activations="float")
    tsquant.optimize_(model)
    return model


def eagerly(model, x):
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        return model(x)


def new_weight():
    return tsquant.quantize(torch.randn(64, 64), "int8", activations="float")


CHANGES = {
    "quantized copy_": lambda b, _: b.linear.weight.data.copy_(new_weight()),
    "quantized data": lambda b, _: setattr(b.linear.weight, "data", new_weight()),
    "quantized parameter": lambda b, _: setattr(
        b.linear, "weight", nn.Parameter(new_weight(), False)
    ),
    "float copy_": lambda b, _: b.norm.weight.data.normal_(),
    "float data": lambda b, _: setattr(b.norm.weight, "data", torch.randn(64)),
    "float strides": lambda b, _: setattr(b.norm.weight, "data", torch.randn(128)[::2]),
    "shared memory": lambda b, _: b.share_memory().norm.weight.data.normal_(),
    "assigned state": lambda b, _: b.load_state_dict(Block().state_dict(), assign=True),
    "buffer": lambda b, _: setattr(b, "offset", torch.randn(64)),
    "plain tensor": lambda b, _: setattr(b, "plain", torch.randn(64)),
    "attribute": lambda b, _: setattr(b, "scale", 2.0),
    "list": lambda b, _: b.terms.append(1.0),
    "nested dict": lambda b, _: b.config.options.update(gain=2.0),
    "child": lambda b, _: setattr(b, "act", nn.Tanh()),
    "class": lambda b, _: setattr(b, "__class__", Negating),
    "child's class": lambda b, _: setattr(b.act, "__class__", nn.Tanh),
    "class attribute": lambda _, patch: patch.setattr(Block, "factor", 3.0),
    "method": lambda _, patch: patch.setattr(Block, "finish", lambda self, x: x * 5),
    "torch's forward": lambda _, patch: patch.setattr(nn.ReLU, "forward", lambda self, x: x),
    "global": lambda _, patch: patch.setitem(globals(), "SHIFT", 1.0),
    "global dict": lambda _, patch: patch.setitem(TABLE, "shift", 1.0),
    "global object": lambda _, patch: patch.setattr(OPTIONS, "shift", 1.0),
    "slot": lambda b, _: setattr(b.slotted, "shift", 1.0),
    "array": lambda b, _: b.array.fill(1),
    "object's method": lambda _, patch: patch.setattr(Slotted, "apply", lambda self, x: -x),
    "nested function": lambda _, patch: patch.setattr(F, "elu", torch.tanh),
    "global function": lambda _, patch: patch.setitem(globals(), "helper", torch.tanh),
    "torch's function": lambda _, patch: patch.setattr(F, "silu", torch.tanh),
}
OBSTACLES = {
    "0.norm has a forward hook": lambda b: b.norm.register_forward_hook(lambda m, x, y: -y),
    "0 has a forward hook": lambda b: b.register_forward_pre_hook(lambda m, x: -x[0]),
    "0.act has its forward replaced": lambda b: setattr(b.act, "forward", torch.tanh),
}


@pytest.fixture
def model():
    model = optimized(Block())
    with replayed(recordings=1):
        model(torch.randn(64))
    return model


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_served_at_once(model, monkeypatch, name):
    x = torch.randn(64)
    before = eagerly(model, x)
    CHANGES[name](model[0], monkeypatch)
    with replayed():
        after = model(x)
    assert_near(after, eagerly(model, x), 1e-5)
    assert not torch.allclose(after, before, atol=1e-2)


@pytest.mark.parametrize("cause", OBSTACLES)
def test_what_cannot_be_recorded_is_run_and_named(model, cause):
    OBSTACLES[cause](model[0])
    with torch.no_grad(), pytest.warns(tsquant.TsQuantWarning, match=f"because {cause}"):
        assert model(x := torch.randn(64)).equal(eagerly(model, x))


def test_setting_equal_values_and_optimizing_again_keep_the_recording(model):
    model[0].scale = float("1")
    with torch.no_grad(), pytest.warns(tsquant.TsQuantWarning, match="training mode"):
        model.train()(torch.randn(64))
    tsquant.optimize_(model.eval())
    with replayed(recordings=0):
        model(torch.randn(64))


def test_an_attribute_that_is_set_before_every_call_stops_the_recording(model):
    with torch.no_grad(), tallying() as tally, pytest.warns(match="change between all calls"):  # noqa: PT031
        for scale in range(2, 20):
            model[0].scale = float(scale)
            assert_near(model(x := torch.randn(64)), eagerly(model, x), 1e-5)
    assert tally.recordings < 10


@pytest.mark.parametrize("where", ["attribute", "list", "closure"])
def test_a_module_that_counts_its_calls_keeps_counting(where):
    outside = []

    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.log = 0, []

        def forward(self, x):
            self.calls += where == "attribute"
            {"list": self.log, "closure": outside}.get(where, []).append(x)
            return x * (self.calls + len(self.log) + len(outside))

    model = optimized(nn.Linear(64, 64), Counting())
    x, once = torch.ones(64), model[0](torch.ones(64))
    with torch.no_grad(), pytest.warns(tsquant.TsQuantWarning, match="each call changes"):
        outputs = [model(x) for _ in range(6)]
    assert_near(torch.stack(outputs), once * torch.arange(1, 7)[:, None], 1e-5)


def test_a_lazy_initialization_costs_one_eager_call():
    class Lazy(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = x.detach().clone()
            return x + self.table

    model = optimized(nn.Linear(64, 64), Lazy())
    with torch.no_grad():
        first = model(x := torch.randn(64))
    with replayed():
        assert_near(model(x), first, 1e-5)


def test_a_global_cache_gets_real_tensors():
    doubled = functools.cache(lambda weight: weight * 2)

    class Caching(nn.LayerNorm):
        def forward(self, x):
            return x + doubled(self.weight)

    model = optimized(nn.Linear(64, 64), Caching(64))
    with torch.no_grad():
        first = model(x := torch.randn(64))
    assert doubled(model[1].weight).equal(torch.full((64,), 2.0))
    with replayed():
        assert_near(model(x), first, 1e-5)


def test_copies_of_modules_that_keep_all_their_state_are_not_optimized():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    for module in (normed, lstm := nn.LSTM(8, 8)):
        tsquant.optimize_(module.eval())
        with replayed():
            module(torch.ones(3, 8))
        assert copy.deepcopy(module)._compiled_call_impl is None
    assert pickle.loads(pickle.dumps(lstm))._compiled_call_impl is None


def test_replaced_weights_and_deleted_modules_are_freed_at_once():
    model = nn.Sequential(Block(), Block()).eval()
    tsquant.optimize_(model)
    with replayed():
        model(torch.randn(64))
    gc.collect()
    weight = StorageWeakRef(model[0].linear.weight.untyped_storage())
    tsquant.quantize_(model)
    gc.collect()
    assert weight.expired()
    with replayed():
        model(torch.randn(64))
    gc.collect()
    block, weights = weakref.ref(model[1]), [x.norm.weight.untyped_storage() for x in model]
    weights = list(map(StorageWeakRef, weights))
    del model[1]
    assert block() is None
    assert weights[1].expired()
    with replayed():
        model(torch.randn(64))
    gc.collect()
    del model
    assert weights[0].expired()


def test_dequantize_undoes_it(model):
    tsquant.dequantize_(model)
    assert all(module._compiled_call_impl is None for module in model.modules())
