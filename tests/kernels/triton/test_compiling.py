"""The Triton kernels, compiled for GPUs that are not there."""

from dataclasses import replace

import pytest
import torch
from absent_gpu import absent_gpu, empty_weight
from samples import LAYOUTS

from tsquant.formats import FORMATS, named_format
from tsquant.kernels.triton import paths, plans
from tsquant.kernels.triton.paths import SHIPPED, Path
from tsquant.kernels.triton.support import IS_INTERPRETED, Gpu

pytestmark = pytest.mark.skipif(IS_INTERPRETED, reason="the interpreter compiles nothing")

SIZE = 8192
INT8 = named_format("int8", group_size="row", activations="int8")
FP8 = named_format("fp8", activations="fp8")
# The decoder that needs the most registers, and then all others, over widths that no tile divides.
HEAVIEST = replace(LAYOUTS["int5-zero-float"], name="int7", bits=7, permutation=True)
DECODERS = {
    name: FORMATS[name] for name in ("int2", "int3", "int6", "nf4", "mxfp4", "mxfp8", "nvfp4")
} | {
    "int8-zero-int": named_format("int8", zero_point="int", group_size=48),
    "lut3-int8": replace(LAYOUTS["lut3-compact"], activations="int8"),
    "int4-paired-rotated": LAYOUTS["int4-paired-rotated"],
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches_of(capability, path, format, columns=SIZE, dtype=torch.bfloat16, experts=0):
    shape = (experts, SIZE, columns) if experts else (SIZE, columns)
    weight = empty_weight(format, *shape)
    with absent_gpu(capability) as gpu:
        if path.work == "gradient":
            plans.input_gradient(path, weight, empty(64, SIZE, dtype=dtype))
        else:
            ends = empty(experts, dtype=torch.int32) if experts else None
            plans.linear(path, weight, empty(64, columns, dtype=dtype), None, ends)
    assert gpu.launches
    # With the masks of a ragged width, ptxas may trade two registers for one more program.
    allowed = 0 if columns == SIZE else 8
    for each in gpu.launches:
        assert each.usage()["STACK"] <= allowed, f"{each.name} spills for {format}: {each.usage()}"
    return {each.name: each for each in gpu.launches}


def cases_of(capability, work, tile):
    """Returns formats and dtypes, with the instruction that each must compile to."""
    is_hopper = capability == 90
    if work == "8-bit":
        fp8 = [(FP8, torch.bfloat16, "QGMMA")] * is_hopper
        return [(INT8, torch.bfloat16, "IGMMA" if is_hopper else "IMMA"), *fp8]
    dtype = torch.float32 if work == "32-bit" else torch.bfloat16
    product = "FMUL" if work == "decode" else "HGMMA" if is_hopper and tile.slices == 1 else "HMMA"
    return [(FORMATS["int4"], dtype, product), (HEAVIEST, dtype, product)]


@pytest.mark.parametrize(
    ("capability", "work", "tile"),
    [
        pytest.param(capability, work, tile, id=f"sm_{capability}-{work}-{tile.tokens}")
        for capability, tiles in SHIPPED.items()
        for work in tiles
        for tile in tiles[work]
    ],
)
@pytest.mark.slow
def test_every_shipped_tile_reaches_its_instruction_without_spills(capability, work, tile):
    path = Path("decoded" if work == "decode" else "fused", work, tile)
    for format, dtype, wanted in cases_of(capability, work, tile):
        if work == "16-bit":  # The format decides how much of this tile fits.
            gpu = Gpu(capability, 100)
            path = paths.product_path(format, SIZE, SIZE, dtype, tile.tokens, 0, gpu)
            assert path.tile.tokens == tile.tokens
        launches = launches_of(capability, path, format, dtype=dtype)
        *_, product = (each for name, each in launches.items() if name != "add_splits")
        assert wanted in {each.partition(".")[0] for each in product.instructions()}


@pytest.mark.parametrize("name", DECODERS)
def test_every_decoder_compiles(name):
    for capability, tokens in ((80, 1), (90, 64)):
        format, gpu = DECODERS[name], Gpu(capability, 100)
        path = paths.product_path(format, SIZE, 1000, torch.float16, tokens, 0, gpu)
        launches = launches_of(capability, path, format, 1000, torch.float16)
        assert "matmul" in launches


@pytest.mark.parametrize("tokens", [2, 4096])
def test_experts_compile(tokens):
    path = paths.product_path(INT8, SIZE, SIZE, torch.bfloat16, tokens, 60, Gpu(90, 100))
    assert launches_of(90, path, INT8, experts=60).keys() == {"prepare_tokens", "matmul"}


@pytest.mark.parametrize("name", ["int4", "nf4"])
@pytest.mark.parametrize(("capability", "tokens"), [(80, 1), (90, 64)])
def test_codes_unpack_in_registers(name, capability, tokens):
    path = paths.product_path(
        FORMATS[name], SIZE, SIZE, torch.bfloat16, tokens, 0, Gpu(capability, 100)
    )
    loop = launches_of(capability, path, FORMATS[name])["matmul"].main_loop()
    kinds = {each.partition(".")[0] for each in loop}
    assert "LDGSTS" in kinds  # The loads are pipelined.
    assert not kinds & {"STS", "SHFL", "LDG"}


def test_the_scaling_after_torchs_int8_product_compiles():
    path = paths.product_path(INT8, SIZE, SIZE, torch.bfloat16, 4096, 0, Gpu(90, 100))
    assert launches_of(90, path, INT8).keys() == {"prepare_tokens", "add_splits"}


def test_torch_accepts_the_operands_of_its_fp8_product():
    path = paths.product_path(FP8, SIZE, SIZE, torch.bfloat16, 4096, 0, Gpu(90, 100))
    assert launches_of(90, path, FP8).keys() == {"prepare_tokens"}


def test_the_gradient_of_a_rotated_weight_compiles():
    path = paths.gradient_path(SIZE, torch.bfloat16, 64, Gpu(90, 100))
    assert launches_of(90, path, LAYOUTS["int4-paired-rotated"]).keys() == {"input_gradient"}


@pytest.mark.parametrize("format", [HEAVIEST, LAYOUTS["int4-paired-rotated"]], ids=str)
def test_a_lookup_compiles(format):
    weight, indices = empty_weight(format, SIZE, 1000), empty(7, dtype=torch.int64)
    with absent_gpu(80) as gpu:
        plans.dequantize(paths.decoding_path(1000, Gpu(80, 100)), weight, indices, torch.bfloat16)
    assert [(each.name, each.usage()["STACK"]) for each in gpu.launches] == [("decode_rows", 0)]


def test_a_later_launch_is_the_same_but_on_the_current_stream(monkeypatch):
    """The first launch goes through Triton's wrapper, and later ones bypass it."""
    weight, input = empty_weight(FORMATS["int4"], SIZE, SIZE), empty(1, SIZE)
    path = paths.product_path(*weight[1:], input.dtype, 1, 0, Gpu(90, 100))
    with absent_gpu(90) as gpu:
        plans.linear(path, weight, input, None, None)
        gpu.stream = 7
        monkeypatch.setattr(plans.gemm.matmul, "run", None)
        plans.linear(path, weight, input, None, None)
    first, second = gpu.launches
    assert (first.stream, second.stream) == (0, 7)
    assert (first.cubin, first.grid) == (second.cubin, second.grid)
    assert repr(first.arguments) == repr(second.arguments)
