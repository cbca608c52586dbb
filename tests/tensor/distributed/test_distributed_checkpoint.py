import copy
import os

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import assert_same_weight, float_twin
from ranks import each_layout, mesh, on_two_ranks, swept
from samples import logits, tiny_llama, tiny_moe, token_ids
from shards import assert_same_state, quantized_shards
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

import tsquant
from tsquant.kernels import FORCING_VARIABLE

SHARDINGS = {
    "whole": lambda model: model,
    "rows": lambda model: fully_shard(model, mesh=mesh()),
    "columns": lambda model: parallelize_module(model, mesh(), {"*": RowwiseParallel()}),
}


def layers(format="nvfp4", **options):
    """New values on each call. Halves of the columns cut a group of 32, and 35 rows have none."""
    model = nn.Sequential(nn.Linear(96, 160), nn.Linear(160, 35))
    if format:
        tsquant.quantize_(model, format, **options)
    return model


def load(model, folder):
    dcp.load(model.state_dict(), checkpoint_id=folder)
    return model


@each_layout
@pytest.mark.parametrize("saved_as", [swept("whole"), swept("rows"), "columns"])
@on_two_ranks
def test_any_sharding_and_kernel_loads_into_any_other(tmp_path, layout, saved_as):
    whole = layers("int3", zero_point="int")
    dcp.save(SHARDINGS[saved_as](copy.deepcopy(whole)).state_dict(), checkpoint_id=tmp_path)
    for shard, loader in zip(SHARDINGS.values(), ("reference", "", layout), strict=True):
        os.environ[FORCING_VARIABLE] = loader.removeprefix("cpu")
        assert_same_state(load(shard(layers("int3", zero_point="int")), tmp_path), whole)


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
@on_two_ranks
def test_scales_that_shards_share(tmp_path, format):
    whole = layers(format)
    dcp.save(SHARDINGS["columns"](copy.deepcopy(whole)).state_dict(), checkpoint_id=tmp_path)
    assert_same_state(load(SHARDINGS["rows"](layers(format)), tmp_path), whole)
    assert_same_state(load(layers(None), tmp_path), float_twin(whole))


@on_two_ranks
def test_files_hold_the_stored_layout_and_fill_a_skeleton(tmp_path):
    whole = tiny_moe(hidden_size=128, moe_intermediate_size=128, num_hidden_layers=1)
    nbytes = tsquant.quantize_(whole, "int4").nbytes
    dcp.save(fully_shard(copy.deepcopy(whole), mesh=mesh()).state_dict(), checkpoint_id=tmp_path)
    data = b"".join(path.read_bytes() for path in tmp_path.glob("*.distcp"))
    assert len(data) < 1.2 * nbytes
    codes = whole.model.layers[0].mlp.experts.down_proj._components()["qdata"]
    assert all(half.numpy().tobytes() in data for half in codes.chunk(2))

    skeleton = fully_shard(copy.deepcopy(whole).to("meta"), mesh=mesh()).to_empty(device="cpu")
    assert_same_state(load(skeleton, tmp_path), whole)


def start_training():
    model = tiny_llama(vocab_size=97, num_hidden_layers=1)
    tsquant.quantize_(model, "int4")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    fully_shard(model, mesh=mesh(), reshard_after_forward=True)
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)


def step(model, optimizer):
    ids = token_ids()[dist.get_rank(), None]
    (loss := model(ids, labels=ids).loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


@on_two_ranks
def test_training_resumes(tmp_path):
    first, second = start_training(), start_training()
    assert step(*first) != step(*second)
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=tmp_path)
    state = dict(zip("mo", get_state_dict(*second), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert len(quantized_shards(second[0])) == 8
    assert [step(*second), step(*second)] == [step(*first), step(*first)]
    assert logits(second[0]).equal(logits(first[0]))


@pytest.mark.parametrize("sharding", ["whole", "rows"])
@pytest.mark.parametrize("writer_stages", [False, True])
@on_two_ranks
def test_saving_in_the_background(tmp_path, sharding, writer_stages):
    whole = layers()
    model = SHARDINGS[sharding](copy.deepcopy(whole))
    writer = dcp.FileSystemWriter(tmp_path) if writer_stages else None
    saving = dcp.async_save(model.state_dict(), checkpoint_id=tmp_path, storage_writer=writer)
    quantized_shards(model)[0]._first_part.zero_()
    saving.result()
    assert_same_state(load(layers(), tmp_path), whole)


@pytest.mark.parametrize(
    ("saved", "reason"), [(None, "holds floats"), ("int8", "has int8 g32 .* the model has nvfp4")]
)
@on_two_ranks
def test_another_format_is_refused_and_not_rounded(tmp_path, saved, reason):
    dcp.save(SHARDINGS["rows"](layers(saved)).state_dict(), checkpoint_id=tmp_path)
    model = SHARDINGS["rows"](layers())
    before = quantized_shards(model)[0].clone()
    with pytest.raises(dcp.CheckpointException, match=rf"\d.weight: the checkpoint {reason}"):
        load(model, tmp_path)
    assert_same_weight(quantized_shards(model)[0], before)


@on_two_ranks
def test_a_full_state_dict_has_exact_floats():
    whole = layers()
    model, options = SHARDINGS["rows"](copy.deepcopy(whole)), StateDictOptions(full_state_dict=True)
    with pytest.warns(tsquant.TsQuantWarning, match="dequantizes"):
        state = get_model_state_dict(model, options=options)
    torch.testing.assert_close(state, float_twin(whole).state_dict(), rtol=0, atol=0)


@on_two_ranks
def test_a_writer_of_plain_tensors_is_refused(tmp_path):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path), save_distributed=True)
    with pytest.raises(dcp.CheckpointException, match="this writer takes only plain tensors"):
        dcp.save(SHARDINGS["rows"](layers()).state_dict(), storage_writer=writer)
