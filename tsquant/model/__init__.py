"""Quantizes whole models: selects weights, allocates bits, calibrates, saves and reports."""
