"""`optimize_(model, kv_cache=...)`, as a user of Transformers' caches meets it."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from checks import assert_near, relative_error
from decoders import decoder
from replays import LOGGED, STEPS, assert_same_generation, cache_of, passing, replayed
from samples import SMOLLM, mlp, token_ids

import tsquant
from tsquant.integrations.transformers.quantized_cache import QuantizedLayer
from tsquant.kernels.cpu import take_last_attention

SHAPE = {"head_dim": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
# A rounding that falls the other way changes a code, so optimized and eager agree only this well.
SAME, ERRORS = 2e-3, {"int8": 0.02, "int4": 0.25}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}


def trio(kind="llama", format="int8", **changes):
    """Returns an optimized model, an eager one with the same cache, and one with a float cache."""
    torch.manual_seed(0)
    model = decoder(kind, **SHAPE | changes)
    tsquant.quantize_(model, activations="float")
    (plain := copy.deepcopy(model)).set_attn_implementation("eager")
    tsquant.optimize_(model, kv_cache=format)
    return model, copy.deepcopy(model), plain


@pytest.fixture(scope="module")
def llamas():
    return trio()


def is_quantized(cache):
    return all(isinstance(x, QuantizedLayer) and x.keys.dtype == torch.int32 for x in cache.layers)


@torch.no_grad()
def in_steps(model, ids, cache=None):
    """Returns the logits of a prefill of 6 tokens and of single steps after it, and the cache."""
    logits = []
    for piece in (ids[:, :6], *ids[:, 6:].split(1, 1)):
        output = model(piece, **passing(cache))
        logits.append(output.logits)
        cache = cache_of(output)
    return torch.cat(logits, 1), cache


class TestOneModel:
    def test_a_step_is_native_and_no_length_is_recorded_again(self, llamas):
        llamas[0].generate(token_ids(), **STEPS)
        with replayed(recordings=0) as tally:
            output = llamas[0].generate(token_ids(3, 40), **LOGGED | {"max_new_tokens": 70})
        assert not [
            op for op in tally.torch_ops if "tsquant" in op or op.endswith(("cat", "copy_"))
        ]
        assert take_last_attention().endswith("int16 streamed")
        assert isinstance(cache := cache_of(output), transformers.DynamicCache)
        assert is_quantized(cache)

    def test_beams_and_padding(self, llamas):
        mask = torch.tensor([[0] * 3 + [1] * 4, [1] * 7])
        options = {"attention_mask": mask, "num_beams": 3}
        with replayed():
            ours, _ = assert_same_generation(*llamas[:2], token_ids(), SAME, **options)
        assert ours.sequences.equal(llamas[2].generate(token_ids(), **STEPS | options))

    def test_assisted_decoding_crops_it(self, llamas):
        ids = token_ids(1, 4).repeat(1, 3)
        expected = llamas[1].generate(ids, **STEPS)
        assert llamas[0].generate(ids, prompt_lookup_num_tokens=3, **STEPS).equal(expected)

    def test_a_copy_and_a_pickle_go_on_as_the_original_does(self, llamas):
        ids = token_ids(2, 12)
        expected, _ = in_steps(llamas[0], ids)
        _, cache = in_steps(llamas[0], ids[:, :8])
        for each in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
            with torch.no_grad():
                actual = llamas[0](ids[:, 8:], **passing(each)).logits
            assert_near(actual, expected[:, 8:], SAME)
            assert (each.get_seq_length(), is_quantized(each)) == (12, True)

    @torch.no_grad()
    def test_it_can_be_cropped_and_reordered(self, llamas):
        expected, cache = in_steps(llamas[0], ids := token_ids(2, 12))
        cache.crop(-5)
        cache.reorder_cache(torch.tensor([1, 0]))
        actual = llamas[0](ids.flip(0)[:, 7:], **passing(cache)).logits
        assert_near(actual, expected.flip(0)[:, 7:], SAME)

    def test_a_later_turn_takes_it_or_a_float_cache(self, llamas):
        for model in (llamas[0], llamas[2]):
            first = model.generate(token_ids(), **LOGGED)
            ids, cache = torch.cat([first.sequences, token_ids(2, 4)], 1), cache_of(first)
            options = LOGGED | {"attention_mask": torch.ones_like(ids)}
            actual = llamas[0].generate(ids, **options, **passing(cache)).logits[0]
            assert is_quantized(cache)
            assert_near(actual, llamas[2].generate(ids, **options).logits[0], ERRORS["int8"])

    def test_an_empty_cache_of_the_callers_is_filled(self, llamas):
        logits, _ = in_steps(llamas[0], token_ids(), cache := transformers.DynamicCache())
        assert (len(cache.layers), is_quantized(cache)) == (2, True)
        assert_near(logits, in_steps(llamas[1], token_ids())[0], SAME)

    def test_gradients_need_training_mode_or_no_cache(self, llamas):
        model, ids = copy.deepcopy(llamas[1]), token_ids()
        output = model(ids, labels=ids)
        assert is_quantized(cache_of(output))
        with pytest.raises(RuntimeError, match="a quantized KV cache has no gradient"):
            output.loss.backward()
        model(ids, labels=ids, use_cache=False).loss.backward()
        model.train()(ids, labels=ids).loss.backward()
        assert model.model.layers[0].input_layernorm.weight.grad.any()

    def test_the_decoder_takes_its_arguments_by_position(self, llamas):
        assert is_quantized(cache_of(llamas[1].model(token_ids(), None, None, None)))

    def test_a_cache_rebuilt_from_its_tensors_is_refused(self, llamas):
        rebuilt = transformers.DynamicCache(in_steps(llamas[1], token_ids())[1])
        with pytest.raises(ValueError, match="use deepcopy"):
            llamas[1](token_ids(), **passing(rebuilt))

    def test_a_static_cache_is_refused(self, llamas):
        with pytest.raises(ValueError, match="cannot quantize a StaticLayer"):
            llamas[0].generate(token_ids(), cache_implementation="static", **STEPS)

    def test_another_attention_cannot_mistake_it_for_floats(self, llamas):
        _, cache = in_steps(llamas[0], token_ids())
        with pytest.raises((TypeError, AttributeError), match='only attn_implementation="tsquant"'):
            llamas[2](token_ids(), **passing(cache))


@pytest.mark.parametrize(
    ("kind", "format", "changes"),
    [
        ("llama", "int4", {}),
        ("gemma2", "int8", WINDOWS | {"attn_logit_softcapping": 0.1}),
        ("gpt_oss", "int8", WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 4}),
        pytest.param("mistral", "int4", {"sliding_window": 5}, marks=pytest.mark.slow),
    ],
)
def test_windows_sinks_and_soft_capping_work(kind, format, changes):
    model, eager, plain = trio(kind, format, **changes)
    with replayed():
        actual, cache = in_steps(model, ids := token_ids(2, 12))
    assert is_quantized(cache)
    assert cache.layers[0].keys.shape[2] == (12 if kind == "llama" else 4)
    assert_near(actual, in_steps(eager, ids)[0], ERRORS[format] / 10)
    assert 0 < relative_error(actual, in_steps(plain, ids)[0]) < ERRORS[format]


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_large_bias_in_the_keys_costs_no_precision(format):
    model = decoder("qwen2", **SHAPE, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    model.model.layers[0].self_attn.k_proj.bias.data.view(-1, 64)[:, [30, 31, 62, 63]] = 200
    expected, _ = in_steps(model, ids := token_ids(2, 12))
    tsquant.optimize_(model, kv_cache=format)
    for given in (None, transformers.DynamicCache()):
        with replayed():
            actual, cache = in_steps(model, ids, given)
        assert [layer.key_offset is None for layer in cache.layers] == [False, True]
        assert_near(actual, expected, ERRORS[format])


def test_keys_keep_their_bias_under_attention_sinks():
    model = decoder("gpt_oss", **SHAPE, num_local_experts=4)
    model.model.layers[0].self_attn.k_proj.bias.data.view(-1, 64)[:, [31, 63]] = 20
    expected = model(token_ids()).logits
    tsquant.optimize_(model, kv_cache="int8")
    output = model(token_ids())
    assert cache_of(output).layers[0].key_offset is None
    assert_near(output.logits, expected, 2 * ERRORS["int8"])


def test_the_setting_can_be_changed_and_is_not_saved(tmp_path):
    model, *_ = trio()
    tsquant.optimize_(model, kv_cache="int4")
    assert cache_of(model(token_ids())).layers[0].values.shape[3] == 9
    model.save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tsquant.optimize_(other := copy.deepcopy(model))
    tsquant.dequantize_(model)
    for each in (model, other, reloaded):
        assert each.config._attn_implementation == "sdpa"
        assert cache_of(each(token_ids())).layers[0].keys.dtype == torch.float32


def test_it_reaches_a_model_within_peft():
    model = peft.get_peft_model(decoder(**SHAPE), peft.LoraConfig(init_lora_weights=False)).eval()
    expected = model(token_ids()).logits
    tsquant.optimize_(model, kv_cache="int8")
    output = model(token_ids())
    assert is_quantized(cache_of(output))
    assert_near(output.logits, expected, ERRORS["int8"])


def with_static_cache():
    (model := decoder()).generation_config.cache_implementation = "static"
    return model


def t5():
    config = transformers.T5Config(vocab_size=96, d_model=32, d_ff=32, num_layers=1)
    return transformers.T5ForConditionalGeneration(config)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (mlp, "Sequential cannot take kv_cache='int8': it is not a Transformers model"),
        (with_static_cache, "cache_implementation is 'static'; set it to None"),
        (t5, "it is an encoder-decoder"),
        (lambda: decoder().model, "it is not a causal language model"),
        (lambda: decoder().to("meta"), "it is on meta, and only a CPU has a kernel"),
        (lambda: decoder(dtype=torch.float64), "has no kernel for torch.float64"),
        (lambda: decoder("mamba"), "it keeps no keys and values"),
        (lambda: decoder("bloom"), "the model computes with its cached keys"),
    ],
)
def test_a_model_with_no_kernel_is_refused_and_unchanged(make, cause):
    model = make()
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
    with pytest.raises(ValueError, match=cause):
        tsquant.optimize_(model, kv_cache="int8")
    assert getattr(getattr(model, "config", None), "_attn_implementation", None) == attention
    assert not any(x._forward_pre_hooks or x._compiled_call_impl for x in model.modules())


def test_a_refusal_keeps_the_earlier_setting(monkeypatch):
    model, *_ = trio()
    with pytest.raises(ValueError, match="kv_cache='fp8' is not one of"):
        tsquant.optimize_(model, kv_cache="fp8")
    with monkeypatch.context() as patch:
        patch.setenv("TSQUANT_KERNEL", "reference")
        with pytest.raises(ValueError, match="needs the native CPU kernel"):
            tsquant.optimize_(model, kv_cache="int4")
    assert cache_of(model(token_ids())).layers[0].values.shape[3] == 17


@pytest.mark.parametrize(("format", "size", "loss"), [("int8", 0.55, 0.002), ("int4", 0.32, 0.03)])
@pytest.mark.slow
@torch.no_grad()
def test_a_real_model_loses_little(format, size, loss):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    ids = tokenizer(tsquant.quantize_.__doc__, return_tensors="pt").input_ids[:, :300]
    before = model(ids)
    tsquant.optimize_(model, kv_cache=format)
    after = model(ids)
    wanted, actual = (each.logits[0].log_softmax(-1) for each in (before, after))
    assert 0 < (wanted.exp() * (wanted - actual)).sum(-1).mean() < loss
    floats, codes = (cache_of(each).layers[0] for each in (before, after))
    assert codes.keys.nbytes + codes.values.nbytes < size * floats.keys.numel() * 2 * 2
