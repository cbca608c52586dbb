"""`tsquant eval`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from tsquant.api import summary
from tsquant.cli import options as flags
from tsquant.cli.metrics import LayerErrors, compare
from tsquant.cli.output import print_json, print_text
from tsquant.cli.plots import plot_layer_errors, require_plottable
from tsquant.cli.texts import read_windows
from tsquant.integrations.transformers.pretrained import (
    load_pretrained,
    require_source,
    require_tokenizer,
)
from tsquant.integrations.transformers.traits import is_causal, longest_input
from tsquant.model.report import Report
from tsquant.model.tables import render_table

_WINDOW_TOKENS = 512
_MAX_TOKENS = 1 << 20


def _require_comparable(model: Any, reference: Any, reference_name: str) -> None:
    if not is_causal(reference):
        raise ValueError(f"eval needs a causal language model, not a {type(reference).__name__}")
    ours, theirs = (
        {name: p.shape for name, p in each.named_parameters(remove_duplicate=False)}
        for each in (model, reference)
    )
    if different := sorted(name for name, _ in ours.items() ^ theirs.items()):
        raise ValueError(
            f"{reference_name} is not the model that was quantized: they differ in {different[0]}"
        )


def _window_length(model: Any, asked: int | None) -> int:
    length = longest_input(model, asked or _WINDOW_TOKENS)
    if asked and asked > length:
        raise ValueError(f"--window {asked} is longer than the model's {length} positions")
    return length


def _load(source: str, dtype: str) -> tuple[Any, Report]:
    """The report is on the model as it was saved, whatever it then computes in."""
    model = load_pretrained(source, "auto")
    report = summary(model)
    if dtype not in ("auto", str(model.dtype).removeprefix("torch.")):
        del model
        model = load_pretrained(source, dtype)
    return model, report


def evaluate(
    quantized: Annotated[str, typer.Argument(help="A quantized language model: folder or name.")],
    reference: Annotated[str, typer.Option(help="The float model that it was made from.")],
    text: Annotated[Path, typer.Option(help="A text or JSON Lines file, in UTF-8.")],
    windows: Annotated[int, typer.Option(min=1, help="How many, from the file's start.")] = 8,
    window: Annotated[
        int | None, typer.Option(min=2, help="Tokens in each: 512, or all that the model takes.")
    ] = None,
    dtype: flags.DTypeFlag = flags.DType.float32,
    plot: Annotated[Path | None, typer.Option(help="Draw the error by layer to this file.")] = None,
    as_json: flags.JsonFlag = False,
) -> None:
    """Measure how far a quantized language model is from its float self."""
    if windows * (window or _WINDOW_TOKENS) > _MAX_TOKENS:
        raise ValueError(f"--windows times --window may be at most {_MAX_TOKENS:,} tokens")
    for source in (quantized, reference):
        require_source(source)
    text.stat()
    if plot:
        require_plottable(plot)
    model, report = _load(quantized, dtype.value)
    plain = load_pretrained(reference, model.dtype, must_be_float=True)
    _require_comparable(model, plain, reference)
    tokenizer = require_tokenizer(reference, quantized)
    tokens = read_windows(text, tokenizer, windows, _window_length(plain, window))

    layers = LayerErrors()
    with layers.recording(model, plain) if plot else nullcontext():
        scores = compare(model, plain, tokens)
    bits, kernels = report.bits_per_weight, sorted({r.kernel for r in report.rows if r.kernel})
    if plot:
        title = f"{quantized}: KL {scores.kl:.4f} at {bits:.2f} bits per weight"
        plot_layer_errors(layers.by_name(), title, plot)
    if as_json:
        extras = {"bits_per_weight": bits, "windows": len(tokens), "kernels": kernels}
        print_json(scores._asdict() | extras | ({"layers": layers.by_name()} if plot else {}))
        return
    lines = [
        ["KL divergence, nats", f"{scores.kl:.4f}", ""],
        ["Perplexity", f"{scores.perplexity:.2f}", f"{scores.reference_perplexity:.2f}"],
        ["Top-1 agreement", f"{scores.top1_agreement:.1%}", ""],
        ["Bits per weight", f"{bits:.2f}", ""],
    ]
    print_text(render_table(["Measure", ">Quantized", ">Reference"], lines))
    print_text(
        f"{len(tokens)} x {tokens.shape[1]} tokens; "
        + (f"kernel {', '.join(kernels)}" if kernels else "no weight is quantized")
    )
