"""The GGUF target: which models llama.cpp runs, and which formats its blocks store exactly."""

from dataclasses import replace
from pathlib import Path

from torch import nn

from tsquant.formats import FORMATS, Activations, Format
from tsquant.formats.format import SUPER_GROUP
from tsquant.formats.table import K_QUANTS
from tsquant.interop.gguf.architectures import architecture_of
from tsquant.interop.gguf.blocks import block_type
from tsquant.interop.gguf.storage import Order, Storage, block_order, ordered
from tsquant.interop.target import Target, Unsupported, skip_option
from tsquant.weights import Weight

BLOCK = 32  # The number of weights that share a scale.


def _storage_of(weight: Weight) -> Storage | None:
    """Returns how the file stores a weight, or None if the file leaves the weight out."""
    architecture = architecture_of(weight.places[0].lineage[0][1])
    name = architecture.own_name(weight.name)
    return None if name is None else architecture.storage(name)


def _why_not_reordered(weight: Weight, format: Format, order: Order) -> Unsupported | None:
    """Checks that the order in which llama.cpp takes a weight's columns keeps its blocks whole."""
    width = format.super_group or BLOCK
    if block_order(ordered(order, weight.value.shape[-1]), width) is not None:
        return None
    reason = f"llama.cpp takes its inputs in an order that splits blocks of {width}"
    return Unsupported(reason, skip_option(weight) if width == BLOCK else None)


def _why_no_type(format: Format, columns: int) -> Unsupported | None:
    """Checks that one of GGML's types represents every value of the format."""
    has_type = block_type(format, columns) is not None
    if format.super_group:
        reason = f"its types with nested scales have whole blocks of {SUPER_GROUP} inputs"
        return None if has_type else Unsupported(reason)
    if not has_type and format.zero_point:
        reason = f"none of its types has a zero point beside {format.bits} bits"
        return Unsupported(reason, "zero_point=None")
    if not has_type:
        nearest = "int8" if format.bits == 8 else "lut4"
        return Unsupported(f"no type of block matches {format.name}", f"format={nearest!r}")
    if format.group_size != "row" and format.group_size % BLOCK:
        return Unsupported(f"each block of {BLOCK} has one scale", f"group_size={BLOCK}")
    return None


class Gguf(Target):
    name = "gguf"
    quantizes_embeddings = True
    is_single_file = True

    def check_destination(self, path: Path) -> None:
        if path.is_dir():
            raise IsADirectoryError(
                f"{path} is a folder; give the name of a file, such as model.gguf"
            )
        if path.exists():
            with path.open("rb") as file:
                if file.read(4) not in (b"GGUF", b""):
                    raise FileExistsError(
                        f"{path} exists and is not a GGUF file; choose a new name"
                    )

    def check_model(self, model: nn.Module) -> None:
        architecture_of(model).check()

    def why_unsupported(self, weight: Weight, format: Format) -> Unsupported | None:
        if (storage := _storage_of(weight)) is None:
            return None
        if (columns := weight.value.shape[-2 if storage.transposed else -1]) % BLOCK:
            reason = f"its {columns} inputs do not fill blocks of {BLOCK}"
            return Unsupported(reason, skip_option(weight))
        if storage.columns and format.permutation:
            format = replace(format, permutation=False)  # The writer checks the order itself.
        elif storage.columns and (split := _why_not_reordered(weight, format, storage.columns)):
            return split
        plain = format.with_plain_scales("float16") if format.super_group else format
        if unsupported := self.unsupported_layout(plain) or _why_no_type(format, columns):
            return unsupported
        if format.activations in ("int8", "fp8"):
            return Unsupported("llama.cpp does not round whole tokens", "activations='auto'")
        return None

    def candidate_formats(self, weight: Weight, activations: Activations) -> list[Format]:
        offset = [replace(FORMATS[name], zero_point="float") for name in ("int4", "int5")]
        plain = [FORMATS["lut4"], FORMATS["mxfp4"], *offset, FORMATS["int5"]]
        return [*plain, *K_QUANTS.values(), FORMATS["int8"]]


GGUF = Gguf()
