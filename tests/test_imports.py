"""Imports run one way, as docs/architecture.md says: between the folders, and between modules."""

import ast
import graphlib
import importlib.util
import itertools
import re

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


def imports(path):
    """Also those in functions and under TYPE_CHECKING. `__version__` comes from no module."""
    for statement in ast.walk(ast.parse(path.read_text())):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            relative = "." * statement.level + (statement.module or "")
            source = importlib.util.resolve_name(relative, package_of(path))
            names = (f"{source}.{a.name}" for a in statement.names if a.name != "__version__")
            yield from (name if name in MODULES else source for name in names)


IMPORTS = {name: set(imports(path)) & MODULES.keys() for name, path in MODULES.items()}


def folders_in(package):
    return {
        path.parent.name
        for path in MODULES.values()
        if path.name == "__init__.py" and path.parent.parent == MODULES[package].parent
    }


PARENTS = [name for name, path in MODULES.items() if path.stem == "__init__" and folders_in(name)]


@pytest.mark.parametrize("folder", BELOW)
def test_a_folder_imports_only_those_below_it(folder):
    top = {name: path.relative_to(ROOT).parts[0] for name, path in MODULES.items()}
    used = {top[other] for name in MODULES if top[name] == folder for other in IMPORTS[name]}
    assert used - {folder} == BELOW[folder]


def test_no_modules_import_each_other():
    graphlib.TopologicalSorter(IMPORTS).prepare()


@pytest.mark.parametrize("package", sorted(PARENTS))
def test_each_folder_is_on_its_parents_map_and_imports_only_those_above_it(package):
    """Not even through a module that lies beside the folders."""
    root = MODULES[package].parent
    docstring = ast.get_docstring(ast.parse(MODULES[package].read_text()))
    order = re.findall(r"^(\w+)  +", docstring, re.MULTILINE)
    assert sorted(order) == sorted(folders_in(package))
    part = {n: p.relative_to(root).parts[0] for n, p in MODULES.items() if p.is_relative_to(root)}
    needs = graphlib.TopologicalSorter({late: [early] for early, late in itertools.pairwise(order)})
    for name in part:
        needs.add(part[name], *{part[n] for n in IMPORTS[name] if n in part} - {part[name]})
    needs.prepare()
