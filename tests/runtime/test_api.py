"""The public functions pass on their arguments, and PyTorch's private names stay in one module."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import flashgen
from flashgen.runtime.dispatch import DISPATCHERS, Dispatcher

PACKAGE = Path(flashgen.__file__).parent
# Private attributes of tensors and modules, which are not reached through the name `torch`.
PRIVATE_ATTRIBUTES = "_python_dispatch", "_modules", "_version", "_is_view", "_current_level"
PRIVATE = re.compile(rf"\b_?torch(\.\w+)*\._[a-zA-Z]|(?<!self)\.({'|'.join(PRIVATE_ATTRIBUTES)})\b")


@pytest.fixture
def calls(monkeypatch):
    seen = []
    monkeypatch.setattr(Dispatcher, "call", lambda self, arguments: seen.append((self.function.name, arguments)))
    return seen


@pytest.mark.parametrize("name", [name for name in DISPATCHERS if name != "merge_states"])
def test_each_argument_arrives_under_its_own_name_and_defaults_are_left_out(calls, name):
    function = getattr(flashgen, name)
    assert inspect.unwrap(function) is function and function.__module__ == "flashgen.api"
    given = {parameter: object() for parameter in inspect.signature(function).parameters}
    function(**given)
    assert calls.pop() == (name, given)
    positional = {parameter: value for parameter, value in given.items() if parameter not in function.__kwdefaults__}
    function(*positional.values())
    _, arguments = calls.pop()
    assert {parameter: value for parameter, value in arguments.items() if value is not None} == positional


def test_each_array_of_a_merge_arrives_under_its_place_in_its_list(calls):
    options = {name: object() for name in flashgen.merge_states.__kwdefaults__}
    flashgen.merge_states(["a", "b"], ("c", "d"), **options)
    arrays = {"outs[0]": "a", "outs[1]": "b", "lses[0]": "c", "lses[1]": "d"}
    assert calls == [("merge_states", {**arrays, **options, "return_lse": True})]


def uses_private_names(source):
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)]
    imported = [f"{node.module}.{alias.name}" for node in imports for alias in node.names]
    return any(map(PRIVATE.search, [source, *(name for name in imported if name.startswith("torch"))]))


def test_one_module_uses_private_names_of_pytorch():
    sources = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
    users = {name for name, source in sources.items() if uses_private_names(source)}
    assert users == {"runtime/torch_internals.py"}
