"""`tsquant.from_pretrained` on GGUF files."""

import copy
import shutil

import pytest
import torch
import transformers
from decoders import decoder, quantized
from gguf_files import exported, float_file, split_in_parts
from samples import logits
from vocabularies import SIZE, TEMPLATE, TEXT, export_with, small_tokenizer

import tsquant
from tsquant.errors import CheckpointError
from tsquant.integrations.transformers.gguf import find_gguf
from tsquant.interop.gguf.container import GgufFile, open_gguf


@pytest.fixture(scope="module")
def model():
    model = quantized(decoder(), "int4", target="gguf")
    model.generation_config.update(do_sample=True, temperature=0.5, eos_token_id=[2, 7])
    return model


@pytest.fixture
def path(model, tmp_path):
    return export_with(tmp_path / "m.gguf", "gpt-2", model)


def patch(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new, 1))


def contents(path):
    file = open_gguf(path)
    return file.metadata, {n: (t.type, file.read(n).tolist()) for n, t in file.tensors.items()}


def test_a_file_opens_with_its_tokenizer_and_settings(model, path):
    opened = tsquant.from_pretrained(path)
    assert (type(opened), opened.dtype, opened.training) == (type(model), torch.float32, False)
    assert logits(opened).equal(logits(model))
    kernels = [[row.kernel for row in tsquant.summary(each).rows] for each in (opened, model)]
    assert kernels[0] == kernels[1]
    assert opened.lm_head.weight is opened.model.embed_tokens.weight
    assert opened.tokenizer.encode(TEXT) == small_tokenizer().encode(TEXT)
    assert opened.tokenizer.chat_template == TEMPLATE
    generation = opened.generation_config
    assert (generation.temperature, generation.eos_token_id) == (0.5, [2, 7])


