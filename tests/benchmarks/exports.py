"""GGUF exports beside llama.cpp's own files, all run by llama.cpp."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import peers
import torch
import torch.nn.functional as F
from harness import SMALL_MODEL, at_most, print_table, print_targets
from quality import WINDOW_TOKENS, WINDOWS
from transformers import AutoTokenizer

import tsquant
from tsquant.cli.texts import read_windows

OURS = {"calibrated": {"format": "lut4", "embeddings": "lut4", "calibration": "self"}}
THEIRS = {"IQ4_NL throughout, imatrix": "--pure IQ4_NL", "IQ4_NL, imatrix": "IQ4_NL"}


class Scores(NamedTuple):
    kl: float
    perplexity: float


class Judge:
    def __init__(self, text, tokenizer):
        self._windows = read_windows(text, tokenizer, WINDOWS, WINDOW_TOKENS)
        plain = peers.load_float(SMALL_MODEL)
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


def quantized(options, folder):
    if not folder.exists():
        model = peers.load_float(SMALL_MODEL)
        tsquant.quantize_(model, target="gguf", **options)
        model.save_pretrained(folder)
    return peers.load_float(folder)


def measure(text, source, imatrix_text, folder):
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    judge, path, sizes, theirs, own = Judge(text, tokenizer), folder / "export.gguf", {}, {}, {}
    recipes = [(recipe, True) for recipe in THEIRS.values()]
    files = peers.llama_cpp_files(SMALL_MODEL, source, imatrix_text, recipes, folder)
    for label, file in zip(THEIRS, files, strict=True):
        sizes[label], theirs[label] = tensor_bytes(file), judge.score(open_in_llama_cpp(file))
    for label, options in OURS.items():
        model = quantized(options, folder / label)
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


def run(
    text: Path | None = None,
    llama_cpp: Path | None = None,
    imatrix_text: Path | None = None,
    keep: Path | None = None,
):
    """Needs llama-cpp-python. --keep is a folder from which a later run takes the slow parts."""
    if None in (text, llama_cpp, imatrix_text):
        print("Exports are not measured: they need --text, --llama-cpp and --imatrix-text.")
        return
    os.environ["LLAMA_CPP_LIB_PATH"] = str(llama_cpp / "build/bin")
    with tempfile.TemporaryDirectory() as temporary:
        folder = keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        measure(text, llama_cpp, imatrix_text, folder)
