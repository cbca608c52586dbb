"""Reads, alters and rebuilds GGUF files, for tests of the architectures."""

import gguf
import torch
import transformers
from vocabularies import small_tokenizer

import tsquant
from tsquant.formats import StoredWeight
from tsquant.interop.gguf.container import open_gguf
from tsquant.interop.gguf.reader import model_options, read_config, read_tensors
from tsquant.interop.gguf.writer import write_gguf


def exported(model, path):
    tsquant.export(model, path, to="gguf", tokenizer=small_tokenizer())
    return path


def read_model(path, dtype=torch.float32):
    """Builds the model from the reader alone, without the tokenizer that loading needs too."""
    file = open_gguf(path)
    config = read_config(file)
    config._attn_implementation = "eager"
    model = getattr(transformers, config.architectures[0])(config, **model_options(config))
    unread = dict(model.to(dtype).named_parameters())
    for name, value in read_tensors(file, config):
        assert tuple(value.shape) == unread.pop(name).shape
        if isinstance(value, StoredWeight):
            value = tsquant.QuantizedTensor._from_stored(value, dtype)
        module, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(module), leaf, torch.nn.Parameter(value.to(dtype), False))
    assert not unread
    model.tie_weights()
    return model.eval()


def tensors_of(path):
    """Gives each tensor's type, shape and bytes, as the gguf package reads them."""
    return {
        each.name: (each.tensor_type.name, [*each.shape, 1, 1, 1][:4], each.data.tobytes())
        for each in gguf.GGUFReader(path).tensors
    }


def altered(source, path, keys=(), tensors=lambda tensors: None):
    """Copies a file without its vocabulary. A key set to None goes, and `tensors` edits a dict."""
    file = open_gguf(source)
    name = file.metadata["general.architecture"]
    metadata = {k: v for k, v in file.metadata.items() if not k.startswith("tokenizer.")}
    metadata |= {key.replace("*", name): value for key, value in dict(keys).items()}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    contents = {key: (info.type, file.read(key)) for key, info in file.tensors.items()}
    tensors(contents)
    for key, (kind, data) in contents.items():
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
