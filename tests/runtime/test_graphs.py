"""Random small graphs, and each native operation, replayed and compared with torch."""

import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from devices import DTYPES
from replays import replayed
from torch import nn

import tsquant
from tsquant.kernels import FORCING_VARIABLE, cpu


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        tsquant.optimize_(self.eval())

    def forward(self, *inputs):
        return self.function(*inputs)


def halves_swapped(x):
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


def written_in_part(x, y):
    z = x.clone()
    z[..., :3] = y[..., -3:]
    z[:, -1] += 1
    return z * 2 + z[:, :1]


def changed_after_use(x, y):
    z = x + 1
    early, view = z * y, z.transpose(0, 1)
    view.mul_(0.5)
    return early - z


def filled_constant(x, y):
    z = torch.zeros(x.shape[-1])
    early = x + z
    z += y[0, 0]
    return early * z


def attention(x, y, **options):
    query, key = (each.unflatten(-1, (2, -1)).transpose(1, 2) for each in (x, y))
    output = F.scaled_dot_product_attention(query, key, key.tanh(), **options)
    return output.transpose(1, 2).flatten(2)


def projected(weights, x, y):
    first, second = (F.linear(x, weight) for weight in weights)
    return F.linear(first * second.sigmoid(), weights[0], y[0, 0])


# Each takes two tensors of [batch, tokens, width], and gives another.
OPS = [
    lambda x, y: x + y,
    lambda x, y: torch.sub(x, y[:1], alpha=0.5),
    lambda x, y: x * y[:, -1:],
    lambda x, y: x / (y.abs() + 1),
    lambda x, y: torch.maximum(x, y[..., :1]),
    lambda x, y: torch.where(y > 0, x, 0.25),
    lambda x, y: x.masked_fill(y[0] < 0, -1),
    lambda x, y: F.silu(x) * y.cos(),
    lambda x, y: F.gelu(x).clamp(-1, 1),
    lambda x, y: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3),
    lambda x, y: F.layer_norm(x, x.shape[-1:], y[0, 0], y[-1, -1], 1e-2),
    lambda x, y: x.softmax(-1) + y.softmax(1),
    lambda x, y: x - y.sum(-1).unsqueeze(-1) / 8 + y.amax(-1, keepdim=True),
    lambda x, y: x + y.mean(1, keepdim=True),
    lambda x, y: halves_swapped(x) * y + x,
    lambda x, y: torch.cat([x[:, 1:], y[:, :1]], 1),
    lambda x, y: torch.stack([x[..., 1::2], y[..., ::2]], -1).flatten(-2),
    lambda x, y: (x.transpose(0, 1) * 2).contiguous().transpose(0, 1) + y,
    lambda x, y: (x.mT.relu() + y.mT).mT,
    lambda x, y: (x.reshape(-1, 4) + 1).view(x.shape),
    lambda x, y: x.cumsum(1) / 4 + y.flip(-1),
    lambda x, y: x + torch.arange(x.shape[1])[:, None] / x.shape[1],
    lambda x, y: (x @ y.mT).tanh() @ y / 4,
    lambda x, y: (x.double() + y).float(),
    lambda x, y: torch.view_as_real(
        torch.view_as_complex((x + 1).contiguous().unflatten(-1, (-1, 2))) * 1j
    ).flatten(2),
    written_in_part,
    changed_after_use,
    filled_constant,
    attention,
    partial(attention, is_causal=True),
    lambda x, y: attention(x, y, attn_mask=(x @ y.mT)[:, None].tanh()),
]


@pytest.mark.parametrize("rows", [1, 4, 20])
def test_products_of_one_input_may_have_any_formats(rows):
    formats = {"int4": 48, "int5": 200, "fp8": 16, "int3": 90, "lut4": 64}
    weights = [tsquant.quantize(torch.randn(n, 320), name) for name, n in formats.items()]
    model = Function(lambda x: [F.linear(x * 2, weights[0]), *(F.linear(x, w) for w in weights)])
    for x in torch.randn(20, rows, 320):
        with replayed():
            outputs = model(x)
        assert all(map(torch.equal, outputs, model.function(x)))


