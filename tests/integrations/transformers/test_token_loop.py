import copy
import cProfile
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from samples import tiny_llama, token_ids

from tsquant.integrations.transformers.optimizing import token_loop
from tsquant.integrations.transformers.optimizing.generation import (
    forget_token_loop,
    use_token_loop,
)
from tsquant.kernels import cpu
from tsquant.kernels.cpu import sampling
from tsquant.runtime.scope import CHECKED

EVERYTHING = dict.fromkeys(
    ("return_dict_in_generate", "output_scores", "output_logits", "output_hidden_states"), True
)


@pytest.fixture(autouse=True)
def loops(monkeypatch):
    """Lists the models that the lean loop has run on."""
    models, run = [], token_loop.run

    def spy(model, *args, **kwargs):
        models.append(type(model))
        return run(model, *args, **kwargs)

    monkeypatch.setattr(token_loop, "run", spy)
    with torch.device("cpu"):
        yield models


def llama(**changes):
    """Large untied weights keep the model from repeating one token."""
    return tiny_llama(initializer_range=0.3, tie_word_embeddings=False, **changes)


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=96, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        **{f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in sizes.items()},
        vocab_size=96,
        d_model=32,
        num_mel_bins=8,
        max_source_positions=10,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        init_std=0.3,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config.update(suppress_tokens=[5, 6], begin_suppress_tokens=[2, 7])
    return model


