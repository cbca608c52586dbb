import copy

import pytest
import torch
from checks import assert_near
from decoders import decoder
from samples import logits, tiny_llama, token_ids

from tsquant.kernels.cpu import take_last_attention


@pytest.fixture
def models():
    plain = tiny_llama(initializer_range=0.2)
    (native := copy.deepcopy(plain)).set_attn_implementation("tsquant")
    take_last_attention()
    return native, plain


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [0, 3])
def test_it_generates_as_sdpa_does(models, kernel, cache, padding):
    mask = torch.ones(2, 20).long()
    mask[0, :padding] = 0
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "cache_implementation": cache}
    logged = {"attention_mask": mask, "return_dict_in_generate": True, "output_logits": True}
    outputs = [model.generate(token_ids(2, 20), **options, **logged).logits for model in models]
    assert_near(*map(torch.stack, outputs), 1e-5)
    expected = None if kernel == "reference" else f"{kernel.removeprefix('cpu-')} streamed"
    assert take_last_attention() == expected


def test_gradients_go_through_torch(models):
    for model in models:
        model(token_ids(), labels=token_ids()).loss.backward()
    assert_near(*(model.model.layers[0].self_attn.k_proj.weight.grad for model in models), 1e-6)


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [("gemma2", {"attn_logit_softcapping": 0.3}), ("gpt_oss", {"num_local_experts": 4})],
)
def test_sinks_and_soft_capping_match_the_models_own(kind, changes, padding, has_gradients):
    model, outputs = decoder(kind, head_dim=16, **changes), []
    mask = torch.arange(7) >= torch.tensor([[padding], [0]])
    for name in ("eager", "tsquant"):
        model.set_attn_implementation(name)
        with torch.set_grad_enabled(has_gradients):
            outputs.append(model(token_ids(), attention_mask=mask).logits[mask])
    assert_near(*outputs, 1e-5)
    assert (take_last_attention() is None) == has_gradients


def test_it_compiles_as_one_graph(models):
    torch.compiler.reset()
    compiled = torch.compile(models[0], backend="aot_eager", fullgraph=True)
    assert_near(logits(compiled), logits(models[1]), 1e-5)
    assert take_last_attention()


def test_a_module_that_tests_for_sdpa_is_refused(models):
    attention = models[0].model.layers[0].self_attn

    class Picky(type(attention)):
        def needs_mask(self):
            return self.config._attn_implementation == "sdpa"

    attention.__class__ = Picky
    with pytest.raises(ValueError, match="Picky acts on the name of its attention"):
        logits(models[0])


_PICKY = {
    "method": "def check(self): return self.config._attn_implementation == 'sdpa'",
    "property": "check = property(lambda self: self.name in ('eager', 'sdpa'))",
    "global": "def check(self): return self.config._attn_implementation in NAMES",
    "helper": "@torch.no_grad()\n    def check(self): return is_fused(self.config)",
}


@pytest.mark.parametrize("way", _PICKY)
def test_such_a_module_is_found_without_its_source_and_in_a_base_class(models, way):
    attention = models[0].model.layers[0].self_attn
    scope = {"Base": type(attention), "NAMES": ["sdpa"], "torch": torch}
    exec("def is_fused(config): return config._attn_implementation == 'sdpa'", scope)
    exec(f"class Picky(Base):\n    {_PICKY[way]}", scope)
    attention.__class__ = type("Child", (scope["Picky"],), {})
    with pytest.raises(ValueError, match="Child acts on the name of its attention"):
        logits(models[0])


def test_a_harmless_module_without_source_runs(models):
    attention = models[0].model.layers[0].self_attn
    attention.__class__ = type("Child", (type(attention),), {"__module__": "nowhere"})
    assert_near(*map(logits, models), 1e-5)
    assert take_last_attention()


def test_a_method_may_close_over_a_variable_that_was_never_assigned(models):
    attention = models[0].model.layers[0].self_attn
    if attention.layer_idx:
        window = 4
    attention.__class__ = type("Child", (type(attention),), {"window": lambda self: window})
    assert_near(*map(logits, models), 1e-5)
    assert take_last_attention()