def random_graph(seed):
    generator = random.Random(seed)
    width = generator.choice([16, 24, 64])
    weights = [
        tsquant.quantize(torch.randn(width, width) / 6, "int8", activations="float") for _ in "ab"
    ]
    ops = [
        OPS[seed % len(OPS)],
        *generator.choices([*OPS, *[partial(projected, weights)] * 4], k=5),
    ]
    generator.shuffle(ops)
    picks = [generator.choices(range(2 + step), k=2) for step in range(len(ops))]
    kept = generator.sample(range(2 + len(ops)), 2)

    def graph(*inputs):
        values = list(inputs)
        for op, (first, second) in zip(ops, picks, strict=True):
            values.append(op(values[-1 if first % 2 else first], values[second]))
        return [values[index] for index in (*kept, -1)]

    return graph, width, generator


@pytest.mark.parametrize(
    "seed", [*range(len(OPS)), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(100, 400))]
)
def test_a_random_graph_equals_torch(seed):
    graph, width, generator = random_graph(seed)
    module, batch = Function(graph), generator.choice([1, 1, 3])
    with replayed():
        for tokens in (5, 12, 150, *generator.choice([(), (1,)])):
            inputs = (
                torch.randn(batch, tokens, width),
                torch.randn(tokens, batch, width).transpose(0, 1),
            )
            copies = [each.clone() for each in inputs]
            torch.testing.assert_close(module(*inputs), graph(*copies), rtol=1e-3, atol=2e-3)
            torch.testing.assert_close(list(inputs), copies, rtol=0, atol=0)


def every_operation(x):
    y = x.detach().clone()
    return [
        *(getattr(torch, name)(x) for name in ("abs", "sqrt", "rsqrt", "exp", "tanh", "sigmoid")),
        *(getattr(torch, name)(x) for name in ("sin", "cos", "neg", "relu", "reciprocal")),
        *(F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), x**2, x**3, 1 - x, x / 3),
        *(x.minimum(y[:1]), x.maximum(y[:1]), x.amax(-1), x.softmax(-1)),
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("native", cpu.KERNELS, ids=lambda kernel: kernel.name)
def test_each_operation_is_accurate_on_all_magnitudes(native, dtype, monkeypatch):
    monkeypatch.setenv(FORCING_VARIABLE, native.name)
    x = torch.randn(24, 83) * torch.logspace(-14, 9, 24)[:, None]
    x[1] = torch.linspace(-110, 95, 83)
    x[2, :4], x[3, 80] = torch.tensor([0.0, -0.0, 1e38, -math.inf]), math.nan
    x, module = x.to(dtype), Function(every_operation)
    with replayed() as tally:
        outputs = module(x)
    assert not tally.torch_ops
    tolerance = 2e-6 if dtype == torch.float32 else torch.finfo(dtype).eps
    for index, (actual, exact) in enumerate(zip(outputs, every_operation(x.double()), strict=True)):
        torch.testing.assert_close(
            actual,
            exact.to(dtype),
            rtol=tolerance,
            atol=1e-6,
            equal_nan=True,
            msg=lambda text, i=index: f"{i}: {text}",
        )


def resized_constant(x):
    return x + torch.arange(16.0, out=torch.empty(0))


@pytest.mark.parametrize(
    "function",
    [
        resized_constant,
        lambda x: (x * 3).bfloat16().float(),
        lambda x: x / x.shape[-1] ** 0.5,
        lambda x: torch.Tensor([1, 2]),
        lambda x: x + (0.0 in x),
    ],
    ids=["resized", "rounded", "root of a size", "legacy constructor", "contains"],
)
def test_unusual_code_gives_equal_and_fresh_results(function):
    module, x = Function(function), torch.randn(4, 16)
    with replayed():
        module(x).add_(1)
        assert module(x).equal(function(x))


