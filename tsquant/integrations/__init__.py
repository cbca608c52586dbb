"""Adapters that connect tsquant to other libraries, such as Transformers and torchao."""
