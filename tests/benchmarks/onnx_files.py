"""The size and the outputs of a quantized encoder that `torch.onnx.export` has written."""

import tempfile
from pathlib import Path

import torch
from encoders import TEXT_MODEL, texts
from harness import at_most, print_table, print_targets
from transformers import AutoModel

import tsquant


@torch.no_grad()
def measure(name, format, folder):
    """Returns the bytes of the checkpoint and of the ONNX file, and the error of the latter."""
    import onnxruntime

    tsquant.quantize_(model := AutoModel.from_pretrained(name, dtype=torch.float32), format)
    model.save_pretrained(folder)
    example, path = dict(texts(2, 16, name)), folder / "model.onnx"
    shapes = {key: {0: "batch", 1: "length"} for key in example}
    torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=shapes, verbose=False)
    inputs = texts(5, 100, name)
    session = onnxruntime.InferenceSession(path)
    actual = torch.from_numpy(session.run(None, {k: v.numpy() for k, v in inputs.items()})[0])
    tsquant.dequantize_(model)
    expected = model(**inputs).last_hidden_state
    sizes = [sum(p.stat().st_size for p in folder.glob(x)) for x in ("*.safetensors", "*.onnx*")]
    return *sizes, ((actual - expected).norm() / expected.norm()).item()


def run(model: str = TEXT_MODEL):
    """ONNX files in int8 and int4, run by ONNX Runtime."""
    rows, targets = [], []
    for format in ("int8", "int4"):
        with tempfile.TemporaryDirectory() as folder:
            checkpoint, file, error = measure(model, format, Path(folder))
        rows.append([format, f"{checkpoint / 1e6:.1f}", f"{file / 1e6:.1f}", f"{error:.1e}"])
        targets.append(at_most(f"{format}: size against the checkpoint", file / checkpoint, 1.1))
        targets.append(at_most(f"{format}: error", error, 0.01, "{:.4%}"))
    print_table(["Format", "Checkpoint, MB", "ONNX, MB", "Error"], rows)
    print_targets(targets)
