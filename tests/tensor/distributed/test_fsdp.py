import copy
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from checks import assert_near
from ranks import each_layout, each_layout_in_the_sweep, mesh, on_first_rank, on_two_ranks, swept
from samples import LAYOUTS, logits, tiny_llama, tiny_moe, token_ids, uneven_values
from shards import assert_ran_fused, assert_same_file, assert_same_state, quantized_shards
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM as Auto
from transformers.distributed import DistributedConfig
from transformers.pytorch_utils import Conv1D

import tsquant
from tsquant import QuantizedTensor, TsQuantConfig
from tsquant.formats import FORMATS
from tsquant.kernels.cpu import ops

CONFIG = TsQuantConfig("int4", activations="float")


class Traffic(TorchDispatchMode):
    """Counts the bytes that all-gathers deliver."""

    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d" and "gather" in func.name():
            self.nbytes += args[0].nbytes
        return func(*args, **kwargs or {})


def with_lora(model):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))


def shard(model, **options):
    for module in model.modules():
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, mesh=mesh(), **options)
    return fully_shard(model, mesh=mesh(), **options)


def losses(model, ids, steps=3):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1.0)
    history = []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        history.append(loss.detach())
    return torch.stack(history)


def assert_trains_alike(sharded, whole, steps=3):
    """Each rank takes one row of the batch."""
    expected = losses(whole, token_ids(), steps)
    actual = losses(sharded, token_ids()[dist.get_rank(), None], steps)
    dist.all_reduce(actual)
    assert expected[-1] < expected[0] - 0.002
    torch.testing.assert_close(actual / 2, expected, rtol=0, atol=1e-5)


@each_layout_in_the_sweep
@on_two_ranks
def test_lora_has_the_losses_of_one_process(layout):
    # Halves of 80 rows are no whole panels, and 97 rows have no halves.
    model = tiny_llama(vocab_size=97, num_hidden_layers=1)
    tsquant.quantize_(model, CONFIG)
    whole = with_lora(model)
    sharded = shard(copy.deepcopy(whole))
    assert_trains_alike(sharded, whole, steps=2 if layout == "triton" else 3)
    with torch.no_grad():
        sharded(token_ids(1, 1))
    assert_ran_fused(sharded, layout)


@on_two_ranks
def test_packed_bytes_are_gathered_used_as_they_are_and_freed():
    model = tiny_llama(intermediate_size=128)
    nbytes = tsquant.quantize_(model, CONFIG).nbytes
    expected = logits(model)
    shard(model, reshard_after_forward=True)
    assert tsquant.summary(model).nbytes == nbytes / 2
    seen = []
    layer = model.model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda module, *_: seen.append(module.weight))
    with Traffic() as traffic, mock.patch.object(ops, "pack", side_effect=AssertionError):
        assert logits(model).equal(expected)
    assert traffic.nbytes == nbytes
    assert seen[0]._first_part.untyped_storage().size() == 0


def layers():
    model = nn.Sequential(nn.Linear(48, 64), nn.Linear(64, 96), Conv1D(35, 96), nn.Linear(35, 17))
    for layer in model:
        layer.weight.data = uneven_values(*layer.weight.shape)
    return model


def quantize_as(model, format):
    for layer in model:
        weight = QuantizedTensor._from_float(layer.weight, format, isinstance(layer, Conv1D))
        layer.weight = nn.Parameter(weight, requires_grad=False)
    return model


@each_layout
@pytest.mark.parametrize("name", [swept("nvfp4"), swept("lut3-compact"), "int4-paired-rotated"])
@on_two_ranks
def test_shared_scales_transposed_weights_and_uneven_shards(layout, name):
    format = (FORMATS | LAYOUTS)[name]
    whole = quantize_as(layers(), format)
    sharded = fully_shard(copy.deepcopy(whole), mesh=mesh(), reshard_after_forward=True)
    input = torch.randn(2, 48)
    with torch.inference_mode():
        assert_near(sharded(input), whole(input))
    sharded.unshard()
    for ours, theirs in zip(sharded, whole, strict=True):
        assert ours.weight.dequantize().equal(theirs.weight.dequantize())
    sharded.reshard()
    assert_same_state(sharded, whole)


