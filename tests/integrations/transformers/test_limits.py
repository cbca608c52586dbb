"""A checkpoint with absurd counts or shapes is refused, without much time or memory."""

import json
import shutil

import pytest
import torch
import transformers
from checks import run_python
from commands import run_command
from samples import tiny_llama

import tsquant

CONFIGS = [
    ({"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000"),
    ({"num_hidden_layers": 4000}, r"describes over [\d,]+ tensors"),
    ({"num_labels": 10**9}, "num_labels=1000000000"),
    ({"vocab_size": 10**9}, r"model.embed_tokens.weight the shape \(1000000000, 64\)"),
    ({"intermediate_size": 2**70}, "describes no valid model"),
    ({"intermediate_size": -1}, "describes no valid model"),
    ({"num_attention_heads": 10**9}, "is not valid"),
    ({"hidden_act": "SILU"}, "names 'SILU', which Transformers does not know"),
    ({"quantization_config": 4}, "not a JSON object"),
]
KINDS = ("float", "own", "foreign")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    model = tiny_llama(intermediate_size=128, num_hidden_layers=1)
    model.save_pretrained(folder / "float")
    tsquant.quantize_(model, "int4", target="compressed-tensors")
    model.save_pretrained(folder / "own")
    tsquant.export(model, folder / "foreign", to="compressed-tensors")
    return folder


def with_config(source, folder, changes):
    shutil.copytree(source, folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


def with_header(source, folder, change):
    shutil.copytree(source, folder)
    file = folder / "model.safetensors"
    content = file.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    length = change(header)
    text = json.dumps(header).encode()
    file.write_bytes((length or len(text)).to_bytes(8, "little") + text + content[end:])
    return folder


def huge_shape(header):
    header["model.norm.weight"]["shape"] = [2**40, 2**40]


def huge_offset(header):
    header["model.norm.weight"] |= {"shape": [2**40], "data_offsets": [0, 2**42]}


def huge_length(header):
    return 2**60


def many_tensors(header):
    empty = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    header.update(dict.fromkeys(map(str, range(150_000)), empty))


HEADERS = [
    *((change, "not a safetensors file") for change in (huge_shape, huge_offset, huge_length)),
    (many_tensors, "its header takes"),
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("changes", "message"), CONFIGS, ids=str)
def test_configs(changes, message, kind, root, tmp_path):
    with pytest.raises(tsquant.CheckpointError, match=message):
        tsquant.from_pretrained(with_config(root / kind, tmp_path / "source", changes))


@pytest.mark.parametrize("kind", ["float", "foreign"])
@pytest.mark.parametrize(("change", "message"), HEADERS)
def test_headers(change, message, kind, root, tmp_path):
    with pytest.raises(tsquant.CheckpointError, match=message):
        tsquant.from_pretrained(with_header(root / kind, tmp_path / "source", change))


def test_a_buffer_that_no_file_holds(tmp_path):
    sizes = {"hidden_size": 32, "num_heads": 2, "num_layers": 1, "vocab_size": 96}
    config = transformers.GPTNeoConfig(**sizes, attention_types=[[["global"], 1]])
    transformers.GPTNeoModel(config).to(torch.bfloat16).save_pretrained(tmp_path / "valid")
    assert tsquant.from_pretrained(tmp_path / "valid").h[0].attn.attention.bias.numel() == 2048**2
    source = with_config(tmp_path / "valid", tmp_path / "long", {"max_position_embeddings": 10**6})
    with pytest.raises(tsquant.CheckpointError, match=r"attention\.bias the shape"):
        tsquant.from_pretrained(source)


def test_quantizing_refuses_them_too(root, tmp_path, monkeypatch, capsys):
    source = with_config(root / "float", tmp_path / "source", {"num_hidden_layers": 4000})
    for flags in ([], ["--calibration", "self"]):
        arguments = ("quantize", source, tmp_path / "out", *flags)
        assert "describes over" in run_command(monkeypatch, capsys, *arguments, status=1)


UNDER_A_CAP = """
import pathlib, resource, sys
import psutil, tsquant

tsquant.from_pretrained(sys.argv[1])  # This imports all that loading needs.
cap = psutil.Process().memory_info().vms + 2**28
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for source in pathlib.Path(sys.argv[2]).iterdir():
    try:
        tsquant.from_pretrained(source)
    except tsquant.CheckpointError:
        print("refused")
"""


@pytest.mark.slow
def test_under_a_cap_on_memory(root, tmp_path):
    for kind in KINDS:
        for index, (changes, _) in enumerate(CONFIGS):
            with_config(root / kind, tmp_path / f"{kind}-{index}", changes)
        for change, _ in HEADERS:
            with_header(root / kind, tmp_path / f"{kind}-{change.__name__}", change)
    output = run_python("-c", UNDER_A_CAP, root / "foreign", tmp_path, timeout=120).stdout
    assert output.count("refused") == len(KINDS) * (len(CONFIGS) + len(HEADERS))
