"""A quantized weight that PEFT means to train in full trains as a float one does."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from checks import assert_near, float_twin, quantized_names
from samples import logits, mlp, tiny_llama, tiny_moe, token_ids

import tsquant


def quantized(model):
    tsquant.quantize_(model, "int4", activations="float")
    return model


def distilbert():
    sizes = {"vocab_size": 96, "dim": 64, "hidden_dim": 80, "n_layers": 1, "n_heads": 4}
    config = transformers.DistilBertConfig(**sizes, num_labels=20)
    return transformers.DistilBertForSequenceClassification(config).eval()


def gpt2():
    sizes = {"vocab_size": 96, "n_embd": 64, "n_layer": 1, "n_head": 4, "n_positions": 16}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()


def train(model):
    """Returns how far each trainable parameter moved."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    before = {name: p.detach().clone() for name, p in trained.items()}
    optimizer = torch.optim.SGD(trained.values(), lr=0.05)
    for _ in range(3):
        model(token_ids()).logits.logsumexp(-1).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: p.detach() - before[name] for name, p in trained.items()}


def assert_trains_like(model, twin):
    torch.testing.assert_close(train(model), train(twin), rtol=1e-3, atol=1e-6)
    assert_near(logits(model), logits(twin), 1e-4)


def attach(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, **options)).eval()


ADAPTERS = {
    "classifier": (distilbert, {"task_type": "SEQ_CLS", "target_modules": ["q_lin"]}),
    "tied-head": (tiny_llama, {"modules_to_save": ["lm_head"]}),
    "kept-tied": (tiny_llama, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "conv1d": (gpt2, {"modules_to_save": ["mlp"], "fan_in_fan_out": True}),
    "experts": (tiny_moe, {"modules_to_save": ["experts"], "target_modules": ["q_proj"]}),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_modules_to_save_train_save_and_load_as_floats(tmp_path, name):
    build, options = ADAPTERS[name]
    base = quantized(build())
    model, twin = attach(copy.deepcopy(base), **options), attach(float_twin(base), **options)
    assert len(quantized_names(model)) == len(quantized_names(base))
    assert_trains_like(model, twin)

    model.save_pretrained(tmp_path, save_embedding_layers=False)
    again = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert logits(again).equal(logits(model))
    if name != "kept-tied":  # PEFT does not tie a second adapter's copies, in a float model either.
        again.load_adapter(tmp_path, "second")
        again.set_adapter("second")
        assert logits(again).equal(logits(model))
    with model.disable_adapter():
        assert logits(model).equal(logits(base))
    assert len(quantized_names(model)) == len(quantized_names(base))


def test_the_adapter_methods_of_transformers(tmp_path):
    base = quantized(tiny_llama(tie_word_embeddings=False))
    model, twin = copy.deepcopy(base), float_twin(base)
    for each in (model, twin):
        torch.manual_seed(1)
        each.add_adapter(peft.LoraConfig(r=4, modules_to_save=["lm_head"]))
    assert_trains_like(model, twin)
    model.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert logits(again).equal(logits(model))
    # Transformers 5.17 does not load this copy of the head, into a float model either.
    if not transformers.__version__.startswith("5.17."):
        base.load_adapter(tmp_path)
        assert logits(base).equal(logits(model))


UNFREEZE = {
    "module": lambda module: module.requires_grad_(),
    "attribute": lambda module: [setattr(p, "requires_grad", True) for p in module.parameters()],
}


@pytest.mark.filterwarnings("ignore:.*has no fused kernel")
@pytest.mark.parametrize("how", UNFREEZE)
def test_a_weight_that_a_user_unfreezes_stays_quantized(how):
    names = quantized_names(model := quantized(tiny_llama()))
    UNFREEZE[how](model)
    assert quantized_names(model) == names
    with pytest.warns(tsquant.TsQuantWarning, match="rounds a quantized weight again.*dequantize_"):
        train(model)


def test_a_dequantized_layer_trains_as_a_float_one(tmp_path):
    model = quantized(tiny_llama()).requires_grad_(False)
    twin = float_twin(model).requires_grad_(False)
    tsquant.dequantize_(model.model.layers[1])
    for each in (model, twin):
        each.model.layers[1].requires_grad_()
    assert_trains_like(model, twin)
    model.save_pretrained(tmp_path)
    assert logits(tsquant.from_pretrained(tmp_path)).equal(logits(model))


def test_loading_and_copying_leave_weights_quantized():
    model, skeleton = quantized(mlp()), mlp()
    names = quantized_names(model)
    skeleton.load_state_dict(model.state_dict(keep_vars=True), assign=True)
    assert skeleton[0].weight.requires_grad
    for each in (model, skeleton, copy.deepcopy(skeleton), pickle.loads(pickle.dumps(skeleton))):
        assert quantized_names(each) == names


def test_quantizing_what_the_user_left_trainable_warns():
    model = distilbert()
    model.distilbert.requires_grad_(False)
    with pytest.warns(tsquant.TsQuantWarning, match=r"froze pre_classifier.weight and 1 more"):
        quantized(model)
