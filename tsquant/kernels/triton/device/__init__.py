"""The code that runs on the GPU. Its arguments are Triton's values, which mypy cannot follow."""
