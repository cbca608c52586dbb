"""Quantization with example inputs. It uses private parts of torch, so it is imported on demand."""
