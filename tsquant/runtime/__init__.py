"""Runs a repeated block of a model as one compiled graph, which similar blocks share."""
