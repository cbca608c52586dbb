"""A GGUF file, which llama.cpp runs. Importing this needs the gguf package."""

from tsquant.integrations.exports.gguf.writing import write_gguf

__all__ = ["write_gguf"]
