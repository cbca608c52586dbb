"""`tsquant.save` and `tsquant.load`."""

import pytest
import torch
from checks import assert_near, assert_same_weight, quantized_names, run_python
from samples import VARIANTS, logits, mlp, tiny_llama, tiny_moe
from tampering import read_raw
from torch import nn

import tsquant


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_format_round_trips(path, variant):
    source, model, input = mlp(70), mlp(70), torch.randn(3, 70)
    report = tsquant.quantize_(source, **VARIANTS[variant])
    tsquant.save(source, path)
    assert tsquant.load(model, str(path)) == report
    assert_same_weight(model[0].weight, source[0].weight)
    assert model(input).equal(source(input))
    assert repr(model) == repr(source)


@pytest.mark.parametrize("build", [tiny_llama, tiny_moe])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_skeleton_is_filled_whole(path, build, device):
    source = build()
    report = tsquant.quantize_(source, "int4", skip="*.0.self_attn")
    tsquant.save(source, path)
    with torch.device(device):
        model = build()
    assert tsquant.load(model, path) == report
    path.write_bytes(b"")  # The model must not depend on the file.
    assert logits(model).equal(logits(source))


def test_a_tie_is_stored_once(path):
    source, model = tiny_llama(), tiny_llama()
    tsquant.quantize_(source)
    tsquant.save(source, path)
    assert not [key for key in read_raw(path)[0] if "lm_head" in key]
    tsquant.load(model, path)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_the_skeleton_decides_the_dtype(path):
    source, model, input = mlp(), mlp().bfloat16(), torch.randn(3, 64)
    tsquant.quantize_(source)
    tsquant.save(source, path)
    tsquant.load(model, path)
    assert_near(model(input.bfloat16()), source(input))


def test_a_save_pretrained_folder_loads(tmp_path):
    source, model = tiny_llama(), tiny_llama()
    tsquant.quantize_(source, "nf4")
    source.save_pretrained(tmp_path, max_shard_size="20kB")
    with pytest.raises(tsquant.CheckpointError, match="use from_pretrained"):
        tsquant.load(tiny_llama().to("meta"), tmp_path)
    tsquant.load(model, tmp_path)
    assert model.config.quantization_config.format == "nf4"
    assert logits(model).equal(logits(source))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (mlp(32), r"'0.weight' has shape \(96, 64\), but the model needs \(96, 32\)"),
        (mlp()[:1], "the model lacks the checkpoint's '2.weight'"),
        (mlp().append(nn.Linear(48, 48)), "the checkpoint lacks the model's '3.weight'"),
    ],
)
def test_another_model_is_refused_and_unchanged(path, model, message):
    source = mlp()
    tsquant.quantize_(source)
    tsquant.save(source, path)
    bias = model[0].bias.clone()
    with pytest.raises(tsquant.CheckpointError, match=message):
        tsquant.load(model, path)
    assert not quantized_names(model)
    assert model[0].bias.equal(bias)


class Hooked(nn.Module):
    """Uses every way in which a module can take part in loading, and logs each."""

    def __init__(self, steps=0):
        super().__init__()
        self.layers, self.steps, self.log = mlp(), steps, []
        self.register_state_dict_post_hook(lambda _, state, p, *rest: self.rename(state, p, True))
        self.register_load_state_dict_pre_hook(lambda _, state, p, *rest: self.rename(state, p))
        for module in self.modules():
            module.register_load_state_dict_pre_hook(
                lambda _, state, *rest: self.log.append((sorted(state), repr(rest)))
            )
            module.register_load_state_dict_post_hook(
                lambda module, keys: self.log.append((type(module), repr(keys)))
            )

    def rename(self, state, prefix, is_saving=False):
        own, stored = f"{prefix}layers.0.bias", f"{prefix}old_bias"
        state[stored if is_saving else own] = state.pop(own if is_saving else stored)

    def get_extra_state(self):
        return torch.tensor(self.steps)

    def set_extra_state(self, state):
        self.steps = int(state)


def test_hooks_and_extra_state_work_as_in_load_state_dict(path):
    source, model, twin = (nn.Sequential(Hooked(steps), mlp(48)) for steps in (7, 0, 0))
    tsquant.quantize_(source)
    tsquant.save(source, path)
    tsquant.load(model, path)
    twin.load_state_dict(dict(source.state_dict()), assign=True)
    assert len(model[0].log) == 10
    assert model[0].log == twin[0].log
    assert model[0].steps == 7
    assert model[0].layers[0].bias.equal(source[0].layers[0].bias)


def test_a_key_that_a_hook_drops_is_an_error(path):
    tsquant.save(model := mlp(), path)
    model[2].register_load_state_dict_pre_hook(lambda _, state, *rest: state.pop("2.bias"))
    with pytest.raises(RuntimeError, match=r"Missing key '2\.bias'"):
        tsquant.load(model, path)


def test_a_models_own_load_state_dict_is_called(path):
    class Marking(nn.Linear):
        def load_state_dict(self, state, **options):
            self.was_loaded = True
            return super().load_state_dict(state, **options)

    tsquant.save(source := Marking(16, 16), path)
    tsquant.load(model := Marking(16, 16), path)
    assert model.was_loaded
    assert model.weight.equal(source.weight)


def test_a_missing_file_is_named(path):
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        tsquant.load(mlp(), path)


# A file-size limit fails a write as a full disk does. Unless it is ignored, it kills the process.
@pytest.mark.parametrize("disposition", ["SIG_IGN", "SIG_DFL"], ids=["full-disk", "killed"])
@pytest.mark.slow
def test_a_failed_save_keeps_the_earlier_file(path, disposition):
    tsquant.save(mlp(), path)
    before = path.read_bytes()
    script = f"""
import resource, signal, sys, torch, tsquant
model = torch.nn.Linear(512, 512)
tsquant.quantize_(model)
signal.signal(signal.SIGXFSZ, signal.{disposition})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
tsquant.save(model, sys.argv[1])
"""
    result = run_python("-c", script, path, succeeds=False)
    assert path.read_bytes() == before
    if disposition == "SIG_IGN":
        assert f"OSError: could not write {path}" in result.stderr
        assert list(path.parent.iterdir()) == [path]
    else:
        assert result.returncode < 0
