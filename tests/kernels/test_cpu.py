"""What is particular to the native kernel: its ops, its paths and its threads."""

import os
import platform
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from checks import REFUSALS, run_python
from samples import random_weight

import tsquant
from tsquant.kernels import KERNELS
from tsquant.kernels.cpu import UNAVAILABLE_BECAUSE, ops, take_last_product

NF4_MATH = dict.fromkeys(("avx512-vnni", "avx512", "avx-vnni", "avx2"), "int16")
NF4_MATH["avx512-bf16"] = "bfloat16"


def native_arguments(weight):
    return weight._panels, weight._kernel._layout(weight._packed)


def test_the_native_library_is_loaded():
    assert UNAVAILABLE_BECAUSE is None
    assert random_weight(16, 32).kernel == next(iter(KERNELS)) != "reference"


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="x86 Linux")
def test_every_instruction_set_of_the_processor_is_offered():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512-bf16": "avx512_bf16", "avx512-vnni": "avx512_vnni"}
    needs |= {"avx512": "avx512bw", "avx-vnni": "avx_vnni", "avx2": "avx2"}
    offered = [f"cpu-{name}" for name, flag in needs.items() if flag in flags]
    assert [name for name in KERNELS if name != "triton"] == [*offered, "cpu-portable", "reference"]


def test_forcing_an_unknown_kernel_lists_the_known(monkeypatch):
    monkeypatch.setenv("TSQUANT_KERNEL", "mmx")
    with pytest.raises(ValueError, match=r"TSQUANT_KERNEL='mmx'.*cpu-portable"):
        random_weight(16, 32)


def test_falling_back_to_the_reference_kernel_warns():
    with pytest.warns(tsquant.TsQuantWarning, match="cannot run int4 g32 in torch.float64"):
        weight = random_weight(16, 32, dtype=torch.float64)
    input = torch.randn(2, 32, dtype=torch.float64)
    assert weight.kernel == "reference"
    torch.testing.assert_close(F.linear(input, weight), input @ weight.dequantize().T)


def test_an_install_without_the_native_library_warns_once():
    script = """
import pathlib, torch
is_file = pathlib.Path.is_file
pathlib.Path.is_file = lambda path: path.stem != "libtsquant_cpu" and is_file(path)
import tsquant
print(*(tsquant.quantize(torch.randn(16, 32), name).kernel for name in ("int4", "int8")))
"""
    result = run_python("-c", script)
    assert result.stdout.split() == ["reference", "reference"]
    assert result.stderr.count("C++ compiler") == 1


@pytest.mark.parametrize(
    ("variant", "activations", "rows", "path", "exceptions"),
    [
        ("int4", "auto", 1, "int8 streamed", {}),
        ("int4", "auto", 64, "int8 tiled", {}),
        ("lut4", "auto", 16, "int8 tiled", {"avx2": "int16", "avx512": "int16"}),
        ("mxfp4", "int8", 64, "int8 tiled", {}),
        ("nf4", "auto", 8, "int8 streamed", {}),
        ("nf4", "auto", 16, "float32 tiled", NF4_MATH),
        ("int8", "auto", 8, "int8 streamed", {}),
        ("int8", "auto", 64, "int8 tiled", {"avx2": "int16", "avx512": "float32"}),
        ("int8", "int8", 1, "int8 streamed", {"avx2": "int16", "avx512": "int16"}),
        ("int4", "float", 1, "float32 streamed", {}),
        ("nf4", "float", 64, "float32 tiled", {}),
    ],
)
def test_the_path_suits_the_format_and_batch(backend, variant, activations, rows, path, exceptions):
    weight = random_weight(32, 64, variant=variant, activations=activations)
    F.linear(torch.randn(rows, 64), weight)
    math, order = path.split()
    assert take_last_product() == f"{backend} {exceptions.get(backend, math)} {order}"


@pytest.mark.parametrize("variant", ["int4-zero-float", "nvfp4", "fp8"])
def test_opcheck(variant):
    weight = random_weight(20, 50, variant=variant)
    panels, layout = native_arguments(weight)
    input, columns = torch.randn(3, 50), (torch.rand(1, 50), torch.randperm(50).int()[None])
    for op, arguments in [
        (ops.linear, (input, panels, torch.randn(20), None, None)),
        (ops.linear, (input[None].bfloat16(), panels, None, *columns)),
        (ops.grouped_linear, (input, torch.stack([panels] * 2), torch.tensor([1, 3]), None, None)),
        (ops.lookup, (torch.tensor([[1, 19]]), panels, 1)),
        (ops.dequantize, (panels, 2)),
        (ops.unpack, (panels,)),
        (ops.pack, ops.unpack(panels, *layout)),
    ]:
        assert set(torch.library.opcheck(op, (*arguments, *layout)).values()) == {"SUCCESS"}


def test_opcheck_of_the_steps_that_quantize():
    _, layout = native_arguments(random_weight(20, 50))
    values = torch.randn(20, 50).bfloat16()
    for op, arguments in [
        (ops.measure, (values,)),
        (ops.search, (values, torch.ones(1, 50), torch.tensor([[-8.0]]))),
        (ops.encode, (values, torch.ones(20, 2), None)),
    ]:
        assert set(torch.library.opcheck(op, (*arguments, *layout)).values()) == {"SUCCESS"}


