"""Rules for the package as a whole: a class name means one thing, and no modules import each other in a circle."""

import ast
import collections
import functools
import graphlib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parents[1] / "flashgen"


@functools.cache
def package_modules():
    """Returns the syntax tree of each module, by its dotted name."""
    names = {path: ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in PACKAGE.rglob("*.py")}
    return {name.removesuffix(".__init__"): ast.parse(path.read_bytes()) for path, name in names.items()}


def repeated_classes(modules):
    homes = collections.defaultdict(list)
    for module, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(module)
    return {name: found for name, found in homes.items() if len(found) > 1}


def imported_by(tree, modules):
    """Yields the modules that a tree imports anywhere, even inside a function or under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def import_circle(modules):
    """Returns the modules along one circle of imports, or an empty list."""
    graph = {name: sorted(set(imported_by(tree, modules)) - {name}) for name, tree in modules.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_class_name_is_defined_twice():
    assert repeated_classes(package_modules()) == {}


def test_no_modules_import_each_other_in_a_circle():
    assert import_circle(package_modules()) == []


@pytest.mark.parametrize("back", ["import p.a", "if TYPE_CHECKING: from p.a import A", "def f(): from p import a"])
def test_the_rules_catch_a_planted_fault(back):
    sources = {"p": "", "p.a": "from p.b import B\nclass A: ...", "p.b": f"{back}\nclass A: ..."}
    modules = {name: ast.parse(source) for name, source in sources.items()}
    assert set(import_circle(modules)) == {"p.a", "p.b"}
    assert repeated_classes(modules) == {"A": ["p.a", "p.b"]}
