"""Experts, compilation and generation in Transformers models."""

import pytest
import torch
import transformers
from checks import assert_near, float_twin, runs_natively
from samples import logits, tiny_llama, tiny_moe, token_ids
from torch._dynamo.utils import counters

import tsquant
from tsquant.kernels.cpu import ops

IMPLEMENTATIONS = ["eager", "grouped_mm", "batched_mm"]


def tiny_transposed_moe():
    """Its experts are stored as (experts, in, out), and its down projection is square."""
    config = transformers.GptOssConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        num_local_experts=4,
        num_experts_per_tok=2,
    )
    return transformers.GptOssForCausalLM(config).eval()


@pytest.mark.parametrize("build", [tiny_moe, tiny_transposed_moe])
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_experts_run_fused(build, implementation, mode, monkeypatch):
    model = build()
    model.set_experts_implementation(implementation)
    tsquant.quantize_(model, "int4", activations="float", filter_fn=lambda m, n: "experts" in n)
    expected = logits(float_twin(model))
    monkeypatch.delattr(ops, "dequantize")
    with mode(), runs_natively():
        assert_near(model(token_ids()).logits, expected, 1e-5)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_gradients_pass_through_experts(implementation):
    model = tiny_moe()
    model.set_experts_implementation(implementation)
    tsquant.quantize_(model, "int4", activations="float")
    twin = float_twin(model)
    for each in (model, twin):
        each(token_ids(), labels=token_ids()).loss.backward()
    actual, expected = (
        m.model.layers[0].post_attention_layernorm.weight.grad for m in (model, twin)
    )
    assert_near(actual, expected, 1e-4)


@pytest.mark.parametrize(
    ("build", "backend"), [(tiny_llama, "inductor"), (tiny_moe, "aot_eager")], ids=["llama", "moe"]
)
def test_static_cache_generation_compiles_as_one_graph(build, backend):
    torch.compiler.reset()
    counters.clear()
    model = build(initializer_range=0.2)
    tsquant.quantize_(model, "int4", activations="float")
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False}
    expected = float_twin(model).generate(token_ids(), **options)
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    with runs_natively():
        output = model.generate(
            token_ids(), cache_implementation="static", compile_config=config, **options
        )
    assert counters["stats"]["unique_graphs"] == 1
    assert output.equal(expected)


@pytest.mark.parametrize("build", [tiny_llama, tiny_moe])
def test_a_model_converts_while_its_output_is_alive(build):
    model = build()
    tsquant.quantize_(model)
    output = model(token_ids()).logits
    assert output.requires_grad
    assert_near(logits(model.bfloat16()), output, 0.05)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@torch.no_grad()
def test_experts_compile(implementation):
    torch.compiler.reset()
    model = tiny_moe(num_hidden_layers=1).bfloat16()
    model.set_experts_implementation(implementation)
    tsquant.quantize_(model, "int4")
    with runs_natively():
        output = logits(torch.compile(model, backend="aot_eager"))
    assert_near(output, logits(model))
