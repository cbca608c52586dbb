"""Draws the error of each layer, for `tsquant eval --plot`."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from tsquant.model.tables import printable

_SUFFIXES = (".png", ".svg", ".pdf")


def require_plottable(path: Path) -> None:
    """Raises if no plot can be written to `path`. Call it before the slow evaluation."""
    if not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"--plot takes a file name that ends in one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")


def plot_layer_errors(errors: Mapping[str, float], title: str, path: Path) -> None:
    """Draws a curve for each kind of module in the blocks, and a flat line for each other one."""
    from matplotlib.figure import Figure

    series: dict[str, dict[int | None, float]] = {}
    for name, error in errors.items():
        words = name.split(".")
        at = next((index for index, word in enumerate(words) if word.isdecimal()), None)
        kind, block = (name, None) if at is None else (".".join(words[at + 1 :]), int(words[at]))
        series.setdefault(kind, {})[block] = 100 * error

    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    lines = [
        axes.axhline(points[None], color=f"C{index}", linestyle="--")
        if None in points
        else axes.plot(*zip(*points.items(), strict=True), ".-", color=f"C{index}")[0]
        for index, points in enumerate(series.values())
    ]
    legend = figure.legend(lines, [*map(printable, series)], loc="outside right upper")
    axes.set(xlabel="Block", ylabel="Error of the module's output, %", ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    for text in (axes.set_title(printable(title)), *legend.get_texts()):
        text.set_parse_math(False)
    figure.savefig(path, dpi=130)
