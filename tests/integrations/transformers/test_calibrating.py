"""Calibration of a checkpoint that stays on disk."""

import itertools
import json
from functools import partial

import pytest
import torch
import transformers
from checks import assert_same_weights, quantized_names
from samples import logits, tiny_llama, tiny_moe
from transformers import AutoModel, AutoModelForCausalLM

import tsquant
from tsquant import TsQuantConfig
from tsquant.cli import app
from tsquant.model import journal, paging
from tsquant.model.calibration import context, layerwise

DATA = list(torch.randint(3, 96, (5, 4, 32), generator=torch.Generator().manual_seed(0)))


@pytest.fixture(autouse=True)
def journals(tmp_path, monkeypatch):
    monkeypatch.setattr(context, "_SMALLEST_ON_DISK", 30_000)
    in_tmp = partial(journal.cached_assets_path, assets_dir=tmp_path / "assets")
    monkeypatch.setattr(journal, "cached_assets_path", in_tmp)
    return lambda: list(tmp_path.glob("assets/tsquant/calibration/*"))


def gpt2():
    config = transformers.GPT2Config(vocab_size=96, n_embd=64, n_layer=1, n_head=2, n_positions=32)
    return transformers.GPT2LMHeadModel(config).eval()


def saved(model, tmp_path):
    model.save_pretrained(tmp_path / "float")
    return tmp_path / "float"


def from_disk(folder, data=DATA, loader=AutoModelForCausalLM, **options):
    config = TsQuantConfig(**options, calibration=data)
    return loader.from_pretrained(folder, quantization_config=config)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: tiny_llama().bfloat16(), {"bits": 6}),
        (lambda: tiny_moe(num_hidden_layers=1, num_experts=4), {"format": "int4"}),
        (gpt2, {"format": "int3", "skip": "*.wpe"}),
    ],
    ids=["llama", "experts", "gpt2"],
)
def test_disk_and_memory_give_the_same_weights(build, options, tmp_path, journals):
    folder = saved(build(), tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(folder)
    report = tsquant.quantize_(expected, TsQuantConfig(**options, calibration=DATA))
    model = from_disk(folder, iter(DATA), **options)
    assert_same_weights(model, expected)
    assert tsquant.summary(model).to_dict() == report.to_dict()
    assert not journals()
    model.save_pretrained(tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"][
        "calibrated"
    ]
    assert logits(tsquant.from_pretrained(tmp_path / "out")).equal(logits(expected))


def test_the_command_and_python_agree_on_text_of_the_models_own(tmp_path):
    folder = saved(gpt2(), tmp_path)
    arguments = f"quantize {folder} {tmp_path}/out --bits 6 --calibration self --device cpu"
    assert not app(arguments.split(), standalone_mode=False)
    expected = tsquant.from_pretrained(folder)
    tsquant.quantize_(expected, bits=6, calibration="self")
    assert_same_weights(tsquant.from_pretrained(tmp_path / "out"), expected)
    assert_same_weights(from_disk(folder, "self", tsquant, bits=6), expected)


def test_one_float_block_is_in_memory_at_a_time(tmp_path, monkeypatch):
    model, sizes, values = tiny_llama(num_hidden_layers=4), [], paging.Pager.values

    def spy(self, page, is_written):
        result = values(self, page, is_written)
        sizes.append(sum(each.nbytes for each in (*self._recent, *self._written)))
        return result

    monkeypatch.setattr(paging.Pager, "values", spy)
    from_disk(saved(model, tmp_path), bits=6)
    assert 0 < max(sizes) <= sum(each.nbytes for each in model.model.layers[0].parameters())


# The writes are 14 layers' gradients for each of 5 examples, the formats, and then 15 weights.
@pytest.mark.parametrize(("writes", "left_to_round"), [(20, 15), (73, 13), (85, 1)])
def test_an_interrupted_run_resumes_and_gives_the_same_weights(
    writes, left_to_round, tmp_path, monkeypatch, capsys, journals
):
    expected = from_disk(folder := saved(tiny_llama(), tmp_path), bits=5)
    count, write, rounded, gptq = (
        itertools.count(),
        journal.JournalOnDisk.write,
        [],
        layerwise.quantize_gptq,
    )

    def interrupt(*arguments):
        if next(count) == writes:
            raise KeyboardInterrupt
        write(*arguments)

    monkeypatch.setattr(journal.JournalOnDisk, "write", interrupt)
    with pytest.raises(KeyboardInterrupt):
        from_disk(folder, bits=5)
    from_disk(folder, DATA[:3], bits=5)
    assert "Resuming" not in capsys.readouterr().err
    monkeypatch.setattr(layerwise, "quantize_gptq", lambda *a: rounded.append(1) or gptq(*a))
    assert_same_weights(from_disk(folder, bits=5), expected)
    assert (len(rounded), journals()) == (left_to_round, [])
    assert "Resuming" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_only_costs_resuming(tmp_path):
    (tmp_path / "assets").touch()
    with pytest.warns(tsquant.TsQuantWarning, match="could not be resumed.*HF_ASSETS_CACHE"):
        assert quantized_names(from_disk(saved(gpt2(), tmp_path), DATA[:3]))


def test_a_headless_class_and_a_pickled_checkpoint(tmp_path):
    folder = saved(model := tiny_llama(), tmp_path)
    expected = from_disk(folder, DATA[:3], AutoModel, format="int4")
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    assert_same_weights(from_disk(folder, DATA[:3], AutoModel, format="int4"), expected)


def test_a_tied_weight_that_is_stored_with_two_values_is_untied(tmp_path):
    model = tiny_llama(tie_word_embeddings=False, num_hidden_layers=1)
    model.config.tie_word_embeddings = True
    folder = saved(model, tmp_path)
    tsquant.quantize_(model, "int4", calibration=DATA[:3])
    assert_same_weights(from_disk(folder, DATA[:3], format="int4"), model)
    assert "lm_head.weight" in quantized_names(model)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device cpu", "needs --calibration"),
        ("--calibration self --device nope", "--device nope cannot be used"),
        ("--calibration self --device meta", "--device meta cannot be used"),
    ],
)
def test_a_device_that_cannot_be_used(flags, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        app(["quantize", "model", str(tmp_path), *flags.split()], standalone_mode=False)
