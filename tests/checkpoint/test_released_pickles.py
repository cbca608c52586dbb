"""Whole objects that a release pickled still open and work. The files are never regenerated."""

from pathlib import Path

import pytest
import torch
from checks import assert_near

import tsquant

FOLDER = Path(__file__).parent / "version_1"


def unpickle(name):
    return torch.load(FOLDER / name, weights_only=False)


def test_a_whole_module_runs_and_prints_its_formats():
    saved = unpickle("module.pt")
    module = saved["module"]
    assert isinstance(module[0].weight, tsquant.QuantizedTensor)
    assert_near(module(saved["input"]), saved["output"])
    assert repr(module) == saved["repr"]
    assert "skip '2'" in repr(tsquant.summary(module))
    tsquant.dequantize_(module)
    assert "int4" not in repr(module)


def test_a_report_keeps_its_rows():
    saved = unpickle("report.pt")
    assert isinstance(saved["report"], tsquant.Report)
    assert saved["report"].to_dict() == saved["dict"]
    assert repr(saved["report"]) == saved["repr"]


def test_what_tsquant_attaches_to_a_transformers_model_works():
    """A plain module holds the attributes, so the file names no model class of Transformers."""
    model = unpickle("transformers-attributes.pt")
    config = tsquant.TsQuantConfig("int4", group_size=16, skip="*.down_proj")
    assert model.quantization_config == model.hf_quantizer.quantization_config == config
    assert model.hf_quantizer.is_serializable()
    assert model.get_memory_footprint() == model[0].weight.nbytes + model[0].bias.nbytes
    state = model.state_dict()
    assert model.gather_sharded_state_dict_for_save(model, state) is state
    with pytest.raises(ValueError, match="distributed_checkpoint=True"):
        model.save_distributed_checkpoint()
