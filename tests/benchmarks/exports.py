"""GGUF exports beside llama.cpp's own files, all run by llama.cpp."""

import os
from pathlib import Path
from typing import NamedTuple

import peers
import torch
import torch.nn.functional as F
from harness import SMALL_MODEL, at_most, folder_or_temporary, print_table, print_targets
from quality import WINDOW_TOKENS, WINDOWS
from transformers import AutoTokenizer

import tsquant
from tsquant.cli.texts import read_windows

OURS = {"calibrated": {"format": "lut4", "embeddings": "lut4", "calibration": "self"}}
THEIRS = {"IQ4_NL throughout, imatrix": "--pure IQ4_NL", "IQ4_NL, imatrix": "IQ4_NL"}
# SmolLM2-135M is too narrow for K-quants, whose blocks have 256 weights.
K_QUANT_MODEL, K_QUANT_RECIPES = "openai-community/gpt2", ("Q4_K_M", "Q3_K_M")


class Scores(NamedTuple):
    kl: float
    perplexity: float


class Judge:
    def __init__(self, name, text, tokenizer):
        self._windows = read_windows(text, tokenizer, WINDOWS, WINDOW_TOKENS)
        plain = peers.load_float(name)
        self._expected = [self._logits(plain, window).log_softmax(-1) for window in self._windows]

    @torch.no_grad()
    def _logits(self, model, window):
        if isinstance(model, torch.nn.Module):
            return model(window[None], use_cache=False).logits[0]
        model.reset()
        model.eval(window.tolist())
        return torch.tensor(model.scores[: len(window)])

    def score(self, model):
        figures = []
        for window, expected in zip(self._windows, self._expected, strict=True):
            actual = self._logits(model, window).log_softmax(-1)
            kl = F.kl_div(actual, expected, log_target=True, reduction="batchmean")
            figures.append(torch.stack([kl, F.nll_loss(actual[:-1], window[1:])]))
        kl, loss = torch.stack(figures).mean(0)
        return Scores(kl.item(), loss.exp().item())


def open_in_llama_cpp(path):
    from llama_cpp import Llama

    threads = dict.fromkeys(["n_threads", "n_threads_batch"], torch.get_num_threads())
    return Llama(str(path), n_ctx=WINDOW_TOKENS, logits_all=True, verbose=False, **threads)


def tensor_bytes(path):
    import gguf

    return sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)


def quantized(name, options, folder):
    if not folder.exists():
        model = peers.load_float(name)
        tsquant.quantize_(model, target="gguf", **options)
        model.save_pretrained(folder)
    return peers.load_float(folder)


def measure(text, source, imatrix_text, folder):
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    judge, path = Judge(SMALL_MODEL, text, tokenizer), folder / "export.gguf"
    sizes, theirs, own = {}, {}, {}
    recipes = [(recipe, True) for recipe in THEIRS.values()]
    files = peers.llama_cpp_files(SMALL_MODEL, source, imatrix_text, recipes, folder)
    for label, file in zip(THEIRS, files, strict=True):
        sizes[label], theirs[label] = tensor_bytes(file), judge.score(open_in_llama_cpp(file))
    for label, options in OURS.items():
        model = quantized(SMALL_MODEL, options, folder / label)
        tsquant.export(model, path, to="gguf", tokenizer=tokenizer)
        sizes[label], own[label] = tensor_bytes(path), judge.score(model)
        theirs[label] = judge.score(open_in_llama_cpp(path))
    print_table(
        ["File", "Tensor bytes", "KL", "Perplexity", "Perplexity in tsquant"],
        [
            [
                f"tsquant, {label}" if label in own else f"llama.cpp {label}",
                f"{sizes[label]:,}",
                f"{scores.kl:.4f}",
                f"{scores.perplexity:.2f}",
                f"{own[label].perplexity:.2f}" if label in own else "",
            ]
            for label, scores in theirs.items()
        ],
    )
    content, peer = text.read_text("utf-8"), next(iter(THEIRS))
    expected = tokenizer.encode(content, verbose=False)
    actual = open_in_llama_cpp(path).tokenize(content.encode(), special=True)
    different = sum(map(int.__ne__, actual, expected)) + abs(len(actual) - len(expected))
    gap = max(abs(theirs[label].perplexity / own[label].perplexity - 1) for label in own)
    print_targets(
        [
            at_most("KL, calibrated", theirs["calibrated"].kl, theirs[peer].kl, "{:.4f}"),
            at_most("Its size, against llama.cpp's", sizes["calibrated"] / sizes[peer], 1),
            at_most("Largest gap in perplexity between the engines", gap, 0.01, "{:.2%}"),
            at_most(f"Tokens that differ, of {len(expected):,}", different, 0, "{}"),
        ]
    )


def measure_k_quants(name, text, source, imatrix_text, folder):
    """Gives each of llama.cpp's files a calibrated rival, whose budget is that file's size."""
    tokenizer, count = AutoTokenizer.from_pretrained(name), peers.load_float(name).num_parameters()
    judge, path, rows, targets = Judge(name, text, tokenizer), folder / "export.gguf", [], []
    recipes = [(recipe, True) for recipe in K_QUANT_RECIPES]
    files = peers.llama_cpp_files(name, source, imatrix_text, recipes, folder)
    for recipe, file in zip(K_QUANT_RECIPES, files, strict=True):
        options = {"bits": 8 * tensor_bytes(file) / count, "calibration": "self"}
        model = quantized(name, options, folder / recipe)
        tsquant.export(model, path, to="gguf", tokenizer=tokenizer)
        labels = {f"llama.cpp {recipe}, imatrix": file, "tsquant, calibrated": path}
        sizes = [tensor_bytes(each) for each in labels.values()]
        scores = [judge.score(open_in_llama_cpp(each)) for each in labels.values()]
        for label, size, (kl, perplexity) in zip(labels, sizes, scores, strict=True):
            rows.append([label, f"{size:,}", f"{kl:.4f}", f"{perplexity:.2f}"])
        targets.append(at_most(f"KL against {recipe}", scores[1].kl / scores[0].kl, 0.65))
        targets.append(at_most(f"Size against {recipe}", sizes[1] / sizes[0], 1))
    print_table([f"File of {name}", "Tensor bytes", "KL", "Perplexity"], rows)
    print_targets(targets)


def run(
    text: Path | None = None,
    llama_cpp: Path | None = None,
    imatrix_text: Path | None = None,
    keep: Path | None = None,
    k_quants_only: bool = False,
):
    """Needs llama-cpp-python. --keep is a folder from which a later run takes the slow parts."""
    if None in (text, llama_cpp, imatrix_text):
        print("Exports are not measured: they need --text, --llama-cpp and --imatrix-text.")
        return
    os.environ["LLAMA_CPP_LIB_PATH"] = str(llama_cpp / "build/bin")
    with folder_or_temporary(keep) as kept:
        folders = [kept / Path(name).name / "exports" for name in (SMALL_MODEL, K_QUANT_MODEL)]
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        if not k_quants_only:
            measure(text, llama_cpp, imatrix_text, folders[0])
        measure_k_quants(K_QUANT_MODEL, text, llama_cpp, imatrix_text, folders[1])
