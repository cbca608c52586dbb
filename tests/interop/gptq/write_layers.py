"""Writes layers.safetensors: one layer for each case, packed and dequantized by its own library.

These libraries need other versions of torch or Transformers than the tests have, and PEFT changes
its behaviour when it finds them. So install them apart, and put that folder on PYTHONPATH:

    pip install --no-deps --target FOLDER auto-gptq==0.7.1 autoawq==0.2.9 gptqmodel==7.7.0 \
        device-smi pypcre tokenicer logbar defuser
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from torch import nn

ROWS, COLUMNS = 32, 128


def part_of(name):
    """Imports a module without its package's own code, which needs an older Transformers."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        sys.modules[package] = module_from_spec(find_spec(package))
    return import_module(name)


def draw(bits, size, lowest_zero=None, is_scattered=False):
    """A layer that lies on a grid, with that grid's scales, zero points and groups."""
    groups = torch.arange(COLUMNS, dtype=torch.int32) // size
    groups = groups[torch.randperm(COLUMNS)] if is_scattered else groups
    scale = ((1 + torch.rand(ROWS, -(-COLUMNS // size))) / 2 ** (bits + 3)).half().float()
    zero = torch.full_like(scale, 2 ** (bits - 1))
    if lowest_zero is not None:
        zero.random_(lowest_zero, 2**bits)[0, 0] = lowest_zero
    linear = nn.Linear(COLUMNS, ROWS, bias=False)
    codes = torch.randint(2**bits, (ROWS, COLUMNS))
    linear.weight.data = (codes - zero[:, groups]) * scale[:, groups]
    return linear, scale, zero, groups


def stored(layer):
    names = ("qweight", "qzeros", "scales", "g_idx")
    return {name: getattr(layer, name).clone() for name in names if hasattr(layer, name)}


def autogptq(bits, size, **grid):
    module = part_of("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    layer = module.QuantLinear(bits, size, COLUMNS, ROWS, bias=False)
    layer.pack(*draw(bits, size, **grid))
    layer.scales = layer.scales.half()
    return stored(layer) | {"expected": layer(torch.eye(COLUMNS).half()).T}


def gptqmodel(bits, size, version, words=torch.int32, **grid):
    kind = import_module("gptqmodel.nn_modules.qlinear.torch").TorchLinear
    # The config accepts int64 and the packing code writes it, though no kernel reads it.
    kind.SUPPORTS_PACK_DTYPES = [words]
    layer = kind(
        bits=bits,
        group_size=size,
        sym=False,
        desc_act=True,
        in_features=COLUMNS,
        out_features=ROWS,
        bias=False,
        pack_dtype=words,
    )
    layer.pack_original(*draw(bits, size, **grid))
    expected = layer.dequantize_weight().T
    if version == 1:
        config = SimpleNamespace(bits=bits, pack_dtype=words)
        import_module("gptqmodel.utils.model").convert_gptq_v2_to_v1_format_module(layer, config)
    return stored(layer) | {"expected": expected}


def autoawq(size):
    linear, scale, zero, _ = draw(4, size, lowest_zero=0)
    gemm = part_of("awq.modules.linear.gemm")
    layer = gemm.WQLinear_GEMM.from_linear(linear, 4, size, scales=scale.T, zeros=zero.T)
    expected = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, size)
    return stored(layer) | {"expected": expected.T}


if __name__ == "__main__":
    torch.manual_seed(0)
    cases = {
        "autogptq-4-symmetric": autogptq(4, 32),
        "autogptq-4-row": autogptq(4, COLUMNS, lowest_zero=1),
        "autogptq-4-scattered": autogptq(4, 32, lowest_zero=1, is_scattered=True),
        "autogptq-2-scattered": autogptq(2, 16, lowest_zero=1, is_scattered=True),
        "autogptq-3-scattered": autogptq(3, 64, lowest_zero=1, is_scattered=True),
        "autogptq-8-ragged": autogptq(8, 48, lowest_zero=1, is_scattered=True),
        "gptqmodel-4-v1": gptqmodel(4, 32, 1, lowest_zero=0, is_scattered=True),
        "gptqmodel-3-v1": gptqmodel(3, 32, 1, lowest_zero=0),
        "gptqmodel-4-v2": gptqmodel(4, 32, 2, lowest_zero=0),
        "gptqmodel-4-symmetric-v2": gptqmodel(4, 32, 2),
        "autoawq-4": autoawq(32),
        "gptqmodel-4-int16-v1": gptqmodel(4, 32, 1, torch.int16, lowest_zero=0, is_scattered=True),
        "gptqmodel-2-int8-v1": gptqmodel(2, 32, 1, torch.int8, lowest_zero=0),
        "gptqmodel-8-int64-v1": gptqmodel(8, 32, 1, torch.int64, lowest_zero=0),
    }
    tensors = {f"{case}.{n}": t.contiguous() for case in cases for n, t in cases[case].items()}
    save_file(tensors, Path(__file__).with_name("layers.safetensors"))
