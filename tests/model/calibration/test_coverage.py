"""The warning about too little calibration data. Any warning that is not expected fails a test."""

import pytest
import torch
import transformers
from samples import correlated_inputs, mlp, tiny_llama, tiny_moe

import tsquant

IDS = torch.arange(8 * 40).view(8, 40) % 93 + 3
MASK = (torch.arange(40) < 3).long().expand(8, 40)
SCARCE = {
    "few rows": (mlp, [correlated_inputs(10, 64)], 10, 96),
    "one input many times": (mlp, [correlated_inputs(10, 64)] * 30, 10, 96),
    "one sequence many times": (tiny_llama, [IDS[:1, :12].repeat(20, 1)], 12, 80),
    "mostly padding": (tiny_llama, [{"input_ids": IDS, "attention_mask": MASK}], 24, 80),
    "only padding": (tiny_llama, [{"input_ids": IDS, "attention_mask": 0 * MASK}], 0, 80),
    "experts": (tiny_moe, [IDS[:1, :9]], 9, 64),
}


@pytest.mark.parametrize("name", SCARCE)
def test_one_warning_says_what_was_seen_and_what_to_give(name):
    build, inputs, seen, wanted = SCARCE[name]
    with pytest.warns(tsquant.TsQuantWarning) as caught:
        tsquant.quantize_(build(), "int4", calibration=inputs)
    (message,) = (str(each.message) for each in caught if each.category is tsquant.TsQuantWarning)
    assert f"typically {seen})" in message
    assert f"at least {wanted} rows" in message


def test_the_amount_that_the_warning_asks_for_is_enough():
    report = tsquant.quantize_(mlp(), "int4", calibration=[correlated_inputs(96, 64)])
    assert not any(row.note for row in report.rows)


def test_a_pooler_and_a_head_that_see_few_rows_do_not_warn():
    config = transformers.BertConfig(
        vocab_size=96,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_labels=32,
    )
    model = transformers.BertForSequenceClassification(config)
    report = tsquant.quantize_(model, "int4", calibration=[IDS])
    assert sum("too few samples" in (row.note or "") for row in report.rows) == 2


def test_rarely_used_experts_do_not_warn():
    report = tsquant.quantize_(tiny_moe(), "int4", calibration=[IDS[:3]])
    assert any("too few samples" in (row.note or "") for row in report.rows)
