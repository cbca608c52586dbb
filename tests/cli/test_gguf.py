"""A GGUF file as the MODEL of each command."""

import io
import json
import signal
from pathlib import Path

import pytest
import torch
import transformers
from decoders import decoder, quantized
from gguf_files import exported, float_file, tensors_of
from samples import logits, token_ids
from servers import PATIENCE_SECONDS, needs_the_server, running
from talkers import greedy_answer, tokenizer_with, user
from vocabularies import TEXT, small_tokenizer

import tsquant
from tsquant.interop.gguf.architectures import ARCHITECTURES
from tsquant.interop.gguf.container import open_gguf


@pytest.fixture
def model(run):
    """Writes f32.gguf and q4.gguf, and returns the model of the second."""
    model = decoder()
    float_file(model, Path("f32.gguf"))
    quantized(model, "int4", target="gguf")
    tsquant.export(model, "q4.gguf", to="gguf", tokenizer=tokenizer_with())
    return model


def test_quantize_converts_exactly_and_the_result_goes_out_again(run, model):
    assert "> Hello" in run("quantize", "q4.gguf", "out", "--prompt", "Hello")
    assert logits(transformers.AutoModelForCausalLM.from_pretrained("out")).equal(logits(model))
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert tokenizer.encode(TEXT) == small_tokenizer().encode(TEXT)
    for source in ("out", "q4.gguf"):
        run("export", source, "again.gguf", "--to", "gguf")
        assert tensors_of("again.gguf") == tensors_of("q4.gguf")
    assert open_gguf("again.gguf").metadata == open_gguf("q4.gguf").metadata


@pytest.mark.slow
# AutoTokenizer gives every folder of Qwen2 that model's own steps, whatever its files say.
@pytest.mark.filterwarnings("ignore:.*NFC:tsquant.errors.TsQuantWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_architecture_survives_a_checkpoint(run, kind, dtype):
    source = exported(quantized(decoder(kind, dtype), "int4", target="gguf"), Path("m.gguf"))
    opened, ids = tsquant.from_pretrained(source), token_ids(1, 24)
    opened.save_pretrained("saved")
    opened.tokenizer.save_pretrained("saved")
    run("quantize", source, "converted")
    for folder in ("saved", "converted"):
        assert tsquant.from_pretrained(folder)(ids)[0].equal(opened(ids)[0])
        run("export", folder, "again.gguf", "--to", "gguf")
        assert tensors_of("again.gguf") == tensors_of(source)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_architecture_is_quantized_from_a_float_file(run, kind):
    source, ids = float_file(decoder(kind), Path("m.gguf")), token_ids(1, 24)
    run("quantize", source, "out", "-f", "int4", "--target", "gguf")
    expected = quantized(tsquant.from_pretrained(source), "int4", target="gguf")
    assert tsquant.from_pretrained("out")(ids)[0].equal(expected(ids)[0])


@pytest.mark.parametrize(
    "flags", [("-f", "int8"), ("--embeddings", "int4"), ("--calibration", "self")]
)
def test_quantize_does_not_round_again(run, model, flags):
    assert "would round it again" in run("quantize", "q4.gguf", "out", *flags, status=1)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "flags", [(), ("--bits", "6"), ("-f", "int4", "--calibration", "text.txt")]
)
def test_a_float_file_is_quantized_like_a_float_folder(run, model, flags):
    Path("text.txt").write_text(TEXT * 8, "utf-8")
    opened = tsquant.from_pretrained("f32.gguf")
    opened.save_pretrained("folder")
    opened.tokenizer.save_pretrained("folder")
    for source, out in (("f32.gguf", "first"), ("folder", "second")):
        run("quantize", source, out, *flags)
    assert logits(tsquant.from_pretrained("first")).equal(logits(tsquant.from_pretrained("second")))
    assert Path("first/tokenizer.json").exists()


def test_a_result_folder_that_is_named_like_a_gguf_file_gets_a_warning(run):
    with pytest.warns(tsquant.TsQuantWarning, match="out.gguf will be a folder.*tsquant export"):
        run("quantize", "float", "out.gguf")
    assert Path("out.gguf/config.json").exists()


def test_float_embeddings_can_be_quantized_on_the_way(run):
    model = quantized(decoder(), "int4", embeddings=None, target="gguf")
    tsquant.export(model, "m.gguf", to="gguf", tokenizer=small_tokenizer())
    run("quantize", "m.gguf", "out", "--embeddings", "int8", "--activations", "float")
    opened = tsquant.from_pretrained("out")
    assert opened.lm_head.weight.format.bits == 8
    assert opened.model.layers[0].mlp.up_proj.weight.format.activations == "float"


def test_export_for_vllm_has_the_tokenizer(run):
    pytest.importorskip("compressed_tensors")
    model = quantized(decoder(), "int4", embeddings=None, target="gguf")
    tsquant.export(model, "m.gguf", to="gguf", tokenizer=small_tokenizer())
    run("export", "m.gguf", "out", "--to", "compressed-tensors")
    assert logits(tsquant.from_pretrained("out")).equal(logits(model))
    assert len(transformers.AutoTokenizer.from_pretrained("out")) == len(small_tokenizer())


def test_inspect_and_eval(run, model):
    report = json.loads(run("inspect", "q4.gguf", "--json"))
    assert report["nbytes"] == tsquant.summary(model).nbytes
    Path("text.txt").write_text(TEXT * 8, "utf-8")
    flags = ("--text", "text.txt", "--window", "64", "--windows", "2", "--json")
    rounded, same = (
        json.loads(run("eval", source, "--reference", "f32.gguf", *flags))
        for source in ("q4.gguf", "f32.gguf")
    )
    assert same["kl"] == 0 < rounded["kl"] < 1
    assert "already quantized" in run("eval", "q4.gguf", "--reference", "q4.gguf", *flags, status=1)


@pytest.mark.slow
def test_bench(run, model):
    result = json.loads(run("bench", "q4.gguf", "--no-optimize", "--json"))
    assert result["quantized_nbytes"] == tsquant.summary(model).nbytes


def test_chat(run, model, monkeypatch):
    monkeypatch.setattr("tsquant.cli.common.optimize_", lambda model, kv_cache: None)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
    answer = run("chat", "q4.gguf", "--max-tokens", "6")
    assert answer == greedy_answer(model, [user("Hello")], 6) + "\n"


@pytest.mark.slow
@needs_the_server
def test_serve(model, tmp_path):
    with running(str(tmp_path / "q4.gguf")) as server:
        options = {"model": server.name, "max_tokens": 1, "temperature": 0}
        answer = server.client.chat.completions.create(messages=[user("Hello")], **options)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(PATIENCE_SECONDS) == 0
    assert answer.choices[0].message.content == greedy_answer(model, [user("Hello")], 1)


@pytest.mark.parametrize(
    "arguments",
    [
        ("inspect",),
        ("chat",),
        ("bench",),
        ("quantize", "out"),
        ("export", "out.gguf", "--to", "gguf"),
    ],
)
def test_a_truncated_file_is_refused(run, model, arguments):
    Path("cut.gguf").write_bytes(Path("q4.gguf").read_bytes()[:-100])
    command, *rest = arguments
    assert "cut.gguf" in (error := run(command, "cut.gguf", *rest, status=1))
    assert "truncated" in error
