import json
from pathlib import Path

import gguf
import pytest
from decoders import decoder, quantized
from vocabularies import TEMPLATE, small_tokenizer


@pytest.fixture
def saved(run):
    quantized(decoder(), "int4", embeddings=None).save_pretrained("saved")
    small_tokenizer().save_pretrained("saved")


def test_gguf(run, saved):
    result = json.loads(run("export", "saved", "out/model.gguf", "--to", "gguf", "--json"))
    assert result["nbytes"] == Path("out/model.gguf").stat().st_size
    assert gguf.GGUFReader(result["path"]).fields["tokenizer.chat_template"].contents() == TEMPLATE


def test_compressed_tensors(run, saved):
    assert "Exported to out" in run("export", "saved", "out", "--to", "compressed-tensors")
    assert {"model.safetensors", "tokenizer.json"} < {path.name for path in Path("out").iterdir()}


def test_a_target_reaches_a_streamed_model(run):
    model = decoder()
    for part in (model, small_tokenizer()):
        part.save_pretrained("whole")
    run("quantize", "whole", "fitted", "--bits", "6", "--target", "gguf")
    assert "Exported to" in run("export", "fitted", "model.gguf", "--to", "gguf")

    model.model.layers[0].mlp.up_proj.weight.data *= 1e9
    model.save_pretrained("whole")
    error = run("quantize", "whole", "huge", "--target", "gguf", status=1)
    assert "up_proj.weight: the target needs float16 scales" in error


def test_errors(run, saved):
    def error(*arguments):
        return run("export", *arguments, status=1)

    folder = ("--to", "compressed-tensors")
    assert "use 'gguf' or" in error("saved", "out", "--to", "onnx")
    assert "does not exist" in error("./absent", "out", "--to", "gguf")
    assert "has no tokenizer" in error("float", "out", "--to", "gguf")
    assert "no weight of this model is quantized" in error("float", "out", *folder)
    assert "not an empty folder" in error("saved", "saved", *folder)
    assert "q_proj.weight: " in error("saved", "out", *folder, "--dtype", "bfloat16")
    assert not Path("out").exists()
