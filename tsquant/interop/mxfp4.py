"""Reads gpt-oss's MXFP4 experts, whose codes and scales are already in the stored layout."""

import torch

from tsquant.formats import FORMATS, StoredWeight
from tsquant.interop.reading import ForeignModel, Found, Layer, ModuleInfo, Parts, take

_BLOCK_BYTES = 16  # A block has 32 codes of 4 bits.


def _convert(parts: Parts, module: ModuleInfo) -> StoredWeight:
    blocks = take(parts, "blocks", (None, None, None, _BLOCK_BYTES), [torch.uint8])
    scales = take(parts, "scales", blocks.shape[:-1], [torch.uint8])
    stream = blocks.flatten(-2)
    shape = (*stream.shape[:-1], 2 * stream.shape[-1])
    return StoredWeight({"qdata": stream, "scale": scales}, FORMATS["mxfp4"], shape)


def find_mxfp4_layers(source: ForeignModel) -> Found:
    layers = {}
    for name in (key.removesuffix("_blocks") for key in source.tensors if key.endswith("_blocks")):
        if name in source.tensors:
            raise ValueError(f"{name} is stored both quantized and as a plain weight")
        keys = {part: f"{name}_{part}" for part in ("blocks", "scales")}
        layers[name] = Layer({p: key for p, key in keys.items() if key in source.tensors}, _convert)
    return Found(layers)
