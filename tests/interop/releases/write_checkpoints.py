"""`python write_checkpoints.py LIBRARY FOLDER` quantizes a tiny Llama in several ways.

It runs under a release of that library and the Transformers of its time, and without tsquant. Each
case gets a checkpoint in FOLDER/CASE, and the library's dequantized weights in FOLDER/CASE.pt.
"""

import sys
from functools import partial
from importlib import metadata
from pathlib import Path

import tokenizers
import torch
import transformers
from packaging.version import Version
from transformers import AutoModelForCausalLM

WORDS = 96
TOKENS = torch.randint(3, WORDS, (4, 256), generator=torch.Generator().manual_seed(0))


def is_at_least(library, version):
    return Version(metadata.version(library)) >= Version(version)


def save_float(folder, dtype):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": WORDS}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).to(dtype).save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(WORDS)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0", eos_token="w2"
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def load(source, **keywords):
    return AutoModelForCausalLM.from_pretrained(source, torch_dtype="auto", **keywords)


def layers(model, part):
    return {f"{name}.weight": m for name, m in model.named_modules() if hasattr(m, part)}


def ignore_cuda():
    """Lets a library that moves each layer to a GPU compute on the CPU."""
    torch.cuda.synchronize = lambda *_: None
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_: self


def write_bitsandbytes(source, out, **options):
    from bitsandbytes import functional

    config = transformers.BitsAndBytesConfig(**options)
    model = load(source, quantization_config=config, device_map="cpu")
    model.save_pretrained(out)
    weights = dict(model.named_parameters())
    if config.load_in_8bit:
        dequantize = functional.int8_vectorwise_dequant
        return {n: dequantize(w.data, w.SCB) for n, w in weights.items() if hasattr(w, "SCB")}
    weights = {name: w for name, w in weights.items() if hasattr(w, "quant_state")}
    for weight in weights.values():  # Some releases would round the codebook to the model's dtype.
        weight.quant_state.dtype = torch.float32
    return {n: functional.dequantize_4bit(w.data, w.quant_state) for n, w in weights.items()}


