"""`from_pretrained` and `save_pretrained`, after either way of quantizing."""

import doctest
import json
import sys

import pytest
import torch
import transformers
from checks import assert_near, float_twin, quantized_names, run_python, runs_natively
from samples import VARIANTS, logits, tiny_llama, tiny_moe, token_ids
from tampering import read_raw
from transformers import AutoModelForCausalLM as Auto

import tsquant
from tsquant import TsQuantConfig


def on_load(model, folder, config, **options):
    model.save_pretrained(folder / "float")
    return Auto.from_pretrained(folder / "float", quantization_config=config, **options)


def in_place(model, folder, config):
    tsquant.quantize_(model, config)
    return model


def reloaded(model, folder, auto=Auto, max_shard_size="1GB", **options):
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return auto.from_pretrained(folder, **options)


either_route = pytest.mark.parametrize("route", [on_load, in_place])


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_format_gives_one_result_by_every_route(tmp_path, variant):
    model, config = tiny_llama(), TsQuantConfig(**VARIANTS[variant])
    loaded = on_load(model, tmp_path, config)
    report = tsquant.quantize_(model, config)
    for other in (loaded, reloaded(loaded, tmp_path / "a"), reloaded(model, tmp_path / "b")):
        assert tsquant.summary(other) == report
        assert other.config.quantization_config == config
        with runs_natively():
            assert logits(other).equal(logits(model))


@either_route
@pytest.mark.parametrize("build", [tiny_llama, tiny_moe])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_shards_survive_two_round_trips(tmp_path, route, build, dtype):
    config = TsQuantConfig("int4", zero_point="int", skip=["*.0.self_attn.q_proj"])
    build().to(dtype).save_pretrained(tmp_path / "source")
    model = route(Auto.from_pretrained(tmp_path / "source"), tmp_path, config)
    again = reloaded(reloaded(model, tmp_path / "a", max_shard_size="9kB"), tmp_path / "b")
    assert len(list((tmp_path / "a").glob("*.safetensors"))) > 3
    assert tsquant.summary(again) == tsquant.summary(model)
    assert repr(again) == repr(model)
    assert logits(again).dtype == dtype
    assert logits(again).equal(logits(model))


@either_route
def test_the_stored_keys(tmp_path, route):
    model = route(tiny_llama(), tmp_path, TsQuantConfig("int4", zero_point="float"))
    again = reloaded(model, tmp_path / "saved")
    assert again.lm_head.weight is again.model.embed_tokens.weight
    keys = read_raw(tmp_path / "saved/model.safetensors")[0]
    assert sorted(key for key in keys if "embed" in key or "lm_head" in key) == [
        f"model.embed_tokens.{leaf}"
        for leaf in ("_weight_qdata", "_weight_scale", "_weight_zero_point", "weight")
    ]


def test_the_order_of_overrides_survives_the_config_file(tmp_path):
    config = TsQuantConfig(overrides={"*_proj": "int6", "*.q_proj": "int4"})
    model = reloaded(in_place(tiny_llama(), tmp_path, config), tmp_path)
    assert model.config.quantization_config == config


def test_a_load_without_importing_tsquant_raises_unless_dequantized(tmp_path):
    model = on_load(tiny_llama(), tmp_path, TsQuantConfig("int4"))
    model.save_pretrained(tmp_path / "quantized")
    expected = logits(model)
    model.dequantize().save_pretrained(tmp_path / "dequantized")
    torch.save(token_ids(), tmp_path / "ids.pt")
    script = """
import sys, torch
from transformers import AutoModelForCausalLM as Auto
torch.save(Auto.from_pretrained("dequantized")(torch.load("ids.pt")).logits, "logits.pt")
assert "tsquant" not in sys.modules
Auto.from_pretrained("quantized")
"""
    errors = run_python("-c", script, cwd=tmp_path, succeeds=False).stderr
    assert "tsquant" in errors
    assert errors.splitlines()[-1].startswith("RuntimeError")
    assert_near(torch.load(tmp_path / "logits.pt"), expected)
    assert "quant" not in (tmp_path / "dequantized/config.json").read_text()


