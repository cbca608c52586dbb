"""The settings that depend on the processor choose paths, and never make a product wrong."""

import os

import pytest
import torch
import torch.nn.functional as F
from checks import assert_near, run_python
from devices import DEVICE
from samples import random_weight

from tsquant.kernels import KERNELS
from tsquant.kernels.cpu import take_last_product
from tsquant.kernels.cpu.tuning import RANGES, TUNING_VARIABLE, parse_tuning

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="tunes the CPU kernel")


@pytest.fixture
def tuning(backend):
    tuning = KERNELS[f"cpu-{backend}"].tuning
    defaults = tuning.to_dict()
    yield tuning
    tuning.update(defaults)


def path_of(rows, variant, activations="auto"):
    F.linear(torch.randn(rows, 64), random_weight(32, 64, variant=variant, activations=activations))
    return take_last_product().split(maxsplit=1)[1]


def test_the_defaults_are_within_their_ranges(tuning):
    assert all(value in RANGES[name] for name, value in tuning.to_dict().items())


def test_each_threshold_moves_its_own_path(backend, tuning):
    tuning.update({"streamed_integer_rows": 11, "streamed_float_rows": 5, "int16_rows": 20})
    assert [path_of(rows, "int4") for rows in (11, 12)] == ["int8 streamed", "int8 tiled"]
    floats = [path_of(rows, "int4", "float") for rows in (5, 6)]
    assert floats == ["float32 streamed", "float32 tiled"]
    if backend in ("avx512-vnni", "avx512", "avx-vnni", "avx2"):
        assert [path_of(rows, "nf4") for rows in (20, 21)] == ["int16 tiled", "float32 tiled"]


@pytest.mark.parametrize("end", [0, -1])
@pytest.mark.parametrize("variant", ["int4-zero-float", "int8", "nf4", "fp8"])
def test_products_are_right_at_the_ends_of_all_ranges(backend, tuning, variant, end):
    tuning.update({name: values[end] for name, values in RANGES.items()})
    weight = random_weight(333, 700, variant=variant)
    for rows in (1, 2, 64, 150):
        input = torch.randn(rows, 700)
        assert_near(F.linear(input, weight), input @ weight.dequantize().T)
        assert take_last_product().startswith(backend)


@pytest.mark.parametrize("name", ["decoded_kib", "input_kib", "prefetch_level", "prefetch_kib"])
def test_settings_of_the_caches_change_no_result(backend, tuning, name):
    weights = [random_weight(333, 700, variant=variant) for variant in ("int4", "fp8")]
    inputs, results = [torch.randn(rows, 700) for rows in (1, 150)], []
    for end in (0, -1):
        tuning.update({name: RANGES[name][end]})
        results.append([F.linear(input, weight) for weight in weights for input in inputs])
        assert take_last_product().startswith(backend)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_variable_tunes_every_kernel_on_import():
    script = """
from tsquant.kernels.cpu import KERNELS
print({(each.tuning.prefetch_kib, each.tuning.int16_rows) for each in KERNELS})
"""
    settings = {TUNING_VARIABLE: " prefetch_kib = 7, int16_rows=0,\r\n"}
    assert run_python("-c", script, env=os.environ | settings).stdout.strip() == "{(7, 0)}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prefetch=1", "no setting 'prefetch'; use one of streamed_integer_rows"),
        ("prefetch_level", "from 1 to 2 for prefetch_level, not ''"),
        ("prefetch_level=3", "from 1 to 2 for prefetch_level, not '3'"),
        ("decoded_kib=24k", "from 8 to 1024 for decoded_kib, not '24k'"),
        ("int16_rows=4294967296", "to 2147483647 for int16_rows"),
    ],
)
def test_a_bad_setting_is_named(text, message):
    with pytest.raises(ValueError, match=f"{TUNING_VARIABLE} .*{message}"):
        parse_tuning(text)
