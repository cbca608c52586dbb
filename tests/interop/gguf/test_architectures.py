"""Each architecture goes to a GGUF file and back. test_llama_cpp.py compares with llama.cpp."""

import pytest
import torch
from checks import assert_near, float_twin
from decoders import decoder, quantized
from gguf_files import exported, read_model, tensors_of
from samples import token_ids

from tsquant.interop.gguf.architectures import ARCHITECTURES


@torch.no_grad()
def assert_same_outputs(model, expected):
    ids = token_ids(1, 24)
    assert_near(float_twin(model)(ids)[0], float_twin(expected)(ids)[0], 1e-5)


@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if kind != "bert"])
def test_a_model_comes_back_and_goes_out_again_unchanged(tmp_path, kind):
    model = quantized(decoder(kind), "int4", target="gguf")
    loaded = read_model(first := exported(model, tmp_path / "first.gguf"))
    assert_same_outputs(loaded, model)
    assert tensors_of(exported(loaded, tmp_path / "second.gguf")) == tensors_of(first)
