"""Runs the snippets of the README and the docs."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from checks import run_python
from samples import SMOLLM, tiny_llama
from tampering import read_raw
from torch import nn
from transformers import AutoTokenizer
from vocabularies import SIZE, small_tokenizer

import tsquant
from tsquant import cli
from tsquant.formats.bits import pack_bits

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in sorted(PAGES) if blocks(page, "python")])
def test_python_snippets_run_without_a_warning(page):
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {})


def test_commands(capsys):
    (block,) = blocks("usage.md", "console")
    for line in block.splitlines():
        cli.app(shlex.split(line)[2:], standalone_mode=False)
        assert "kernel" in (output := capsys.readouterr().out) or "int6 g32" in output


def test_calibration_commands(capsys):
    """On a tiny model, since the real one takes minutes."""
    for part in (tiny_llama(vocab_size=SIZE, hidden_size=128), small_tokenizer()):
        part.save_pretrained("tiny")
    Path("sample.txt").write_text("The ferry left at dawn with a crate of lemons.")
    for line in blocks("calibration.md", "console")[0].replace(SMOLLM, "tiny").splitlines():
        cli.app(shlex.split(line)[2:], standalone_mode=False)
    assert "KL divergence" in capsys.readouterr().out
    assert Path("errors.png").exists()


def test_the_first_command_of_the_readme(tmp_path):
    arguments = shlex.split(blocks("README.md", "sh")[0].partition("bin/tsquant")[2])
    output = run_python("-m", "tsquant", *arguments, cwd=tmp_path).stdout
    assert "bits per weight" in output
    assert "Paris" in output
    assert AutoTokenizer.from_pretrained(tmp_path / arguments[2]).chat_template


def test_ci_runs_the_second_command_of_the_readme():
    assert blocks("README.md", "sh")[1] in (ROOT / ".ci/run").read_text()


@pytest.mark.slow
def test_the_loss_of_the_qlora_example_falls():
    _, losses = runpy.run_path(str(ROOT / "docs/qlora.py"))["train"](steps=3)
    assert losses[-1] < 0.8 * losses[0]


def test_the_examples_of_the_checkpoint_layout():
    model = nn.ModuleDict({"embed": nn.Embedding(96, 64), "head": nn.Linear(64, 96)})
    model.head.weight = model.embed.weight
    tsquant.quantize_(model, embeddings="int4")
    tsquant.save(model, "model.safetensors")
    assert read_raw("model.safetensors")[1] == json.loads(*blocks("checkpoint.md", "json"))
    assert pack_bits(torch.tensor([[1, 2, 3]]).byte(), 4).tolist() == [[0x21, 0x03]]
    assert pack_bits(torch.tensor([[1, 2, 7]]).byte(), 3).tolist() == [[0xD1, 0x01]]


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./]+)#?([\w-]*)\)", PAGES[page].read_text("utf-8")):
        path = PAGES[page].parent / target
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [title.lower().replace(" ", "-") for title in titles]
