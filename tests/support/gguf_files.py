"""Reads, alters and rebuilds GGUF files, for tests of the architectures."""

import gguf
import torch
from vocabularies import small_tokenizer

import tsquant
from tsquant.interop.gguf.container import open_gguf
from tsquant.interop.gguf.writer import write_gguf

_ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn"} | _ORIGINAL
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _ORIGINAL
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}


def longrope(pairs):
    long, short = ([1 + step * pair for pair in range(pairs)] for step in (0.5, 0.125))
    return {"rope_type": "longrope", "long_factor": long, "short_factor": short}


def exported(model, path):
    tsquant.export(model, path, to="gguf", tokenizer=small_tokenizer())
    return path


def read_model(path, dtype=torch.float32):
    """Only eager attention applies Gemma 2's cap on the scores."""
    return tsquant.from_pretrained(path, dtype=dtype, attn_implementation="eager")


def tensors_of(*parts):
    """Gives each tensor's type, shape and bytes, as the gguf package reads them."""
    return {
        each.name: (each.tensor_type.name, [*each.shape, 1, 1, 1][:4], each.data.tobytes())
        for path in parts
        for each in gguf.GGUFReader(path).tensors
    }


def altered(source, path, keys=(), tensors=()):
    """Copies a file without its vocabulary. A tensor is (type, bytes). None removes an entry."""
    file = open_gguf(source)
    name = file.metadata["general.architecture"]
    metadata = {k: v for k, v in file.metadata.items() if not k.startswith("tokenizer.")}
    metadata |= {
        key if key.startswith(("general.", "prism.")) else f"{name}.{key}": value
        for key, value in dict(keys).items()
    }
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    contents = {key: (info.type, file.read(key)) for key, info in file.tensors.items()}
    for key, tensor in (contents | dict(tensors)).items():
        if tensor:
            kind, data = tensor
            writer.add_tensor(key, data.numpy(), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def split_in_parts(path, out):
    """Writes a file again in parts, which are named after `out`. Returns their paths."""
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(out, architecture, split_max_tensors=5)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(out.parent.glob(f"{out.stem}-*.gguf"))


def float_file(model, path):
    """Writes a float model, which `export` refuses."""
    write_gguf(model, path, small_tokenizer())
    return path