def test_sizes_are_checked_before_memory_is_read():
    panels, layout = native_arguments(random_weight(20, 50))
    _, with_levels = native_arguments(random_weight(20, 50, variant="lut4"))
    _, with_zeros = native_arguments(random_weight(20, 50, variant="int4-zero-float"))
    values, scales = torch.randn(20, 50), torch.ones(20, 2)
    input, stack, descriptor = torch.randn(3, 50), panels[None], layout[1]
    plain, order = (None, None, *layout), torch.arange(50).int()
    for op, arguments in [
        (ops.linear, (input, panels[:1], None, *plain)),
        (ops.linear, (input, panels[:, :-1], None, *plain)),
        (ops.linear, (input[:, :49], panels, None, *plain)),
        (ops.linear, (input.long(), panels, None, *plain)),
        (ops.linear, (input, panels, torch.randn(19), *plain)),
        (ops.linear, (input, panels, torch.randn(20).half(), *plain)),
        (ops.linear, (input, panels, None, None, None, None, descriptor, 2**40, 50)),
        (ops.linear, (input, panels, None, None, None, None, descriptor, 20, -1)),
        (ops.linear, (input, panels, None, None, None, None, -1, 20, 50)),
        (ops.linear, (input, panels, None, torch.ones(49), None, *layout)),
        (ops.linear, (input, panels, None, torch.ones(50).half(), None, *layout)),
        (ops.linear, (input, panels, None, None, order + 1, *layout)),
        (ops.linear, (input, panels, None, None, order - 1, *layout)),
        (ops.linear, (input, panels, None, None, order.long(), *layout)),
        (ops.grouped_linear, (input, stack, torch.tensor([4]), *plain)),
        (ops.grouped_linear, (input, stack, torch.tensor([-1]), *plain)),
        (ops.grouped_linear, (input, stack, torch.tensor([1, 2]), *plain)),
        (ops.dequantize, (panels, 3, *layout)),
        (ops.dequantize, (panels, 0, None, *with_levels[1:])),
        (ops.dequantize, (panels, 0, torch.ones(15), *with_levels[1:])),
        (ops.unpack, (panels, None, descriptor, 20, 500)),
        (ops.measure, (values[:19], *layout)),
        (ops.measure, (values.double(), *layout)),
        (ops.encode, (values[:, :49], scales, None, *layout)),
        (ops.encode, (values, scales[:, :1], None, *layout)),
        (ops.encode, (values, scales.half(), None, *layout)),
        (ops.encode, (values, scales, None, *with_levels)),
        (ops.encode, (values, scales, torch.ones(15), *with_levels)),
        (ops.encode, (values, scales, None, *with_zeros)),
    ]:
        with pytest.raises(REFUSALS, match="tsquant: "):
            op(*arguments)


@pytest.mark.parametrize("shape", [(16, 2048), (2000, 64)], ids=str)
@pytest.mark.parametrize("rows", [1, 500])
def test_the_thread_count_does_not_change_a_result(shape, rows):
    weight, input = random_weight(*shape), torch.randn(rows, shape[1])
    expected, threads = F.linear(input, weight), torch.get_num_threads()
    try:
        for count in (1, 3, 16):
            torch.set_num_threads(count)
            assert F.linear(input, weight).equal(expected)
    finally:
        torch.set_num_threads(threads)


def test_python_threads_may_share_a_weight():
    weight = random_weight(256, 256)
    inputs = [torch.randn(rows, 256) for rows in range(1, 33)] * 4
    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(lambda input: F.linear(input, weight), inputs))
    assert all(out.equal(F.linear(x, weight)) for x, out in zip(inputs, outputs, strict=True))


def test_a_product_releases_the_gil():
    weight, input = random_weight(2048, 1024), torch.randn(2048, 1024)
    linear = weight._kernel.linear(weight._packed)
    may_go, has_run = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: may_go.wait() and has_run.set())
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The other thread then runs only if this one lets go.
    try:
        other.start()
        may_go.set()
        linear(input, None)
        assert has_run.is_set()
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_there_is_one_thread_pool_and_no_global_change():
    script = """
import os, torch, torch._inductor.config as inductor, transformers.modeling_utils
import transformers.generation.utils  # It may import scikit-learn, which has its own runtime.
def state():
    files = {line.split("/")[-1] for line in open("/proc/self/maps")}
    runtimes = {name for name in files if "omp" in name}
    settings = torch.get_float32_matmul_precision(), torch.get_num_threads(), inductor.save_config()
    return runtimes, settings, torch.nn.Linear.forward, torch.nn.Linear.extra_repr
layer = torch.nn.Linear(512, 512)
before = state()
import tsquant
tsquant.quantize_(layer)
layer(torch.randn(64, 512))
print(state() == before, layer.weight.kernel)
"""
    result = run_python("-c", script, env=os.environ | {"TSQUANT_KERNEL": "portable"})
    assert result.stdout.split() == ["True", "cpu-portable"]
