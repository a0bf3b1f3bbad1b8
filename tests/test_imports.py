"""Imports run one way, as docs/architecture.md says: between the folders, and between modules."""

import ast
import graphlib
import importlib.util

import pytest

from support.hand_made import ROOT

BELOW = {
    "api": {"models", "graph_rewrites", "ep", "ops"},
    "models": {"graph_rewrites", "ep", "ops"},
    "graph_rewrites": {"ops"},
    "ep": {"ops"},
    "ops": set(),
}


def package_of(path):
    return ".".join(["ort_triton", *path.relative_to(ROOT).parent.parts]).replace(".api", "", 1)


MODULES = {
    f"{package_of(path)}.{path.stem}".removesuffix(".__init__"): path
    for folder in BELOW
    for path in (ROOT / folder).rglob("*.py")
}


def imports(path, statements):
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            relative = "." * statement.level + (statement.module or "")
            source = importlib.util.resolve_name(relative, package_of(path))
            names = (f"{source}.{alias.name}" for alias in statement.names)
            yield from (name if name in MODULES else source for name in names)


@pytest.mark.parametrize("folder", BELOW)
def test_a_folder_imports_only_those_below_it(folder):
    used = {
        MODULES[name].relative_to(ROOT).parts[0]
        for path in (ROOT / folder).rglob("*.py")
        for name in imports(path, ast.walk(ast.parse(path.read_text())))
        if name in MODULES
    }
    assert used - {folder} == BELOW[folder]


def test_no_modules_import_each_other_as_they_load():
    loads = {name: set(imports(p, ast.parse(p.read_text()).body)) for name, p in MODULES.items()}
    assert set(graphlib.TopologicalSorter(loads).static_order()) > set(MODULES)
