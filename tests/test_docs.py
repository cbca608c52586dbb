"""Runs the snippets of the README and the docs."""

import json
import re
import runpy
import shlex
from collections import Counter
from pathlib import Path

import gguf
import pytest
import torch
from checks import run_python
from converting import write_source
from samples import SMOLLM, tiny_llama
from tampering import read_raw
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from vocabularies import SIZE, small_tokenizer

import tsquant
from tsquant import cli
from tsquant.formats.bits import pack_bits

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


# How many blocks of each kind a test runs, or checks. Every `python` block is run as well.
COVERED = {
    ("README.md", "sh"): 2,
    ("calibration.md", "console"): 1,
    ("checkpoint.md", "json"): 1,
    ("export.md", "console"): 1,
    ("export.md", "py"): 1,
    ("import.md", "sh"): 1,
    ("usage.md", "console"): 1,
    # These are in distributed/test_examples.py.
    ("distributed.md", "py"): 2,
    ("distributed.md", "sh"): 1,
}
NEED_A_GPU = {("gpu.md", "py"): 1, ("gpu.md", "sh"): 1}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


def run_commands(block, capsys):
    """Runs each line of a block, and gives what each printed."""
    outputs = []
    for line in block.splitlines():
        arguments = shlex.split(line.removeprefix("$ "))[1:]
        # In this mode, a command that fails returns its exit status.
        assert not cli.app(arguments, standalone_mode=False), capsys.readouterr().err
        outputs.append(capsys.readouterr().out)
    return outputs


def save_tiny_model(folder):
    """It stands in for the real model, where that would take minutes."""
    for part in (
        tiny_llama(vocab_size=SIZE, hidden_size=128, intermediate_size=64),
        small_tokenizer(),
    ):
        part.save_pretrained(folder)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_no_block_of_code_is_left_out():
    found = Counter(
        (page, language)
        for page, path in PAGES.items()
        for language in re.findall(r"^```(\w+)", path.read_text("utf-8"), re.M)
        if language not in ("python", "text")
    )
    assert dict(found) == COVERED | NEED_A_GPU


@pytest.mark.parametrize("page", [page for page in sorted(PAGES) if blocks(page, "python")])
def test_python_snippets_run_without_a_warning(page):
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), {})


def test_commands(capsys):
    (block,) = blocks("usage.md", "console")
    quantized, inspected, timed = run_commands(block, capsys)
    for table in (quantized, inspected):
        assert re.search(r"down_proj.* int6 g32", table)
        assert re.search(r"up_proj.* int4 g32", table)
    assert tsquant.quantize(torch.ones(1, 1)).kernel in timed


def test_calibration_commands(capsys):
    save_tiny_model("tiny")
    Path("sample.txt").write_text("The ferry left at dawn with a crate of lemons.")
    (block,) = blocks("calibration.md", "console")
    assert "KL divergence" in run_commands(block.replace(SMOLLM, "tiny"), capsys)[-1]
    assert Path("errors.png").exists()


def test_export_commands(capsys):
    save_tiny_model("tiny")
    (block,) = blocks("export.md", "console")
    run_commands(block.replace(SMOLLM, "tiny"), capsys)
    assert gguf.GGUFReader("smollm2.gguf").fields["general.architecture"].contents() == "llama"


def test_the_export_example():
    save_tiny_model("tiny")
    (block,) = blocks("export.md", "py")
    exec(block.replace(SMOLLM, "tiny"), {})
    settings = json.loads(Path("served/config.json").read_text())["quantization_config"]
    assert settings["quant_method"] == "compressed-tensors"


def test_the_import_command(capsys):
    model, layer = tiny_llama(num_hidden_layers=1).half(), "model.layers.0.self_attn.q_proj"
    # Each word holds eight codes of 4 bits. GPTQ stores a zero point of 8 as 7.
    tensors = model.state_dict() | {
        f"{layer}.qweight": torch.full((8, 64), 0x33333333, dtype=torch.int32),
        f"{layer}.qzeros": torch.full((2, 8), 0x77777777, dtype=torch.int32),
        f"{layer}.scales": torch.ones(2, 64).half(),
    }
    del tensors[f"{layer}.weight"]
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
    write_source(Path(), model, tensors, settings)
    Path("source").rename("my-model-gptq")
    run_commands(*blocks("import.md", "sh"), capsys)
    weight = AutoModelForCausalLM.from_pretrained("my-model-tsquant").get_submodule(layer).weight
    assert weight.dequantize().unique().tolist() == [3 - 8]


def test_the_first_command_of_the_readme(tmp_path):
    arguments = shlex.split(blocks("README.md", "sh")[0].partition("bin/tsquant")[2])
    result = run_python("-m", "tsquant", *arguments, cwd=tmp_path)
    assert "bits per weight" in result.stdout
    assert "Paris" in result.stdout
    assert "tsquant: " not in result.stderr  # Each of its warnings starts so.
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
    prose = re.sub(r"```.*?```|`.*?`", "", PAGES[page].read_text("utf-8"), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = PAGES[page].parent / (target or page)
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [title.lower().replace(" ", "-") for title in titles]
