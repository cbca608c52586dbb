"""What the commands print."""

import json
from typing import Any, TextIO

from tsquant.model.tables import printable


def print_text(text: str, file: TextIO | None = None) -> None:
    print("\n".join(map(printable, text.split("\n"))), file=file)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))