def test_torchs_own_layers():
    layer = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True).eval()
    tsquant.quantize_(layer, activations="float")
    lstm, norm = nn.LSTM(64, 64, batch_first=True).eval(), nn.BatchNorm1d(5).eval()

    def function(x):
        return lstm(layer(x))[0], norm(x.bfloat16())

    module, x = Function(function), torch.randn(2, 5, 64)
    with replayed():
        torch.testing.assert_close(module(x), function(x), rtol=1e-3, atol=1e-4)


def test_a_write_reaches_another_view_of_the_input():
    module, x = Function(lambda a, b: a.add_(1) * b), torch.zeros(3, 3)
    with torch.no_grad(), pytest.warns(tsquant.TsQuantWarning, match="strided input"):
        assert module(x, x.T).equal(torch.ones(3, 3))


def test_a_branch_on_sizes_or_values_is_guarded():
    def branching(x):
        x = x * 2 if x.shape[0] > 10 else x + 1
        return x.sin() if x.sum() > 0 else x.cos()

    module = Function(branching)
    with replayed(recordings=4):
        for rows, sign in [(4, 1), (5, 1), (20, 1), (30, 1), (9, -1), (11, -1), (10, 1), (99, -1)]:
            x = sign * (2 + torch.rand(rows, 16))
            torch.testing.assert_close(module(x), branching(x))


def test_a_python_loop_over_a_size_is_not_recorded_without_end():
    module = Function(lambda x: sum(row * 2 for row in x))
    with torch.no_grad(), pytest.warns(tsquant.TsQuantWarning, match="change with the sizes"):  # noqa: PT031
        for rows in range(2, 10):
            assert module(torch.ones(rows, 16)).equal(torch.full((16,), 2.0 * rows))
    with replayed(recordings=1):
        module(torch.ones(9, 16))  # This size has now come twice in a row.


def test_inputs_are_changed_in_place_and_results_are_fresh():
    def function(x, state):
        state["total"] += x
        state["last"] = x * 2
        return torch.zeros(3), x

    module, x, state = Function(function), torch.ones(16), {"total": torch.zeros(16), "last": None}
    total = state["total"]
    with replayed():
        for _ in range(3):
            zeros, same = module(x, state)
            assert same is x
            assert zeros.add_(1).tolist() == [1, 1, 1]
    assert state["total"] is total
    assert (total.sum(), state["last"].sum()) == (48, 32)


def test_random_ops_draw_anew_and_follow_the_seed():
    def noisy(x):
        return x + torch.rand(16) + F.dropout(x)

    module, x = Function(noisy), torch.ones(16)
    with replayed():
        actual = [torch.manual_seed(3) and module(x), module(x)]
    torch.testing.assert_close(actual, [torch.manual_seed(3) and noisy(x), noisy(x)])


def test_a_mistake_in_the_input_raises_what_it_does_eagerly():
    model = nn.Sequential(nn.Linear(64, 64)).eval()
    tsquant.quantize_(model)
    tsquant.optimize_(model)
    with replayed():
        model(torch.ones(2, 64))
    for bad, message in (
        (torch.ones(2, 63), "cannot be multiplied"),
        (torch.ones(2, 64).half(), "dtype"),
    ):
        with torch.no_grad(), pytest.raises(RuntimeError, match=message):
            model(bad)
    with replayed(recordings=0):
        model(torch.ones(3, 64))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x[x > 0], "shapes depend on values"),
        (lambda x: torch.from_numpy(x.numpy() + 1), "calls numpy"),
        (lambda x: torch.Tensor([0]).add_(x[0, 0]), "neither its own nor an argument"),
        (lambda x: sum(x.flatten()[:n].sum() for n in range(2, 40)), "loops over the slices"),
        (lambda x: torch.vmap(torch.sin)(x), ""),
        (lambda x: x * x.add_(1).sum().item(), "after it has changed some state"),
    ],
)
def test_what_cannot_be_recorded_runs_eagerly_once_and_says_why(function, cause):
    x = torch.randn(4, 16)
    with torch.no_grad(), pytest.warns(tsquant.TsQuantWarning, match=f"eagerly, because.*{cause}"):
        assert Function(function)(x.clone()).equal(function(x.clone()))
