"""GGUF files, as the gguf package reads them."""

import copy
from dataclasses import replace

import gguf
import pytest
import torch
from decoders import decoder, quantized
from samples import token_ids
from vocabularies import small_tokenizer

import tsquant
from tsquant.formats import FORMATS


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def export(model, path, tokenizer=None):
    tsquant.export(model, path, to="gguf", tokenizer=tokenizer or small_tokenizer())
    return gguf.GGUFReader(path)


def fields_of(reader):
    return {
        name.removeprefix("tokenizer.").removeprefix("ggml."): field.contents()
        for name, field in reader.fields.items()
    }


def assert_exact(model, reader):
    """Gives the types of the matrices."""
    tensors, kinds = {tensor.name: tensor for tensor in reader.tensors}, set()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, value in model.named_parameters():
        tensor = tensors.pop(names.get_name(name, try_suffixes=(".weight", ".bias")))
        stored = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            heads = stored.unflatten(0, (-1, model.config.head_dim))
            stored = torch.cat([heads[:, 0::2], heads[:, 1::2]], 1).flatten(0, 1)
        assert torch.equal(stored, value.detach().float().dequantize()), name
        kinds |= {tensor.tensor_type.name} if value.ndim == 2 else set()
    assert not tensors
    return kinds


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("Q4_0", "int4", {}),
        ("Q4_0", "int4", {"group_size": 64}),
        ("Q4_1", "int4", {"zero_point": "float"}),
        ("Q5_0", "int5", {}),
        ("Q5_1", "int5", {"zero_point": "float", "group_size": "row"}),
        ("Q8_0", "int8", {}),
        ("IQ4_NL", "lut4", {}),
        ("MXFP4", "mxfp4", {}),
    ],
)
def test_each_type_holds_the_very_values(path, kind, format, options):
    model = decoder(attention_bias=True, tie_word_embeddings=False)
    quantized(model, format, embeddings=format, target="gguf", **options)
    assert assert_exact(model, export(model, path)) == {kind}


@pytest.mark.parametrize(
    ("kind", "format", "zero_point"),
    [
        ("Q4_0", "int2", None),
        ("Q4_1", "int3", "float"),
        ("Q5_0", "int4", "int"),
        ("Q8_0", "int6", None),
        ("Q8_0", "int7", "int"),
    ],
)
def test_other_integers_widen_exactly_with_a_warning(path, kind, format, zero_point):
    model = quantized(decoder(), format, embeddings=format, zero_point=zero_point)
    with pytest.warns(tsquant.TsQuantWarning, match=f"stored exactly as {kind}"):
        assert assert_exact(model, export(model, path)) == {kind}


@pytest.mark.parametrize(("dtype", "kind"), [(torch.bfloat16, "BF16"), (torch.float16, "F16")])
def test_float_weights_keep_their_type(path, dtype, kind):
    model = quantized(decoder(dtype=dtype), "int4", embeddings=None, skip="*.k_proj")
    assert assert_exact(model, export(model, path)) == {"Q4_0", kind}


@pytest.mark.parametrize("calibration", [None, [token_ids(2, 40) + shift for shift in range(5)]])
def test_a_budget_survives_at_its_size(path, calibration):
    model = quantized(decoder(), bits=5.6, target="gguf", calibration=calibration)
    reader = export(model, path)
    assert len(assert_exact(model, reader)) > 1
    assert 5.4 < 8 * sum(t.n_bytes for t in reader.tensors) / model.num_parameters() <= 5.6


@pytest.mark.parametrize(
    ("bits", "calibration", "kinds"),
    [(3.2, None, {"Q2_K", "Q3_K"}), (6, [token_ids(2, 200) + n for n in range(5)], {"Q5_K"})],
)
def test_a_budget_picks_k_quants_where_inputs_fill_their_blocks(path, bits, calibration, kinds):
    model = decoder(hidden_size=256, intermediate_size=288, num_hidden_layers=1)
    reader = export(quantized(model, bits=bits, target="gguf", calibration=calibration), path)
    assert assert_exact(model, reader) >= kinds
    assert model.model.layers[0].mlp.down_proj.weight.format.super_group is None
    assert bits - 0.3 < 8 * sum(t.n_bytes for t in reader.tensors) / model.num_parameters() <= bits


@pytest.mark.parametrize("calibration", [None, [token_ids(2, 40)]])
def test_untrained_tokens_need_the_target(path, calibration):
    model = decoder()
    model.model.embed_tokens.weight.data[-5:] *= 1e-12
    plain = quantized(copy.deepcopy(model))
    with pytest.raises(ValueError, match=r"embed_tokens.*float16.*10 of them.*target='gguf'"):
        export(plain, path)
    assert_exact(quantized(model, target="gguf", calibration=calibration), export(model, path))


def test_a_sliding_window_limits_the_context(path):
    with pytest.warns(tsquant.TsQuantWarning, match="only up to 64 tokens"):
        reader = export(quantized(decoder("mistral", sliding_window=64)), path)
    assert reader.fields["llama.context_length"].contents() == 64


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gemma", {"head_dim": 16}, "this is gemma"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        (
            "qwen3",
            {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8.0}},
            "beta_fast=8",
        ),
        ("qwen3", {"attention_bias": True}, "attention_bias=True"),
        ("smollm3", {"no_rope_layers": [0]}, "no_rope_layers"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("llama", {"vocab_size": 96}, "the model only 96"),
    ],
)
def test_what_llama_cpp_would_run_wrongly_is_refused(path, kind, changes, message):
    with pytest.raises(ValueError, match=message):
        export(quantized(decoder(kind, **changes)), path)
    assert not any(path.parent.iterdir())


def test_a_failure_leaves_an_earlier_file_whole(path):
    model = quantized(decoder())
    export(model, path)
    earlier, layer = path.read_bytes(), model.model.layers[0].mlp.down_proj
    wide = replace(FORMATS["int4"], scale_type="float32")
    rounded = tsquant.QuantizedTensor._from_float(torch.randn(layer.weight.shape), wide)
    layer.weight = torch.nn.Parameter(rounded, requires_grad=False)
    with pytest.raises(ValueError, match=r"down_proj.*float16"):
        export(model, path)
    assert path.read_bytes() == earlier
    assert list(path.parent.iterdir()) == [path]


def test_only_a_gguf_file_is_replaced(path):
    model = quantized(decoder())
    path.write_text("notes")
    with pytest.raises(FileExistsError, match="not a GGUF file"):
        export(model, path)
    with pytest.raises(IsADirectoryError):
        export(model, path.parent)


def test_a_target_refuses_settings_and_kept_formats_before_any_work():
    with pytest.raises(ValueError, match="hidden_act='gelu'"):
        tsquant.quantize_(decoder(hidden_act="gelu"), target="gguf")
    with pytest.raises(ValueError, match="nf4"):
        tsquant.quantize_(quantized(decoder(), "nf4"), "int4", target="gguf")


def test_a_buffer_and_a_suffix_of_words_are_refused(path):
    model = quantized(decoder())
    tokenizer = copy.deepcopy(small_tokenizer())
    tokenizer.backend_tokenizer.model.end_of_word_suffix = "</w>"
    with pytest.raises(ValueError, match="end_of_word_suffix='</w>'"):
        export(model, path, tokenizer)
    model.model.register_buffer("steering", torch.ones(64))
    with pytest.raises(ValueError, match=r"model.steering: .*no room for a buffer"):
        export(model, path)
