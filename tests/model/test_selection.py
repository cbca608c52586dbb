import pytest
import torch
from checks import assert_near, float_twin, runs_natively
from samples import tiny_llama, tiny_moe
from torch import nn

import tsquant


def outcomes(model, *arguments, **options):
    rows = tsquant.quantize_(model, *arguments, **options).rows
    return {row.name.removesuffix(".weight"): str(row.format or row.reason) for row in rows}


def test_skip_wins_and_then_the_last_override():
    found = outcomes(
        tiny_llama(),
        "int4",
        group_size=64,
        skip=["model.layers.1.mlp"],
        overrides={"*.mlp.*": "int6", "*.down_proj": {"format": "nf4", "group_size": 16}},
    )
    assert found["model.layers.0.self_attn.q_proj"] == "int4 g64"
    assert found["model.layers.0.mlp.up_proj"] == "int6 g64"
    assert found["model.layers.0.mlp.down_proj"] == "nf4 g16"
    assert found["model.layers.1.mlp.down_proj"] == "skip 'model.layers.1.mlp'"


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "int8 g32"),
        ({"embeddings": "nf4"}, "nf4 g32"),
        ({"embeddings": None}, "embeddings=None"),
    ],
)
def test_embeddings_and_the_head(tied, options, expected):
    found = outcomes(tiny_llama(tie_word_embeddings=tied), "int4", **options)
    assert found["model.embed_tokens"] == expected
    assert found.get("lm_head") == (None if tied else expected)


def test_skipping_one_side_of_a_tie_skips_both():
    assert outcomes(tiny_llama(), skip="lm_head")["model.embed_tokens"] == "skip 'lm_head'"


def test_filter_fn_replaces_the_default_selection():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))
    found = outcomes(model, filter_fn=lambda module, name: name == "1")
    assert (found["0"], found["1"]) == ("filter_fn", "int8 g32")


def test_the_report_says_why_a_weight_is_float():
    model = nn.ModuleDict(
        {
            "plain": nn.Linear(64, 64),
            "head": nn.Linear(64, 2),
            "lora_A": nn.Linear(64, 32),
            "patches": nn.Conv1d(32, 32, 3),
            "renormed": nn.Embedding(32, 32, max_norm=1),
            "bag": nn.EmbeddingBag(32, 32),
            "cell": nn.GRUCell(32, 32),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)),
        }
    )
    found = {name: text for name, text in outcomes(model).items() if "bias" not in name}
    assert found == {
        "plain": "int8 g32",
        "head": "tiny",
        "lora_A": "adapter",
        "patches": "convolution",
        "renormed": "max_norm rewrites it",
        "bag": "unknown use in EmbeddingBag",
        "cell.weight_ih": "unknown use in GRUCell",
        "cell.weight_hh": "unknown use in GRUCell",
        "normed.parametrizations.weight.original0": "unknown use in ParametrizationList",
        "normed.parametrizations.weight.original1": "unknown use in ParametrizationList",
    }


def test_experts_are_quantized_and_routers_are_not():
    found = outcomes(tiny_moe(), "int4")
    assert found["model.layers.0.mlp.experts.gate_up_proj"] == "int4 g32"
    assert found["model.layers.0.mlp.gate"] == "router"


def test_an_override_that_names_a_weight_overrules_the_default():
    model = nn.ModuleDict({"body": nn.Linear(64, 64), "head": nn.Linear(64, 2)})
    assert outcomes(model, overrides={"head": "int6"})["head"] == "int6 g32"


MASKS = {
    "none": {},
    "padding": {"key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])},
    "causal": {"attn_mask": torch.ones(5, 5, dtype=torch.bool).triu(1)},
}
every_setting = pytest.mark.parametrize(
    ("training", "mode"),
    [
        (True, torch.enable_grad),
        (False, torch.enable_grad),
        (False, torch.no_grad),
        (False, torch.inference_mode),
    ],
)


@every_setting
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kind", ["self", "cross", "three-inputs", "other-widths"])
def test_multihead_attention(training, mode, mask, kind):
    width = 40 if kind == "other-widths" else 56
    model = nn.MultiheadAttention(56, 4, batch_first=True, kdim=width, vdim=width).train(training)
    assert all(row.format or "bias" in row.name for row in tsquant.quantize_(model).rows)
    query = torch.randn(2, 5, 56)
    key = query if kind == "self" else torch.randn(2, 5, width)
    value = key.flip(1) if kind == "three-inputs" else key
    expected = float_twin(model)(query, key, value, **MASKS[mask])[0]
    with mode(), runs_natively():
        assert_near(model(query, key, value, **MASKS[mask])[0], expected)


@every_setting
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("skip", [None, "layers.0"])
def test_transformer_encoder(training, mode, mask, skip):
    layer = nn.TransformerEncoderLayer(64, 4, 96, dropout=0, batch_first=True)
    model, input = nn.TransformerEncoder(layer, 2).train(training), torch.randn(2, 5, 64)
    tsquant.quantize_(model, "int4", skip=skip)
    masks = MASKS[mask].get("attn_mask"), MASKS[mask].get("key_padding_mask")
    expected = float_twin(model)(input, *masks)
    with mode(), runs_natively():
        assert_near(model(input, *masks), expected)
