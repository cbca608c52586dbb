"""`tsquant eval`, which compares a quantized language model with the float one on a text."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tsquant.api import summary
from tsquant.cli.common import DType, DTypeFlag, JsonFlag, KvCacheFlag, print_json, print_text
from tsquant.cli.plots import plot_layer_errors, require_plottable
from tsquant.cli.texts import read_windows
from tsquant.integrations.transformers import pretrained, sources
from tsquant.integrations.transformers.optimizing import set_kv_cache
from tsquant.integrations.transformers.traits import is_causal, longest_input
from tsquant.model.tables import render_table

_WINDOW_TOKENS = 512
_MAX_TOKENS = 1 << 20
_WINDOW_HELP = f"Tokens in each window: {_WINDOW_TOKENS}, or all that the model takes."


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


def evaluate(
    quantized: Annotated[str, Argument(help="A quantized model: folder, name or GGUF file.")],
    reference: Annotated[str, Option(help="The float model that it was made from.")],
    text: Annotated[Path, Option(help="A text or JSON Lines file, in UTF-8.")],
    windows: Annotated[int, Option(min=1, help="Windows to read from the file's start.")] = 8,
    window: Annotated[int | None, Option(min=2, help=_WINDOW_HELP)] = None,
    dtype: DTypeFlag = DType.float32,
    plot: Annotated[Path | None, Option(help="Draw the error by layer to this file.")] = None,
    as_json: JsonFlag = False,
    kv_cache: KvCacheFlag = None,
) -> None:
    """Measure a quantized language model's KL divergence and perplexity against the float one."""
    from tsquant.cli.metrics import LayerErrors, compare  # It relies on private torch APIs.

    if windows * (window or _WINDOW_TOKENS) > _MAX_TOKENS:
        raise ValueError(f"--windows times --window may be at most {_MAX_TOKENS:,} tokens")
    for source in (quantized, reference):
        sources.require_source(source)
    text.stat()  # A missing file raises here, before the models are loaded.
    if plot:
        require_plottable(plot)
    model = pretrained.load_pretrained(quantized, "auto")
    report = summary(model)  # Report the size as saved, before any change of compute dtype.
    if dtype.value not in ("auto", str(model.dtype).removeprefix("torch.")):
        del model
        model = pretrained.load_pretrained(quantized, dtype.value)
    plain = pretrained.load_pretrained(reference, model.dtype, must_be_float=True)
    _require_comparable(model, plain, reference)
    set_kv_cache(model, kv_cache)
    tokenizer = sources.require_tokenizer(reference, quantized)
    length = longest_input(plain, window or _WINDOW_TOKENS)
    if window and window > length:
        raise ValueError(f"--window {window} is longer than the model's {length} positions")
    tokens = read_windows(text, tokenizer, windows, length)

    layers = LayerErrors()
    with layers.recording(model, plain) if plot else nullcontext():
        scores = compare(model, plain, tokens, use_cache=bool(kv_cache))
    bits, kernels = report.bits_per_weight, sorted({r.kernel for r in report.rows if r.kernel})
    if plot:
        title = f"{quantized}: KL {scores.kl:.4f} at {bits:.2f} bits per weight"
        plot_layer_errors(layers.by_name(), title, plot)
    if as_json:
        extras = {"bits_per_weight": bits, "windows": len(tokens), "kernels": kernels}
        print_json(scores._asdict() | extras | ({"layers": layers.by_name()} if plot else {}))
        return
    table = [
        ["KL divergence, nats", f"{scores.kl:.4f}", ""],
        ["Perplexity", f"{scores.perplexity:.2f}", f"{scores.reference_perplexity:.2f}"],
        ["Top-1 agreement", f"{scores.top1_agreement:.1%}", ""],
        ["Bits per weight", f"{bits:.2f}", ""],
    ]
    print_text(render_table(["Measure", ">Quantized", ">Reference"], table))
    print_text(
        f"{len(tokens)} x {tokens.shape[1]} tokens; "
        + (f"kernel {', '.join(kernels)}" if kernels else "no weight is quantized")
        + (f"; {kv_cache} KV cache" if kv_cache else "")
    )
