"""Random but valid GGML blocks, made without tsquant."""

import gguf
import torch

# Where each type has its float16 numbers, if that is not just at its start.
_FLOAT16_AT = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
    "MXFP4": (),
}


def random_blocks(name, shape, size=1e-3):
    """Returns a row of bytes for each row of a tensor. Its float16 scales are about `size`."""
    width, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // width, nbytes), dtype=torch.uint8)
    for at in _FLOAT16_AT.get(name, (0,)):
        scales = (torch.randn(*blocks.shape[:-1], 1) * size).half()
        blocks[..., at : at + 2] = scales.view(torch.uint8)
    if name == "MXFP4":
        blocks[..., 0] = blocks[..., 0] % 4 + 118
    return blocks.flatten(-2)
