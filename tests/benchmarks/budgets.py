"""Quality for each bit: budgets and calibration beside the peers."""

import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import peers
from harness import SMALL_MODEL, at_most, print_table, print_targets
from quality import Yardstick

import tsquant
from tsquant.integrations.transformers import self_calibration

DATA_FREE_TARGETS = {3.55: 0.40, 4.55: 0.09, 5.4: 0.065, 6.2: None}
CALIBRATED_TARGETS = {4.55: 0.038, 5.4: 0.030, 3.55: 0.14}
LLAMA_CPP = {
    "IQ4_NL throughout": "--pure IQ4_NL",
    "IQ4_NL": "IQ4_NL",
    "Q4_0": "Q4_0",
    "Q4_K_M": "Q4_K_M",
}


class Point(NamedTuple):
    family: str
    label: str
    bits: float
    kl: float
    seconds: float | None = None


class Calibrator:
    """The sampled text is the same for every budget, so later runs reuse the first's."""

    def __init__(self, name, yardstick):
        self.name, self.yardstick, self.text = name, yardstick, None
        self.sample = self_calibration.sample_inputs

    def _sample(self, *arguments):
        self.text = self.text or self.sample(*arguments)
        return self.text

    def run(self, bits):
        model, start = peers.load_float(self.name), time.perf_counter()
        with mock.patch.object(self_calibration, "sample_inputs", self._sample):
            size = tsquant.quantize_(model, bits=bits, calibration="self").bits_per_weight
        seconds = time.perf_counter() - start
        return Point("tsquant, calibrated", f"bits={bits}", size, self.yardstick.kl(model), seconds)


def data_free(name, yardstick, bits):
    model, start = peers.load_float(name), time.perf_counter()
    report = tsquant.quantize_(model, bits=bits)
    seconds = time.perf_counter() - start
    return Point("tsquant", f"bits={bits}", report.bits_per_weight, yardstick.kl(model), seconds)


def peer_points(yardstick, llama_cpp, imatrix_text):
    model, bits = peers.bitsandbytes_nf4(SMALL_MODEL)
    yield Point("bitsandbytes", "nf4", bits, yardstick.kl(model))
    if llama_cpp is None:
        return
    cases = [(label, has_imatrix) for has_imatrix in (False, True) for label in LLAMA_CPP]
    recipes = [(LLAMA_CPP[label], has_imatrix) for label, has_imatrix in cases]
    results = peers.llama_cpp(SMALL_MODEL, llama_cpp, imatrix_text, recipes)
    for (label, has_imatrix), (model, bits) in zip(cases, results, strict=True):
        yield Point("llama.cpp" + ", imatrix" * has_imatrix, label, bits, yardstick.kl(model))


def print_points(points):
    rows = [[each.family, each.label, f"{each.bits:.2f}", f"{each.kl:.3f}"] for each in points]
    print_table(["Method", "Setting", "Bits per weight", "KL"], rows)


def draw(points, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for family in dict.fromkeys(point.family for point in points):
        own = sorted((p for p in points if p.family == family), key=lambda point: point.bits)
        is_ours = family.startswith("tsquant")
        axes.plot(
            [p.bits for p in own], [p.kl for p in own], "o-" if is_ours else "s", label=family
        )
        for point in [] if is_ours else own:
            side = (
                {"xytext": (-6, -3), "ha": "right"} if "imatrix" in family else {"xytext": (6, -3)}
            )
            place = side | {"textcoords": "offset points", "fontsize": 7}
            axes.annotate(point.label, (point.bits, point.kl), **place)
    axes.set(xlabel="Bits per weight", ylabel="KL divergence from float32, nats", yscale="log")
    axes.set_yticks(ticks := [0.01, 0.02, 0.05, 0.1, 0.2, 0.5], map(str, ticks))
    axes.set_title("SmolLM2-135M-Instruct on WikiText-2; lower is better")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def run(
    text: Path | None = None,
    llama_cpp: Path | None = None,
    imatrix_text: Path | None = None,
    plot: Path | None = None,
):
    """Takes half an hour. --llama-cpp is a source tree, built in `build`."""
    if text is None:
        print("Budgets are not measured: they need `budgets --text FILE`.")
        return
    yardstick = Yardstick(SMALL_MODEL, text)
    calibrator = Calibrator(SMALL_MODEL, yardstick)
    free = {bits: data_free(SMALL_MODEL, yardstick, bits) for bits in DATA_FREE_TARGETS}
    print_points(free.values())
    calibrated = {bits: calibrator.run(bits) for bits in CALIBRATED_TARGETS}
    print_points(calibrated.values())
    kinds = (("no data", free, DATA_FREE_TARGETS), ('`"self"`', calibrated, CALIBRATED_TARGETS))
    first = next(iter(calibrated.values()))
    print_targets(
        [
            *(
                at_most(f"KL at {bits} bits, {kind}", points[bits].kl, target, "{:.3f}")
                for kind, points, targets in kinds
                for bits, target in targets.items()
                if target
            ),
            at_most("Time without data", max(p.seconds for p in free.values()), 60, "{:.0f} s"),
            at_most('Time with `"self"`', first.seconds, 900, "{:.0f} s"),
        ]
    )
    others = list(peer_points(yardstick, llama_cpp, imatrix_text))
    print_points(others)
    if plot:
        draw([*calibrated.values(), *free.values(), *others], plot)
