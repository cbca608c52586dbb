import json
import os
import re
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from checks import quantized_names, run_python
from converting import write_source
from samples import logits, tiny_llama, tiny_moe
from transformers import AutoModelForCausalLM

import tsquant
from tsquant.cli.checking import check_products
from tsquant.kernels.cpu import take_last_attention


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_flags_are_the_options_of_quantize_(run):
    flags = "-f int3 --group-size 64 --zero-point int --embeddings none --activations float"
    overrides = ["--override", "*.q_proj=nf4", "--override", '*.v_proj={"group_size": "row"}']
    report = run(
        "quantize", "float", "out", *flags.split(), *overrides, "--skip", "*.mlp", "--json"
    )
    model = AutoModelForCausalLM.from_pretrained("float")
    expected = tsquant.quantize_(
        model,
        "int3",
        group_size=64,
        zero_point="int",
        embeddings=None,
        activations="float",
        skip=["*.mlp"],
        overrides={"*.q_proj": "nf4", "*.v_proj": {"group_size": "row"}},
    )
    assert json.loads(report)["nbytes"] == expected.nbytes
    assert logits(AutoModelForCausalLM.from_pretrained("out")).equal(logits(model))


def test_inspect(run):
    run("quantize", "float", "out", "-f", "int4", "--skip", "*.mlp", "--dtype", "bfloat16")
    report = tsquant.summary(AutoModelForCausalLM.from_pretrained("out"))
    assert json.loads(run("inspect", "out", "--json"))["nbytes"] == report.nbytes
    table = run("inspect", "out/model.safetensors")
    assert all(
        text in table for text in ("int4 g32", "bfloat16", "skip '*.mlp'", "tied to lm_head")
    )


