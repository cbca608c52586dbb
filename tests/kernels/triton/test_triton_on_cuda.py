"""What only a real GPU can show."""

import json

import pytest
import torch
import torch.nn.functional as F
from checks import assert_near, assert_ran_on, assert_same_weight, float_twin
from commands import run_command
from devices import may_lack_native_kernel, needs_cuda
from samples import logits, random_weight, tiny_llama, token_ids
from torch._dynamo.utils import counters

import tsquant
from tsquant.formats import FORMATS, StoredWeight

pytestmark = needs_cuda


@may_lack_native_kernel
def test_a_model_moves_to_the_gpu_and_back():
    with torch.device("cpu"):
        tsquant.quantize_(model := tiny_llama(), "int4", activations="float")
        original, expected = model.lm_head.weight.clone(), logits(model)
    assert_near(logits(model.cuda()).cpu(), expected, 1e-4)
    assert_ran_on("triton")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_weight(model.cpu().lm_head.weight, original)


@pytest.mark.parametrize("options", [{"bits": 5.5}, {"format": "int4"}], ids=str)
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_quantizing_on_the_gpu(options, is_calibrated):
    examples = [token_ids(4, 32)] if is_calibrated else None
    expected = logits(model := tiny_llama())
    with torch.device("cpu"):
        tsquant.quantize_(model, **options, calibration=examples)
    assert_near(logits(model), expected, 0.2)
    assert_ran_on("triton")


@pytest.mark.parametrize("tokens", [1, 16, 300])
@pytest.mark.parametrize("activations", ["auto", "int8"])
def test_a_cuda_graph_replays_on_new_input(tokens, activations):
    weight = random_weight(256, 1024, dtype=torch.bfloat16, activations=activations)
    input, graph = torch.randn(tokens, 1024).bfloat16(), torch.cuda.CUDAGraph()
    F.linear(input, weight)
    # This captures a stream of its own. A launch on any other would be missing from the graph.
    with torch.cuda.graph(graph):
        output = F.linear(input, weight)
    input.normal_()
    graph.replay()
    assert output.equal(F.linear(input, weight))


def test_the_weight_decides_the_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    weight, input = random_weight(64, 64), torch.randn(3, 64)
    output = F.linear(input.to(1), weight.to(1))
    assert (output.device.index, torch.cuda.current_device()) == (1, 0)
    assert_near(output.to(0), F.linear(input, weight), 1e-5)


def test_a_weight_past_two_to_the_31_bytes():
    last, rows = random_weight(128, 8192, variant="int8", dtype=torch.float16), 2**18 + 128
    components = {n: part.new_zeros(rows, part.shape[1]) for n, part in last._components().items()}
    for name, part in last._components().items():
        components[name][-128:] = part
    weight = last._from_stored(
        StoredWeight(components, FORMATS["int8"], (rows, 8192)), torch.float16
    )
    assert F.embedding(torch.tensor([rows - 1]), weight).equal(last.dequantize()[-1:])
    for tokens in (1, 16, 300):
        input = torch.randn(tokens, 8192).half()
        assert_near(F.linear(input, weight)[:, -128:], F.linear(input, last), 2e-3)


def test_an_input_past_two_to_the_31_elements():
    weight = random_weight(64, 8192, variant="lut4-row", dtype=torch.float16, activations="int8")
    input = torch.randn(2**18 + 128, 8192, dtype=torch.float16)
    assert_near(F.linear(input, weight)[-128:], F.linear(input[-128:], weight), 2e-3)


def test_optimize_decodes_in_cuda_graphs(monkeypatch):
    tsquant.quantize_(model := tiny_llama(initializer_range=0.2, eos_token_id=None), "int4")
    twin, replays, replay = float_twin(model), [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: replays.append(replay(self)))
    tsquant.optimize_(model)
    counters.clear()
    for length in (7, 12, 3):
        ids = token_ids(2, length)
        assert model.generate(ids, max_new_tokens=8).equal(twin.generate(ids, max_new_tokens=8))
    assert counters["stats"]["unique_graphs"] == 1
    assert len(replays) >= 3 * 6  # The prefill gives one token, and a capture another.


@pytest.mark.parametrize("target", ["256x512", "model"])
@may_lack_native_kernel
def test_bench_checks_and_times(tmp_path, monkeypatch, capsys, target):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tsquant.cli.timing.ROTATION_BYTES", 1 << 20)
    tiny_llama(num_hidden_layers=1).bfloat16().save_pretrained("model")
    flags = ("--device", "cuda", "--format", "int4", "--rows", "1", "--json")
    with torch.device("cpu"):
        result = json.loads(run_command(monkeypatch, capsys, "bench", target, *flags))
    assert (result["device"], result["kernels"]) == (torch.cuda.get_device_name(), ["triton"])
    assert 0 < result["largest_error"] < 0.01
    last = "decode, both optimized" if target == "model" else "1 row, CUDA graph"
    assert result["timings"][-1]["case"] == last
    assert result["timings"][-1]["bytes_read"] > 0.8 * result["quantized_nbytes"]
