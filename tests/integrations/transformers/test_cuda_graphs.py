"""When a decoding step is replayed, on a CPU that passes for a GPU and reruns what it captured."""

import copy
import gc
from types import SimpleNamespace

import pytest
import torch
import transformers
from samples import tiny_llama, token_ids

import tsquant
from tsquant.integrations.transformers.optimizing import cuda_graphs, static


@pytest.fixture
def counts(monkeypatch):
    """Counts the graphs captured, the steps replayed, and those that passed the compiler."""
    counts, run = SimpleNamespace(captured=0, replayed=0, checked=0), cuda_graphs._Recording.run

    def run_and_capture(call, device):
        result = call()
        outputs = [each.clone() for each in result]

        def replay():
            counts.replayed += 1
            for output, value in zip(outputs, call(), strict=True):
                output.copy_(value)

        counts.captured += 1
        return result, SimpleNamespace(replay=replay), outputs

    def counting(*arguments):
        counts.checked += 1
        return run(*arguments)

    torch.compiler.reset()
    kind = transformers.LlamaForCausalLM
    monkeypatch.setattr(static, "is_on_gpu", lambda model: True)
    monkeypatch.setattr(
        kind, "_valid_auto_compile_criteria", lambda self, *_: "_twin" in vars(self)
    )
    monkeypatch.setattr(kind, "get_compiled_call", lambda self, config: self.__call__)
    monkeypatch.setattr(cuda_graphs, "lookup_backend", lambda name: lambda graph, _: graph.forward)
    monkeypatch.setattr(cuda_graphs, "_run_and_capture", run_and_capture)
    monkeypatch.setattr(cuda_graphs._Recording, "run", counting)
    return counts


def optimized(**changes):
    # With the usual small weights, the model would repeat its last token whatever the cache held.
    model = tiny_llama(initializer_range=0.2, num_hidden_layers=1, eos_token_id=None, **changes)
    tsquant.quantize_(model, "int4", activations="float")
    vars(model)["_twin"] = copy.deepcopy(model)
    tsquant.optimize_(model)
    return model


def assert_generates_as_eager(model, length=7, **options):
    ids, mask = token_ids(2, length), torch.ones(2, length, dtype=torch.long)
    mask[0, :2] = 0
    options |= {"attention_mask": mask, "max_new_tokens": 7}
    assert model.generate(ids, **options).equal(model._twin.generate(ids, **options))


def test_a_graph_is_captured_once_and_checked_once_for_each_call(counts):
    model = optimized()
    assert_generates_as_eager(model)
    assert vars(counts) == {"captured": 1, "replayed": 5, "checked": 2}
    gc.collect()  # The compiler leaves cycles that keep the cache, which then seems to be in use.
    assert_generates_as_eager(model, 20)
    assert vars(counts) == {"captured": 1, "replayed": 11, "checked": 3}


def test_a_replaced_weight_is_captured_anew(counts):
    assert_generates_as_eager(model := optimized())
    weight = tsquant.quantize(torch.randn(64, 80), "int4", activations="float")
    for each in (model, model._twin):
        each.model.layers[0].mlp.down_proj.weight = torch.nn.Parameter(weight, requires_grad=False)
    gc.collect()
    assert_generates_as_eager(model)
    assert counts.captured == 2


def test_a_hook_runs_on_every_step(counts):
    model, calls = optimized(), []
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    assert_generates_as_eager(model)
    assert (len(calls), counts.captured) == (7, 0)


@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": 9},
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
    ],
    ids=["window", "branch"],
)
def test_a_step_with_python_state_is_not_captured(counts, changes):
    assert_generates_as_eager(optimized(**changes))
    assert counts.captured == 0


def test_a_step_that_reads_a_value_is_not_captured(counts):
    class Reading(torch.nn.Module):
        def forward(self, values):
            return values + values.argmax().item() % 2

    model = optimized()
    model.model.norm = model._twin.model.norm = Reading()
    assert_generates_as_eager(model)
    assert counts.captured == 0
