"""Quantizing, saving and loading depend on no private name of torch but the essential ones."""

import ast
from pathlib import Path

import pytest
from checks import run_python

import tsquant

ROOT = Path(tsquant.__file__).parents[1]
SCRIPT = Path(__file__).parent / "support/without_private_names.py"
# No tensor subclass can be written without these.
ESSENTIALS = {
    "torch._C",
    "torch._C.DisableTorchFunctionSubclass",
    "torch.Tensor._make_wrapper_subclass",
}


def is_private(name):
    parts = name.split(".")
    return parts[0] == "torch" and any(p.startswith("_") and not p.endswith("__") for p in parts)


def run_on_import(node):
    """Yields the nodes that are evaluated when their module is imported."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        children = [child for child in children if child not in node.body]
    elif isinstance(node, ast.Lambda):
        children = [node.args]
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        children = node.orelse
    for child in children:
        yield from run_on_import(child)


def names_touched(source):
    """Returns the dotted names that a module imports, or reads from an import, as it loads."""
    nodes = list(run_on_import(ast.parse(source)))
    names, bound = set(), {}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            names.add(name)
            bound[alias.asname or alias.name] = name
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            names.add(f"{bound.get(root, root)}.{rest}")
    return names


def names_touched_by_importing_tsquant():
    """Follows tsquant's imports of itself, and returns the names that each module touches."""
    touched, pending = {}, ["tsquant"]
    while pending:
        module = pending.pop()
        if module in touched or module.partition(".")[0] != "tsquant":
            continue
        pending.append(module.rpartition(".")[0])
        stem = ROOT.joinpath(*module.split("."))
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path.is_file():
                touched[module] = names_touched(path.read_text(encoding="utf-8"))
                pending += touched[module]
    return touched


def test_the_search_finds_what_runs_on_import_and_nothing_else():
    source = """
import torch
from torch import nn
from torch._a import b
CLASS = nn.modules._C
@torch._d
def function(argument=torch._e):
    from torch._later import imported
    return torch._later, torch.__version__
"""
    found = set(filter(is_private, names_touched(source)))
    assert found == {"torch._a.b", "torch.nn.modules._C", "torch._d", "torch._e"}


def test_importing_touches_only_essential_private_names():
    touched = names_touched_by_importing_tsquant()
    assert "tsquant.tensor.distributed.dcp" in touched
    private = {(module, n) for module, names in touched.items() for n in names if is_private(n)}
    assert sorted((module, name) for module, name in private if name not in ESSENTIALS) == []


@pytest.mark.slow
def test_a_model_is_quantized_saved_and_loaded_without_the_other_names(tmp_path):
    result = run_python(SCRIPT, tmp_path, *ESSENTIALS)
    assert "has no torch._C._is_any_autocast_enabled, so F.linear takes a slower" in result.stderr
    assert "has no torch._has_compatible_shallow_copy_type, so Module.to" in result.stderr
    assert "no fused kernel" not in result.stderr
