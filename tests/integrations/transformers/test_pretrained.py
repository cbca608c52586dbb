"""`tsquant.from_pretrained` on each kind of source. tests/interop has each importer's weights."""

import json
import shutil
import weakref

import peft
import pytest
import torch
import transformers
from checks import assert_near, quantized_names, runs_natively
from commands import run_command
from converting import assert_same_model
from safetensors import safe_open
from samples import logits, tiny_llama, token_ids

import tsquant
from tsquant.integrations.transformers.adopting import adopt_weights

KINDS = ("float", "own", "foreign")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder with one model of each kind."""
    folder, model = tmp_path_factory.mktemp("sources"), tiny_llama(intermediate_size=128)
    model.generation_config.max_length = 77
    model.save_pretrained(folder / "float")
    tsquant.quantize_(model, "int4", target="compressed-tensors")
    model.save_pretrained(folder / "own")
    tsquant.export(model, folder / "foreign", to="compressed-tensors")
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_keywords(kind, root):
    model, info = tsquant.from_pretrained(
        root,
        subfolder=kind,
        local_files_only=True,
        token=None,
        dtype=torch.bfloat16,
        device_map="auto",
        attn_implementation="eager",
        rms_norm_eps=0.25,
        output_loading_info=True,
    )
    assert (type(model), model.training) == (transformers.LlamaForCausalLM, False)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert model.config._attn_implementation == "eager"
    assert model.model.norm.variance_epsilon == 0.25
    assert model.generation_config.max_length == 77
    assert model.name_or_path == str(root)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert bool(quantized_names(model)) == (kind != "float")
    assert not any(info.values())


def test_an_import_is_saved_exported_and_optimized(root, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tsquant.QuantizedTensor, "dequantize", None)
        model = tsquant.from_pretrained(root / "foreign")
    expected = logits(tsquant.from_pretrained(root / "own"))
    with runs_natively():
        assert logits(model).equal(expected)
    model.save_pretrained(tmp_path / "saved")
    tsquant.export(model, tmp_path / "exported", to="compressed-tensors")
    for name in ("saved", "exported"):
        assert_same_model(tsquant.from_pretrained(tmp_path / name), model)
    tsquant.optimize_(model)
    with torch.no_grad():
        assert_near(model(token_ids()).logits, expected)


def test_a_checkpoint_opens_without_mapping_as_on_windows_and_for_mps(root, monkeypatch):
    expected, opened = tsquant.from_pretrained(root / "own"), []

    def open_unmapped(path, **options):
        opened.append(path)
        return safe_open(path, **options | {"backend": "pread"})

    monkeypatch.setattr("transformers.modeling_utils.safe_open", open_unmapped)
    assert_same_model(tsquant.from_pretrained(root / "own"), expected)
    assert opened


def test_a_model_is_saved_over_the_folder_that_it_came_from(root, tmp_path):
    shutil.copytree(root / "own", tmp_path / "own")
    model = tsquant.from_pretrained(tmp_path / "own")
    model.save_pretrained(tmp_path / "own")  # Windows would refuse while a file is still mapped.
    assert_same_model(tsquant.from_pretrained(tmp_path / "own"), model)


def test_only_a_float_source_is_quantized(root):
    config = tsquant.TsQuantConfig("nf4")
    model = tsquant.from_pretrained(root / "float", quantization_config=config)
    assert model.model.layers[0].mlp.up_proj.weight.format.name == "nf4"
    for kind in ("own", "foreign"):
        with pytest.raises(ValueError, match="already quantized"):
            tsquant.from_pretrained(root / kind, quantization_config=config)


def test_a_given_config_is_used_and_left_unchanged(root):
    config = transformers.AutoConfig.from_pretrained(root / "foreign", rms_norm_eps=0.25)
    before = config.to_dict()
    model = tsquant.from_pretrained(root / "foreign", config=config, torch_dtype="float16")
    assert (model.model.norm.variance_epsilon, model.dtype) == (0.25, torch.float16)
    assert config.to_dict() == before


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"variant": "fp16"}, TypeError, "variant= .* does not apply"),
        ({"ignore_mismatched_sizes": True}, TypeError, "ignore_mismatched_sizes="),
        ({"dtype": torch.int8}, ValueError, "computes in one of"),
        ({"dtype": "half-float"}, ValueError, "computes in one of"),
        ({"device_map": {"": "disk"}}, ValueError, "cannot offload to disk"),
        ({"attn_implementation": "unheard-of"}, ValueError, "unheard-of"),
        ({"num_hidden_layers": 3}, ValueError, "lacks model.layers.2"),
        ({"vocab_size": 8}, ValueError, "does not fit its config"),
    ],
)
def test_keywords_that_an_import_refuses(keywords, error, message, root):
    with pytest.raises(error, match=message):
        tsquant.from_pretrained(root / "foreign", **keywords)


def test_an_adapter_beside_an_import_is_loaded(root, tmp_path):
    shutil.copytree(root / "foreign", tmp_path, dirs_exist_ok=True)
    lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tsquant.from_pretrained(tmp_path), lora)
    adapted.save_pretrained(tmp_path)
    assert logits(tsquant.from_pretrained(tmp_path)).equal(logits(adapted))


def test_commands_open_an_import(root, tmp_path, monkeypatch, capsys):
    def run(*arguments):
        return json.loads(run_command(monkeypatch, capsys, *arguments, "--json"))

    report = tsquant.summary(tsquant.from_pretrained(root / "foreign"))
    assert run("inspect", root / "foreign") == json.loads(json.dumps(report.to_dict())) | {
        "verified": None
    }
    run("export", root / "foreign", tmp_path / "out", "--to", "compressed-tensors")
    assert_same_model(*map(tsquant.from_pretrained, (tmp_path / "out", root / "foreign")))


def weights_of(model):
    for name, tensor in model.state_dict().items():
        yield name, tensor._stored() if isinstance(tensor, tsquant.QuantizedTensor) else tensor


def adopted(weights):
    return adopt_weights("file", transformers.LlamaForCausalLM, tiny_llama().config, weights, {})


def test_adopted_floats_make_a_float_model(tmp_path):
    source = tiny_llama()
    model = adopted(weights_of(source))
    assert logits(model).equal(logits(source))
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_weight_that_comes_twice(differs):
    source = tiny_llama()
    tsquant.quantize_(source)
    head = {"lm_head.weight": torch.randn(source.lm_head.weight.shape)} if differs else {}
    model = adopted((dict(weights_of(source)) | head).items())
    assert (model.lm_head.weight is model.model.embed_tokens.weight) != differs
    assert model.config.tie_word_embeddings != differs
    assert model.lm_head.weight.equal(head.get("lm_head.weight", source.lm_head.weight))


def test_each_adopted_weight_is_freed_before_the_next_is_packed(monkeypatch):
    source, earlier, pack = tiny_llama(), [], tsquant.QuantizedTensor._from_stored
    tsquant.quantize_(source, "int4")

    def spy(stored, *arguments):
        assert not any(reference() is not None for reference in earlier)
        earlier.append(weakref.ref(stored.components["qdata"]))
        return pack(stored, *arguments)

    monkeypatch.setattr(tsquant.QuantizedTensor, "_from_stored", spy)
    assert len(quantized_names(adopted(weights_of(source)))) == len(earlier)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.norm.weight": None}, "file: .*lacks model.norm.weight"),
        ({"model.norm.weight": torch.ones(3)}, r"file: 'model.norm.weight' has shape \(3,\)"),
        ({"model.other": torch.ones(3)}, "file: LlamaForCausalLM has no place for model.other"),
    ],
)
def test_weights_that_do_not_fit(changes, message):
    weights = dict(weights_of(tiny_llama())) | changes
    with pytest.raises(tsquant.CheckpointError, match=message):
        adopted((name, value) for name, value in weights.items() if value is not None)
