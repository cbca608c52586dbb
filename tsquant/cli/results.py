"""Writes the output folder of `tsquant quantize`, and keeps the user's own files on a rerun."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

from tsquant.checkpoint.atomic import WORKSPACE_PREFIX, drafting, files_in, is_vacant
from tsquant.checkpoint.files import DIFFUSERS_STEM, INDEX_NAME, SINGLE_NAME, shard_names
from tsquant.errors import CheckpointError, warn
from tsquant.integrations.diffusers.folders import PIPELINE_NAME, is_quantized
from tsquant.integrations.transformers import sidecars

# This file lists what a run wrote beside the weights, with hashes that reveal later edits.
RECORD_NAME = f"{WORKSPACE_PREFIX}files.json"
_STANDARD_FILES = (*sidecars.TEXT_MODEL_FILES, *sidecars.PROCESSOR_FILES)
_SHARDS = f"model-{'[0-9]' * 5}-of-{'[0-9]' * 5}.safetensors"


def _holds_result(folder: Path) -> bool:
    is_pipeline = (folder / PIPELINE_NAME).is_file()
    return is_quantized(folder) or (is_pipeline and any(map(is_quantized, folder.iterdir())))


def require_replaceable(folder: Path) -> None:
    if not is_vacant(folder) and not _holds_result(folder):
        raise FileExistsError(
            f"{folder} exists and does not hold a tsquant model; choose a new folder"
        )


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _weight_files(folder: Path) -> set[str]:
    """Names the files of weights that a loader would find, in each model's folder of a pipeline."""
    is_pipeline = (folder / PIPELINE_NAME).is_file()
    models = [each for each in folder.iterdir() if is_quantized(each)] if is_pipeline else [folder]
    return {
        (model / name).relative_to(folder).as_posix()
        for model in models
        for stem in ("model", DIFFUSERS_STEM)
        for name in _weight_names(model, stem)
    }


def _weight_names(folder: Path, stem: str) -> set[str]:
    single, index, pattern = (x.replace("model", stem) for x in (SINGLE_NAME, INDEX_NAME, _SHARDS))
    try:
        shards = shard_names(folder / index) if (folder / index).exists() else []
    except CheckpointError:
        shards = [path.name for path in folder.glob(pattern)]
    return {single, index, *(name for name in shards if name.endswith(".safetensors"))}


def _read_record(folder: Path) -> dict[str, object]:
    """Returns the hash of each file that the last run wrote, or else of each standard file."""
    try:
        return {**json.loads((folder / RECORD_NAME).read_bytes())}
    except (OSError, ValueError, TypeError):
        standard = (name for name in files_in(folder) if sidecars.matches(name, _STANDARD_FILES))
        return {name: _digest(folder / name) for name in standard}


def _back_up(name: str, folder: Path, draft: Path) -> str:
    names = (f"{name}.bak{number or ''}" for number in count())
    backup = next(each for each in names if not (folder / each).exists())
    (draft / backup).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(folder / name, draft / backup)
    return backup


def _replaced_files(folder: Path, draft: Path) -> set[str]:
    """Lists the files that the temporary folder `draft` replaces, and protects the user's edits.

    Only files that are found in `folder` are looked up in the record, so a damaged or forged record
    cannot reach outside it.
    """
    is_result = _holds_result(folder)
    record = _read_record(folder) if is_result else {}
    replaced = {RECORD_NAME, *(_weight_files(folder) if is_result else ())}
    for name in files_in(folder):
        if name in replaced:
            continue
        if name not in record and not (draft / name).is_file():
            if sidecars.matches(name, _STANDARD_FILES):
                warn(f"{folder / name} is your own file, so it stays and applies to the new model")
            continue
        digest = _digest(folder / name)
        if digest is None or digest in (record.get(name), _digest(draft / name)):
            replaced.add(name)
        elif not sidecars.matches(name, sidecars.DOCUMENTS):
            backup = _back_up(name, folder, draft)
            warn(f"{folder / name} has your own changes, so it is kept as {backup}")
            replaced.add(name)
        elif (draft / name).is_file():
            (draft / name).unlink()
            warn(f"{folder / name} has your own changes, so it stays, in place of the source's")
    return replaced


@contextmanager
def replacing_result(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder, whose files replace an earlier result once they are complete."""
    with drafting(folder, partial(_replaced_files, folder)) as draft:
        draft.mkdir()
        yield draft
        weights = _weight_files(draft)
        record = {name: _digest(draft / name) for name in files_in(draft) if name not in weights}
        text = json.dumps(record, indent=2, ensure_ascii=False)
        (draft / RECORD_NAME).write_text(text, "utf-8", "backslashreplace")
