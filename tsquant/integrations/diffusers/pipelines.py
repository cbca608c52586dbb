"""Quantizes a diffusers model, or the models of a pipeline, from one folder to another."""

import glob
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import nn
from transformers.utils import CONFIG_NAME

from tsquant.checkpoint import checkpoint_files
from tsquant.checkpoint.atomic import files_in
from tsquant.checkpoint.lazy import open_lazily
from tsquant.errors import warn
from tsquant.integrations.diffusers.folders import PIPELINE_NAME, models_in
from tsquant.integrations.diffusers.quantizer import register
from tsquant.integrations.transformers import TsQuantConfig
from tsquant.integrations.transformers.sidecars import copy_sidecars, matches
from tsquant.integrations.transformers.sources import read_settings
from tsquant.model.options import Options
from tsquant.model.report import Report, report_on_model
from tsquant.model.selection import NothingToQuantize, select
from tsquant.weights import find_weights

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_WEIGHTS = ("*.safetensors*", "*.bin", "*.bin.index*", "*.ckpt", "*.onnx*", "*.msgpack", "*.pt")
# These turn latents into pixels. They are small, and their errors show directly.
_AUTOENCODERS = ("*Autoencoder*", "*VAE*", "*VQModel")


def _model_class(library: object, name: object) -> Any:
    """Returns the class, or None if it is not a model of diffusers or Transformers."""
    found = getattr(_LIBRARIES.get(str(library)), str(name), None)
    bases = diffusers.ModelMixin, transformers.PreTrainedModel
    return found if isinstance(found, type) and issubclass(found, bases) else None


def _skeleton(kind: Any, folder: Path) -> nn.Module:
    if read_settings(folder / CONFIG_NAME).get("quantization_config"):
        raise ValueError(f"{folder} is already quantized; start from the float model")
    with torch.device("meta"):
        if issubclass(kind, diffusers.ModelMixin):
            return kind.from_config(kind.load_config(folder))
        return kind(kind.config_class.from_pretrained(folder))


def _stored_dtype(files: list[Path]) -> torch.dtype:
    """Returns the dtype of a model's largest tensor, or float32 if its files do not tell."""
    if not all(path.exists() for path in files):
        return torch.float32
    with open_lazily(files) as tensors:
        largest = max(tensors, key=lambda key: torch.Size(tensors.shape(key)).numel())
        return _DTYPES.get(tensors.type_name(largest), torch.float32)


def _quantize_model(kind: Any, folder: Path, options: Options, dtype: str, out: Path) -> Report:
    files = checkpoint_files(folder)
    chosen = _stored_dtype(files) if dtype == "auto" else getattr(torch, dtype)
    keyword = "torch_dtype" if issubclass(kind, diffusers.ModelMixin) else "dtype"
    config = TsQuantConfig._of(options)
    variant = re.search(r"model\.([^.-]+)[.-].*safetensors", files[0].name)
    keywords = {keyword: chosen, "variant": variant and variant[1]}
    model = kind.from_pretrained(str(folder), quantization_config=config, **keywords)
    model.save_pretrained(out)
    return report_on_model(model)


def _within(pattern: str, name: str, model: nn.Module) -> list[str]:
    """Turns a pattern of names in the pipeline into the patterns that match them in one model."""
    if fnmatchcase(name, pattern):
        return ["*"]
    head, _, rest = pattern.partition(".")
    forms = [pattern] * pattern.startswith("*") + [rest] * fnmatchcase(name, head)
    names = [each for each, _ in (*model.named_modules(), *model.named_parameters())]
    return [form for form in forms if any(fnmatchcase(each, form) for each in names)]


def _only_overridden(model: nn.Module, options: Options) -> Options:
    """Returns options that skip each weight that no override covers."""
    patterns = [form for each, _ in options.overrides for form in (each, f"{each}.*")]
    plans = select(model, find_weights(model), options)
    others = (p.weight.name for p in plans if p.format and not matches(p.weight.name, patterns))
    return replace(options, skip=(*options.skip, *map(glob.escape, others)))


def _plans(folder: Path, options: Options) -> Iterator[tuple[str, Any, Options]]:
    """Yields each model of a pipeline that is to be quantized, with its class and its options."""
    listed = read_settings(folder / PIPELINE_NAME)
    unused = {*options.skip, *dict(options.overrides)}
    for name, path in models_in(folder).items():
        entry = listed[name]
        kind = _model_class(*entry) if isinstance(entry, list) and len(entry) == 2 else None
        if kind is None:
            warn(f"{name} stays float, because its class is not one of diffusers or Transformers")
            continue
        model, asked = _skeleton(kind, path), options.overrides
        if is_autoencoder := matches(kind.__name__, _AUTOENCODERS):
            asked = tuple(each for each in asked if each[0].partition(".")[0] == name)
        forms = {each: _within(each, name, model) for each in (*options.skip, *dict(asked))}
        unused -= {pattern for pattern in forms if forms[pattern]}
        skip = tuple(form for each in options.skip for form in forms[each])
        overrides = tuple((form, choice) for each, choice in asked for form in forms[each])
        own = replace(options, skip=skip, overrides=overrides)
        try:
            own = _only_overridden(model, own) if is_autoencoder else own
            select(model, find_weights(model), own)
        except NothingToQuantize:
            continue
        yield name, kind, own
    if unused:
        raise ValueError(
            f"the pattern {min(unused)!r} matches nothing to quantize in the pipeline, whose names "
            f"start with {', '.join(models_in(folder))}"
        )


def _copy_other_files(folder: Path, quantized: Collection[str], out: Path) -> None:
    """Copies the top folder's files and a pipeline's parts, but no weights that are replaced."""
    parts = read_settings(folder / PIPELINE_NAME) if "" not in quantized else {}
    names, left_out = [], []
    for path in sorted(folder.glob("[!.]*")):
        if path.is_dir() and path.name in parts:
            files = (name for name in files_in(path.resolve()) if not name.startswith("."))
            kept = (n for n in files if not (path.name in quantized and matches(n, _WEIGHTS)))
            names += [f"{path.name}/{name}" for name in kept]
        elif path.is_file() and not matches(path.name, _WEIGHTS):
            names.append(path.name)
        elif path.is_dir() or "" not in quantized:
            left_out.append(path.name)
    copy_sidecars({name: folder / name for name in names}, out)
    if left_out:
        warn(f"the result leaves out {', '.join(left_out)}, which diffusers does not load")


def quantize_folder(folder: Path, options: Options, dtype: str, out: Path) -> dict[str, Report]:
    """Writes the result to `out`, and returns the report of each model that it has quantized."""
    register()
    if "" in models_in(folder):
        name = read_settings(folder / CONFIG_NAME).get("_class_name")
        if (kind := _model_class("diffusers", name)) is None:
            raise ValueError(f"{folder} needs the class {name}, which diffusers does not have")
        _skeleton(kind, folder)
        plans = [("", kind, options)]
    elif not (plans := list(_plans(folder, options))):
        raise ValueError(f"there is nothing to quantize in the pipeline {folder}")
    reports = {
        name: _quantize_model(kind, folder / name, own, dtype, out / name)
        for name, kind, own in plans
    }
    _copy_other_files(folder, reports, out)
    return reports
