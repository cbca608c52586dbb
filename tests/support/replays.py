"""Compares optimized models with eager twins, and asserts which of the two paths ran."""

import copy
from contextlib import contextmanager

import torch
import transformers
from checks import assert_near

import tsquant
from tsquant.runtime.scope import tallying

STEPS = {"min_new_tokens": 6, "max_new_tokens": 6}
LOGGED = STEPS | {"return_dict_in_generate": True, "output_logits": True}


def pair(model, *arguments, **options):
    """The model optimized, and an eager twin. Float activations make them agree closely."""
    tsquant.quantize_(model.eval(), *arguments, activations="float", **options)
    eager = copy.deepcopy(model)
    tsquant.optimize_(model)
    return model, eager


@contextmanager
def replayed(recordings=None):
    """Fails unless all calls are replayed. If `recordings` is given, so many must be made."""
    with tallying() as tally, torch.no_grad():
        yield tally
    assert tally.replays
    assert not tally.eager_calls
    assert recordings in (None, tally.recordings)


def assert_same_generation(model, eager, ids, tolerance=1e-4, **options):
    outputs = [each.generate(ids, **LOGGED | copy.deepcopy(options)) for each in (model, eager)]
    assert outputs[0].sequences.equal(outputs[1].sequences)
    assert_near(*(torch.stack(each.logits) for each in outputs), tolerance)
    return outputs


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


def passing(cache):
    """Transformers has renamed the argument."""
    fields = transformers.modeling_outputs.CausalLMOutputWithPast.__dataclass_fields__
    return {"cache" if "cache" in fields else "past_key_values": cache}
