"""Streaming must write what `from_pretrained` and `save_pretrained` would."""

import json
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from samples import logits, tiny_llama, tiny_moe
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import tsquant
from tsquant.checkpoint import checkpoint_files, open_checkpoint, shards
from tsquant.checkpoint.lazy import LazyTensors
from tsquant.errors import TsQuantWarning
from tsquant.integrations.transformers.pretrained import load_pretrained
from tsquant.integrations.transformers.streaming import quantize_checkpoint

SIDES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
EXPERTS = "model.layers.0.mlp.experts"


def build(name, **settings):
    model_class = getattr(transformers, name)
    return lambda: model_class(model_class.config_class(**settings))


MODELS = {
    "tied": tiny_llama,
    "experts": tiny_moe,
    "conv1d": build("GPT2LMHeadModel", **SIDES, bos_token_id=1, eos_token_id=2),
    "renamed": build("MixtralForCausalLM", **SIDES, intermediate_size=48, num_key_value_heads=2),
    "split": build("NomicBertModel", **SIDES, intermediate_size=48),
    "tied-bias": build("BertForMaskedLM", **SIDES, intermediate_size=48),
    "kept-in-float32": build("T5ForConditionalGeneration", **SIDES, d_ff=48, d_kv=16),
}


def stream(folder, config, dtype="auto"):
    (folder / "out").mkdir()
    return quantize_checkpoint(str(folder / "float"), dtype, config, folder / "out")


def assert_same_as_in_memory(folder, config, dtype="auto", **settings):
    report = stream(folder, config, dtype)
    model = load_pretrained(str(folder / "float"), dtype, config)
    model.config.update(settings)
    model.save_pretrained(folder / "expected")
    actual, expected = (open_checkpoint(checkpoint_files(folder / n)) for n in ("out", "expected"))
    assert actual.manifest == expected.manifest
    torch.testing.assert_close(actual.tensors, expected.tensors, rtol=0, atol=0)
    assert report.to_dict() == tsquant.summary(model).to_dict()
    for path in (folder / "expected").glob("*config.json"):
        assert json.loads((folder / "out" / path.name).read_text()) == json.loads(path.read_text())
    return model


def edit(folder, change):
    path = folder / "float/model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


@pytest.mark.parametrize("name", MODELS)
def test_models(name, tmp_path):
    MODELS[name]().save_pretrained(tmp_path / "float", max_shard_size="40kB")
    assert_same_as_in_memory(tmp_path, tsquant.TsQuantConfig("int4"), "float16")


@pytest.mark.parametrize("name", ["tied", "experts"])
def test_budgets(name, tmp_path):
    MODELS[name](num_hidden_layers=1).bfloat16().save_pretrained(tmp_path / "float")
    assert_same_as_in_memory(tmp_path, tsquant.TsQuantConfig(bits=6, skip=["*.o_proj"]))


@pytest.mark.parametrize("head", ["alone", "equal", "different"])
def test_ties_in_a_checkpoint(head, tmp_path):
    def change(tensors):
        take = tensors.pop if head == "alone" else tensors.get
        tensors["lm_head.weight"] = take("model.embed_tokens.weight") * (1 + (head == "different"))

    tiny_llama().save_pretrained(tmp_path / "float")
    edit(tmp_path, change)
    # Transformers parts the two as well, but goes on declaring the tie.
    is_tied = head != "different"
    model = assert_same_as_in_memory(tmp_path, tsquant.TsQuantConfig(), tie_word_embeddings=is_tied)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied


def test_a_result_in_several_shards_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 20_000)
    tiny_llama().save_pretrained(tmp_path / "float")
    model = assert_same_as_in_memory(tmp_path, tsquant.TsQuantConfig("int3"))
    assert len(checkpoint_files(tmp_path / "out")) > 1
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {".json", ".safetensors"}
    assert logits(AutoModelForCausalLM.from_pretrained(tmp_path / "out")).equal(logits(model))


@pytest.mark.parametrize("expert", [0, 3])
def test_one_expert_widens_the_scales_of_its_stack(expert, tmp_path):
    tiny_moe(num_hidden_layers=1).save_pretrained(tmp_path / "float")
    edit(tmp_path, lambda tensors: tensors[f"{EXPERTS}.{expert}.up_proj.weight"].mul_(1e7))
    config = tsquant.TsQuantConfig("int4", skip="*.down_proj")
    experts = assert_same_as_in_memory(tmp_path, config).get_submodule(EXPERTS)
    assert experts.gate_up_proj.format.scale_type == "bfloat16"


@pytest.mark.parametrize("options", [{"bits": 6}, {"skip": "*.experts"}])
def test_a_stack_of_experts_is_never_whole_in_memory(options, tmp_path):
    class Stacks(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.ndim > 2 and not result.is_meta:
                self.count += len(result) == 7
            return result

    model = tiny_moe(num_hidden_layers=1, num_experts=7)
    model.save_pretrained(tmp_path / "float")
    with Stacks() as streamed:
        stream(tmp_path, tsquant.TsQuantConfig(**options))
    with Stacks() as whole:
        model.get_submodule(EXPERTS).down_proj.clone()
    assert (streamed.count, whole.count) == (0, 1)


def test_each_tensor_is_freed_before_the_next_is_read(tmp_path, monkeypatch):
    read, seen = LazyTensors.read, []

    def watched(self, key):
        assert not any(earlier() is not None for earlier in seen)
        seen.append(weakref.ref(tensor := read(self, key)))
        return tensor

    monkeypatch.setattr(LazyTensors, "read", watched)
    tiny_llama(num_hidden_layers=1).save_pretrained(tmp_path / "float")
    stream(tmp_path, tsquant.TsQuantConfig(bits=6))
    assert len(seen) == 2 * len(load_file(tmp_path / "float/model.safetensors"))


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(UP), f"lacks {UP}"),
        (lambda tensors: tensors[UP].fill_(torch.nan), f"{UP}: the weight holds NaN"),
        (lambda tensors: tensors.update({UP: tensors[UP][1:]}), "does not fit its config"),
        (lambda tensors: tensors.update({UP: tensors[UP].char()}), "is stored as I8"),
    ],
)
def test_bad_tensors(change, message, tmp_path):
    tiny_llama().save_pretrained(tmp_path / "float")
    edit(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        stream(tmp_path, tsquant.TsQuantConfig())


def test_a_missing_expert(tmp_path):
    tiny_moe().save_pretrained(tmp_path / "float")
    edit(tmp_path, lambda tensors: tensors.pop(f"{EXPERTS}.3.up_proj.weight"))
    with pytest.raises(ValueError, match="gate_up_proj cannot be made from its stored parts"):
        stream(tmp_path, tsquant.TsQuantConfig())


def test_an_unused_tensor_is_named(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "float")
    edit(tmp_path, lambda tensors: tensors.update(extra=torch.ones(2)))
    with pytest.warns(TsQuantWarning, match="no use for extra"):
        stream(tmp_path, tsquant.TsQuantConfig())
