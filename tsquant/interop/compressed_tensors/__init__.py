"""compressed-tensors, the checkpoint format that vLLM and SGLang serve."""
