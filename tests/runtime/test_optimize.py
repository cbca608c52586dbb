"""`optimize_`. A graph takes seconds to compile, so most tests share one model."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import peft
import pytest
import torch
import transformers
from checks import assert_near
from samples import LAYOUTS, logits, mlp, tiny_llama, tiny_moe, token_ids, uneven_values
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import tsquant
from tsquant.integrations.transformers.optimizing.blocks import CompiledBlock
from tsquant.integrations.transformers.optimizing.programs import Program
from tsquant.kernels.cpu import take_last_attention
from tsquant.runtime import compiling

STEPS = {"min_new_tokens": 6, "max_new_tokens": 6}
LOGGED = STEPS | {"return_dict_in_generate": True, "output_logits": True}


def pair(model, *arguments, **options):
    """The model optimized, and an eager twin. Float activations make them agree closely."""
    tsquant.quantize_(model, *arguments, activations="float", **options)
    eager = copy.deepcopy(model)
    tsquant.optimize_(model)
    return model, eager


@contextmanager
def counting():
    """Counts the graphs that are compiled, and the calls of blocks that run compiled and not."""
    with (
        mock.patch.object(compiling, "compile_graph", wraps=compiling.compile_graph) as compiled,
        mock.patch.object(Program, "result", autospec=True, side_effect=Program.result) as ran,
        mock.patch.object(
            CompiledBlock, "__call__", autospec=True, side_effect=CompiledBlock.__call__
        ) as called,
    ):
        yield lambda: (compiled.call_count, ran.call_count, called.call_count - ran.call_count)


@contextmanager
def all_compiled():
    with counting() as counts:
        yield
    compiled, ran, eager = counts()
    assert (compiled, eager) == (0, 0)
    assert ran


def assert_same_generation(model, eager, ids, tolerance=1e-4, **options):
    outputs = []
    for each in (model, eager):
        torch.manual_seed(1)
        outputs.append(each.generate(ids, **LOGGED | copy.deepcopy(options)))
    assert outputs[0].sequences.equal(outputs[1].sequences)
    assert_near(*(torch.stack(each.logits) for each in outputs), tolerance)
    return outputs


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def passing(cache):
    """Transformers has renamed the argument."""
    fields = transformers.modeling_outputs.CausalLMOutputWithPast.__dataclass_fields__
    return {"cache" if "cache" in fields else "past_key_values": cache}


@pytest.fixture(scope="module")
def _llamas():
    torch.manual_seed(0)
    model, eager = pair(tiny_llama(num_hidden_layers=3, initializer_range=0.2), "int4")
    with counting() as counts:
        assert_same_generation(model, eager, token_ids())
    assert counts() == (2, 3 * 4, 3 * 2)
    return model, eager


@pytest.fixture
def llamas(_llamas):
    """Tests may leave the blocks unbound, which costs the next call its speed."""
    _llamas[0].generate(token_ids(), **STEPS)
    return _llamas


class TestOneModel:
    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"do_sample": True, "top_k": 5},
            {"num_beams": 3},
            {"num_return_sequences": 2, "do_sample": True},
        ],
        ids=["greedy", "sampling", "beams", "several"],
    )
    def test_generation(self, llamas, options):
        with all_compiled():
            assert_same_generation(*llamas, token_ids(), **options)

    def test_no_size_compiles_again(self, llamas):
        with all_compiled():
            for batch, length, steps in ((2, 2, 3), (5, 5, 200), (3, 300, 2), (4, 64, 9)):
                limits = {"min_new_tokens": steps, "max_new_tokens": steps}
                assert_same_generation(*llamas, token_ids(batch, length), **limits)

    def test_padding_and_later_turns(self, llamas):
        ids, mask = token_ids(), torch.tensor([[0] * 3 + [1] * 4, [1] * 7])
        first = assert_same_generation(*llamas, ids, attention_mask=mask)
        ids = torch.cat([first[0].sequences, token_ids(2, 4)], 1)
        mask = torch.cat([mask, torch.ones(2, 10).long()], 1)
        expected = llamas[1].generate(ids, attention_mask=mask, **LOGGED)
        with all_compiled():
            # A cache may come from either model.
            for output in first:
                options = LOGGED | passing(cache_of(output))
                actual = llamas[0].generate(ids, attention_mask=mask, **options)
                assert_near(torch.stack(actual.logits), torch.stack(expected.logits), 1e-4)

    def test_streamers_and_stopping_criteria(self, llamas):
        streamer, expected = mock.Mock(), llamas[1].generate(token_ids(), **STEPS)
        criteria = [lambda ids, *_, **__: torch.full((2,), ids.shape[1] == 10)]
        with all_compiled():
            llamas[0].generate(token_ids(), streamer=streamer, stopping_criteria=criteria, **STEPS)
        streamed = [call.args[0].view(2, -1) for call in streamer.put.call_args_list]
        assert torch.cat(streamed, 1).equal(expected[:, :10])

    @pytest.mark.parametrize("how", ["deep", "shallow", "cropped", "pickled"])
    @torch.no_grad()
    def test_a_branch_of_a_cache_leaves_the_other_alone(self, llamas, how):
        model, eager = llamas
        ids = token_ids(2, 8)
        model(ids[:, :1], **passing(cache_of(model(ids))))
        cache = cache_of(model(token_ids()))
        branch = {"deep": copy.deepcopy, "pickled": lambda c: pickle.loads(pickle.dumps(c))}.get(
            how, copy.copy
        )(cache)
        branch.layers = list(map(copy.copy, branch.layers))
        with all_compiled():
            model(ids[:, :1], **passing(cache))
            if how == "cropped":
                branch.crop(-2)
            model(ids[:, 1:2], **passing(branch))
            actual = model(ids[:, 2:3], **passing(cache)).logits
        whole = torch.cat([token_ids(), ids[:, :1], ids[:, 2:3]], 1)
        assert_near(actual, eager(whole).logits[:, -1:], 1e-4)

    @pytest.mark.parametrize("name", ["mlp.up_proj", "input_layernorm"])
    @pytest.mark.parametrize("how", ["copy_", "data", "replace", "load"])
    def test_changed_weights_are_served(self, llamas, name, how):
        old = llamas[0].model.layers[1].get_submodule(name).weight
        new = torch.randn(old.shape) / 4
        new = tsquant.quantize(new, "int4", activations="float") if old.ndim == 2 else new
        for model in llamas:
            module = model.model.layers[1].get_submodule(name)
            if how == "copy_":
                module.weight.data.copy_(new)
            elif how == "data":
                module.weight.data = new.clone()
            elif how == "replace":
                module.weight = nn.Parameter(new.clone(), requires_grad=False)
            else:
                module.load_state_dict({"weight": new.clone()}, assign=True)
        with all_compiled():
            assert_same_generation(*llamas, token_ids(2, 11))

    def test_modes_and_a_second_call_keep_the_graphs(self, llamas):
        with pytest.warns(tsquant.TsQuantWarning, match="training mode"):
            logits(llamas[0].train())
        tsquant.optimize_(llamas[0].eval())
        with all_compiled():
            assert_same_generation(*llamas, token_ids(3, 13))
        assert take_last_attention().endswith("streamed")

    def test_a_hook_is_called_and_named(self, llamas):
        hook = mock.Mock(return_value=None)
        handle = llamas[0].model.layers[0].mlp.register_forward_hook(hook)
        with handle, pytest.warns(tsquant.TsQuantWarning, match="because mlp has a forward hook"):
            assert_same_generation(*llamas, token_ids())
        assert hook.call_count == 6

    @torch.no_grad()
    def test_hidden_states_are_given_and_cost_nothing_later(self, llamas):
        states = [m(token_ids(), output_hidden_states=True).hidden_states for m in llamas]
        assert_near(*map(torch.stack, states), 1e-4)
        llamas[0].generate(token_ids(), **STEPS)
        with all_compiled():
            llamas[0].generate(token_ids(), **STEPS)

    def test_gradients(self, llamas):
        gradients = []
        for model in llamas:
            loss = model(token_ids(), labels=token_ids()).loss
            gradients += torch.autograd.grad(loss, model.model.layers[0].input_layernorm.weight)
        assert_near(*gradients, 1e-4)

    def test_threads_and_inference_mode(self, llamas):
        generate = torch.inference_mode()(lambda n: llamas[0].generate(token_ids(2, n), **STEPS))
        with all_compiled(), ThreadPoolExecutor(3) as pool:
            outputs = list(pool.map(generate, range(4, 10)))
        for length, output in enumerate(outputs, 4):
            assert output.equal(llamas[1].generate(token_ids(2, length), **STEPS))

    def test_it_still_saves_and_copies(self, llamas, tmp_path):
        llamas[0].save_pretrained(tmp_path)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert loaded.config._attn_implementation == "sdpa"
        for each in (loaded, copy.deepcopy(llamas[0])):
            assert_near(logits(each), logits(llamas[1]), 1e-4)
        assert [type(m) for m in llamas[0].modules()] == [type(m) for m in llamas[1].modules()]

    @pytest.mark.slow
    def test_a_static_cache(self, llamas):
        options = {"cache_implementation": "static"}
        assert_same_generation(*llamas, token_ids(), **options)
        with all_compiled():
            assert_same_generation(*llamas, token_ids(3, 9), max_new_tokens=20, **options)

    def test_torch_compile_on_top(self, llamas):
        torch.compiler.reset()
        compiled = torch.compile(llamas[0], backend="aot_eager", fullgraph=True)
        assert_near(logits(compiled), logits(llamas[1]), 1e-4)


def tiny_mistral():
    sizes = {"hidden_size": 64, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.MistralConfig(**sizes, **heads, sliding_window=5, initializer_range=0.2)
    return transformers.MistralForCausalLM(config).eval()


@pytest.mark.parametrize("build", [tiny_mistral, tiny_moe])
@pytest.mark.slow
def test_sliding_windows_and_experts(build):
    model, eager = pair(build(), "int4")
    assert_same_generation(model, eager, token_ids(1))
    with all_compiled():
        assert_same_generation(
            model, eager, token_ids(1, 12), min_new_tokens=150, max_new_tokens=150
        )


@pytest.mark.usefixtures("_traced_only")
def test_layers_that_depend_on_their_index_get_their_own_graphs():
    config = transformers.GPT2Config(
        n_embd=64, n_layer=2, n_head=4, vocab_size=96, initializer_range=0.2
    )
    config.scale_attn_by_inverse_layer_idx = True
    model, eager = pair(transformers.GPT2LMHeadModel(config).eval(), "int8")
    with counting() as counts:
        logits(model)
        assert_near(logits(model), logits(eager), 1e-4)
    assert counts() == (2, 2, 2)


@pytest.mark.usefixtures("_traced_only")
def test_an_adapter_can_be_switched_off():
    base = tiny_llama()
    tsquant.quantize_(base, activations="float")
    plain, config = (
        logits(base),
        peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False),
    )
    model = peft.get_peft_model(base, config).eval()
    adapted = logits(model)
    tsquant.optimize_(model)
    logits(model)
    with all_compiled():
        assert_near(logits(model), adapted, 1e-4)
    with model.disable_adapter():
        assert_near(logits(model), plain, 1e-4)
    with all_compiled(), torch.no_grad():
        model(token_ids(2, 12))


def test_a_branch_on_values_runs_eagerly_and_says_why():
    model = tiny_moe()
    model.set_experts_implementation("eager")
    model, eager = pair(model, "int4")
    with pytest.warns(
        tsquant.TsQuantWarning, match="DecoderLayer runs without compilation, because"
    ):
        assert_same_generation(model, eager, token_ids())


def test_a_block_that_counts_its_calls_keeps_counting():
    class Counting(nn.Identity):
        calls = 0

        def forward(self, input):
            self.calls += 1
            return input * self.calls

    model = tiny_llama(num_hidden_layers=1)
    model.model.layers[0].mlp.act_fn = Counting()
    model, eager = pair(model)
    with pytest.warns(tsquant.TsQuantWarning, match="change with every call"):
        assert_same_generation(model, eager, token_ids(), min_new_tokens=12, max_new_tokens=12)


def test_the_blocks_of_a_budget_share_a_graph():
    model = tiny_llama(num_hidden_layers=4, initializer_range=0.2)
    tsquant.quantize_(model, bits=5.5, activations="float", overrides={"*.2.*.k_proj": "nf4"})
    format = replace(LAYOUTS["lut3-compact"], activations="float")
    weight = tsquant.QuantizedTensor._from_float(uneven_values(80, 64), format)
    model.model.layers[1].mlp.up_proj.weight.data = weight
    eager = copy.deepcopy(model)
    tsquant.optimize_(model)
    formats = [row.format for row in tsquant.summary(model).rows if row.format]
    assert {format.column_scale for format in formats} == {True, False}
    with counting() as counts:
        logits(model)
        assert_near(logits(model), logits(eager), 1e-4)
    assert counts() == (1, 4, 4)


@pytest.fixture
def _traced_only(monkeypatch):
    monkeypatch.setattr(compiling, "_build", lambda module, *_: lambda inputs: module(*inputs))


@pytest.mark.usefixtures("_traced_only")
def test_a_float_weight_with_other_strides_gets_its_own_graph():
    model = tiny_llama()
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.data = weight.data.T.contiguous().T
    tsquant.optimize_(model)
    with counting() as counts:
        logits(model)
    assert counts()[0] == 2


@pytest.mark.usefixtures("_traced_only")
def test_replaced_weights_and_deleted_blocks_are_freed():
    tsquant.optimize_(model := tiny_llama())
    logits(model)
    gc.collect()
    weight = StorageWeakRef(model.model.layers[1].mlp.up_proj.weight.untyped_storage())
    tsquant.quantize_(model)
    gc.collect()
    assert weight.expired()
    logits(model)
    gc.collect()
    block = weakref.ref(model.model.layers[1])
    del model.model.layers
    assert block() is None


def test_an_encoder_says_that_it_is_not_compiled():
    config = transformers.BertConfig(hidden_size=64, num_hidden_layers=1, num_attention_heads=4)
    with pytest.warns(tsquant.TsQuantWarning, match="not a causal language model"):
        tsquant.optimize_(transformers.BertForMaskedLM(config))


def test_dequantize_undoes_it():
    model, _ = pair(tiny_llama())
    tsquant.dequantize_(model)
    with counting() as counts:
        logits(model)
    assert counts() == (0, 0, 0)


def test_other_modules_are_refused():
    with pytest.raises(TypeError, match="Sequential holds none"):
        tsquant.optimize_(mlp())