@pytest.mark.parametrize(
    ("target", "cases"),
    [
        ("96x64", ["1 row", "3 rows"]),
        pytest.param(
            "float",
            ["prefill", "decode, per token", "prefill, optimized", "decode, optimized"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_bench(run, target, cases):
    result = json.loads(run("bench", target, "-f", "int4", "--rows", "1,3", "--json"))
    assert [entry["case"] for entry in result["timings"]] == cases
    shares = [entry["native_share"] for entry in result["timings"] if "optimized" in entry["case"]]
    assert all(0.9 < share <= 1 for share in shares)
    assert result["kernels"] == [tsquant.quantize(torch.ones(1, 1)).kernel]
    assert result["quantized_nbytes"] < result["float_nbytes"] / 3
    one_row = result["timings"][target == "float"]
    assert 0.8 * result["quantized_nbytes"] < one_row["bytes_read"] <= result["quantized_nbytes"]
    rate = one_row["bandwidth_share"] * result["read_bytes_per_second"]
    assert rate == pytest.approx(one_row["bytes_read"] / one_row["quantized_seconds"])


def test_bench_names_the_ops_that_fall_back(run):
    config = transformers.ViTConfig(
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        intermediate_size=64,
        image_size=32,
    )
    transformers.ViTModel(config).save_pretrained("vit")
    line = run("bench", "vit").partition("forward, optimized: ")[2]
    assert re.fullmatch(
        r"9\d\.\d% of the replayed ops are native; in torch: aten.convolution x1",
        " ".join(line.split()),
    )


def test_bench_takes_a_quantized_cache_where_it_applies(run):
    assert "decode, optimized" in run("bench", "float", "--kv-cache", "int4")
    assert "int16" in take_last_attention()
    assert "Linear cannot take kv_cache" in run("bench", "64x64", "--kv-cache", "int8", status=1)
    assert "--no-optimize" in run("bench", "float", "--kv-cache", "int8", "--no-optimize", status=1)


def test_bench_of_a_quantized_model(run):
    run("quantize", "float", "out")
    output = run("bench", "out", "--no-optimize")
    assert "Bandwidth" in output
    assert "optimized" not in output


@pytest.mark.parametrize("command", [["--help"], ["quantize", "--help"]])
def test_help_says_which_flags_to_use(run, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = run(*command).splitlines()
    for flags, advice in [
        ("no flag (int8)", "Near-lossless, at half of bfloat16's size."),
        ("--bits 4.55", "The choice for about 4 bits"),
        ("--bits 3.55 --calibration self", "The smallest that is usable."),
        ("--target gguf", "llama.cpp"),
    ]:
        assert any(flags in line and advice in line for line in lines)


def test_version(run):
    assert run("--version").strip() == version("tsquant")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize float out -f int9", "unknown format 'int9'"),
        ("quantize float out --group-size big", "group_size='big'"),
        ("quantize float out --skip nope", "'nope' in skip matches no"),
        ("quantize float out --override int4", "PATTERN=FORMAT"),
        ("quantize float out --override a={", "valid JSON"),
        ("quantize float out --prompt Hi", "with a tokenizer"),
        ("quantize ./missing out", "./missing does not exist"),
        ("quantize float float", "does not hold a tsquant model"),
        ("inspect float", "not a tsquant checkpoint"),
        ("inspect float/config.json", "not a safetensors file"),
        ("bench 0x64", "1 to 2^30 elements"),
        ("bench 999999x999999", "1 to 2^30 elements"),
        ("bench 64x64 --rows none", "positive numbers"),
        ("bench 64x64 --device cuda:99", "--device cuda:99 cannot be used"),
    ],
)
def test_errors_name_their_cause_and_write_nothing(run, command, message):
    assert message in run(*command.split(), status=1)
    assert os.listdir() == ["float"]


def test_a_source_from_tsquant_is_refused(run):
    run("quantize", "float", "out")
    assert "already quantized" in run("quantize", "out", "again", status=1)


def test_an_earlier_result_is_replaced_and_other_files_stay(run, tmp_path):
    model = tiny_llama()
    tsquant.quantize_(model)
    model.save_pretrained("out", max_shard_size="20kB")
    (tmp_path / "out/README.md").write_text("A model card")
    run("quantize", "float", "out", "-f", "nf4")
    assert sorted(os.listdir("out")) == [
        ".tsquant-files.json",
        "README.md",
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    assert "nf4" in run("inspect", "out")


@pytest.mark.parametrize("disposition", ["SIG_IGN", "SIG_DFL"], ids=["full-disk", "killed"])
def test_a_failed_run_keeps_the_earlier_result(run, tmp_path, disposition):
    run("quantize", "float", "out", "-f", "int4")
    before = contents(tmp_path / "out")
    script = f"""
import resource, signal, tsquant.cli
signal.signal(signal.SIGXFSZ, signal.{disposition})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
tsquant.cli.main()
"""
    command = ["-B", "-c", script, "quantize", "float", "out"]
    result = run_python(*command, cwd=tmp_path, succeeds=False)
    assert "could not write" in result.stderr if disposition == "SIG_IGN" else result.returncode < 0
    assert contents(tmp_path / "out") == before


def test_a_source_whose_config_does_not_fit_its_weights(run):
    tiny_llama(intermediate_size=48).config.save_pretrained("float")
    config = json.loads(Path("float/config.json").read_text())
    Path("float/config.json").write_text(
        json.dumps(config | {"architectures": ["LlamaForCausalLM"]})
    )
    assert "shape" in run("quantize", "float", "out", status=1)


def test_a_source_without_safetensors(run):
    model = AutoModelForCausalLM.from_pretrained("float")
    torch.save(model.state_dict(), "float/pytorch_model.bin")
    tsquant.quantize_(model)
    Path("float/model.safetensors").unlink()
    run("quantize", "float", "out")
    assert logits(AutoModelForCausalLM.from_pretrained("out")).equal(logits(model))


def test_a_source_from_another_library_is_converted(run, tmp_path):
    model, name = tiny_llama(), "model.layers.0.mlp.up_proj.weight"
    codes, scale = torch.randint(-128, 128, (80, 64), dtype=torch.int8), torch.rand(80, 1)
    scheme = {"weights": {"type": "int", "num_bits": 8, "strategy": "channel"}}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"all": scheme}}
    tensors = model.state_dict() | {name: codes, f"{name}_scale": scale}
    write_source(tmp_path, model, tensors, settings)
    for flag in ("--format=int4", "--bits=4", "--calibration=self", "--skip=lm_head"):
        message = run("quantize", "source", "out", flag, status=1)
        assert f"{flag.partition('=')[0]} would round it again" in message
    assert "float in the source" in run("quantize", "source", "out")
    assert quantized_names(AutoModelForCausalLM.from_pretrained("out")) == {name}

    run("quantize", "source", "out", "--embeddings", "int6", "--activations", "float")
    model = AutoModelForCausalLM.from_pretrained("out")
    assert model.get_parameter(name).dequantize().equal(codes * scale)
    assert model.get_parameter(name).format.activations == "float"
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.format.name == "int6"


def test_the_check_of_bench_finds_a_faulty_kernel(monkeypatch):
    tsquant.quantize_(model := tiny_moe(num_hidden_layers=1), "int4")
    assert 0 < check_products(model, [1, 3]) < 0.01
    linear = torch.nn.functional.linear
    faulty = SimpleNamespace(linear=lambda *operands: linear(*operands).roll(1, -1))
    monkeypatch.setattr("tsquant.cli.checking.F", faulty)
    with pytest.raises(ValueError, match=r"kernel is off by \d+\.\d% for .* and 3 rows"):
        check_products(model, [3])
