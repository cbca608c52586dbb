"""ONNX Runtime's dynamic int8 of a BERT model, made with its own optimizer and quantizer."""

import tempfile
import warnings
from pathlib import Path

import torch
from transformers import AttentionInterface, AutoModel

INPUTS = ("input_ids", "token_type_ids", "attention_mask")


def _attention(module, query, key, value, attention_mask, scaling, **options):
    weights = (query @ key.transpose(2, 3) / (1 / scaling) + attention_mask).softmax(-1)
    return (weights @ value).transpose(1, 2), None


class _Exportable(torch.nn.Module):
    """Writes attention and its mask in the classic form, which ONNX Runtime's optimizer fuses."""

    def __init__(self, name):
        super().__init__()
        AttentionInterface.register("classic", _attention)
        self.model = AutoModel.from_pretrained(
            name, dtype=torch.float32, attn_implementation="classic"
        )

    def forward(self, input_ids, token_type_ids, attention_mask):
        mask = (1.0 - attention_mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
        hidden = self.model.embeddings(input_ids=input_ids, token_type_ids=token_type_ids)
        hidden = self.model.encoder(hidden, attention_mask=mask).last_hidden_state
        return hidden, self.model.pooler(hidden)


def convert(name, folder):
    """Writes two graphs, with attention fused and not, because either can be the faster."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    folder.mkdir()
    module = _Exportable(name).eval()
    config = module.model.config
    with tempfile.TemporaryDirectory() as temporary, warnings.catch_warnings(action="ignore"):
        plain, fused = (str(Path(temporary) / f"{each}.onnx") for each in ("plain", "fused"))
        torch.onnx.export(
            module,
            tuple(torch.ones(2, 8, dtype=torch.int64) for _ in INPUTS),
            plain,
            input_names=list(INPUTS),
            dynamic_axes={each: {0: "batch", 1: "tokens"} for each in INPUTS},
            opset_version=17,
            dynamo=False,  # The optimizer's patterns are written for this exporter.
        )
        for kind, fuses_attention in (("fused", True), ("unfused", False)):
            options = FusionOptions("bert")
            options.enable_attention = fuses_attention
            sizes = config.num_attention_heads, config.hidden_size
            graph = optimize_model(plain, "bert", *sizes, options)
            count = graph.get_fused_operator_statistics()["Attention"]
            assert count == fuses_attention * config.num_hidden_layers, f"{count} layers were fused"
            graph.save_model_to_file(fused)
            types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantize_dynamic(fused, folder / f"{kind}.onnx", extra_options=types)


def load(path):
    """Returns a function from a tokenizer's output to the last hidden state."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda **inputs: session.run(None, inputs)[0]