@pytest.mark.parametrize("build", [tiny_llama, tiny_moe])
def test_a_dequantized_model_saves_as_a_float_one(tmp_path, build):
    model = reloaded(in_place(build(), tmp_path, TsQuantConfig()), tmp_path / "a")
    tsquant.dequantize_(model)
    assert not getattr(model, "is_quantized", False)
    assert logits(reloaded(model.half().float(), tmp_path / "b")).allclose(logits(model), atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_another_dtype_at_reload(tmp_path, dtype):
    model = in_place(tiny_llama(), tmp_path, TsQuantConfig("int4"))
    again = reloaded(model, tmp_path, dtype=dtype)
    assert {parameter.dtype for parameter in again.parameters()} == {dtype}
    assert again.lm_head.weight.float().equal(model.lm_head.weight)
    assert_near(logits(again), logits(model))
    assert reloaded(model.to(dtype), tmp_path).dtype == dtype


def test_other_head_classes(tmp_path):
    model = in_place(tiny_llama(), tmp_path, TsQuantConfig("int4"))
    expected = model.model(token_ids())[0]
    bare = reloaded(model, tmp_path / "a", transformers.AutoModel)
    assert bare(token_ids())[0].equal(expected)
    assert logits(reloaded(bare, tmp_path / "b")).equal(logits(model))
    assert logits(reloaded(model.model, tmp_path / "c")).equal(logits(model))
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "a")
    assert classifier.model(token_ids())[0].equal(expected)
    assert tsquant.summary(classifier).rows[-1].reason == "not in the checkpoint"
    assert classifier.score.weight.requires_grad
    assert logits(classifier).isfinite().all()


@either_route
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("size", [90, 104])
@pytest.mark.filterwarnings("ignore::tsquant.TsQuantWarning")
def test_resize_token_embeddings(tmp_path, route, tied, size):
    model = route(tiny_llama(tie_word_embeddings=tied), tmp_path, TsQuantConfig())
    ids, before = token_ids() % 90, float_twin(model)
    model.resize_token_embeddings(size)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert_near(model(ids).logits[..., :90], before(ids).logits[..., :90])
    last = torch.tensor([[size - 1]])
    assert reloaded(model, tmp_path / "a")(last).logits.equal(model(last).logits)
    assert model(last).logits.shape == (1, 1, size)


@pytest.mark.parametrize(
    ("damage", "config", "message"),
    [
        (torch.nan, TsQuantConfig(), r"layers\.1\.mlp\.up_proj\.weight: .*NaN"),
        (0, TsQuantConfig(skip=["vision.*"]), "matches no"),
        (0, TsQuantConfig(skip=["*"]), "nothing to quantize"),
    ],
)
def test_errors_on_load_name_their_cause(tmp_path, damage, config, message):
    model = tiny_llama()
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = damage
    with pytest.raises(ValueError, match=message):
        on_load(model, tmp_path, config)


def test_a_config_from_a_newer_release_is_refused(tmp_path):
    in_place(tiny_llama(), tmp_path, TsQuantConfig()).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["rotation"] = "hadamard"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(tsquant.CheckpointError, match=r"newer tsquant.*'rotation'"):
        Auto.from_pretrained(tmp_path)


def test_a_pickled_checkpoint_is_quantized_on_load(tmp_path):
    model = tiny_llama()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    loaded = Auto.from_pretrained(tmp_path, quantization_config=TsQuantConfig("int4"))
    tsquant.quantize_(model, "int4")
    assert quantized_names(loaded) == quantized_names(model)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert logits(loaded).equal(logits(model))


@either_route
def test_the_memory_footprint_counts_real_bytes(tmp_path, route):
    model = route(tiny_llama(), tmp_path, TsQuantConfig("int4"))
    assert model.get_memory_footprint(False) == tsquant.summary(model).nbytes
    assert model.get_memory_footprint() < tiny_llama().get_memory_footprint() / 5


def test_loading_with_the_config_of_a_quantized_model(tmp_path):
    model = in_place(tiny_llama(), tmp_path, TsQuantConfig("int4"))
    assert logits(reloaded(model, tmp_path, config=model.config)).equal(logits(model))


def test_an_older_single_file_that_hides_shards_is_pointed_out(tmp_path):
    model = in_place(tiny_llama(), tmp_path, TsQuantConfig())
    model.save_pretrained(tmp_path)
    with pytest.warns(tsquant.TsQuantWarning, match="not the shards beside it"):
        reloaded(model, tmp_path, max_shard_size="20kB")


def test_the_example_in_the_docstring_of_the_config():
    outcome = doctest.testmod(sys.modules[tsquant.TsQuantConfig.__module__])
    assert outcome.attempted
    assert not outcome.failed
