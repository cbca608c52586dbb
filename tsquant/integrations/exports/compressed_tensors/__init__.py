"""A compressed-tensors folder, which Transformers loads and vLLM and SGLang serve."""

from tsquant.integrations.exports.compressed_tensors.writing import write_compressed_tensors

__all__ = ["write_compressed_tensors"]
