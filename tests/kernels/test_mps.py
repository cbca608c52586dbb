"""What can be shown of Apple's GPUs without one: the kernel that they get, and its dtypes."""

import pytest
import torch
from samples import LAYOUTS, VARIANTS, uneven_values
from torch import Tensor

import tsquant
from tsquant.algorithms import quantize_rtn
from tsquant.formats import FORMATS
from tsquant.formats.scales import from_e4m3
from tsquant.kernels import REFERENCE, choose_kernel


class OnMps(Tensor):
    """Stands for a tensor on MPS, which has neither float64 nor 8-bit floats."""

    is_mps = True

    def cpu(self):
        return self.as_subclass(Tensor)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tensor):
            with torch._C.DisableTorchFunctionSubclass():
                assert result.dtype not in (torch.float64, torch.float8_e4m3fn), func
        return result


def test_mps_gets_the_reference_kernel_with_a_warning():
    with pytest.warns(tsquant.TsQuantWarning, match="no fused kernel for mps. Using the reference"):
        assert choose_kernel(FORMATS["int4"], torch.device("mps"), torch.float16) is REFERENCE


def test_every_8_bit_float_decodes_as_on_a_cpu():
    codes = torch.arange(256, dtype=torch.uint8)
    actual = from_e4m3(codes.as_subclass(OnMps)).cpu()
    torch.testing.assert_close(actual, from_e4m3(codes), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", [*VARIANTS, *LAYOUTS, "fp8-activations"])
def test_the_reference_kernel_needs_no_dtype_that_mps_lacks(name):
    values = uneven_values(16, 256)
    if name in LAYOUTS:
        stored = quantize_rtn(values, LAYOUTS[name])
    else:
        options = VARIANTS.get(name, {"format": "fp8", "activations": "fp8"})
        stored = tsquant.quantize(values, **options)._stored()
    input, indices = torch.randn(3, 256), torch.tensor([5, 0])

    def run(kind):
        components = {key: each.as_subclass(kind) for key, each in stored.components.items()}
        weight = REFERENCE.pack(components, stored.format, 16, 256)
        product = REFERENCE.linear(weight)(input.as_subclass(kind), None)
        rows = REFERENCE.lookup(indices, weight, torch.float32)
        return torch.cat([product.flatten(), rows.flatten()])

    actual = run(OnMps)
    assert actual.is_mps
    assert actual.cpu().equal(run(Tensor))