def test_an_opened_model_is_saved_copied_and_exported_unchanged(path, tmp_path):
    opened = copy.deepcopy(tsquant.from_pretrained(path))
    tsquant.export(opened, tmp_path / "again.gguf", to="gguf")
    assert contents(tmp_path / "again.gguf") == contents(path)
    opened.save_pretrained(tmp_path / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert logits(saved).equal(logits(opened))


def test_each_way_to_name_a_file(model, path, tmp_path):
    (tmp_path / "parts" / "Q4_0").mkdir(parents=True)
    parts = split_in_parts(path, tmp_path / "parts" / "Q4_0" / "m.gguf")
    (tmp_path / "parts" / "mmproj-F16.gguf").write_bytes(b"GGUF")
    model.config.save_pretrained(tmp_path / "parts")
    for source, keywords in [
        (tmp_path, {"gguf_file": "m.gguf"}),
        (tmp_path, {"gguf_file": parts[0].name, "subfolder": "parts/Q4_0"}),
        (tmp_path / "parts", {}),
        (parts[1], {}),
        (shutil.copy(path, tmp_path / "sha256-blob"), {}),
    ]:
        assert logits(tsquant.from_pretrained(source, **keywords)).equal(logits(model))


def test_a_source_that_names_no_single_file_is_refused(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(path, "n.gguf")
    with pytest.raises(ValueError, match=r"2 GGUF files: m.gguf, n.gguf. Name one, as in .*m.gguf"):
        tsquant.from_pretrained(tmp_path)
    for source, keywords in [("absent.gguf", {}), (".", {"gguf_file": "absent.gguf"})]:
        with pytest.raises(FileNotFoundError, match=r"absent\.gguf"):
            tsquant.from_pretrained(source, **keywords)
    with pytest.raises(ValueError, match="is a file"):
        tsquant.from_pretrained(path, gguf_file="m.gguf")


def test_other_weights_come_before_a_gguf_file_beside_them(path, tmp_path):
    decoder().save_pretrained(tmp_path)
    assert tsquant.summary(tsquant.from_pretrained(tmp_path)).bits_per_weight == 32


def test_keywords(path):
    opened, outcome = tsquant.from_pretrained(
        path,
        dtype="bfloat16",
        attn_implementation="eager",
        max_position_embeddings=32,
        output_loading_info=True,
    )
    assert (opened.dtype, opened.config._attn_implementation) == (torch.bfloat16, "eager")
    assert (opened.config.max_position_embeddings, set(outcome["missing_keys"])) == (32, set())
    with pytest.raises(TypeError, match="colour="):
        tsquant.from_pretrained(path, colour="red")
    with pytest.raises(CheckpointError, match="shape"):
        tsquant.from_pretrained(path, intermediate_size=64)
    with pytest.raises(ValueError, match="already quantized"):
        tsquant.from_pretrained(path, quantization_config=tsquant.TsQuantConfig())


def test_an_unknown_pre_tokenizer_costs_only_the_tokenizer(model, path):
    patch(path, b"gpt-2", b"novel")
    with pytest.warns(tsquant.TsQuantWarning, match="pre-tokenizer 'novel'.*comes without it"):
        opened = tsquant.from_pretrained(path)
    assert opened.tokenizer is None
    assert logits(opened).equal(logits(model))


def test_an_unreadable_type_is_named_before_any_weight_is_read(path, monkeypatch):
    entry = b"blk.0.attn_q.weight\2\0\0\0" + (64).to_bytes(8, "little") * 2
    patch(path, entry + b"\2", entry + b"\x28")
    monkeypatch.delattr(GgufFile, "read")
    with pytest.raises(CheckpointError, match=r"attn_q\.weight' has the type NVFP4"):
        tsquant.from_pretrained(path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_float_file_gives_a_float_model(tmp_path, dtype):
    plain = decoder(dtype=dtype)
    opened = tsquant.from_pretrained(float_file(plain, tmp_path / "m.gguf"))
    assert opened.dtype == dtype
    assert logits(opened).equal(logits(plain))
    assert not hasattr(opened.config, "quantization_config")
    assert all(parameter.requires_grad for parameter in opened.parameters())


def test_a_float_file_takes_a_quantization_config(tmp_path):
    plain, config = decoder(), tsquant.TsQuantConfig("int4")
    path = float_file(plain, tmp_path / "m.gguf")
    opened = tsquant.from_pretrained(path, quantization_config=config)
    assert logits(opened).equal(logits(quantized(plain, config)))
    assert opened.config.quantization_config == config


def test_the_dtype_is_float32_where_16_bits_would_round_or_save_little(tmp_path):
    plain = decoder(dtype=torch.bfloat16)
    plain.model.norm.weight.data = torch.rand(64)
    opened = tsquant.from_pretrained(float_file(plain, tmp_path / "m.gguf"))
    assert opened.model.norm.weight.equal(plain.model.norm.weight)
    mostly = decoder(dtype=torch.bfloat16, intermediate_size=512)
    quantized(mostly, skip="*.k_proj", target="gguf")
    path = export_with(tmp_path / "mostly.gguf", "gpt-2", mostly)
    assert tsquant.from_pretrained(path).dtype == torch.float32


def test_a_bert_without_a_pooler_opens_again_once_saved(tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=SIZE, num_hidden_layers=1, **shape)
    bert = quantized(transformers.BertModel(config, add_pooling_layer=False).eval(), target="gguf")
    opened = tsquant.from_pretrained(export_with(tmp_path / "m.gguf", "bert", bert))
    opened.save_pretrained(tmp_path / "saved")
    inputs = opened.tokenizer("the deck", "the", return_tensors="pt")
    for each in (opened, tsquant.from_pretrained(tmp_path / "saved")):
        assert each(**inputs).last_hidden_state.equal(bert(**inputs).last_hidden_state)


def test_only_a_bin_file_of_weights_hides_the_gguf_file_of_a_folder(tmp_path):
    path = exported(quantized(decoder(), "int4", target="gguf"), tmp_path / "model.gguf")
    (tmp_path / "training_args.bin").touch()
    assert find_gguf(str(tmp_path)) == path
    (tmp_path / "pytorch_model-00001-of-00002.bin").touch()
    assert find_gguf(str(tmp_path)) is None
