"""Quantization-aware training of whole models: starting it, saving its result, and ending it."""

import copy
import io

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from samples import correlated_inputs, logits, mlp, tiny_llama, tiny_moe, token_ids
from torch import nn
from torchao.quantization import Int4WeightOnlyConfig, Int8WeightOnlyConfig
from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig
from vocabularies import SIZE, small_tokenizer

import tsquant
from tsquant import QuantizedTensor
from tsquant.errors import CheckpointError, TsQuantWarning
from tsquant.tensor import TrainableWeight


def tiny_gpt2():
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=96, n_positions=32)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.loss_type = "ForCausalLM"  # Without one it logs a warning, which breaks a compiled graph.
    return model


def moe(implementation):
    return lambda: tiny_moe(
        num_experts=4, num_hidden_layers=1, experts_implementation=implementation
    )


MODELS = {"llama": tiny_llama, "gpt2": tiny_gpt2} | {
    name: moe(name) for name in ("eager", "grouped_mm", "batched_mm")
}


def masters(model):
    return {n: p._master for n, p in model.named_parameters() if isinstance(p, TrainableWeight)}


def gradients(model):
    model.zero_grad()
    model(token_ids(), labels=token_ids(), use_cache=False).loss.backward()
    return {name: each.grad for name, each in model.named_parameters()}


def trained(model, *format, **options):
    tsquant.quantize_(model, *format, trainable=True, **options)
    before, optimizer = logits(model), torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(2):
        gradients(model)
        optimizer.step()
    assert not logits(model).equal(before)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_those_of_a_float_model_with_the_rounded_values(name):
    model = MODELS[name]()
    tsquant.quantize_(model, "int3", activations="float", trainable=True)
    twin = copy.deepcopy(model)
    tsquant.dequantize_(twin)
    assert {type(each) for each in twin.parameters()} == {nn.Parameter}
    assert not hasattr(twin, "hf_quantizer")
    assert "save_pretrained" not in vars(twin)
    torch.testing.assert_close(gradients(model), gradients(twin), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_saving_writes_an_ordinary_checkpoint_with_the_outputs_of_training(name, tmp_path):
    model = trained(MODELS[name](), "int4")
    model.save_pretrained(tmp_path / "trained")
    tsquant.save(model, tmp_path / "file")
    assert masters(model)
    plain, filled = MODELS[name](), MODELS[name]()
    tsquant.quantize_(plain, "int4")
    plain.save_pretrained(tmp_path / "plain")
    files = [load_file(tmp_path / each / "model.safetensors") for each in ("trained", "plain")]
    assert files[0].keys() == files[1].keys()
    tsquant.load(filled, tmp_path / "file")
    implementation = model.config._experts_implementation
    opened = tsquant.from_pretrained(tmp_path / "trained", experts_implementation=implementation)
    assert logits(opened).equal(logits(model))
    assert logits(filled).equal(logits(model))


@pytest.mark.parametrize("to", ["gguf", "compressed-tensors"])
def test_an_export_has_the_trained_values_and_leaves_the_masters(to, tmp_path):
    model = trained(tiny_llama(vocab_size=SIZE, intermediate_size=64), "int4", target=to)
    parameters, path = list(model.parameters()), tmp_path / ("m.gguf" if to == "gguf" else "m")
    tsquant.export(model, path, to=to, tokenizer=small_tokenizer())
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    exported, own = (m.model.layers[0].mlp.up_proj for m in (tsquant.from_pretrained(path), model))
    assert exported.weight.dequantize().equal(own.weight.dequantize())


@pytest.mark.parametrize("options", [{"format": "int3"}, {"bits": 4.5}], ids=str)
def test_training_starts_from_the_calibrated_result(options):
    model, data = mlp(), correlated_inputs(500, 64).split(100)
    calibrated, original = copy.deepcopy(model), model[0].weight.detach().clone()
    tsquant.quantize_(calibrated, **options, calibration=data)
    tsquant.quantize_(model, **options, calibration=data, trainable=True)
    for layer in (0, 2):
        ours, theirs = model[layer].weight._frozen(), calibrated[layer].weight
        assert ours.format == theirs.format
        torch.testing.assert_close(ours._components(), theirs._components(), atol=0, rtol=0)
    master, rounded = model[0].weight._master, calibrated[0].weight.dequantize()
    assert 0 < (master - original).norm() < (rounded - original).norm()


def test_a_budget_holds_after_training(tmp_path):
    model = trained(tiny_llama(), bits=5)
    model.save_pretrained(tmp_path)
    opened = tsquant.from_pretrained(tmp_path)
    assert tsquant.summary(model).nbytes == tsquant.summary(opened).nbytes
    assert tsquant.summary(opened).bits_per_weight <= 5
    assert logits(opened).equal(logits(model))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(is_reentrant):
    model = tiny_llama().train()
    tsquant.quantize_(model, "int4", trainable=True)
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    torch.testing.assert_close(gradients(model), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "batched_mm"])
def test_a_compiled_model_has_the_same_gradients(name):
    torch.compiler.reset()
    model = MODELS[name]()
    tsquant.quantize_(model, "int4", activations="float", trainable=True)
    expected = gradients(model)
    model.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(gradients(model), expected)


