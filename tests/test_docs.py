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
from diffusion import stable_diffusion
from samples import SMOLLM, tiny_llama
from servers import needs_the_server, running
from tampering import read_raw
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from vocabularies import SIZE, small_tokenizer

import tsquant
from tsquant import cli
from tsquant.formats.bits import pack_bits

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]}


# How many blocks of each kind a test runs, or checks. Every `python` block is run as well.
COVERED = {
    ("README.md", "sh"): 2,
    ("api.md", "console"): 1,
    ("beyond.md", "console"): 1,
    ("beyond.md", "py"): 1,
    ("calibrate.md", "console"): 1,
    ("checkpoint.md", "json"): 1,
    ("quantize.md", "console"): 2,
    ("save.md", "console"): 2,
    ("save.md", "sh"): 1,
    ("talk.md", "sh"): 2,
    ("talk.md", "py"): 1,
    # These are in tensor/distributed/test_examples.py.
    ("train.md", "py"): 2,
    ("train.md", "sh"): 1,
}
NEED_A_GPU = {("run.md", "py"): 1, ("run.md", "sh"): 1, ("benchmarks.md", "sh"): 1}
# The README's first command writes this folder, and some pages load it.
FIRST_RESULT = "smollm2-quantized"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


def run_commands(page, language, capsys):
    """Runs each line of a page's blocks on the tiny model, and returns what each printed."""
    outputs = []
    for line in "".join(blocks(page, language)).replace(SMOLLM, "tiny").splitlines():
        arguments = shlex.split(line.removeprefix("$ "))[1:]
        # In this mode, a command that fails returns its exit status.
        assert not cli.app(arguments, standalone_mode=False), capsys.readouterr().err
        outputs.append(capsys.readouterr().out)
    return outputs


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_tiny_model(tmp_path, monkeypatch):
    """The tiny model stands in for the real one, which would take minutes to quantize so often."""
    monkeypatch.chdir(tmp_path)
    tiny_llama(vocab_size=SIZE, hidden_size=128, intermediate_size=64).save_pretrained("tiny")
    small_tokenizer().save_pretrained("tiny")


@pytest.fixture(scope="module")
def first_command(tmp_path_factory):
    """Runs the README's first command on the real model. Returns the process and its result."""
    folder = tmp_path_factory.mktemp("readme")
    arguments = shlex.split(blocks("README.md", "sh")[0].partition("bin/tsquant")[2])
    return run_python("-m", "tsquant", *arguments, cwd=folder), folder / FIRST_RESULT


def test_no_block_of_code_is_left_out():
    found = Counter(
        (page, language)
        for page, path in PAGES.items()
        for language in re.findall(r"^```(\w+)", path.read_text("utf-8"), re.M)
        if language not in ("python", "text")
    )
    assert dict(found) == COVERED | NEED_A_GPU


@pytest.mark.parametrize(
    "page",
    [
        # That page runs a real model.
        pytest.param(page, marks=pytest.mark.slow) if page == "run.md" else page
        for page in sorted(PAGES)
        if blocks(page, "python")
    ],
)
def test_python_snippets_run_without_a_warning(page, request):
    code = "\n".join(blocks(page, "python")).replace(SMOLLM, "tiny")
    if FIRST_RESULT in code:
        Path(FIRST_RESULT).symlink_to(request.getfixturevalue("first_command")[1])
    exec(compile(code, page, "exec"), {})


@pytest.mark.slow
def test_the_chat_commands(first_command):
    Path(FIRST_RESULT).symlink_to(first_command[1])
    typed, piped = map(shlex.split, blocks("talk.md", "sh")[0].splitlines())
    for arguments in (typed, piped[3:]):
        assert "Paris" in run_python("-m", *arguments, cwd=".", input=piped[1]).stdout


@needs_the_server
@pytest.mark.slow
def test_the_server_answers_its_client(first_command, capsys):
    Path(FIRST_RESULT).symlink_to(first_command[1])
    _, _, source, *flags = shlex.split(blocks("talk.md", "sh")[1].splitlines()[1])
    with running(source, *[each.replace("8000", "0") for each in flags]) as server:
        exec(blocks("talk.md", "py")[0].replace("http://127.0.0.1:8000", server.url), {})
    assert "Paris" in capsys.readouterr().out


