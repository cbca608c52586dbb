"""The checkpoints of AutoGPTQ and GPTQModel."""
