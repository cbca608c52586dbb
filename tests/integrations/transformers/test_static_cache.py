"""What `optimize_` does on a GPU, as far as a CPU that passes for one can show it."""

import copy
import pickle

import pytest
import torch
import transformers
from checks import runs_natively
from samples import tiny_llama, token_ids

import tsquant
from tsquant.errors import TsQuantWarning
from tsquant.integrations.transformers.optimizing import static


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(static, "is_on_gpu", lambda model: True)
    # With the usual small weights, the model would repeat its last token whatever the cache held.
    tsquant.quantize_(model := tiny_llama(initializer_range=0.2), "int4", activations="float")
    tsquant.optimize_(model)
    return model


def generate(model, length=7, max_new_tokens=5, **options):
    return model.generate(token_ids(2, length), max_new_tokens=max_new_tokens, **options)


def caches_of(model, **options):
    seen = set()

    def note(module, arguments, inputs):
        seen.update(type(each) for each in inputs.values() if isinstance(each, transformers.Cache))

    with model.register_forward_pre_hook(note, with_kwargs=True):
        generate(model, **options)
    return seen


def test_one_graph_decodes_prompts_of_any_length(model):
    torch.compiler.reset()
    graphs, eager = [], copy.deepcopy(model)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    config = transformers.CompileConfig(backend=backend, mode=None, fullgraph=True)
    config._compile_all_devices = True
    for sizes in ((7, 5), (20, 9), (3, 30)):
        with runs_natively():
            actual = generate(model, *sizes, compile_config=config)
        assert actual.equal(generate(eager, *sizes))
    assert len(graphs) == 1
    assert model.generation_config.cache_implementation is None
    tsquant.dequantize_(model)
    assert caches_of(model) == {transformers.DynamicCache}
    assert pickle.loads(pickle.dumps(model)).config == model.config


def test_calls_share_the_memory_of_a_cache_unless_it_is_in_use(model):
    keys, expected = [], generate(copy.deepcopy(model))

    def note(module, arguments, inputs, output):
        (cache,) = (each for each in inputs.values() if isinstance(each, transformers.Cache))
        keys.append(cache.layers[0].keys)
        if len(keys) == 11:
            assert generate(model, 20).shape == (2, 25)

    model.register_forward_hook(note, with_kwargs=True)
    for _ in range(3):
        assert generate(model).equal(expected)
    assert keys[0] is keys[5] is keys[10] is keys[-1]
    assert keys[11] is not keys[0]


def test_copies_are_not_optimized(model):
    assert caches_of(model) == {transformers.StaticCache}
    assert caches_of(model, disable_compile=True) == {transformers.DynamicCache}
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert caches_of(twin) == {transformers.DynamicCache}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"num_beams": 2}, "only greedy search and sampling"),
        ({"return_dict_in_generate": True}, "returned cache may have to grow"),
        ({"cache_implementation": "dynamic"}, "not a dynamic one"),
        ({"past_key_values": transformers.DynamicCache()}, "needs a static cache"),
    ],
)
def test_other_calls_run_eagerly_and_say_why(model, options, cause):
    with pytest.warns(TsQuantWarning, match=cause):
        assert caches_of(model, **copy.deepcopy(options)) == {transformers.DynamicCache}


def test_a_static_cache_that_is_given_is_used(model):
    cache = transformers.StaticCache(model.config, 20)
    generate(model, past_key_values=cache)
    assert cache.get_seq_length() == 11


def test_back_on_the_cpu(model, monkeypatch):
    monkeypatch.undo()
    with pytest.warns(TsQuantWarning, match="call optimize_ again"):
        assert caches_of(model) == {transformers.DynamicCache}