def test_training_starts_and_ends_on_a_quantized_model_without_changing_it():
    model = tiny_llama()
    tsquant.quantize_(model, "int4", skip="*.mlp")
    expected = logits(model)
    report = tsquant.quantize_(model, trainable=True)
    assert [row.note for row in report.rows if row.format] == ["trainable"] * 9
    assert "weight=int4 g32 trainable" in repr(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.requires_grad
    assert logits(model).equal(expected)
    assert model.generate(token_ids(), max_new_tokens=2, min_new_tokens=2).shape == (2, 9)
    with pytest.raises(ValueError, match=r"Call tsquant.quantize_\(model\) first"):
        tsquant.optimize_(model)
    tsquant.quantize_(model, skip="*")
    assert len(masters(model)) == 9
    tsquant.quantize_(model)
    assert sum(type(each) is QuantizedTensor for each in model.parameters()) == 9
    assert logits(model).equal(expected)


def test_options_select_the_weights_that_start_or_stop_training():
    model = mlp()
    tsquant.quantize_(model, "int4")
    tsquant.quantize_(model, "int4", skip="0", trainable=True)
    assert list(masters(model)) == ["2.weight"]
    with pytest.warns(TsQuantWarning, match="keep their format"):
        tsquant.quantize_(model, "int2")
    assert not masters(model)


def test_a_whole_model_is_pickled_with_its_masters(tmp_path):
    model, file = trained(tiny_llama(), "int4"), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    restored = torch.load(file, weights_only=False)
    torch.testing.assert_close(masters(restored), masters(model), atol=0, rtol=0)
    restored.save_pretrained(tmp_path)
    assert logits(tsquant.from_pretrained(tmp_path)).equal(logits(model))


def test_lora_trains_beside_masters_and_merges_into_them():
    model = tiny_llama()
    tsquant.quantize_(model, "int4", trainable=True)
    name = "model.layers.0.self_attn.q_proj"
    before = masters(model)[f"{name}.weight"].clone()
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    assert any(each is not None for each in gradients(model).values())
    delta = model.base_model.model.get_submodule(name).get_delta_weight("default")
    torch.testing.assert_close(masters(model.merge_and_unload())[f"{name}.weight"], before + delta)


def test_what_cannot_train_or_be_saved_is_named(tmp_path):
    model = mlp()
    nn.init.zeros_(model[2].weight)
    with pytest.raises(TypeError, match="True or False"):
        tsquant.quantize_(model, trainable="yes")
    with pytest.warns(TsQuantWarning, match="2.weight is all zeros"):
        tsquant.quantize_(model, trainable=True)
    model[0].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"0\.weight.*NaN"):
        tsquant.save(model, tmp_path / "file")


def run_trainer(folder, seed, resume=None, **settings):
    torch.manual_seed(seed)
    model = tiny_llama(num_hidden_layers=1)
    tsquant.quantize_(model, settings.pop("format", "int4"), trainable=True)
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, save_steps=2, learning_rate=1e-3, use_cpu=True, **settings
    )
    data = [{"input_ids": ids, "labels": ids} for ids in token_ids(16)]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train(resume and str(resume))
    return trainer


def test_trainer_resumes_with_the_masters_and_its_final_save_has_none(tmp_path):
    whole, checkpoint = run_trainer(tmp_path / "a", 0), tmp_path / "a/checkpoint-2"
    resumed = run_trainer(tmp_path / "b", 1, checkpoint)
    torch.testing.assert_close(masters(resumed.model), masters(whole.model), atol=0, rtol=0)
    opened, outcome = tsquant.from_pretrained(tmp_path / "a/checkpoint-4", output_loading_info=True)
    assert not outcome["unexpected_keys"]
    assert logits(opened).equal(logits(whole.model.eval()))
    whole.save_model(tmp_path / "final")
    final = load_file(tmp_path / "final/model.safetensors")
    assert not any("master" in key for key in final)
    with pytest.raises(CheckpointError, match="has no master of"):
        whole.model.load_state_dict(final, strict=False)
    with pytest.raises(CheckpointError, match="another format"):
        run_trainer(tmp_path / "c", 0, checkpoint, format="nf4")


def test_masters_come_back_from_a_checkpoint_of_several_files(tmp_path):
    model, other = trained(tiny_llama(), "int4"), trained(tiny_llama(), "int4")
    model.save_pretrained(folder := tmp_path / "checkpoint-1", max_shard_size="100KB")
    transformers.trainer_utils.load_sharded_checkpoint(other, folder, strict=False)
    torch.testing.assert_close(masters(other), masters(model), atol=0, rtol=0)
    assert logits(other).equal(logits(model))


def test_torchaos_two_steps():
    model, base = tiny_llama(), Int4WeightOnlyConfig(group_size=32)
    with pytest.raises(ValueError, match='step="prepare" before'):
        tsquant.quantize_(model, QATConfig(base, step="convert"))
    trained(model, QATConfig(base, step="prepare"))
    assert type(model.model.embed_tokens.weight) is nn.Parameter
    expected, head, floats = logits(model), masters(model)["lm_head.weight"], copy.deepcopy(model)
    with pytest.raises(ValueError, match="cannot be converted to int8"):
        tsquant.quantize_(model, QATConfig(Int8WeightOnlyConfig(), step="convert"))
    tsquant.quantize_(model, QATConfig(base, step="convert"))
    assert not masters(model)
    assert str(model.lm_head.weight.format) == "int4 g32 zero_point=float"
    assert logits(model).equal(expected)
    tsquant.quantize_(floats, QATConfig(step="convert"))
    assert type(floats.lm_head.weight) is nn.Parameter
    assert floats.lm_head.weight.equal(head)
    with pytest.raises(ValueError, match="name no stored format"):
        tsquant.quantize_(
            floats, QATConfig(weight_config=IntxFakeQuantizeConfig(torch.int4, group_size=32))
        )