def bitsandbytes_cases():
    """FP4 is left out, since on a CPU these releases round its codebook to four digits."""
    four = partial(write_bitsandbytes, load_in_4bit=True)
    yield "nf4", partial(four, bnb_4bit_quant_type="nf4")
    yield "nested", partial(four, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    yield "int8", partial(write_bitsandbytes, load_in_8bit=True)
    if is_at_least("bitsandbytes", "0.48"):  # Earlier releases need a GPU for this.
        yield "storage", partial(four, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage="bfloat16")


def observe(module, is_scattered):
    """Sets scales from each block's extremes, as LLM Compressor does, and returns the values."""
    from compressed_tensors.quantization import fake_quantize, utils

    if not hasattr(utils, "calculate_qparams"):
        from compressed_tensors.quantization.observers import helpers as utils

    weight, arguments, more = module.weight.data, module.quantization_scheme.weights, {}
    rows, groups = (*module.weight_scale.shape, 1, 1)[:2]
    if arguments.strategy == "group":  # Early releases left this shape to the observer.
        rows, groups = len(weight), weight.shape[1] // arguments.group_size
    elif arguments.strategy != "block":
        rows, groups = len(weight) if arguments.strategy == "channel" else 1, 1
    if hasattr(module, "weight_global_scale"):
        rows, groups = module.weight_scale.shape
        module.weight_global_scale.copy_(utils.generate_gparam(weight.min(), weight.max()))
        more["global_scale"] = module.weight_global_scale.data
    order = torch.randperm(weight.shape[1]) if is_scattered else torch.arange(weight.shape[1])
    blocks = weight[:, order].view(rows, len(weight) // rows, groups, -1)
    values = utils.calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, **more)
    for name, value in zip(("weight_scale", "weight_zero_point"), values, strict=True):
        if (stored := getattr(module, name, None)) is not None:
            shape = stored.shape if stored.numel() == value.numel() else value.shape
            # 0.4 starts its zero points as int64, and its observer replaces them.
            stored.data = (value.to(stored.dtype) if value.is_floating_point() else value).view(
                shape
            )
    if is_scattered:
        module.weight_g_idx.copy_(order.argsort() // arguments.group_size)
        more["g_idx"] = module.weight_g_idx.data
    zero = getattr(module, "weight_zero_point", None)
    return fake_quantize(weight, module.weight_scale.data, zero, arguments, **more)


def write_compressed_tensors(source, out, format, **weights):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as library

    model = load(source)
    scheme = library.QuantizationScheme(targets=["Linear"], weights=weights)
    config = library.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    library.apply_quantization_config(model, config)
    expected = {}
    for name, module in layers(model, "weight_scale").items():
        expected[name] = observe(module, "actorder" in weights)
        module.quantization_status = library.QuantizationStatus.FROZEN
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    if hasattr(compressor, "compress_model"):
        compressor.compress_model(model)
        model.save_pretrained(out)
    else:
        model.save_pretrained(out, state_dict=compressor.compress(model))
    compressor.update_config(out)
    return expected


def compressed_tensors_cases():
    since = partial(is_at_least, "compressed-tensors")
    packed = partial(write_compressed_tensors, format="pack-quantized", num_bits=4)
    plain = partial(write_compressed_tensors, format="int-quantized")
    yield "int4", partial(packed, group_size=32)
    yield "int4-asymmetric", partial(packed, group_size=32, symmetric=False)
    yield "int4-channel", partial(packed, strategy="channel")
    yield "int8", partial(plain, strategy="channel")
    yield "int8-tensor", partial(plain, symmetric=False)
    if since("0.5"):
        fp8 = partial(write_compressed_tensors, format="float-quantized", type="float")
        yield "int8-packed", partial(packed, num_bits=8, strategy="channel")
        yield "fp8", partial(fp8, strategy="channel")
        yield "fp8-tensor", fp8
    if since("0.7"):
        yield "int3", partial(packed, num_bits=3, group_size=32)
        yield "int4-scattered", partial(packed, group_size=32, actorder="group")
    if since("0.10"):
        fp4 = {"type": "float", "strategy": "tensor_group", "group_size": 16}
        fp4 |= {"scale_dtype": torch.float8_e4m3fn} if since("0.13") else {}
        yield "nvfp4", partial(packed, format="nvfp4-pack-quantized", **fp4)
    if since("0.11"):
        yield "fp8-block", partial(fp8, strategy="block", block_structure=[64, 64])


def write_torchao(source, out, config):
    model = load(source, quantization_config=transformers.TorchAoConfig(config))
    model.save_pretrained(out, max_shard_size="100kB")
    return {n: p.dequantize() for n, p in model.named_parameters() if hasattr(p, "qdata")}


def torchao_cases():
    from torchao import quantization as library

    configs = {"fp8": library.Float8WeightOnlyConfig(set_inductor_config=False)}
    if is_at_least("torchao", "0.15"):
        asymmetric = library.MappingType.ASYMMETRIC
        configs["int3"] = library.IntxWeightOnlyConfig(torch.int3, library.PerGroup(32), asymmetric)
    if is_at_least("torchao", "0.16"):
        configs["int8"] = library.Int8WeightOnlyConfig(version=2, set_inductor_config=False)
    for name, config in configs.items():
        yield name, partial(write_torchao, config=config)


def write_auto_gptq(source, out, **options):
    import auto_gptq

    ignore_cuda()
    auto_gptq.modeling._base.CUDA_0 = torch.device("cpu")
    wrapper = auto_gptq.modeling.LlamaGPTQForCausalLM(
        model := load(source), False, auto_gptq.BaseQuantizeConfig(**options)
    )
    model.seqlen = TOKENS.shape[1]
    wrapper.quantize([{"input_ids": ids, "attention_mask": ids * 0 + 1} for ids in TOKENS])
    wrapper.save_quantized(str(out), use_safetensors=True)
    found = layers(model, "qweight")
    return {name: m(torch.eye(m.infeatures).half()).T for name, m in found.items()}


def write_gptqmodel(source, out, **options):
    import gptqmodel

    precision = {}
    if is_at_least("gptqmodel", "5"):
        # It would compute in bfloat16, and round the file's float16 scales to that on loading.
        precision = {"dtype": torch.float16}
        # The defaults fail on a CPU, and with one group in a row.
        options |= {"offload_to_disk": False, "act_group_aware": False}
    config = gptqmodel.QuantizeConfig(device="cpu", **options)
    wrapper = gptqmodel.GPTQModel.load(source, config, **precision)
    data = [{"input_ids": ids.tolist(), "attention_mask": [1] * len(ids)} for ids in TOKENS]
    wrapper.quantize(data, backend=gptqmodel.BACKEND.TORCH)
    wrapper.save(str(out))
    wrapper = gptqmodel.GPTQModel.load(
        str(out), device="cpu", backend=gptqmodel.BACKEND.TORCH, **precision
    )
    found = layers(wrapper.model, "qweight")
    return {
        name: m(torch.eye(m.g_idx.numel(), dtype=m.scales.dtype)).T for name, m in found.items()
    }


def gptq_cases(write):
    yield "4", partial(write, bits=4, group_size=32, desc_act=False)
    yield "4-scattered", partial(write, bits=4, group_size=32, desc_act=True, sym=False)
    yield "8-row", partial(write, bits=8, group_size=-1, desc_act=False)
    yield "3", partial(write, bits=3, group_size=64, desc_act=True, sym=False)
    yield "2", partial(write, bits=2, group_size=32, desc_act=False)


def gptqmodel_cases():
    yield from gptq_cases(write_gptqmodel)
    four = partial(write_gptqmodel, bits=4, group_size=32, desc_act=False, sym=False)
    yield "v2", partial(four, format="gptq_v2")
    yield "dynamic", partial(four, dynamic={r".*\.down_proj": {"bits": 8, "group_size": 64}})
    packer = {"pack_impl": "original"} if is_at_least("gptqmodel", "5") else {}
    yield "int16", partial(four, pack_dtype=torch.int16, **packer)


def write_autoawq(source, out, **options):
    import awq
    from awq.utils.packing_utils import dequantize_gemm

    wrapper = awq.AutoAWQForCausalLM.from_pretrained(source, device_map="cpu")
    wrapper.quantize(None, options, calib_data=TOKENS.tolist(), max_calib_seq_len=256)
    wrapper.save_quantized(str(out))
    return {
        name: dequantize_gemm(m.qweight, m.qzeros, m.scales, m.w_bit, m.group_size).T
        for name, m in layers(wrapper.model, "qweight").items()
    }


def autoawq_cases():
    yield "32", partial(write_autoawq, q_group_size=32)
    yield "128", partial(write_autoawq, q_group_size=128, version="GEMM")


LIBRARIES = {
    "bitsandbytes": (bitsandbytes_cases, torch.bfloat16),
    "compressed-tensors": (compressed_tensors_cases, torch.bfloat16),
    "torchao": (torchao_cases, torch.bfloat16),
    "auto-gptq": (partial(gptq_cases, write_auto_gptq), torch.float16),
    "gptqmodel": (gptqmodel_cases, torch.float16),
    "autoawq": (autoawq_cases, torch.float16),
}

if __name__ == "__main__":
    (cases, dtype), folder = LIBRARIES[sys.argv[1]], Path(sys.argv[2])
    source = save_float(folder / "float", dtype)
    for case, write in cases():
        with torch.no_grad():
            expected = write(source, folder / case)
        torch.save({name: each.detach() for name, each in expected.items()}, folder / f"{case}.pt")
