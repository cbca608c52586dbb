"""Runs the examples of docs/train.md."""

import contextlib
import os
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checks import run_python
from ranks import LOOPBACK, on_first_rank, on_two_ranks
from samples import SMOLLM, tiny_llama, token_ids
from shards import quantized_shards
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import tsquant

PAGE = Path(__file__).parents[3] / "docs/train.md"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S)


@pytest.mark.sweep
def test_the_torchrun_example(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 32, "intermediate_size": 64}
    model = tiny_llama(**sizes, initializer_range=0.2)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "tiny")
    (tmp_path / "generate.py").write_text(blocks("py")[0])
    arguments = shlex.split(blocks("sh")[0])[1:-1]
    environment = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}
    result = run_python(
        "-m", "torch.distributed.run", *arguments, "tiny", cwd=tmp_path, env=environment
    )
    output = result.stdout
    assert "tsquant: " not in result.stderr  # Each of its warnings starts so.

    nbytes = tsquant.quantize_(model, "int4").nbytes
    shares = [int(size) / nbytes for size in re.findall(r"holds (\d+) bytes", output)]
    assert shares == pytest.approx([0.5, 0.5], abs=0.01)
    inputs = tokenizer("The capital of France is", return_tensors="pt")
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=8)[0]) in output
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "model-int4")
    with torch.no_grad():
        assert saved(**inputs).logits.equal(model(**inputs).logits)


@on_two_ranks
def test_its_script_on_ranks_that_are_running(tmp_path):
    words = {"<unk>": 0} | {str(index): index for index in range(1, 96)}
    tokenizer = Tokenizer(models.WordLevel(words, "<unk>"))
    parts = (tiny_llama(intermediate_size=64), PreTrainedTokenizerFast(tokenizer_object=tokenizer))
    on_first_rank(lambda: [part.save_pretrained(tmp_path / "tiny") for part in parts])
    with (
        contextlib.chdir(tmp_path),
        mock.patch("sys.argv", ["generate.py", "tiny"]),
        mock.patch.object(dist, "destroy_process_group"),
    ):
        exec(blocks("py")[0], {})
    assert quantized_shards(AutoModelForCausalLM.from_pretrained(tmp_path / "model-int4"))


@on_two_ranks
def test_the_fsdp_example(tmp_path):
    names = {
        "model": tiny_llama(num_hidden_layers=1),
        "batches": [token_ids()[dist.get_rank(), None]],
    }
    with contextlib.chdir(tmp_path):
        exec(blocks("py")[1], names)
    assert len(quantized_shards(names["model"])) == 8
    assert (tmp_path / "step-1/.metadata").exists()
