"""Tiny models with a chat template, whose answers end only at a limit."""

import copy

import torch
from decoders import decoder, quantized
from vocabularies import small_tokenizer

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def tokenizer_with(template=TEMPLATE):
    tokenizer = copy.deepcopy(small_tokenizer())
    tokenizer.chat_template = template
    return tokenizer


def talker(kind="llama", says=LETTERS, **changes):
    """Returns a model whose generation settings allow only the characters in `says`."""
    torch.manual_seed(0)
    model = decoder(kind, **{"tie_word_embeddings": False} | changes)
    allowed = {token for each in says for token in small_tokenizer().encode(each)}
    model.generation_config.suppress_tokens = sorted({*range(model.config.vocab_size)} - allowed)
    return model


def save_talker(folder, template=TEMPLATE, **changes):
    quantized(talker(**changes), activations="float").save_pretrained(folder)
    tokenizer_with(template).save_pretrained(folder)
    return str(folder)


def greedy_answer(model, messages, count, tokenizer=None):
    """Returns the answer of Transformers' own loop, which starts from an empty cache."""
    tokenizer = tokenizer or tokenizer_with()
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    ids = type(model).generate(model, **inputs, max_new_tokens=count, do_sample=False)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def user(text):
    return {"role": "user", "content": text}
