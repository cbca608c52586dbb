"""What `tsquant quantize` does to a folder that is not new."""

import json
import os
import sys
from pathlib import Path

import pytest
from checks import run_python
from decoders import decoder, quantized
from folders import read_tree, write_tree
from vocabularies import small_tokenizer

from tsquant import TsQuantWarning
from tsquant.cli.results import RECORD_NAME

BARE = {RECORD_NAME, "config.json", "generation_config.json", "model.safetensors"}
OWN = dict.fromkeys(
    (
        *("model_backup.safetensors", "model-lora.safetensors", "model.fp16.safetensors"),
        *("model-00007-of-00009.safetensors", "adapter_model.safetensors", "tokenizer_notes.json"),
        *("README.md", "1_Pooling/notes.txt", "backup/model.safetensors"),
    ),
    "mine",
)


@pytest.mark.parametrize("writer", ["quantize", "save_pretrained"])
def test_a_rerun_removes_all_of_the_earlier_result_and_nothing_else(run, writer):
    if writer == "quantize":
        for part in (decoder(), small_tokenizer()):
            part.save_pretrained("first")
        write_tree("first", {"1_Pooling/config.json": "{}", "LICENSE": "first", "2_Dense/a": ""})
        run("quantize", "first", "out")
    else:
        quantized(decoder()).save_pretrained("out", max_shard_size="20kB")
        small_tokenizer().save_pretrained("out")
        write_tree("out", {"additional_chat_templates/a.jinja": "", "processor_config.json": "{}"})
    write_tree("out", OWN)
    run("quantize", "float", "out")
    files = read_tree("out")
    assert {name: files[name] for name in files.keys() - BARE} == OWN
    assert {path.name for path in Path("out").iterdir() if path.is_dir()} == {"1_Pooling", "backup"}


def test_the_edits_of_the_user_are_kept(run):
    write_tree("float", dict.fromkeys(("README.md", "modules.json", "chat_template.jinja"), "old"))
    run("quantize", "float", "out")
    Path("float/chat_template.jinja").unlink()
    edits = dict.fromkeys(("README.md", "modules.json", "chat_template.jinja", "vocab.txt"), "mine")
    write_tree("out", edits | {"modules.json.bak": "older"})
    with pytest.warns(TsQuantWarning) as caught:
        run("quantize", "float", "out")
    assert all(any(name in str(each.message) for each in caught) for name in edits)
    files = read_tree("out")
    kept = ("README.md", "modules.json.bak1", "chat_template.jinja.bak", "vocab.txt")
    assert {name: files[name] for name in files.keys() - BARE} == dict.fromkeys(kept, "mine") | {
        "modules.json": "old",
        "modules.json.bak": "older",
    }


def test_a_forged_record_reaches_nothing_outside(run, tmp_path):
    write_tree(".", {"float/notes": "text", "outside/notes": "text"})
    run("quantize", "float", "out")
    Path("out/link").symlink_to(tmp_path / "outside")
    record = json.loads(Path("out", RECORD_NAME).read_text())
    names = ("../outside/notes", str(tmp_path / "outside/notes"), "link/notes")
    Path("out", RECORD_NAME).write_text(json.dumps(record | dict.fromkeys(names, record["notes"])))
    run("quantize", "float", "out")
    assert read_tree("outside") == {"notes": "text"}


def test_results_inside_the_source_are_not_copied(run):
    for _ in range(2):
        run("quantize", "float", "float/int8")
    with pytest.warns(TsQuantWarning, match=r"int8/config.json.*other versions of the model"):
        run("quantize", "float", "float/int4", "-f", "int4")
    assert read_tree("float/int8").keys() == read_tree("float/int4").keys() == BARE


@pytest.mark.skipif(sys.platform == "win32", reason="needs a umask")
def test_every_file_follows_the_umask(run):
    for part in (decoder(), small_tokenizer()):
        part.save_pretrained("source")
    earlier = os.umask(0o027)
    try:
        os.mkdir("all")
        run("quantize", "source", "all/a", "-f", "int4", "--embeddings", "none")
        run("export", "all/a", "all/b", "--to", "compressed-tensors")
        run("export", "all/a", "all/c.gguf", "--to", "gguf")
    finally:
        os.umask(earlier)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in Path("all").rglob("*")}
    assert modes == {(True, 0o750), (False, 0o640)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "command", ["quantize float out", "export saved out --to compressed-tensors"]
)
def test_a_killed_run_does_not_block_the_next(run, tmp_path, command):
    quantized(decoder(), "int4", embeddings=None).save_pretrained("saved")
    os.mkdir("out")
    script = (
        "import os, tsquant.cli; os.fsync = lambda _: os.kill(os.getpid(), 9); tsquant.cli.main()"
    )
    result = run_python("-c", script, *command.split(), cwd=tmp_path, succeeds=False)
    assert (result.returncode, len(os.listdir("out"))) == (-9, 1)
    run(*command.split())
    assert {*os.listdir("out"), RECORD_NAME} == BARE
