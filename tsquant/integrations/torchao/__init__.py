"""torchao's configs and tensors. They are known by their names, so torchao is never imported."""
