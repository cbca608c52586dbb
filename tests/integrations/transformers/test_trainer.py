"""`Trainer` trains whatever is float beside a frozen quantized body."""

import pytest
import torch
import transformers
from checks import assert_near, float_twin, quantized_names, runs_natively
from samples import logits, tiny_llama, token_ids

import tsquant

ROWS = [{"input_ids": ids, "labels": ids} for ids in token_ids()]


def trainer_of(model, folder, **options):
    options = {"max_steps": 4, "learning_rate": 1e-2, "save_steps": 2} | options
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, report_to=[], disable_tqdm=True, **options
    )
    return transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS)


def frozen_body(format="int4", tied=False):
    """The norms are float and trainable, and so is the head unless it is tied."""
    torch.manual_seed(0)
    model = tiny_llama(tie_word_embeddings=tied)
    tsquant.quantize_(model, format, activations="float", skip=() if tied else "lm_head")
    return model


@pytest.mark.parametrize("checkpointing", [False, True])
def test_float_parameters_train_as_in_a_float_twin(tmp_path, checkpointing):
    model = frozen_body()
    twin, names = float_twin(model), quantized_names(model)
    for name in names:
        twin.get_parameter(name).requires_grad_(False)
    before = model.lm_head.weight.detach().clone()
    trainer_of(twin, tmp_path / "twin", gradient_checkpointing=checkpointing).train()
    with runs_natively():
        trainer_of(model, tmp_path, gradient_checkpointing=checkpointing).train()
    assert quantized_names(model) == names
    assert_near(model.lm_head.weight - before, twin.lm_head.weight - before, 1e-3)
    assert_near(logits(model), logits(twin), 1e-3)
    saved = tsquant.from_pretrained(tmp_path / "checkpoint-4")
    assert quantized_names(saved) == names
    assert logits(saved).equal(logits(model))


def test_a_new_head_on_a_quantized_checkpoint(tmp_path):
    frozen_body().save_pretrained(tmp_path / "base")
    auto = transformers.AutoModelForTokenClassification
    model = auto.from_pretrained(tmp_path / "base", num_labels=96)
    trainer = trainer_of(model, tmp_path, save_strategy="no")
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.8 * before


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_resuming_gives_the_same_model(tmp_path, tied, sharded):
    model, resumed = frozen_body(tied=tied), frozen_body(tied=tied)
    trainer_of(model, tmp_path).train()
    folder = tmp_path / "checkpoint-2"
    if sharded:
        tsquant.from_pretrained(folder).save_pretrained(tmp_path / "shards", max_shard_size="5KB")
        (folder / "model.safetensors").unlink()
        for file in (tmp_path / "shards").glob("model*"):
            file.rename(folder / file.name)
    trainer_of(resumed, tmp_path / "again").train(resume_from_checkpoint=str(folder))
    assert logits(resumed).equal(logits(model))


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = frozen_body().model.requires_grad_(False), torch.nn.Linear(64, 96)

    def forward(self, input_ids, labels):
        scores = self.head(self.body(input_ids).last_hidden_state)
        return {"loss": torch.nn.functional.cross_entropy(scores.mT, labels)}


def test_a_module_of_the_users_own_resumes_exactly(tmp_path):
    model, resumed = Classifier(), Classifier()
    with pytest.warns(tsquant.TsQuantWarning, match="stored as floats"):
        trainer_of(model, tmp_path).train()
    trainer = trainer_of(resumed, tmp_path, save_strategy="no")
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert quantized_names(resumed) == quantized_names(model) != set()
    assert all(map(torch.equal, resumed.parameters(), model.parameters()))


@pytest.mark.slow
def test_trainer_compiles_the_model(tmp_path):
    model, eager = frozen_body(), frozen_body()
    trainer_of(eager, tmp_path, save_strategy="no").train()
    trainer_of(model, tmp_path, save_strategy="no", torch_compile_backend="aot_eager").train()
    assert_near(logits(model), logits(eager), 1e-3)


def test_loading_the_best_model_at_the_end(tmp_path):
    model = frozen_body()
    # The highest loss counts as the best, so that the best checkpoint is not the last.
    options = {"eval_strategy": "steps", "eval_steps": 2, "greater_is_better": True}
    trainer_of(model, tmp_path, load_best_model_at_end=True, **options).train()
    assert logits(model).equal(logits(tsquant.from_pretrained(tmp_path / "checkpoint-2")))


@pytest.mark.parametrize("format", ["lut4", "int8"])
def test_resuming_on_another_body_is_refused(tmp_path, format):
    trainer_of(frozen_body(), tmp_path, max_steps=2).train()
    with pytest.raises(tsquant.CheckpointError, match=r"q_proj.weight.*from_pretrained"):
        trainer_of(frozen_body(format), tmp_path).train(resume_from_checkpoint=True)
