"""Other libraries' quantizations of a language model."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

IMATRIX_CHUNKS = 32  # Of 512 tokens.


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


def q4_0_throughout(name, source, folder):
    plain, result = folder / "f16.gguf", folder / "q4_0.gguf"
    weights = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    _run(
        sys.executable,
        source / "convert_hf_to_gguf.py",
        weights,
        "--outtype",
        "f16",
        "--outfile",
        plain,
    )
    _run(source / "build/bin/llama-quantize", "--pure", plain, result, "Q4_0")
    plain.unlink()
    return result


def llama_bench(source, path, prompt=0, steps=0, context=0):
    """Tokens per second, with the better of llama.cpp's two kinds of attention."""
    sizes = ("-p", prompt, "-n", steps, "-d", context, "-t", torch.get_num_threads())
    options = ("-m", path, "-r", 1, "-fa", "0,1", "-o", "json")
    results = json.loads(_run(source / "build/bin/llama-bench", *sizes, *options))
    return max(result["avg_ts"] for result in results)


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