def test_commands(capsys):
    quantized, inspected, timed = run_commands("api.md", "console", capsys)
    for table in (quantized, inspected):
        assert re.search(r"down_proj.* int6 g32", table)
    assert tsquant.quantize(torch.ones(1, 1)).kernel in timed


def test_the_diffusers_examples(capsys):
    stable_diffusion().save_pretrained("my-pipeline")
    exec(*blocks("beyond.md", "py"), {})
    assert Path("pipeline-int8/text_encoder/model.safetensors").exists()
    assert re.search(r"unet\..* int4 g32", run_commands("beyond.md", "console", capsys)[-1])


def test_quantizing_and_measuring(capsys):
    Path("sample.txt").write_text("The ferry left at dawn with a crate of lemons.")
    assert "KL divergence" in run_commands("quantize.md", "console", capsys)[-1]
    assert Path("errors.png").exists()


def test_the_calibration_command(capsys):
    run_commands("calibrate.md", "console", capsys)
    assert json.loads(Path("out/config.json").read_text())["quantization_config"]["calibrated"]


def test_export_commands(capsys):
    run_commands("save.md", "console", capsys)
    assert gguf.GGUFReader("smollm2.gguf").fields["general.architecture"].contents() == "llama"
    assert len(AutoTokenizer.from_pretrained("from-gguf")) == len(small_tokenizer())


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
    run_commands("save.md", "sh", capsys)
    weight = AutoModelForCausalLM.from_pretrained("my-model-tsquant").get_submodule(layer).weight
    assert weight.dequantize().unique().tolist() == [3 - 8]


def test_the_first_command_of_the_readme(first_command):
    result, folder = first_command
    assert "bits per weight" in result.stdout
    assert "Paris" in result.stdout
    assert "tsquant: " not in result.stderr  # Each of its warnings starts so.
    assert AutoTokenizer.from_pretrained(folder).chat_template
    assert f"/{FIRST_RESULT}/" in (ROOT / ".gitignore").read_text()


def test_ci_runs_the_second_command_of_the_readme():
    assert blocks("README.md", "sh")[1] in (ROOT / ".ci/run").read_text()


@pytest.mark.slow
def test_the_loss_of_the_qlora_example_falls():
    _, losses = runpy.run_path(str(ROOT / "docs/qlora.py"))["train"](steps=3)
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.slow
def test_the_distillation_example_improves_on_calibration():
    example = runpy.run_path(str(ROOT / "docs/distill.py"))
    teacher = tiny_llama(num_hidden_layers=1, initializer_range=0.1)
    text = example["write_text"](teacher, 64, 32)
    student = example["calibrate"](teacher, text[:32].split(8))

    @torch.no_grad()
    def divergence():
        logs = [each(text[32:]).logits.log_softmax(-1) for each in (student, teacher)]
        return nn.functional.kl_div(*logs, log_target=True, reduction="sum")

    calibrated = divergence()
    example["distill"](student, teacher, steps=100, length=32, learning_rate=1e-3)
    assert divergence() < calibrated


def test_the_examples_of_the_checkpoint_layout():
    model = nn.ModuleDict({"embed": nn.Embedding(96, 64), "head": nn.Linear(64, 96)})
    model.head.weight = model.embed.weight
    tsquant.quantize_(model, embeddings="int4")
    tsquant.save(model, "model.safetensors")
    assert read_raw("model.safetensors")[1] == json.loads(*blocks("checkpoint.md", "json"))
    assert pack_bits(torch.tensor([[1, 2, 3]]).byte(), 4).tolist() == [[0x21, 0x03]]
    assert pack_bits(torch.tensor([[1, 2, 7]]).byte(), 3).tolist() == [[0xD1, 0x01]]


def anchor_of(title):
    """GitHub drops a heading's punctuation, and joins its words with hyphens."""
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", PAGES[page].read_text("utf-8"), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [anchor_of(title) for title in titles], f"{target}#{anchor}"
