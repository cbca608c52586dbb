"""A private name that torch or Transformers has dropped costs only the feature that needs it."""

import pytest
from checks import run_python
from samples import tiny_llama

SCRIPT = """
import sys, warnings
import torch, transformers, tsquant, tsquant.cli

model = transformers.AutoModelForCausalLM.from_pretrained("float")
tsquant.quantize_(model, "int4")
tsquant.save(model, "model.safetensors")
tsquant.load(model, "model.safetensors")
model.save_pretrained("saved")
tsquant.dequantize_(model)
transformers.AutoModelForCausalLM.from_pretrained("saved", attn_implementation="tsquant")
for command in ("quantize float out --bits 6", "inspect out"):
    assert not tsquant.cli.app(command.split(), standalone_mode=False)
optional = ("runtime.graph", "optimizing.", "calibration", "cli.metrics", "cli.workloads")
ours = [name for name in sys.modules if name.startswith("tsquant.")]
assert not [name for name in ours if any(part in name for part in optional)], ours

model = transformers.AutoModelForCausalLM.from_pretrained("out")
ids = torch.tensor([[1, 2, 3]])
expected = model.generate(ids, max_new_tokens=3)
for owner, name in [
    (torch._C._dynamo.guards, "dict_version"),
    (torch.utils._device, "DeviceContext"),
    (torch._dynamo.eval_frame, "_stance"),
    (transformers.utils.output_capturing, "_active_collector"),
    (torch._C, "_is_any_autocast_enabled"),
]:
    value = getattr(owner, name)
    delattr(owner, name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tsquant.optimize_(model)
    setattr(owner, name, value)
    (message,) = (str(w.message) for w in caught if w.category is tsquant.TsQuantWarning)
    assert name in message and "runs eagerly" in message, message
    assert all(module._compiled_call_impl is None for module in model.modules())
    assert model.generate(ids, max_new_tokens=3).equal(expected)
"""


@pytest.mark.slow
def test_only_optimize_imports_private_names_and_it_warns_of_a_missing_one(tmp_path):
    tiny_llama().save_pretrained(tmp_path / "float")
    run_python("-c", SCRIPT, cwd=tmp_path)
