"""Whole models: which weights to quantize, replacing them, storing them and reporting on them."""