@pytest.mark.parametrize("experts", [4, 5])
@on_two_ranks
def test_experts(experts):
    model = tiny_moe(num_experts=experts, num_hidden_layers=1)
    tsquant.quantize_(model, CONFIG)
    whole = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["v_proj", "o_proj"]))
    assert_trains_alike(shard(copy.deepcopy(whole)), whole)


@on_two_ranks
def test_mixed_precision_and_recomputation():
    model = tiny_llama()
    tsquant.quantize_(model, CONFIG)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    whole = with_lora(model).train()
    sharded = shard(copy.deepcopy(whole), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert sharded(token_ids()).logits.dtype == torch.bfloat16
    torch.testing.assert_close(
        losses(sharded, token_ids()), losses(whole, token_ids()), rtol=0, atol=0.01
    )


@on_two_ranks
def test_offloading():
    whole, input = quantize_as(layers(), FORMATS["int4"]), torch.randn(2, 48)
    policy = CPUOffloadPolicy(pin_memory=False)
    sharded = fully_shard(copy.deepcopy(whole), mesh=mesh(), offload_policy=policy)
    assert len(quantized_shards(sharded)) == 4
    assert_near(sharded(input), whole(input))


@pytest.mark.parametrize("source", [swept("float"), "quantized"])
@on_two_ranks
def test_transformers_shards_as_it_loads(tmp_path, source):
    model = tiny_llama(vocab_size=97)
    on_first_rank(lambda: model.save_pretrained(tmp_path / "float"))
    nbytes = tsquant.quantize_(model, CONFIG).nbytes
    model.save_pretrained(tmp_path / "quantized")
    dist.barrier()
    sharded = Auto.from_pretrained(
        tmp_path / source,
        distributed_config=DistributedConfig(fsdp_size=2),
        quantization_config=CONFIG,
    )
    assert tsquant.summary(sharded).nbytes < 0.6 * nbytes
    assert_near(logits(sharded), logits(model), 1e-5)
    sharded.save_pretrained(tmp_path / "again")
    assert_same_file(*(tmp_path / name / "model.safetensors" for name in ("again", "quantized")))


@on_two_ranks
def test_what_cannot_be_sharded_is_refused():
    model = quantize_as(nn.Sequential(Conv1D(32, 80)), FORMATS["int4"])
    with pytest.raises(ValueError, match="input 40, inside a group of 32"):
        fully_shard(model, mesh=mesh())
    model = quantize_as(layers()[:1], FORMATS["int4"])
    with pytest.raises(ValueError, match="only along axis 0"):
        fully_shard(model, mesh=mesh(), shard_placement_fn=lambda p: Shard(p.ndim - 1))
    with pytest.raises(ValueError, match="would get none of it"):
        fully_shard(quantize_as(nn.Sequential(nn.Linear(32, 1)), FORMATS["int4"]), mesh=mesh())

    model = fully_shard(quantize_as(layers(), LAYOUTS["int2-columns"]), mesh=mesh())
    with pytest.warns(tsquant.TsQuantWarning, match="rounds"):
        quantized_shards(model)[0].add_(1)
    with pytest.raises(ValueError, match="disagree on their shared 'column_scale'"):
        model(torch.randn(2, 48))


@on_two_ranks
def test_a_forward_pass_does_not_hide_the_shards():
    tsquant.quantize_(model := tiny_llama(), CONFIG)
    logits(fully_shard(model, mesh=mesh()))
    with pytest.raises(ValueError, match="needs whole weights"):
        tsquant.dequantize_(model)
    logits(model := shard(tiny_llama()))
    with pytest.raises(ValueError, match="nothing to quantize"):
        tsquant.quantize_(model)


@pytest.mark.parametrize("rows", [64, 256])
@on_two_ranks
def test_a_gathered_weight_rounds_inputs_well_and_can_be_copied(rows):
    sizes = torch.where(torch.arange(64) % 32 == 0, 100.0, 1.0)
    layer, input = nn.Linear(64, rows, bias=False), torch.randn(3, 64) * sizes
    layer.weight.data /= sizes
    tsquant.quantize_(layer, "int4")
    whole, values = layer.weight.clone(), layer.weight.dequantize()
    assert_near(fully_shard(layer, mesh=mesh())(input), input @ values.T, 0.01)
    layer.unshard()
    assert whole.copy_(layer.weight).dequantize().equal(values)
