"""Quantized weights across processes: DTensor, FSDP, collectives and distributed checkpoints."""
