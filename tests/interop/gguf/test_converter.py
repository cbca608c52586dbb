"""Files that llama.cpp's own converter and quantizer wrote. `nox -s llama_cpp` runs these."""

import os
import warnings
from pathlib import Path

import pytest
import torch
from checks import assert_near, float_twin, run_python
from decoders import decoder
from gguf_files import GEMMA3_ROPE, LLAMA3, YARN, exported, longrope, read_model, tensors_of
from llama_cpp_engine import (
    LENGTH,
    assert_runs_alike,
    llama_quantize,
    median_error,
    outputs_in_llama_cpp,
)
from vocabularies import small_tokenizer

import tsquant
from tsquant.errors import CheckpointError
from tsquant.interop.gguf.container import open_gguf
from tsquant.interop.gguf.tokenizer import read_tokenizer

pytestmark = pytest.mark.llama_cpp

IDS = torch.randint(256, (LENGTH,), generator=torch.Generator().manual_seed(0))
# K-quants need rows of 256.
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.06}
_UNTIED = {"tie_word_embeddings": False}
_EXPERTS = _UNTIED | {"moe_intermediate_size": 256}
_LLAMA_3_1 = LLAMA3 | {"original_max_position_embeddings": 8192, "rope_theta": 500000.0}
_DELTA_NET = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 8}
# Each case has a model type, changes to its config, and options for the converter.
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True} | _UNTIED),
    "llama-3.1": ("llama", {"rope_parameters": _LLAMA_3_1, "max_position_embeddings": 2**17}),
    "llama-other-divisors": ("llama", {"rope_parameters": LLAMA3}),
    "llama-stacked": ("llama", {"attention_bias": True}, "--fuse-qkv"),
    "llama-f16": ("llama", {}, "--outtype", "f16"),
    "llama-bf16": ("llama", {}, "--outtype", "bf16"),
    "mistral": ("mistral", {"head_dim": 128, "sliding_window": None}),
    "mixtral": ("mixtral", _UNTIED),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "phi3": ("phi3", _UNTIED),
    "phi3-longrope": (
        "phi3",
        {"rope_parameters": longrope(24) | {"partial_rotary_factor": 0.75}}
        | {"original_max_position_embeddings": 32},
    ),
    "gemma2": ("gemma2", {"head_dim": 64, "query_pre_attn_scalar": 64}),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "layer_types": None, "rope_parameters": GEMMA3_ROPE}
        | {"vocab_size": len(small_tokenizer())},  # The converter cuts the embeddings to that.
    ),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "qwen2moe": ("qwen2_moe", _EXPERTS),
    "qwen3moe": ("qwen3_moe", _EXPERTS),
    "qwen35": ("qwen3_5_text", _DELTA_NET, "--no-mtp"),
    "gpt-oss": ("gpt_oss", _UNTIED | {"rope_parameters": YARN | {"truncate": True}}),
    "lfm2": ("lfm2", {"intermediate_size": 384, "block_multiple_of": 256}),
    "gpt2": ("gpt2", {"n_ctx": 256}),
    "bert": ("bert", {}),
}


def original(case):
    torch.manual_seed(0)
    kind, changes, *_ = CASES[case]
    return decoder(kind, **_WIDE | changes)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a folder with a file for each case. LLAMA_CPP_SOURCE names llama.cpp's source."""
    folder, jobs = tmp_path_factory.mktemp("converted"), []
    for case, (_, _, *options) in CASES.items():
        original(case).save_pretrained(folder / case)
        small_tokenizer().save_pretrained(folder / case)
        jobs.append(":".join([str(folder / case), *options]))
    jobs.append(f"{folder / 'llama'}:--outfile:{folder / 'split.gguf'}:--split-max-tensors:7")
    script = Path(__file__).parents[2] / "support" / "llama_cpp_converter.py"
    run_python(script, os.environ["LLAMA_CPP_SOURCE"], *jobs)
    return folder


@torch.no_grad()
def outputs(model):
    return float_twin(model)(IDS[None])[0][0]


