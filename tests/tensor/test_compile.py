"""torch.compile, torch.export and AOTInductor."""

import pytest
import torch
from checks import assert_near, float_twin, run_python, runs_natively
from samples import VARIANTS, mlp
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import tsquant
from tsquant.formats import FORMATS
from tsquant.kernels import FORCING_VARIABLE


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def quantized(model, **options):
    tsquant.quantize_(model, **{"format": "int4"} | options)
    return model.eval()


@torch.no_grad()
def test_inductor_calls_the_fused_ops_for_every_format():
    layers = [quantized(nn.Linear(64, 64), **options) for options in VARIANTS.values()]
    model = nn.Sequential(quantized(nn.Embedding(40, 64)), *layers)
    ids = torch.randint(40, (2, 5))
    output, (code,) = run_and_get_code(torch.compile(model, fullgraph=True), ids)
    assert output.equal(model(ids))
    assert code.count("= torch.ops.tsquant.cpu_linear.default(") == len(VARIANTS)
    assert "torch.ops.tsquant.cpu_lookup.default(" in code
    assert "cpu_dequantize" not in code


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_one_graph_serves_every_batch_size(mode):
    model, counter = quantized(mlp()), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for rows in (2, 3, 9, 200):
        input = torch.randn(rows, 64)
        with mode(), runs_natively():
            output = compiled(input)
        assert_near(output, model(input), 0.005)
    assert counter.frame_count == 1


@torch.no_grad()
def test_a_compiled_function_tells_formats_apart():
    call, input = torch.compile(lambda m, x: m(x), backend="aot_eager"), torch.randn(3, 64)
    # The first two take the same number of bytes.
    for options in ({"format": "lut4"}, {"format": "nf4"}, {"format": "nf4", "activations": "fp8"}):
        model = quantized(nn.Linear(64, 32), **options)
        assert call(model, input).equal(model(input))


@torch.no_grad()
def test_a_compiled_model_sees_changed_weights():
    model, other, input = quantized(mlp()), quantized(mlp()), torch.randn(3, 64)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(input)
    model.load_state_dict(other.state_dict())
    assert_near(compiled(input), other(input), 1e-6)


def test_compiled_backward(kernel):
    model, input = quantized(mlp()), torch.randn(5, 64, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    (expected,) = torch.autograd.grad(float_twin(model)(input).sum(), input)
    assert_near(torch.autograd.grad(compiled(input).sum(), input)[0], expected)


@torch.no_grad()
def test_compiled_autocast_and_dequantize():
    model, input = quantized(mlp()), torch.randn(5, 64)
    with torch.autocast("cpu"), runs_natively():
        output = torch.compile(model, fullgraph=True, backend="aot_eager")(input)
    assert output.dtype == torch.bfloat16
    assert_near(output, model(input))
    dequantize = torch.compile(lambda w: w.dequantize(), fullgraph=True, backend="aot_eager")
    assert dequantize(model[0].weight).equal(model[0].weight.dequantize())


def export(model, strict=False):
    batch = {0: torch.export.Dim("batch")}
    return torch.export.export(model, (torch.randn(3, 64),), dynamic_shapes=[batch], strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(strict, tmp_path):
    model, input = quantized(mlp()), torch.randn(17, 64)
    program = export(model, strict)
    lowered = program.run_decompositions()
    assert "tsquant.cpu_linear" in lowered.graph_module.code
    for candidate in (program, lowered):
        torch.export.save(candidate, tmp_path / "model.pt2")
        with runs_natively():
            assert torch.export.load(tmp_path / "model.pt2").module()(input).equal(model(input))


@pytest.mark.slow
def test_aot_inductor_in_another_process(tmp_path):
    model, input = quantized(mlp()), torch.randn(17, 64)
    torch._inductor.aoti_compile_and_package(
        export(model), package_path=str(tmp_path / "model.pt2")
    )
    torch.save(input, tmp_path / "input.pt")
    script = """
import torch, torch._inductor.codecache, tsquant
output = torch._inductor.aoti_load_package("model.pt2")(torch.load("input.pt"))
torch.save(output, "output.pt")
print(tsquant.kernels.cpu.take_last_product())
"""
    assert "int8 tiled" in run_python("-c", script, cwd=tmp_path).stdout
    assert_near(torch.load(tmp_path / "output.pt"), model(input), 0.005)


@pytest.mark.parametrize("format", ["int4", "nf4"])
def test_export_of_attention_that_cuts_its_weight_at_odd_rows(format):
    model = quantized(nn.MultiheadAttention(40, 4), format=format)
    query, key = torch.randn(3, 2, 40), torch.randn(5, 2, 40)
    program = torch.export.export(model, (query, key, key)).run_decompositions()
    assert_near(program.module()(query, key, key)[0], model(query, key, key)[0])


class JoinedRows(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 40), nn.Linear(64, 24)

    def forward(self, input):
        return nn.functional.linear(input, torch.cat([self.first.weight[3:], self.second.weight]))


@pytest.mark.parametrize("format", FORMATS)
def test_export_of_weights_that_forward_cuts_and_joins(format):
    model, input = quantized(JoinedRows(), format=format), torch.randn(17, 64)
    lowered = export(model).run_decompositions()
    assert "tsquant.cpu_linear" in lowered.graph_module.code
    assert lowered.module()(input).equal(model(input))


@pytest.mark.parametrize("format", ["int4", "lut4", "nvfp4", "fp8"])
def test_export_on_the_reference_kernel(format, monkeypatch):
    monkeypatch.setenv(FORCING_VARIABLE, "reference")
    model, input = quantized(mlp(), format=format), torch.randn(17, 64)
    lowered = export(model).run_decompositions()
    assert "tsquant.cpu_linear" not in lowered.graph_module.code
    assert_near(lowered.module()(input), model(input), 1e-5)


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
@torch.no_grad()
def test_one_graph_serves_every_routing_on_the_reference_kernel(format, monkeypatch):
    monkeypatch.setenv(FORCING_VARIABLE, "reference")
    experts, input = tsquant.quantize(torch.randn(3, 32, 64), format), torch.randn(4, 1, 64)

    def route(weight, chosen):
        return torch.bmm(input, weight[chosen].mT)

    compiled = torch.compile(route, fullgraph=True)
    _, (code,) = run_and_get_code(compiled, experts, torch.tensor([0, 1, 2, 1]))
    assert "torch.ops.tsquant.reference_grouped_linear.default(" in code
    chosen = torch.tensor([2, 0, 2, 2])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_near(compiled(experts, chosen), route(experts.dequantize(), chosen), 1e-5)