def padded():
    ids = token_ids(3)
    ids[0, :3] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def plain(value):
    """Returns a value as nested lists that compare exactly, with a cache as its type and length."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, transformers.Cache):
        return type(value), int(value.get_seq_length())
    if isinstance(value, dict):
        return type(value), {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, tuple | list) else value


def assert_unchanged(model, generate):
    """Checks that the loop changes neither the result nor the inputs of any forward."""
    calls, runs = [], []
    hook = model.register_forward_pre_hook(
        lambda module, _, inputs: calls.append((module is model, plain(inputs))), with_kwargs=True
    )
    for prepare in (forget_token_loop, use_token_loop):
        prepare(model)
        torch.manual_seed(0)
        runs.append((plain(generate()), calls.copy()))
        calls.clear()
    hook.remove()
    assert runs[0] == runs[1]


def assert_generates_the_same(model, **options):
    assert_unchanged(model, lambda: model.generate(**{"max_new_tokens": 8} | options))


def end_tokens(model):
    """Returns tokens that end the rows of `padded` at different steps."""
    tokens = model.generate(**padded(), max_new_tokens=8)
    return [tokens[0, -7].item(), tokens[1, -5].item(), tokens[2, -3].item()]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": 1},
        {"max_new_tokens": 21, "min_new_tokens": 21},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.5, "no_repeat_ngram_size": 2, "suppress_tokens": range(40, 99)},
        {"begin_suppress_tokens": range(50), "forced_eos_token_id": 2, "renormalize_logits": True},
        {"guidance_scale": 2.0},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 4},
        {"max_time": 1e6},
        {"eos_token_id": None},
        {"return_dict_in_generate": True},
        {"output_scores": True},
        EVERYTHING | {"output_attentions": True, "repetition_penalty": 1.2, "min_new_tokens": 3},
    ],
    ids=lambda options: "+".join(options),
)
def test_greedy_search_is_exactly_that_of_transformers(options, loops):
    model = llama(attn_implementation="eager")
    assert_generates_the_same(model, **padded(), **options)
    assert_generates_the_same(model, inputs=token_ids(1), **options)
    assert len(loops) == 2


@pytest.mark.parametrize("options", [{}, {"min_new_tokens": 3}, {"min_length": 11}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_finished_rows_are_padded(options, dtype, loops):
    model = llama().to(dtype)
    assert_generates_the_same(model, **padded(), eos_token_id=end_tokens(model), **options)
    assert loops


def test_other_inputs_and_architectures(loops):
    assert_generates_the_same(llama(), inputs_embeds=torch.randn(2, 5, 64), repetition_penalty=2.0)
    assert_generates_the_same(llama(), inputs=token_ids().int())
    config = transformers.GPT2Config(vocab_size=96, n_embd=32, n_layer=1, n_head=2, eos_token_id=2)
    gpt2 = transformers.GPT2LMHeadModel(config).eval()
    assert_generates_the_same(gpt2, **padded(), token_type_ids=token_ids(3))
    config = transformers.MambaConfig(vocab_size=96, hidden_size=16, num_hidden_layers=1)
    mamba = transformers.MambaForCausalLM(config).eval()
    expected = mamba.generate(token_ids(), max_new_tokens=5)
    use_token_loop(mamba)
    assert torch.equal(mamba.generate(token_ids(), max_new_tokens=5), expected)
    assert len(loops) == 4


@pytest.mark.parametrize("options", [{}, EVERYTHING | {"output_attentions": True}])
def test_encoder_decoders(options, loops):
    model = t5()
    model.set_attn_implementation("eager")
    assert_generates_the_same(model, **padded(), repetition_penalty=3.0, **options)
    start = {f"decoder_{key}": value for key, value in padded().items()}
    assert_generates_the_same(model, **padded(), **start, **options)
    assert_generates_the_same(whisper(), input_features=torch.randn(2, 8, 20), **options)
    assert len(loops) == 3


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["lora", "prompt"],
)
def test_peft(config, loops):
    model = llama()
    wrapped = peft.get_peft_model(model, config).eval()
    assert_unchanged(model, lambda: wrapped.generate(**padded(), max_new_tokens=6))
    assert loops


@pytest.mark.parametrize(
    "name", ["prepare_inputs_for_generation", "_update_model_kwargs_for_generation"]
)
def test_a_models_own_methods_make_the_inputs_of_every_step(name, loops):
    model = llama()
    stock = getattr(model, name)

    def shifted(*args, **kwargs):
        inputs = stock(*args, **kwargs)
        return inputs | {"position_ids": inputs["position_ids"] * 2}

    setattr(model, name, shifted)
    model._validate_model_kwargs = lambda arguments: None
    assert_generates_the_same(model, **padded())
    assert loops


def test_the_usual_settings_take_one_native_call_a_token():
    use_token_loop(model := llama())
    options = {"temperature": 0.7, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.1}
    with torch.profiler.profile() as profile:
        model.generate(**padded(), do_sample=True, min_new_tokens=9, max_new_tokens=9, **options)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["tsquant::cpu_sample"] == 9
    assert not {"tsquant::cpu_process_logits", "aten::sort", "aten::multinomial"} & set(counts)


@pytest.mark.parametrize("make", [llama, t5])
def test_transformers_prepares_only_the_prefill_and_the_first_step(make):
    use_token_loop(model := make())
    with cProfile.Profile() as profile:
        model.generate(**padded(), min_new_tokens=9, max_new_tokens=9)
    method = inspect.unwrap(transformers.GenerationMixin.prepare_inputs_for_generation)
    assert [each.callcount for each in profile.getstats() if each.code is method.__code__] == [2]


def test_a_cache_from_an_earlier_turn(loops):
    model = llama()

    def chat():
        first = model.generate(token_ids(1), max_new_tokens=4, return_dict_in_generate=True)
        name = list(first)[-1]
        ids = torch.cat((first.sequences, token_ids(1, 3)), 1)
        return model.generate(ids, max_new_tokens=4, **{name: first[name]}, **EVERYTHING)

    assert_unchanged(model, chat)
    assert len(loops) == 2


def test_streamers_processors_and_criteria_see_what_they_would(loops):
    model, events = llama(), []

    class Streamer:
        def put(self, tokens):
            events.append(("put", plain(tokens)))

        def end(self):
            events.append("end")

    def processor(ids, scores):
        events.append(("process", plain((ids, scores))))
        return scores.roll(1, -1)

    def criterion(ids, scores):
        events.append(("stop", plain((ids, scores))))
        return ids.shape[1] >= torch.tensor([9, 12, 10])

    # These are not in the native sampler's order, or do not filter to minus infinity.
    processors = [
        transformers.TopKLogitsWarper(30),
        transformers.SuppressTokensLogitsProcessor(range(20)),
        transformers.TopPLogitsWarper(0.9),
        transformers.TemperatureLogitsWarper(0.5),
        transformers.RepetitionPenaltyLogitsProcessor(1.5, prompt_ignore_length=2),
        processor,
        transformers.MinPLogitsWarper(0.2, filter_value=-3.0),
    ]

    def generate(**options):
        events.clear()
        hooks = {"logits_processor": processors, "stopping_criteria": [criterion]}
        result = model.generate(**padded(), **hooks, streamer=Streamer(), **options)
        return result, events.copy()

    assert_unchanged(model, lambda: generate(max_new_tokens=8))
    assert_unchanged(model, lambda: generate(max_new_tokens=8, **EVERYTHING))
    assert len(loops) == 2


def test_sampling_follows_the_seed_and_the_scores_of_transformers(loops):
    model = llama()
    options = {"do_sample": True, "temperature": 1.5, "top_p": 0.8, "repetition_penalty": 1.3}

    def generate(seed, **more):
        torch.manual_seed(seed)
        return model.generate(**padded(), max_new_tokens=6, **options, **more)

    use_token_loop(model)
    ours = generate(1, **EVERYTHING)
    assert torch.equal(generate(1), ours.sequences)
    assert not torch.equal(generate(2), ours.sequences)
    assert len(loops) == 3
    forget_token_loop(model)
    with pytest.MonkeyPatch.context() as patch:
        steps = iter(ours.sequences[:, 7:].split(1, 1))
        patch.setattr(torch, "multinomial", lambda *args, **kwargs: next(steps))
        assert plain(generate(1, **EVERYTHING)) == plain(ours)


def test_samples_have_the_distribution_of_the_scores():
    use_token_loop(model := llama())
    options = {"do_sample": True, "top_k": 6, "num_return_sequences": 2000, "max_new_tokens": 1}
    result = model.generate(
        token_ids(1, 2), return_dict_in_generate=True, output_scores=True, **options
    )
    shares = result.sequences[:, -1].bincount(minlength=96) / 2000
    assert (shares - result.scores[0][0].softmax(0)).abs().max() < 0.04


def test_nan_is_an_error_when_sampling():
    use_token_loop(model := llama())
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RuntimeError, match="`inf` or `nan`"):
        model.generate(token_ids(), do_sample=True, max_new_tokens=2)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 2},
        {"custom_generate": transformers.GenerationMixin._sample},
        {"compile_config": transformers.CompileConfig(), "do_sample": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_other_modes_go_to_transformers(options, loops):
    assert_generates_the_same(llama(), inputs=token_ids(1), **options)
    assert not loops


def test_an_assistant_drafts_in_the_lean_loop(loops):
    model, assistant = llama(), llama(num_hidden_layers=1)
    assert_generates_the_same(model, inputs=token_ids(1), assistant_model=assistant)
    assert not loops
    options = {"max_new_tokens": 6, "assistant_model": assistant}
    assert_unchanged(assistant, lambda: model.generate(token_ids(1), **options))
    assert loops


def test_a_replaced_loop_or_generate_is_respected(loops):
    class Own(transformers.LlamaForCausalLM):
        def _sample(self, *args, **kwargs):
            return self

    use_token_loop(model := llama())
    model.__class__ = Own
    assert model.generate(token_ids(), max_new_tokens=1) is model
    model.generate = own = lambda: None
    for change in (use_token_loop, forget_token_loop):
        change(model)
        assert model.generate is own
    assert not loops


def test_without_the_native_library_transformers_samples(monkeypatch, loops):
    monkeypatch.setattr(cpu, "UNAVAILABLE_BECAUSE", "it was not built")
    monkeypatch.delattr(sampling, "sample")
    assert_generates_the_same(llama(), inputs=token_ids(), do_sample=True)
    assert not loops


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_one_scope_covers_the_steps_and_ends_on_ctrl_c(options):
    use_token_loop(model := t5())
    scopes = []

    def hook(*arguments):
        scopes.append(CHECKED.get())
        if len(scopes) == 4:
            raise KeyboardInterrupt

    model.register_forward_hook(hook)
    with pytest.raises(KeyboardInterrupt):
        model.generate(token_ids(), min_new_tokens=5, max_new_tokens=5, **options)
    assert scopes[1] is not None
    assert all(scope is scopes[1] for scope in scopes[1:])
    assert CHECKED.get() is None
    assert model.generate(token_ids(), min_new_tokens=5, max_new_tokens=5).shape == (2, 6)


def test_threads_share_a_model(loops):
    model = llama()

    def generate(length):
        with torch.device("cpu"):
            return model.generate(token_ids(2, length), max_new_tokens=9, repetition_penalty=1.3)

    expected = plain([generate(length) for length in range(2, 8)])
    use_token_loop(model)
    with ThreadPoolExecutor(3) as pool:
        assert plain(list(pool.map(generate, range(2, 8)))) == expected
    assert len(loops) == 6


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_original_generate(clone, loops):
    use_token_loop(model := llama())
    assert inspect.signature(model.generate) == inspect.signature(llama().generate)
    other = clone(model)
    other.lm_head.weight.data.zero_()
    assert not other.generate(token_ids(), max_new_tokens=2)[:, -2:].any()
    assert not loops
    use_token_loop(other)
    assert not other.generate(token_ids(), max_new_tokens=2)[:, -2:].any()
    assert loops == [transformers.LlamaForCausalLM]


def test_the_weights_are_freed_at_once():
    use_token_loop(model := llama())
    model.generate(token_ids(), max_new_tokens=3, do_sample=True)
    head = weakref.ref(model.lm_head)
    gc.disable()
    try:
        del model
        assert head() is None
    finally:
        gc.enable()


def test_generate_works_on_a_temporary_model(loops):
    revived = []

    def load():
        torch.manual_seed(0)
        use_token_loop(model := llama(), revived.append)
        model.generation_config = transformers.GenerationConfig(max_new_tokens=3)
        return model

    generate, model = load().generate, load()
    assert torch.equal(generate(token_ids()), model.generate(token_ids()))
    assert generate(token_ids()).shape == (2, 10)
    assert [type(each) for each in revived] == [type(model)]
    assert len(loops) == 3
