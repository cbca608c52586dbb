import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import transformers
from checks import assert_near
from ranks import each_layout_in_the_sweep, mesh, on_first_rank, on_two_ranks, swept
from samples import logits, tiny_llama, tiny_moe, token_ids
from shards import assert_ran_fused, assert_same_file, assert_same_state, quantized_shards
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM as Auto
from transformers.distributed import DistributedConfig

import tsquant
from tsquant import QuantizedTensor, TsQuantConfig
from tsquant.formats import FORMATS

FILE = "model.safetensors"


def llama(**changes):
    return tiny_llama(**{"intermediate_size": 128, "num_hidden_layers": 1} | changes)


def phi3():
    """Its gate and up are one weight, of which a rank holds two separate runs of rows."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    config = transformers.Phi3Config(
        **sizes, vocab_size=96, num_hidden_layers=1, pad_token_id=0, eos_token_id=2
    )
    plan = {"layers.*.mlp.gate_up_proj": "packed_colwise", "layers.*.mlp.down_proj": "rowwise"}
    plan = {f"model.{name}": style for name, style in plan.items()}
    return transformers.Phi3ForCausalLM(config), {"tp_plan": plan}


def moe():
    # Older plans cut each expert, and newer ones deal the experts out.
    sizes = {"ep_size": 2} if hasattr(DistributedConfig, "ep_size") else {}
    return tiny_moe(num_experts=4, moe_intermediate_size=96, num_hidden_layers=1), sizes


def load(folder, plan=None, **options):
    parallel = DistributedConfig(tp_size=2, **plan or {})
    return Auto.from_pretrained(folder, distributed_config=parallel, **options)


def both_routes(folder, model, config, plan=None):
    """Each sharded model, with the one that a single process loads."""
    on_first_rank(lambda: model.save_pretrained(folder / "float"))
    whole = Auto.from_pretrained(folder / "float", quantization_config=config)
    whole.save_pretrained(folder / "quantized")
    dist.barrier()
    yield load(folder / "float", plan, quantization_config=config), whole
    yield load(folder / "quantized", plan), whole


def assert_saves_the_same(sharded, folder):
    sharded.save_pretrained(folder / "again")
    assert_same_file(folder / "again" / FILE, folder / "quantized" / FILE)
    dist.barrier()


@each_layout_in_the_sweep
@on_two_ranks
def test_each_rank_holds_half_and_matches_one_process(tmp_path, layout):
    config = TsQuantConfig("int4", activations="float")
    for sharded, whole in both_routes(tmp_path, llama(), config):
        expected = logits(whole)
        assert_ran_fused(whole, layout)
        assert_near(logits(sharded), expected, 1e-5)
        assert_ran_fused(sharded, layout)
        assert 0.5 < sharded.get_memory_footprint() / whole.get_memory_footprint() < 0.53
        assert sharded.lm_head.weight is sharded.model.embed_tokens.weight
        assert not sharded.lm_head.weight.requires_grad
        assert_saves_the_same(sharded, tmp_path)


CASES = {
    "a-group-is-cut": ({"intermediate_size": 96}, {"format": "int3", "group_size": 128}),
    "a-byte-is-cut": ({"intermediate_size": 70}, {"format": "int5", "group_size": "row"}),
    "one-scale": ({"attention_bias": True, "tie_word_embeddings": False}, {"format": "nvfp4"}),
    "floats": ({}, {"zero_point": "float", "embeddings": None, "skip": ["*.o_proj"]}),
    "budget": ({}, {"bits": 4.5}),
}


@pytest.mark.parametrize("case", [*list(CASES)[:2], *map(swept, list(CASES)[2:])])
@on_two_ranks
def test_other_formats_and_boundaries(tmp_path, case):
    changes, options = CASES[case]
    config = TsQuantConfig(**options, activations="float")
    for sharded, whole in both_routes(tmp_path, llama(**changes), config):
        assert_near(logits(sharded), logits(whole), 1e-5)
        assert_saves_the_same(sharded, tmp_path)


@pytest.mark.parametrize("kind", ["fused", swept("experts")])
@on_two_ranks
def test_fused_weights_and_experts(tmp_path, kind):
    model, plan = phi3() if kind == "fused" else moe()
    config = TsQuantConfig("int4", activations="float")
    for sharded, whole in both_routes(tmp_path, model, config, plan):
        assert_near(logits(sharded), logits(whole), 1e-5)
        assert_ran_fused(sharded, "cpu")
        ours, total = (tsquant.summary(m.model.layers[0].mlp).nbytes for m in (sharded, whole))
        assert ours < 0.7 * total
        assert_saves_the_same(sharded, tmp_path)


@on_two_ranks
def test_the_rest_of_the_api(tmp_path):
    # With the usual small weights, the model would only repeat its last token.
    *_, (sharded, whole) = both_routes(
        tmp_path, llama(initializer_range=0.2), TsQuantConfig("int4")
    )
    prompt = {"input_ids": token_ids(), "max_new_tokens": 4, "do_sample": False}
    with torch.inference_mode():
        assert sharded.generate(**prompt).equal(whole.generate(**prompt))
    for model in (sharded, whole):
        model(token_ids(), labels=token_ids()).loss.backward()
    norms = [model.model.layers[0].input_layernorm.weight for model in (sharded, whole)]
    assert_near(norms[0].grad, norms[1].grad)

    report = tsquant.summary(sharded)
    assert [row.format for row in report.rows] == [r.format for r in tsquant.summary(whole).rows]
    assert report.nbytes < 0.53 * tsquant.summary(whole).nbytes
    assert "weight=int4 g32" in str(sharded)

    tsquant.save(sharded, tmp_path / FILE)
    dist.barrier()
    reloaded = llama()
    tsquant.load(reloaded, tmp_path / FILE)
    assert logits(reloaded).equal(logits(whole))

    for refused in (tsquant.dequantize_, tsquant.optimize_, lambda m: tsquant.load(m, tmp_path)):
        with pytest.raises(ValueError, match="needs whole weights"):
            refused(sharded)
    with pytest.raises(ValueError, match="cannot load a quantized model from distributed_check"):
        sharded.save_pretrained(tmp_path / "shards", distributed_checkpoint=True)
    assert_same_state(sharded, whole)


@on_two_ranks
def test_a_boundary_that_no_group_allows_is_refused_on_both_ranks(tmp_path):
    model, config = llama(intermediate_size=80), TsQuantConfig("int4")
    on_first_rank(lambda: model.save_pretrained(tmp_path / "float"))
    tsquant.quantize_(model, config)
    model.save_pretrained(tmp_path / "quantized")
    dist.barrier()
    reason = r"cannot shard .*down_proj.weight: .* input 40, inside a group of 32.*group_size='row'"
    with pytest.raises(ValueError, match=reason):
        load(tmp_path / "float", quantization_config=config)
    with pytest.raises(ValueError, match=reason):
        load(tmp_path / "quantized")


@on_two_ranks
def test_shards_that_were_rounded_apart_are_not_saved(tmp_path):
    sharded, _ = next(both_routes(tmp_path, llama(), TsQuantConfig("nvfp4")))
    with pytest.warns(tsquant.TsQuantWarning, match="rounds"):
        quantized_shards(sharded)[1].mul_(2 + dist.get_rank())
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match=r"q_proj.weight: .*disagree"):
            tsquant.save(sharded, tmp_path / FILE)
    else:
        tsquant.save(sharded, tmp_path / FILE)
    assert not (tmp_path / FILE).exists()


@each_layout_in_the_sweep
@pytest.mark.parametrize(("hidden", "source"), [(96, 0), (95, 0), (96, None)])
@on_two_ranks
def test_torchs_own_parallel_styles(layout, hidden, source):
    whole = nn.Sequential(nn.Linear(32, hidden), nn.Linear(hidden, 24))
    tsquant.quantize_(whole, "int4", activations="float")
    sharded, input = copy.deepcopy(whole), torch.randn(3, 32)
    if source == 0 and dist.get_rank() == 1:
        sharded[0].weight._first_part.zero_()  # The first rank's values are the ones that count.
    plan = {"0": ColwiseParallel(use_local_output=False), "1": RowwiseParallel()}
    parallelize_module(sharded, mesh(), plan, src_data_rank=source)
    assert len(quantized_shards(sharded)) == 2
    with torch.no_grad():
        assert_near(sharded(input), whole(input), 1e-5)
    assert_ran_fused(sharded, layout)
    assert_same_state(sharded, whole)
    sharded.load_state_dict(sharded.state_dict())


@on_two_ranks
def test_replicas_and_permuted_columns():
    format = replace(FORMATS["int4"], permutation=True)
    first, second = (QuantizedTensor._from_float(torch.randn(32, 64), format) for _ in range(2))
    replica = distribute_tensor((first, second)[dist.get_rank()], mesh(), [Replicate()])
    assert isinstance(replica, DTensor)
    assert replica.to_local().dequantize().equal(first.dequantize())
    layer = nn.Linear(64, 32)
    layer.weight = nn.Parameter(first, requires_grad=False)
    with pytest.raises(ValueError, match="stored in another order"):
        parallelize_module(layer, mesh(), RowwiseParallel())
