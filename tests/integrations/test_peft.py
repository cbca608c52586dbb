import copy

import peft
import pytest
import torch
import transformers
from checks import assert_near, float_twin, quantized_names, relative_error, runs_natively
from samples import SMOLLM, logits, tiny_llama, tiny_moe, token_ids
from transformers import AutoModelForCausalLM as Auto

import tsquant


def with_lora(model, **options):
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=2, **options)).eval()


def quantized(model, format="int8"):
    tsquant.quantize_(model, format)
    return model


@pytest.mark.parametrize("route", ["from_pretrained", "quantize_", "after-attaching"])
def test_lora_trains_saves_and_loads(tmp_path, route):
    model, config = tiny_llama(), tsquant.TsQuantConfig("int4")
    model.save_pretrained(tmp_path / "float")

    def load():
        return Auto.from_pretrained(tmp_path / "float", quantization_config=config)

    model = {"from_pretrained": load, "quantize_": lambda: quantized(model, config)}.get(
        route, lambda: model
    )()
    model = with_lora(model, init_lora_weights=True, task_type="CAUSAL_LM")
    if route == "after-attaching":
        tsquant.quantize_(model, config)
    assert not [name for name in quantized_names(model) if "lora" in name]
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=12,
        learning_rate=2e-2,
        gradient_checkpointing=True,
        logging_steps=1,
        save_steps=12,
        use_cpu=True,
        report_to=[],
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in token_ids()]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    with runs_natively():
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.9 * losses[0]

    adapter, expected = tmp_path / "run/checkpoint-12", logits(model.eval())
    assert logits(peft.PeftModel.from_pretrained(load(), adapter)).equal(expected)
    direct = load()
    direct.load_adapter(adapter)
    direct.save_pretrained(tmp_path / "adapter")
    assert logits(peft.PeftModel.from_pretrained(load(), tmp_path / "adapter")).equal(expected)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.filterwarnings("ignore:.*has no fused kernel")
def test_a_merge_keeps_the_adapter_and_warns_of_rounding(tmp_path, safe_merge, use_dora):
    model = quantized(tiny_llama())
    names, base = quantized_names(model), logits(model)
    model = with_lora(model, use_dora=use_dora)
    expected = logits(model)
    assert relative_error(base, expected) > 0.2
    with pytest.warns(tsquant.TsQuantWarning, match="rounds a quantized weight again"):
        merged = model.merge_and_unload(safe_merge=safe_merge)
    assert quantized_names(merged) == names
    assert_near(logits(merged), expected, 0.03)
    merged.save_pretrained(tmp_path)
    assert logits(Auto.from_pretrained(tmp_path)).equal(logits(merged))


def test_the_lossless_merge(tmp_path):
    model = with_lora(quantized(tiny_llama(), "int4"))
    tsquant.dequantize_(model)
    expected = logits(model)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert_near(logits(Auto.from_pretrained(tmp_path)), expected, 1e-5)


def test_prepare_model_for_kbit_training():
    model = peft.prepare_model_for_kbit_training(quantized(tiny_llama().bfloat16(), "int4"))
    model = with_lora(model).train()
    with runs_natively():
        model(token_ids(), labels=token_ids()).loss.backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)


@pytest.mark.filterwarnings("ignore:.*has no fused kernel")
def test_lora_on_experts_and_embeddings():
    model = with_lora(
        quantized(tiny_moe()),
        target_modules=["embed_tokens"],
        target_parameters=["experts.down_proj"],
    )
    assert_near(logits(model), logits(float_twin(model)))


def test_an_adapter_that_includes_base_weights_saves(tmp_path):
    base = quantized(tiny_llama(tie_word_embeddings=False))
    model = with_lora(copy.deepcopy(base), target_modules=["lm_head", "embed_tokens"])
    with pytest.warns(tsquant.TsQuantWarning, match="stored as floats"):
        model.save_pretrained(tmp_path)
    assert logits(peft.PeftModel.from_pretrained(base, tmp_path)).equal(logits(model))


@pytest.mark.filterwarnings("ignore::tsquant.TsQuantWarning")
def test_an_initialisation_that_rewrites_the_base_weight():
    model = quantized(tiny_llama())
    expected = logits(model)
    assert_near(logits(with_lora(model, init_lora_weights="olora")), expected, 0.05)


def test_trl_trains_with_the_head_on_the_kernel(tmp_path):
    """Its loss multiplies slices of the head into buffers. Any fallback would warn, and so fail."""
    import datasets
    import trl

    def losses(model):
        torch.manual_seed(0)
        options = {"max_steps": 3, "logging_steps": 1, "learning_rate": 2e-2, "bf16": False}
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(tmp_path, use_cpu=True, save_strategy="no", report_to=[], **options),
            train_dataset=datasets.Dataset.from_dict({"input_ids": token_ids().tolist()}),
            processing_class=transformers.AutoTokenizer.from_pretrained(SMOLLM),
            peft_config=peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]),
        )
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    model = quantized(tiny_llama())
    expected = losses(float_twin(model))
    with runs_natively():
        assert losses(model) == pytest.approx(expected, abs=0.005)
    assert expected[-1] < expected[0] - 0.02
