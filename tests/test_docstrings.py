"""The source explains itself: its examples run, its names have docstrings, no imports loop."""

import ast
import doctest
import graphlib
from importlib import import_module
from pathlib import Path

import grimp
import pytest
import torch

import distsgda

ROOT = Path(distsgda.__file__).parent
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): text
    for path in sorted(ROOT.rglob("*.py"))
    if (text := path.read_text("utf-8"))
}


@pytest.mark.parametrize("name", [name for name, text in SOURCES.items() if ">>> " in text])
def test_the_examples_run(name):
    given = {"distsgda": distsgda, "torch": torch}
    found = doctest.testmod(import_module(name), extraglobs=given, optionflags=doctest.ELLIPSIS)
    assert found.failed == 0
    assert found.attempted == SOURCES[name].count(">>> ")


def test_classes_and_public_functions_have_docstrings():
    missing = []
    for name, text in SOURCES.items():
        tree = ast.parse(text)
        classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
        functions = [n for n in tree.body if isinstance(n, ast.FunctionDef) and n.name[0] != "_"]
        missing += [f"{name}.{n.name}" for n in classes + functions if not ast.get_docstring(n)]
    assert not missing, "\n".join(missing)


def test_no_imports_form_a_cycle():
    """Imports within functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("distsgda", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    for name, imported in imports.items():
        # Python runs the __init__ of a module's own packages before it in any case.
        imported -= {package for package in imported if name.startswith(f"{package}.")}
    graphlib.TopologicalSorter(imports).prepare()  # Its error lists the cycle.
