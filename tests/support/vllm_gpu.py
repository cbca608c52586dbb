"""Makes vLLM believe in an NVIDIA GPU, while its tensors stay on the CPU.

Only the hardware and the compiled libraries are stand-ins. No rule of vLLM's is replaced.
"""

import os
import sys
from contextlib import nullcontext
from unittest.mock import MagicMock

import torch
import transformers  # noqa: F401  (It must find torchvision missing before the stand-in is there.)

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then accepts a Triton that finds no driver.
}
# These need CUDA's libraries to be imported.
_COMPILED = ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn")
# Some models import these for their images. torchvision's wheel does not load beside a CPU's torch.
_VISION = ("torchvision", "torchvision.transforms", "torchvision.transforms.v2")


class _CompiledOps:
    """Stands in for `torch.ops._C`. It says what a GPU supports, and runs no kernel."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if "_support" in name:
            return lambda capability: capability >= (100 if "fp4" in name else 89)
        return MagicMock(side_effect=RuntimeError(f"{name} needs a GPU"))


def simulate_gpu(capability):
    """Must run before anything else imports vLLM. `capability` is 90 for Hopper's 9.0."""
    os.environ |= _ENVIRONMENT
    sys.modules |= {name: MagicMock() for name in _COMPILED + _VISION}
    torch.cuda.Stream = torch.cuda.Event = MagicMock
    torch.cuda.device = nullcontext
    torch.accelerator.empty_cache = MagicMock()

    import vllm.platforms
    from vllm.platforms.cuda import CudaPlatformBase
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend

    class Gpu(CudaPlatformBase):
        device_type = "cpu"
        get_device_capability = MagicMock(return_value=DeviceCapability(*divmod(capability, 10)))
        get_device_name = MagicMock(return_value="simulated")
        get_device_total_memory = MagicMock(return_value=80 << 30)
        num_compute_units = MagicMock(return_value=128)
        is_pin_memory_available = MagicMock(return_value=False)
        current_device = MagicMock(return_value="cpu")

        get_mla_prefill_backend_cls = MagicMock()

        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
            if attn_selector_config.use_sparse:
                return Backend.FLASHMLA_SPARSE.get_path()
            backend = Backend.TRITON_MLA if attn_selector_config.use_mla else Backend.TRITON_ATTN
            return backend.get_path()

    vllm.platforms.current_platform = Gpu()

    import vllm._custom_ops  # It describes only the compiled ops that exist, so it comes first.
    from humming.schema import humming
    from vllm.utils import deep_gemm, flashinfer

    torch.ops._C = _CompiledOps()
    humming.current_device = MagicMock(sm_version=capability)
    # A full installation has these two kernel libraries.
    deep_gemm.has_deep_gemm = lambda: True
    for name in dir(flashinfer):
        if name.startswith("has_flashinfer"):
            setattr(flashinfer, name, lambda: True)

    from vllm.model_executor.models import registry
    from vllm.v1.worker import workspace

    workspace.init_workspace_manager(torch.device("meta"))
    registry._run_in_subprocess = lambda inspect: inspect()  # Another process would see no GPU.