@pytest.mark.parametrize("case", CASES)
def test_a_float_file_is_the_original_model_as_llama_cpp_runs_it(converted, case):
    ours = outputs(read_model(path := converted / f"{case}.gguf"))
    tolerance = {"llama-f16": 2e-3, "llama-bf16": 0.02}.get(case, 1e-4)
    assert_near(ours, outputs(original(case)), tolerance)
    assert_near(outputs_in_llama_cpp(path, IDS, case == "bert"), ours, max(tolerance, 0.005))


def assert_goes_in_and_out(source, copy):
    model, is_encoder = read_model(source), source.stem == "bert"
    assert_runs_alike(source, model, IDS)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*long factors", tsquant.TsQuantWarning)
        tsquant.export(model, copy, to="gguf")
    assert tensors_of(copy) == tensors_of(source)
    first, second = (outputs_in_llama_cpp(each, IDS, is_encoder) for each in (source, copy))
    assert second.equal(first)


@pytest.mark.parametrize(
    ("case", "file_type"),
    [
        *((case, "Q4_K_M") for case in CASES),
        *(("llama", each) for each in ("Q2_K", "Q3_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS")),
        *(("llama", each) for each in ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")),
        *(("qwen35", "Q8_0"), ("gpt2", "IQ4_XS"), ("qwen3moe", "Q3_K_M"), ("gpt-oss", "MXFP4_MOE")),
    ],
)
def test_a_quantized_file_goes_in_and_out_unchanged(converted, tmp_path, case, file_type):
    source = llama_quantize(converted / f"{case}.gguf", tmp_path / f"{case}.gguf", file_type)
    types = {kind for kind, *_ in tensors_of(source).values()}
    assert file_type.removesuffix("_MOE").removesuffix("_M") in types
    assert_goes_in_and_out(source, tmp_path / "copy.gguf")


@pytest.mark.parametrize("case", ["gpt2", "gpt-oss", "qwen35", "qwen3moe", "phi3", "lfm2"])
def test_k_quants_are_saved_and_optimized(converted, tmp_path, case):
    source = llama_quantize(converted / f"{case}.gguf", tmp_path / "model.gguf", "Q4_K_M")
    tsquant.from_pretrained(source).save_pretrained(tmp_path / "saved")
    model = tsquant.from_pretrained(tmp_path / "saved")
    assert tensors_of(exported(model, tmp_path / "copy.gguf")) == tensors_of(source)
    expected = outputs(model)
    tsquant.optimize_(model)
    with torch.no_grad():
        assert median_error(model(IDS[None]).logits[0], expected) < 0.06


def test_a_split_file_comes_out_whole(converted, tmp_path):
    first = min(converted.glob("split-*.gguf"))
    assert outputs(read_model(first)).equal(outputs(read_model(converted / "llama.gguf")))
    llama_quantize(first, tmp_path / "part", "Q4_K_M", keep_split=True)
    parts = sorted(tmp_path.glob("part-*.gguf"))
    assert len(parts) == 3
    model = read_model(parts[-1])
    assert_runs_alike(parts[0], model, IDS)
    assert tensors_of(exported(model, tmp_path / "whole.gguf")) == tensors_of(*parts)


@pytest.mark.parametrize("file_type", ["IQ3_S", "TQ2_0"])
def test_other_types_are_named(converted, tmp_path, file_type):
    source = llama_quantize(converted / "llama.gguf", tmp_path / "model.gguf", file_type)
    with pytest.raises(CheckpointError, match=f"has the type {file_type}, and only"):
        tsquant.from_pretrained(source)


@pytest.mark.parametrize(
    "name", ["bert-bge", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35"]
)
def test_published_vocabularies_give_the_tokens_that_llama_cpp_expects(name):
    """llama.cpp's source has the headers of real files, with texts and their tokens."""
    path = Path(os.environ["LLAMA_CPP_SOURCE"], "models", f"ggml-vocab-{name}.gguf")
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [[*map(int, line.split())] for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = read_tokenizer(open_gguf(path))
    assert tokenizer(texts, add_special_tokens=False).input_ids == expected
