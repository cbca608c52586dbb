"""Loads exports with vLLM's own code on a simulated GPU, in a process without tsquant.

Usage: vllm_loader.py CAPABILITY ROOT CASE...

Each folder ROOT/CASE holds an `export` and its float `twin`. vLLM parses the config, builds its
model, chooses schemes and kernels, and runs `load_weights`. The next step, in which kernels repack
the weights, needs a GPU. So the loaded codes and scales are decoded here, and compared with the
parameters that vLLM loads from the twin. The results go to ROOT/CAPABILITY.json.
"""

import json
import sys
import traceback
from pathlib import Path
from unittest.mock import patch

import torch
from vllm_gpu import simulate_gpu

CAPABILITY, ROOT = int(sys.argv[1]), Path(sys.argv[2])
sys.modules["tsquant"] = None
simulate_gpu(CAPABILITY)

from vllm import config as configs  # noqa: E402
from vllm import distributed  # noqa: E402
from vllm.model_executor.model_loader import get_model_loader  # noqa: E402
from vllm.model_executor.model_loader.utils import initialize_model  # noqa: E402
from vllm.utils import humming  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402

E2M1 = torch.tensor([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def load(folder):
    """Returns vLLM's model, and the names of the parameters that it loaded."""
    model_config = configs.ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True)
    config = configs.VllmConfig(
        model_config=model_config,
        device_config=configs.DeviceConfig("cpu"),
        load_config=configs.LoadConfig(use_tqdm_on_load=False),
    )
    with configs.set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype):
        if not torch.distributed.is_initialized():
            store = (ROOT / f"{CAPABILITY}.group").as_uri()
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.destroy_model_parallel()  # A model with experts needs other groups.
        distributed.initialize_model_parallel()
        model = initialize_model(config)
        weights = get_model_loader(config.load_config).get_all_weights(model_config, model)
        return model, model.load_weights(weights)


def scheme_of(layer):
    return getattr(layer, "scheme", None) or layer.quant_method


def kernel_of(layer):
    """Returns the kernel that vLLM chose for a quantized layer."""
    scheme = scheme_of(layer)
    if kind := getattr(scheme, "experts_cls", None):
        return kind
    (kernel,) = (v for k, v in vars(scheme).items() if k.endswith(("kernel", "fp8_linear")))
    return kernel


def name_of(kernel):
    return (kernel if isinstance(kernel, type) else type(kernel)).__name__


def unpack(words, bits, count, axis):
    """Returns `count` signed codes for each row (axis 1) or column (axis 0) of int32 words."""
    words = words if axis else words.T
    stream = words.contiguous().view(torch.uint8)[..., None] >> torch.arange(8) & 1
    digits = stream.flatten(-2)[..., : count * bits].unflatten(-1, (count, bits))
    codes = (digits << torch.arange(bits)).sum(-1) - 2 ** (bits - 1)
    return codes if axis else codes.T


def decode(layer, leaf, shape):
    """Returns the float values of a quantized parameter, from what vLLM has loaded."""
    scheme, own = scheme_of(layer), dict(layer.named_parameters(recurse=False))
    codes, scale = own.get(f"{leaf}_packed", own.get(leaf)).data, own[f"{leaf}_scale"].data
    if codes.dtype == torch.int32:
        values = unpack(codes, scheme.num_bits, shape[-1], axis=1)
    elif codes.dtype == torch.uint8:
        values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    else:
        values = codes.float()
    groups = values.unflatten(-1, (scale.shape[-1], -1))
    if (zero := own.get(f"{leaf}_zero_point")) is not None:
        groups = groups - unpack(zero.data, scheme.num_bits, len(scale), axis=0)[..., None]
    scale = torch.exp2(scale - 127.0) if scale.dtype == torch.uint8 else scale.float()
    if f"{leaf}_global_scale" in own:
        with patch.object(scheme.kernel, "process_weights_after_loading"):
            scheme.process_weights_after_loading(layer)  # This keeps one of the tensor scales.
        scale = scale * layer.weight_global_scale
    return (groups * scale[..., None]).flatten(-2)


class Repacking(Exception):
    """Stops a Humming kernel's setup where it needs a GPU. It carries the schema of the inputs."""


def stop_at_repacking(tensors, shape_n, shape_k, weight_schema, input_schema, torch_dtype, **_):
    weight_schema.validate_tensors(tensors, shape_n, shape_k, torch_dtype)
    raise Repacking(input_schema)


def unpack_as_zeros(inputs, outputs):
    outputs.zero_()


def prepare(layer):
    """Runs the setup of a Humming kernel. Returns the type to which it rounds inputs, if any."""
    scheme, kernel = scheme_of(layer), kernel_of(layer)
    try:
        with (
            patch.object(humming, "prepare_and_transform_humming_tensors", stop_at_repacking),
            # Humming checks the shape of symmetric codes as it unpacks them.
            patch("humming.ops.weight.UnpackWeightKernel", lambda **_: unpack_as_zeros),
            patch.object(torch.Tensor, "is_cuda", True),
        ):
            # For nvfp4, `decode` has run the scheme's own part.
            (kernel if "NvFp4" in name_of(kernel) else scheme).process_weights_after_loading(layer)
    except Repacking as stop:
        (inputs,) = stop.args
    return str(inputs.a_dtype) if inputs.get_activation_bits() < 16 else None


def compare(model, twin, loaded):
    """Returns each layer's kernel, the weights that differ, and the types of Humming's inputs."""
    kernels, wrong, rounding = {}, [], set()
    for name, expected in twin.named_parameters():
        if loaded is not None and name not in loaded:
            continue  # Such as the scales of the KV cache.
        path, _, leaf = name.rpartition(".")
        layer = model.get_submodule(path)
        if hasattr(layer, f"{leaf}_scale"):
            kernels[path], found = name_of(kernel_of(layer)), decode(layer, leaf, expected.shape)
            found = found[: len(expected)].to(expected.dtype)
        else:
            found = getattr(layer, leaf)
        # The reciprocal of nvfp4's tensor scale can tip the rounding to bfloat16.
        tolerance = 2**-7 if hasattr(layer, "weight_global_scale") else 0
        if found.shape != expected.shape or not found.allclose(expected, tolerance, 0):
            wrong.append(name)
    for path, kernel in kernels.items():
        if kernel.startswith("Humming") and not kernel.endswith("Experts"):
            rounding.add(prepare(model.get_submodule(path)))
    return {"kernels": kernels, "wrong": wrong, "rounding": sorted(rounding - {None})}


def check(folder):
    twin, loaded = load(folder / "twin")
    try:
        return compare(load(folder / "export")[0], twin, loaded)
    except Exception:
        return {"refusal": traceback.format_exc()}


results = {}
for case in sys.argv[3:]:
    try:
        results[case] = check(ROOT / case)
    except Exception:
        results[case] = {"error": traceback.format_exc()}
(ROOT / f"{CAPABILITY}.json").write_text(json.dumps(results))
