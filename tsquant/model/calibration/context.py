"""Sets up, and later undoes, the conditions under which a model runs during calibration."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tsquant.model.paging import PagedTensor, release_free_memory
from tsquant.weights import Weight

_aten = torch.ops.aten
_MATMULS = {
    *(_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default),
    *(_aten.convolution.default, _aten.convolution_backward.default),
}
_ATTENTIONS = (
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)
_SMALLEST_ON_DISK = 1 << 16  # Bytes.


def is_plain(value: object) -> bool:
    return type(value) in (Tensor, nn.Parameter, PagedTensor)


class Float32Matmuls(TorchDispatchMode):
    """Multiplies 16-bit floats in float32, since most CPUs are many times slower at them."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _MATMULS and func not in _ATTENTIONS:
            return func(*args, **kwargs)
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        dtype = tensors[0].dtype
        is_narrow = dtype in (torch.bfloat16, torch.float16) and tensors[1].dtype == dtype
        if not (is_narrow and all(is_plain(each) and each.is_cpu for each in tensors)):
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs))
        result = func(*args, **kwargs)
        if func is _ATTENTIONS[0]:
            return result[0].to(dtype), result[1]  # The log-sum-exp is always float32.
        return tree_map_only(Tensor, lambda each: each.to(dtype), result)


class NoFastPath(TorchFunctionMode):
    """Changes no op, but any active mode disables attention's fast path, which hides matmuls."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


def reseed(model_devices: set[torch.device], seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    for device in model_devices - {torch.device("cpu")}:
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def devices_of(model: nn.Module) -> set[torch.device]:
    return {parameter.device for parameter in model.parameters()}


@contextmanager
def calibrating(model: nn.Module) -> Iterator[None]:
    """Puts a model in evaluation mode, with no KV cache, gradients or autocast, and seeds torch."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
            config: Any = vars(module).get("config")
            if getattr(config, "use_cache", None) is True:
                stack.callback(setattr, config, "use_cache", True)
                config.use_cache = False
        devices = devices_of(model)
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices - {torch.device("cpu")}:
            library = torch.get_device_module(device)
            stack.callback(library.set_rng_state, library.get_rng_state(device), device)
        reseed(devices, 0)
        stack.callback(release_free_memory)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in {device.type for device in devices}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def saving_activations_on_disk() -> Iterator[None]:
    """Keeps what autograd saves in temporary files, so that memory does not grow with depth."""
    with TemporaryDirectory(prefix="tsquant-") as folder:
        paths = (Path(folder, str(number)) for number in count())

        def pack(tensor: Tensor) -> Tensor | Path:
            if type(tensor) is not Tensor or tensor.nbytes < _SMALLEST_ON_DISK:
                return tensor.detach()
            # A view would be saved with all of its storage, and a loop may save thousands.
            is_part = tensor.untyped_storage().nbytes() > 4 * tensor.nbytes
            torch.save(tensor.detach().clone() if is_part else tensor.detach(), path := next(paths))
            return path

        def unpack(saved: Tensor | Path) -> Tensor:
            return torch.load(saved, weights_only=True) if isinstance(saved, Path) else saved

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield


@contextmanager
def substituting(values: Mapping[Weight, Tensor]) -> Iterator[None]:
    """Temporarily replaces each weight with the given tensor, in every module that uses it."""
    with ExitStack() as stack:
        for weight, value in values.items():
            for place in weight.places:
                slots: Any = place.module._parameters
                stack.callback(slots.__setitem__, place.leaf, slots[place.leaf])
                slots[place.leaf] = value
        yield
