"""Trainable weights under FSDP and DDP. Both ranks see one batch, so one process is the oracle."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import mesh, on_two_ranks
from samples import logits, tiny_llama, tiny_moe, token_ids
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

import tsquant

pytestmark = pytest.mark.slow

MODELS = {
    "llama": lambda: tiny_llama(vocab_size=97),  # The embedding's shards are uneven.
    # These shards split groups of input features.
    "gpt2": lambda: GPT2LMHeadModel(
        GPT2Config(vocab_size=96, n_embd=48, n_layer=1, n_head=2)
    ).eval(),
    "moe": lambda: tiny_moe(num_experts=4, num_hidden_layers=1),
}


def trainable(name="llama"):
    model = MODELS[name]()
    tsquant.quantize_(model, "int4", activations="float", trainable=True)
    return model


def shard(model, **policies):
    blocks = model.transformer.h if hasattr(model, "transformer") else model.model.layers
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh(), **policies)
    return model


def train(model, **settings):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 2e-3, **settings), []
    for _ in range(3):
        loss = model(token_ids(), labels=token_ids()).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e6)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    return losses


@pytest.mark.parametrize(
    ("name", "kind"), [("llama", "fused"), ("gpt2", "foreach"), ("moe", "foreach")]
)
@on_two_ranks
def test_fsdp_trains_and_saves_as_one_process_does(name, kind, tmp_path):
    alone = trainable(name)
    model = shard(copy.deepcopy(alone))
    assert train(model, **{kind: True}) == pytest.approx(train(alone, **{kind: True}), abs=1e-4)
    expected = logits(model)
    tsquant.save(model, tmp_path / "file")
    model.save_pretrained(tmp_path / "folder")
    dist.barrier()
    tsquant.load(loaded := MODELS[name](), tmp_path / "file")
    assert logits(loaded).equal(expected)
    assert logits(tsquant.from_pretrained(tmp_path / "folder")).equal(expected)
    assert "trainable" in repr(tsquant.summary(model))
    with pytest.raises(ValueError, match="needs whole weights"):
        tsquant.quantize_(model)


@on_two_ranks
def test_mixed_precision_rounds_the_wide_master_and_frees_what_it_gathered():
    alone = trainable()
    policies = {
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "offload_policy": CPUOffloadPolicy(pin_memory=False),
    }
    model, seen = shard(copy.deepcopy(alone), **policies), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(
        lambda layer, *_: seen.append((layer.weight, layer.weight.dequantize()))
    )
    train(model)
    gathered, values = seen[0]
    assert values.equal(alone.model.layers[0].mlp.up_proj.weight.dequantize().bfloat16())
    assert not values.equal(seen[-1][1])
    for held in (gathered._master, gathered._cache.weight._first_part):
        assert not held.untyped_storage().size()


@on_two_ranks
def test_a_distributed_checkpoint_restores_the_masters(tmp_path):
    start = trainable()
    model, resumed = shard(copy.deepcopy(start)), shard(start)
    train(model)
    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path)
    dcp.load(state := get_model_state_dict(resumed), checkpoint_id=tmp_path)
    set_model_state_dict(resumed, state)
    assert train(resumed) == train(model)


@on_two_ranks
def test_ddp_keeps_the_masters():
    alone = trainable()
    model = DistributedDataParallel(copy.deepcopy(alone))
    assert model.module.lm_head.weight._master.equal(alone.lm_head.weight._master)
    assert train(model) == pytest.approx(train(alone), abs=1e-4)
