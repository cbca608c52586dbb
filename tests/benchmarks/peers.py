"""Other libraries' quantizations of a language model, and llama.cpp's speed."""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch
from harness import TURN_SECONDS
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

IMATRIX_CHUNKS = 32  # Of 512 tokens.
LARGE_FILE_BYTES = 500e6


def load_float(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def _run(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout


def _dequantized(name, path):
    """The model with the file's matrices in place of its own, and its bits per weight."""
    import gguf

    model = load_float(name)
    config, tensors = model.config, {each.name: each for each in gguf.GGUFReader(path).tensors}
    architecture = {"llama": gguf.MODEL_ARCH.LLAMA, "gpt2": gguf.MODEL_ARCH.GPT2}[config.model_type]
    names, nbytes = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), 0
    for key, parameter in model.named_parameters():
        tensor = tensors.pop(names.get_name(key, try_suffixes=(".weight", ".bias")))
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            # GGUF interleaves the two halves of each head.
            values = values.view(-1, config.head_dim // 2, 2, values.shape[1]).transpose(1, 2)
        is_conv1d = ".c_" in key and parameter.ndim == 2
        parameter.data = (values.T if is_conv1d else values).reshape(parameter.shape)
        nbytes += tensor.n_bytes
    assert not tensors, f"the file has more than the model: {list(tensors)}"
    return model, 8 * nbytes / model.num_parameters()


def llama_cpp_files(name, source, text, recipes, folder):
    """Each recipe is the flags and the type for llama-quantize, and whether to use an imatrix.

    Each file replaces the one before. An imatrix that is in `folder` already is used again.
    """
    tools = source / "build/bin"
    plain, imatrix, result = (folder / f"{each}.gguf" for each in ("f32", "imatrix", "result"))
    if not (plain.exists() and imatrix.exists()):
        load_float(name).save_pretrained(folder)
        AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        converter = source / "convert_hf_to_gguf.py"
        _run(sys.executable, converter, folder, "--outtype", "f32", "--outfile", plain)
        sizes = ("--chunks", IMATRIX_CHUNKS, "--no-ppl", "--threads", torch.get_num_threads())
        _run(tools / "llama-imatrix", "-m", plain, "-f", text, "-o", imatrix, *sizes)
    for recipe, has_imatrix in recipes:
        *flags, kind = recipe.split()
        flags += ["--imatrix", imatrix] * has_imatrix
        _run(tools / "llama-quantize", *flags, plain, result, kind)
        yield result


def llama_cpp(name, source, text, recipes):
    with tempfile.TemporaryDirectory() as folder:
        for path in llama_cpp_files(name, source, text, recipes, Path(folder)):
            yield _dequantized(name, path)


def gguf_file(name, source, recipe, result):
    """The recipe is the flags and the type for llama-quantize."""
    *flags, kind = recipe.split()
    plain, converter = result.with_suffix(".f16.gguf"), source / "convert_hf_to_gguf.py"
    weights = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    _run(sys.executable, converter, weights, "--outtype", "f16", "--outfile", plain)
    _run(source / "build/bin/llama-quantize", *flags, plain, result, kind)
    plain.unlink()


class LlamaBench:
    """A call returns llama.cpp's tokens per second.

    The first call tries both kinds of attention. Later ones use the faster, and repeat a short
    test so that it fills a turn.
    """

    def __init__(self, source, path, prompt=0, steps=0, context=0):
        sizes = ("-p", prompt, "-n", steps, "-d", context, "-t", torch.get_num_threads())
        self._command = [source / "build/bin/llama-bench", "-m", path, "-o", "json", *sizes]
        if prompt and path.stat().st_size > LARGE_FILE_BYTES:
            # The warm-up is a whole prefill, and beside one that long a cold start costs nothing.
            self._command.append("--no-warmup")
        self._options = ("-fa", "off,on", "-r", 1)

    def __call__(self):
        results = json.loads(_run(*self._command, *self._options))
        best = max(results, key=lambda result: median(result["samples_ts"]))
        repetitions = math.ceil(TURN_SECONDS * 1e9 / best["avg_ns"])
        self._options = ("-fa", "on" if best["flash_attn"] else "off", "-r", repetitions)
        return median(best["samples_ts"])


def bitsandbytes_nf4(name):
    """With its defaults, which leave the embedding in 16 bits."""
    import bitsandbytes.functional as bnb

    model = load_float(name)
    nbytes = 2 * model.num_parameters()
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            codes, state = bnb.quantize_4bit(layer.weight.data, quant_type="nf4")
            nbytes += codes.nbytes + state.absmax.nbytes - 2 * layer.weight.numel()
            layer.weight.data = bnb.dequantize_4bit(codes, state)
    return model, 8 * nbytes / model.num_parameters()
