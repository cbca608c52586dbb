"""Runs a repeated block of a model as one compiled graph, which like blocks share."""
