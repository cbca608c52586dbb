"""`tsquant inspect`."""

from typing import Annotated

import typer

from tsquant.cli.options import JsonFlag
from tsquant.cli.output import print_json, print_text
from tsquant.integrations.transformers.pretrained import find_checkpoint_files
from tsquant.model.report import report_on_checkpoint
from tsquant.model.storage import require_checkpoint


def inspect(
    checkpoint: Annotated[str, typer.Argument(help="A safetensors file, a folder or a Hub name.")],
    as_json: JsonFlag = False,
) -> None:
    """List the weights of a quantized checkpoint, without loading them."""
    report = report_on_checkpoint(require_checkpoint(find_checkpoint_files(checkpoint)))
    if as_json:
        print_json(report.to_dict())
    else:
        print_text(str(report))
