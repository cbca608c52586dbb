"""Language models after `optimize_`. A recording takes a second, so most tests share one model."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import peft
import pytest
import torch
import transformers
from checks import assert_near
from replays import LOGGED, STEPS, assert_same_generation, cache_of, pair, passing, replayed
from samples import LAYOUTS, logits, tiny_llama, tiny_moe, token_ids, uneven_values

import tsquant
from tsquant.kernels.cpu import take_last_attention, take_last_product
from tsquant.runtime import growth
from tsquant.runtime.scope import tallying


def steps(count):
    return {"min_new_tokens": count, "max_new_tokens": count}


@pytest.fixture(scope="module")
def llamas():
    torch.manual_seed(0)
    model, eager = pair(tiny_llama(num_hidden_layers=3, initializer_range=0.2), "int4")
    with replayed(recordings=2):
        assert_same_generation(model, eager, token_ids())
    return model, eager


class TestOneModel:
    def test_a_step_is_native(self, llamas):
        with replayed(recordings=0) as tally:
            llamas[0].generate(token_ids(), **STEPS)
        assert tally.replays == 6
        # An older Transformers checks the mask, and multiplies its rotary angles, once in a step.
        once = {"aten._to_copy", "aten.sum", "aten.eq", "a guard on values", "aten.bmm"}
        assert dict(tally.torch_ops) in ({}, dict.fromkeys(once, 6))
        assert take_last_attention().endswith("streamed")
        assert take_last_product().endswith("streamed")

    def test_no_size_is_recorded_again(self, llamas):
        with replayed(recordings=0):
            for batch, length, count in ((2, 2, 3), (5, 5, 200), (3, 300, 2), (4, 64, 9)):
                assert_same_generation(*llamas, token_ids(batch, length), **steps(count))

    def test_beams(self, llamas):
        with replayed():
            assert_same_generation(*llamas, token_ids(), num_beams=3)

    def test_sampled_tokens_have_the_logits_of_the_eager_model(self, llamas):
        with replayed():
            output = llamas[0].generate(token_ids(), do_sample=True, top_p=0.9, **LOGGED)
            expected = llamas[1](output.sequences[:, :-1]).logits[:, -6:]
        assert_near(torch.stack(output.logits, 1), expected, 1e-4)

    def test_padding_and_later_turns(self, llamas):
        ids, mask = token_ids(), torch.tensor([[0] * 3 + [1] * 4, [1] * 7])
        with replayed():
            first = assert_same_generation(*llamas, ids, attention_mask=mask)
            ids = torch.cat([first[0].sequences, token_ids(2, 4)], 1)
            mask = torch.cat([mask, torch.ones(2, 10).long()], 1)
            expected = llamas[1].generate(ids, attention_mask=mask, **LOGGED)
            # A cache may come from either model.
            for output in first:
                options = LOGGED | passing(cache_of(output))
                actual = llamas[0].generate(ids, attention_mask=mask, **options)
                assert_near(torch.stack(actual.logits), torch.stack(expected.logits), 1e-4)

    def test_a_streamer_sees_the_callers_cache_up_to_date(self, llamas):
        cache, lengths = transformers.DynamicCache(config=llamas[0].config), []
        streamer = mock.Mock(put=lambda _: lengths.append(cache.get_seq_length()))
        with replayed():
            llamas[0].generate(token_ids(), streamer=streamer, **STEPS, **passing(cache))
        assert lengths == [0, *range(7, 13)]

    def test_a_cache_is_whole_after_an_interrupt(self, llamas):
        cache = transformers.DynamicCache(config=llamas[0].config)
        expected = llamas[1].generate(token_ids(), **STEPS)
        choose = "tsquant.integrations.transformers.optimizing.sampling.Sampler.choose"
        tokens = [*expected[:, 7:11].split(1, 1), KeyboardInterrupt]
        with mock.patch(choose, side_effect=tokens), pytest.raises(KeyboardInterrupt):
            llamas[0].generate(token_ids(), **STEPS, **passing(cache))
        assert {layer.keys.shape[2] for layer in cache.layers} == {11}
        assert llamas[0].generate(expected[:, :12], **steps(1), **passing(cache)).equal(expected)

    def test_a_cache_is_copied_only_when_its_room_runs_out(self, llamas):
        llamas[0].generate(token_ids(), **STEPS)  # Its recordings are then the first to be tried.
        with mock.patch.object(growth, "_copy_with_room", wraps=growth._copy_with_room) as copies:
            llamas[0].generate(token_ids(), **steps(100))
        assert copies.call_count == 2 * 6

    @pytest.mark.parametrize("how", ["deep", "shallow", "cropped", "pickled"])
    def test_a_branch_of_a_cache_leaves_the_other_alone(self, llamas, how):
        (model, eager), ids = llamas, token_ids(2, 8)
        copiers = {"deep": copy.deepcopy, "pickled": lambda c: pickle.loads(pickle.dumps(c))}
        with replayed():
            cache = cache_of(model(token_ids()))
            model(ids[:, 3:4], **passing(cache))
            branch = copiers.get(how, copy.copy)(cache)
            branch.layers = list(map(copy.copy, branch.layers))
            model(ids[:, :1], **passing(cache))
            if how == "cropped":
                branch.crop(-2)
            model(ids[:, 1:2], **passing(branch))
            actual = model(ids[:, 2:3], **passing(cache)).logits
        whole = torch.cat([token_ids(), ids[:, 3:4], ids[:, :1], ids[:, 2:3]], 1)
        assert_near(actual, eager(whole).logits[:, -1:], 1e-4)

    def test_a_cache_whose_data_was_assigned(self, llamas):
        results = []
        for model in llamas:
            cache = cache_of(model.generate(token_ids(), **LOGGED))
            for layer in cache.layers:
                layer.keys.data, layer.values.data = layer.keys[[1, 0]], layer.values[[1, 0]]
            with torch.no_grad():
                results.append(model(token_ids(2, 1), **passing(cache)).logits)
        assert_near(*results, 1e-4)

    def test_an_unknown_token_is_named(self, llamas):
        with torch.no_grad(), pytest.raises(IndexError, match=r"index 96 .* 96 rows"):
            llamas[0](torch.full((2, 7), 96))

    def test_gradients(self, llamas):
        gradients = []
        for model in llamas:
            loss = model(token_ids(), labels=token_ids()).loss
            gradients += torch.autograd.grad(loss, model.model.layers[0].input_layernorm.weight)
        assert_near(*gradients, 1e-4)

    def test_threads_and_inference_mode(self, llamas):
        @torch.inference_mode()
        def generate(length):
            with replayed():
                return llamas[0].generate(token_ids(1, length), **STEPS)

        with ThreadPoolExecutor(3) as pool:
            outputs = list(pool.map(generate, range(4, 10)))
        for length, output in enumerate(outputs, 4):
            assert output.equal(llamas[1].generate(token_ids(1, length), **STEPS))

    def test_it_still_saves_and_copies(self, llamas, tmp_path):
        llamas[0].save_pretrained(tmp_path)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert loaded.config._attn_implementation == "sdpa"
        for each in (loaded, copy.deepcopy(llamas[0]), pickle.loads(pickle.dumps(llamas[0]))):
            assert_near(logits(each), logits(llamas[1]), 1e-4)
        assert [type(m) for m in llamas[0].modules()] == [type(m) for m in llamas[1].modules()]

    @pytest.mark.slow
    def test_a_static_cache(self, llamas):
        with replayed():
            assert_same_generation(*llamas, token_ids(), cache_implementation="static")

    @pytest.mark.slow
    def test_assisted_decoding(self, llamas):
        tsquant.optimize_(assistant := copy.deepcopy(llamas[1]))
        with tallying() as tally:
            actual = llamas[0].generate(token_ids(1), assistant_model=assistant, max_new_tokens=30)
        assert actual.equal(llamas[1].generate(token_ids(1), max_new_tokens=30))
        assert tally.eager_calls.keys() <= {"LlamaForCausalLM"}
        assert tally.replays

    def test_torch_compile_on_top(self, llamas):
        torch.compiler.reset()
        compiled = torch.compile(llamas[0], backend="aot_eager", fullgraph=True)
        assert_near(logits(compiled), logits(llamas[1]), 1e-4)


def tiny_mistral():
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.MistralConfig(**sizes, **heads, sliding_window=9, initializer_range=0.2)
    return transformers.MistralForCausalLM(config)


def tiny_t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 80, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(**sizes, vocab_size=96, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def tiny_hybrid():
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = transformers.Lfm2Config(**sizes, **heads, layer_types=["conv", "full_attention"])
    return transformers.Lfm2ForCausalLM(config)


@pytest.mark.parametrize("build", [tiny_mistral, tiny_moe, tiny_t5, tiny_hybrid])
def test_windows_experts_encoders_and_states(build):
    model, eager = pair(build(), "int4")
    with replayed():
        assert_same_generation(model, eager, token_ids(1, 5), **steps(60))
    with replayed(recordings=0):
        assert_same_generation(model, eager, token_ids(1, 6), **steps(70))


@pytest.mark.parametrize("attention", ["tsquant", "eager"])
def test_other_attention(attention):
    model, eager = pair(tiny_llama(attn_implementation=attention, initializer_range=0.2))
    with replayed() as tally:
        assert_same_generation(model, eager, token_ids(1))
    assert (tally.torch_ops["aten.bmm"] > 6) == (attention == "eager")


def test_hidden_states_are_replayed_once_their_hooks_exist():
    models = pair(tiny_llama())
    with torch.no_grad():
        expected = torch.stack(models[1](token_ids(), output_hidden_states=True).hidden_states)
        first = models[0](token_ids(), output_hidden_states=True).hidden_states
    with replayed():
        second = models[0](token_ids(), output_hidden_states=True).hidden_states
    for states in (first, second):
        assert_near(torch.stack(states), expected, 1e-4)


def test_a_hook_is_called_and_named_and_costs_only_its_block():
    model, eager = pair(tiny_llama(num_hidden_layers=3))
    model.model.layers[0].mlp.register_forward_hook(hook := mock.Mock(return_value=None))
    warning = pytest.warns(tsquant.TsQuantWarning, match="model.layers.0.mlp has a forward hook")
    with warning, tallying() as tally:
        assert_same_generation(model, eager, token_ids(1))
    assert hook.call_count == tally.eager_calls["LlamaDecoderLayer"] == 6
    assert tally.replays == 6 * 3


def test_an_adapter_can_be_switched_off_and_on():
    base = tiny_llama()
    tsquant.quantize_(base, activations="float")
    plain, config = (
        logits(base),
        peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False),
    )
    model = peft.get_peft_model(base, config).eval()
    adapted = logits(model)
    tsquant.optimize_(model)
    with replayed(recordings=2):
        for _ in range(2):
            assert_near(logits(model), adapted, 1e-4)
            with model.disable_adapter():
                assert_near(logits(model), plain, 1e-4)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_a_processor_may_change_the_model_and_call_it(options):
    def contrast_with(model):
        def processor(ids, scores):
            with mock.patch.object(model.model.layers[0].self_attn, "scaling", 3.0):
                return 2 * scores - model(ids).logits[:, -1]

        return {"logits_processor": [processor]}

    models = pair(tiny_llama(num_hidden_layers=1, initializer_range=0.2))
    outputs = [m.generate(token_ids(1), **STEPS, **options, **contrast_with(m)) for m in models]
    assert torch.equal(*outputs)
    with replayed():
        assert_near(*(model(outputs[0]).logits for model in models), 1e-4)


def test_shapes_that_depend_on_values_run_eagerly_and_say_why():
    model = tiny_moe()
    model.set_experts_implementation("eager")
    model, eager = pair(model, "int4")
    with pytest.warns(tsquant.TsQuantWarning, match="eagerly, because its shapes depend on values"):
        assert_near(logits(model), logits(eager), 1e-4)


def test_mixed_formats_and_rounded_activations():
    model = tiny_llama(num_hidden_layers=4, initializer_range=0.2)
    tsquant.quantize_(model, bits=5.5, overrides={"*.2.*.k_proj": "nf4"})
    format = replace(LAYOUTS["lut3-compact"])
    weight = tsquant.QuantizedTensor._from_float(uneven_values(80, 64), format)
    model.model.layers[1].mlp.up_proj.weight.data = weight
    expected = logits(model)
    tsquant.optimize_(model)
    formats = [row.format for row in tsquant.summary(model).rows if row.format]
    assert {format.column_scale for format in formats} == {True, False}
    with replayed() as tally:
        assert_near(logits(model), expected, 0.02)
    assert "tsquant.cpu_linear" not in tally.torch_ops
