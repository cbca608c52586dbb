"""ResNet-50 and a UNet with int8 convolutions, beside float and ONNX Runtime's static int8."""

import copy
import tempfile
import warnings
from functools import partial
from pathlib import Path

import torch
from encoders import photographs
from harness import at_least, at_most, in_turns, print_table, print_targets, seconds_of
from transformers import AutoModelForImageClassification

import tsquant

RESNET, CROPS = "microsoft/resnet-50", 100
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
# Stable Diffusion 1.5's UNet has one more stage, and twice as many layers in each.
UNET = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
    "layers_per_block": 1,
    "cross_attention_dim": 768,
}
LATENT_SIDE = 32
OPTIMIZED, PEER = "tsquant int8, `optimize_`", "ONNX Runtime static int8"


def variants(plain):
    """The float model in its usual forms, and the quantized one, eager and optimized."""
    models = {"float32": plain, "tsquant int8": copy.deepcopy(plain)}
    models["float32, channels last"] = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    if torch.cpu._is_avx512_bf16_supported():  # Elsewhere it is many times slower.
        models["bfloat16"] = copy.deepcopy(plain).bfloat16()
    tsquant.quantize_(models["tsquant int8"], convolutions="int8")
    models[OPTIMIZED] = copy.deepcopy(models["tsquant int8"])
    tsquant.optimize_(models[OPTIMIZED])
    return models


def timed(title, calls, rounds):
    for call in calls.values():
        call()
    seconds = in_turns({name: partial(seconds_of, call) for name, call in calls.items()}, rounds)
    print_table([title, "Milliseconds"], [[name, f"{1e3 * s:.1f}"] for name, s in seconds.items()])
    return seconds


def static_int8(plain, images):
    import onnxruntime
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    class Reader:
        get_next = partial(next, ({"images": each.numpy()} for each in images.split(1)), None)

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(plain, (images[:1],), source, input_names=["images"], dynamo=False)
        types = {"quant_format": QuantFormat.QDQ, "activation_type": QuantType.QUInt8}
        quantize_static(source, result, Reader(), per_channel=True, **types)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(result, options)
    return lambda image: torch.from_numpy(session.run(None, {"images": image.numpy()})[0])


@torch.no_grad()
def resnet():
    torch.manual_seed(0)
    images = (photographs(CROPS + 16)["pixel_values"] / 2 + 0.5 - MEAN) / DEVIATION
    plain = AutoModelForImageClassification.from_pretrained(RESNET, dtype=torch.float32)
    models, peer = variants(plain), static_int8(plain, images[CROPS:])
    runs = {name: lambda x, m=m: m(x.to(m.dtype)).logits for name, m in models.items()}
    runs[PEER] = peer
    seconds = timed("ResNet-50", {name: partial(run, images[:1]) for name, run in runs.items()}, 5)
    classes = {
        name: torch.cat([runs[name](image).argmax(-1) for image in images[:CROPS].split(1)])
        for name in ("float32", OPTIMIZED, PEER)
    }
    agreeing = {name: int((each == classes["float32"]).sum()) for name, each in classes.items()}
    print(f"ONNX Runtime gives the float model's class for {agreeing[PEER]} of {CROPS} crops.")
    sizes = [tsquant.summary(models[name]).nbytes for name in (OPTIMIZED, "float32")]
    targets = [
        at_most("Size against float32", sizes[0] / sizes[1], 0.3),
        at_least(f"Crops with the same top class, of {CROPS}", agreeing[OPTIMIZED], 97, "{}"),
        at_least("Speed against float32", seconds["float32"] / seconds[OPTIMIZED], 1.2),
    ]
    if "vnni" in Path("/proc/cpuinfo").read_text():
        # This has not run with VNNI. Without it the ratio is about 0.4, and a third of the time
        # goes to gathering, rounding and writing, which VNNI would not speed up.
        ratio = seconds[PEER] / seconds[OPTIMIZED]
        targets.append(at_least("Speed against ONNX Runtime", ratio, 0.6))
    print_targets(targets)


@torch.no_grad()
def unet():
    from diffusers import UNet2DConditionModel

    latents, text = torch.randn(1, 4, LATENT_SIDE, LATENT_SIDE), torch.randn(1, 77, 768)
    calls = {
        name: partial(model, latents.to(model.dtype), 500, text.to(model.dtype))
        for name, model in variants(UNet2DConditionModel(**UNET).eval()).items()
    }
    seconds = timed("One step of a UNet", calls, 3)
    best = min(each for name, each in seconds.items() if "tsquant" not in name)
    print_targets([at_least("Eager, against the best float", best / seconds["tsquant int8"], 0.95)])


def run():
    """Convolutions in int8. The UNet has random weights."""
    resnet()
    unet()
