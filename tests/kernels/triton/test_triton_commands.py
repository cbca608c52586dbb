"""The GPU's benchmarks, in miniature and with a made-up clock, so that they cannot rot unseen."""

from pathlib import Path

import pytest
import torch
from checks import run_python
from devices import DEVICE
from torch._subclasses import FakeTensorMode

from tests.benchmarks import harness
from tests.benchmarks.gpu import products, search, timing
from tsquant.kernels.triton.paths import Tile

pytestmark = pytest.mark.usefixtures("on_triton")


@pytest.fixture(autouse=True)
def _made_up_clock(monkeypatch):
    def microseconds(call, weights):
        assert call(weights[0]).isfinite().all()
        return 10.0

    monkeypatch.setattr(timing, "microseconds", microseconds)
    monkeypatch.setattr(timing, "ROTATION_BYTES", 1)


def test_products_are_judged_against_their_targets(capsys):
    products.run(64, DEVICE, torch.float16, (1, 16), with_peer=False)
    assert "| int4 g128, 16 rows | 1.00x | ≥ 2.20x (**missed**) |" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="int4 g128, 16 rows"):
        harness.exit_if_missed()


def test_the_peer_takes_its_operands():
    with FakeTensorMode():
        input = torch.empty(3, 256, dtype=torch.bfloat16)
        (weight,) = timing.copies_of(products.peer_weight(256, DEVICE))
        assert products.peer_product(input, weight).shape == (3, 256)


@pytest.mark.parametrize("work", ["8-bit", "gradient"])
def test_the_search_reports_the_shipped_tile(monkeypatch, capsys, work):
    monkeypatch.setattr(search, "candidates", lambda *about: [Tile(128, 64, 16, 4, 2)])
    monkeypatch.setattr(search, "SPLITS", (1, 2))
    search.search(work, 20, (128, DEVICE, torch.float16))
    output = capsys.readouterr().out
    assert f"| best | fused {work} | (128, 64, 16, 4, 2, 1) | 1 | 10.0 |" in output
    assert f"| shipped | fused {work} |" in output


@pytest.mark.skipif(torch.cuda.is_available(), reason="it would run")
def test_without_a_gpu_the_command_says_so():
    root = Path(__file__).parents[3]
    result = run_python("-m", "tests.benchmarks.gpu", "products", succeeds=False, cwd=root)
    assert "needs a CUDA GPU" in result.stderr
