"""Quantizes, runs, saves and loads a model, with torch's private names taken away from tsquant.

The arguments are a folder to write in, and the private names to leave. Other libraries still see
all names, because a torch that renamed one would rename its own uses too.
"""

import sys
from pathlib import Path
from types import ModuleType

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

folder, essentials = Path(sys.argv[1]), sys.argv[2:]


def is_read_by_tsquant(attribute, frame):
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    # torch's C++ code reads names under its caller's frame too, and `find_private` uses pkgutil.
    is_in_source = attribute in frame.f_code.co_names + frame.f_code.co_consts
    return package == "pkgutil" or (package == "tsquant" and is_in_source)


class WithoutPrivateNames(ModuleType):
    def __getattribute__(self, attribute):
        if not attribute.startswith("__") and is_read_by_tsquant(attribute, sys._getframe(1)):
            name = f"{self.__name__}.{attribute}"
            if "._" in name and name not in essentials:
                raise AttributeError(f"{name} has been removed")
        return super().__getattribute__(attribute)


def llama():
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 80}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=4)).eval()


@torch.no_grad()
def logits(model):
    return model(torch.arange(7)[None]).logits


torch.manual_seed(0)
model = llama()
floats = logits(model)
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "torch" and type(module) is ModuleType:
        module.__class__ = WithoutPrivateNames

import tsquant  # noqa: E402

tsquant.quantize_(model, "int8")
expected = logits(model)
torch.testing.assert_close(expected, floats, rtol=0, atol=0.02)

tsquant.save(model, folder / "model.safetensors")
tsquant.load(loaded := llama(), folder / "model.safetensors")
model.save_pretrained(folder / "pretrained")
for copy in (loaded, AutoModelForCausalLM.from_pretrained(folder / "pretrained")):
    assert isinstance(copy.model.layers[0].mlp.up_proj.weight, tsquant.QuantizedTensor)
    assert logits(copy).equal(expected)
