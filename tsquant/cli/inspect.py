"""`tsquant inspect`, which lists the weights of a quantized checkpoint."""

from typing import Annotated

import typer

from tsquant.api import summary
from tsquant.checkpoint import checkpoint_files, verify
from tsquant.checkpoint.hashes import Verified
from tsquant.cli.common import JsonFlag, print_json, print_text
from tsquant.integrations.diffusers.folders import find_folder, is_quantized, models_in
from tsquant.integrations.transformers import pretrained, sources
from tsquant.model.report import joined_reports, report_on_checkpoint
from tsquant.model.storage import require_checkpoint
from tsquant.model.tables import format_bytes


def _inspect_import(source: str, as_json: bool) -> None:
    """Lists another library's weights as tsquant holds them, for which it converts them all."""
    report = summary(pretrained.load_pretrained(source, "auto"))
    if as_json:
        print_json(report.to_dict() | {"verified": None})
    else:
        print_text(f"{report}\nNot verified: another library wrote it, so it has no hashes.")


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A safetensors or GGUF file, folder or name.")],
    as_json: JsonFlag = False,
) -> None:
    """List the weights of a quantized checkpoint, and check its data for damage."""
    if folder := find_folder(checkpoint):
        models = {n: checkpoint_files(p) for n, p in models_in(folder).items() if is_quantized(p)}
        if not models:
            raise ValueError(f"{checkpoint} has no model that tsquant has quantized")
    elif sources.holds_foreign_model(checkpoint):
        _inspect_import(checkpoint, as_json)
        return
    else:
        models = {"": sources.find_checkpoint_files(checkpoint)}
    reports = {name: report_on_checkpoint(require_checkpoint(x)) for name, x in models.items()}
    report, (hashes, counts, sizes) = (
        joined_reports(reports),
        zip(*map(verify, models.values()), strict=True),
    )
    verified = Verified(hashes[0] if all(hashes) else None, sum(counts), sum(sizes))
    if as_json:
        print_json(report.to_dict() | {"verified": verified._asdict()})
    elif verified.hash:
        print_text(
            f"{report}\nVerified: all {verified.tensors} stored tensors "
            f"({format_bytes(verified.nbytes)}) match their SHA-256 hashes."
        )
    else:
        print_text(
            f"{report}\nNot verified: the checkpoint has no hashes, so damaged data cannot be "
            "found. Load it and save it again to add them."
        )
