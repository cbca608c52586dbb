"""Runs llama.cpp's converter on folders of tiny models: SOURCE, then FOLDER:OPTION... for each.

It runs in a process of its own, since the converter needs the copy of gguf that lies beside it.
"""

import sys
from pathlib import Path

source, *jobs = sys.argv[1:]
sys.path[:0] = [source, str(Path(source, "gguf-py"))]

import convert_hf_to_gguf as converter  # noqa: E402
from conversion import ModelType, get_model_architecture, get_model_class  # noqa: E402
from conversion.base import ModelBase, TextModel  # noqa: E402


def set_vocab(self):
    """The converter knows only published vocabularies, so every model gets GPT-2's kind."""
    self._set_vocab_gpt2()
    if "type_vocab_size" in self.hparams:
        self.gguf_writer.add_token_type_count(self.hparams["type_vocab_size"])


TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
for job in jobs:
    folder, *options = job.split(":")
    settings = ModelBase.load_hparams(Path(folder), False)
    get_model_class(get_model_architecture(settings, ModelType.TEXT)).set_vocab = set_vocab
    # llama.cpp demands certain tokens of a model whose name has "phi3" in it.
    defaults = ["--outfile", f"{folder}.gguf", "--outtype", "f32", "--model-name", "tiny"]
    sys.argv[1:] = [folder, *defaults, *options]
    converter.main()
