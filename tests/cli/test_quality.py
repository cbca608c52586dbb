"""`tsquant eval`, and `tsquant quantize` with a budget or calibration."""

import json
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from samples import logits, tiny_llama
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import tsquant

WORDS = ["<unk>", "<s>", "</s>", *(f"é{number}" for number in range(93))]
IDS = random.Random(0).choices(range(3, 96), k=1500)
LINES = [" ".join(WORDS[i] for i in IDS[at : at + 50]) for at in range(0, len(IDS), 50)]
EVAL = ("eval", "out", "--reference", "float", "--window", "100", "--windows", "3", "--text")


@pytest.fixture
def run(run):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    template = "{% for each in messages %}{{ each.content or raise_exception('No') }}{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template).save_pretrained("float")
    tiny_llama(initializer_range=0.2).save_pretrained("float")
    Path("text.txt").write_text("\n".join(LINES), "utf-8")
    run("quantize", "float", "out", "-f", "int4")
    return run


def test_the_figures_are_those_of_the_definitions(run):
    scores = json.loads(run(*EVAL, "text.txt", "--json"))
    ids = F.pad(torch.tensor(IDS[: 3 * 99]).view(3, 99), (1, 0), value=1)
    quantized, plain = map(AutoModelForCausalLM.from_pretrained, ("out", "float"))
    with torch.no_grad():
        ours, theirs = (model(ids, labels=ids) for model in (quantized, plain))
    log_q, log_p = ours.logits.log_softmax(-1), theirs.logits.log_softmax(-1)
    assert scores.pop("kernels") == [quantized.lm_head.weight.kernel] != ["reference"]
    expected = {
        "kl": (log_p.exp() * (log_p - log_q)).sum(-1).mean().item(),
        "perplexity": ours.loss.exp().item(),
        "reference_perplexity": theirs.loss.exp().item(),
        "top1_agreement": (log_q.argmax(-1) == log_p.argmax(-1)).float().mean().item(),
        "bits_per_weight": tsquant.summary(quantized).bits_per_weight,
        "tokens": 300,
        "windows": 3,
    }
    assert scores == pytest.approx(expected, rel=5e-3)
    assert f"{scores['kl']:.4f}" in run(*EVAL, "text.txt")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "auto"])
def test_a_model_is_no_distance_from_itself(run, dtype):
    flags = f"--reference float --text text.txt --dtype {dtype} --json"
    scores = json.loads(run("eval", "float", *flags.split()))
    assert (scores["kl"], scores["top1_agreement"], scores["tokens"]) == (0, 1, 1024)


def test_a_quantized_cache_adds_its_loss(run):
    flags = ("eval", "float", "--reference", "float", "--text", "text.txt", "--json", "--kv-cache")
    int8, int4 = (json.loads(run(*flags, name))["kl"] for name in ("int8", "int4"))
    assert 0 < 10 * int8 < int4


def test_the_plot_finds_the_worst_layer(run):
    run("quantize", "float", "$o_^$", "--override", "*.1.mlp.up_proj=int2")
    output = run("eval", "$o_^$", *EVAL[2:], "text.txt", "--plot", "errors.png", "--json")
    layers = json.loads(output)["layers"]
    assert layers.pop("model.layers.1.mlp.up_proj") > 0.2 > 0.02 > max(layers.values())
    assert len(layers) == 15
    assert Image.open("errors.png").width > 500


def records(wrap):
    return "\n\n".join(json.dumps(wrap(line)) for line in LINES)


SAME_TEXT = {
    "windows.txt": "\ufeff" + "\r\n".join(LINES),
    "strings.jsonl": records(str),
    "objects.JSONL": "\ufeff" + records(lambda line: {"id": 1, "text": line}),
    "chat.jsonl": records(lambda line: {"messages": [{"role": "user", "content": line}]}),
    "array.json": json.dumps([{"text": each} for each in (None, *LINES)], indent=2),
}


def test_every_kind_of_file_gives_the_same(run):
    expected = run(*EVAL, "text.txt")
    for name, text in SAME_TEXT.items():
        Path(name).write_bytes(text.encode())
        assert run(*EVAL, name) == expected, name


def test_only_the_start_of_a_file_is_read(run):
    for name, text in {"long.txt": "\n".join(LINES), "long.jsonl": records(str)}.items():
        Path(name).write_bytes(f"{text}\n".encode() * 20 + b"\xff")
        assert run(*EVAL, name) == run(*EVAL, "text.txt")


BAD_FILES = {
    "blank.txt": (b" \n", "blank.txt: it holds no text"),
    "word.txt": (b"one", "fewer than 2 tokens"),
    "wide.txt": ("é1 é2".encode("utf-16"), "not UTF-8"),
    "half.jsonl": (b'"a \\ud800"', "not UTF-8"),
    "cut.jsonl": (b'"a b"\n{"text": ', "line 2: not valid JSON"),
    "chat.jsonl": (b'{"messages": [{"role": "user", "content": ""}]}', "line 1: the chat template"),
    "keys.jsonl": (b'{"body": "a b"}', 'line 1: expected a string, an object with "text"'),
}


def test_bad_files(run):
    for name, (data, message) in BAD_FILES.items():
        Path(name).write_bytes(data)
        assert message in run(*EVAL, name, status=1)
        assert message in run("quantize", "float", "new", "--calibration", name, status=1)
    assert "absent.txt" in run(*EVAL, "absent.txt", status=1)
    assert "a file or self" in run("quantize", "float", "new", "--calibration", "Self", status=1)
    assert not Path("new").exists()


def test_bad_arguments(run):
    tiny_llama(vocab_size=128).save_pretrained("other")
    tiny_llama().model.save_pretrained("headless")
    for arguments, message in [
        ("--reference other", "not the model that was quantized"),
        ("--reference headless", "needs a causal language model"),
        ("--reference out", "already quantized"),
        ("--window 5000", "longer than the model's 2048 positions"),
        ("--windows 99999", "at most"),
        ("--plot errors.txt", ".png"),
        ("--plot absent/errors.png", "does not exist"),
    ]:
        assert message in run(*EVAL, "text.txt", *arguments.split(), status=1)


@pytest.mark.parametrize("calibration", [None, "self"])
def test_the_command_gives_what_quantize_gives(run, calibration):
    run("quantize", "float", "out", "--bits", "5.2", *["--calibration", "self"] * bool(calibration))
    expected = AutoModelForCausalLM.from_pretrained("float")
    tsquant.quantize_(expected, bits=5.2, calibration=calibration)
    assert logits(AutoModelForCausalLM.from_pretrained("out")).equal(logits(expected))


def test_calibrating_on_a_file(run):
    before = json.loads(run(*EVAL, "text.txt", "--json"))["kl"]
    run("quantize", "float", "out", "-f", "int4", "--calibration", "text.txt")
    assert json.loads(run(*EVAL, "text.txt", "--json"))["kl"] < 0.8 * before


def test_calibrating_on_a_short_file_warns(run):
    Path("short.txt").write_text(LINES[0], "utf-8")
    with pytest.warns(tsquant.TsQuantWarning, match=r"too little .*typically 51\).* at least 80 "):
        run("quantize", "float", "out", "-f", "int4", "--calibration", "short.txt")


def test_a_file_calibrates_an_encoder_and_decoder(run):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_ff=32, num_layers=1, num_heads=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained("float")
    rows = json.loads(run("quantize", "float", "out", "--calibration", "text.txt", "--json"))[
        "rows"
    ]
    assert not any(row["note"] for row in rows)
