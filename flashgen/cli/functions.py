"""Finds the function that an option names: FILE.py:NAME, or the digest of a graph that a record holds."""

import contextlib
import functools
import re
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flashgen.cache import Cache
from flashgen.errors import ArgumentError
from flashgen.reading import PastLimit, read_bytes
from flashgen.scalars import shown
from flashgen.spec.capture import Function
from flashgen.spec.features import FUNCTION_FIELDS
from flashgen.spec.functions import UserFunction

MAX_LISTED = 8
_NEIGHBOURS: dict[str, Path] = {}  # the modules that users' files imported from their own folders


def load_function(option: str, text: str) -> Callable[..., Any]:
    """Runs FILE.py, and returns its function NAME."""
    file, _, name = text.rpartition(":")
    if not (file and all(part.isidentifier() for part in name.split("."))):
        raise ArgumentError(f"{option} is {shown(text)}: give a Python file and a function in it, as FILE.py:NAME")
    try:
        path = Path(file).expanduser().resolve()
        source = read_bytes(path)
    except PastLimit as error:
        raise ArgumentError(f"{option}: {file} is {error}: name a Python file") from None
    except (OSError, RuntimeError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ArgumentError(f"{option}: cannot read {file} ({cause}): name a Python file") from None
    try:
        module = _run(path, source)
    except (Exception, SystemExit) as error:
        raise ArgumentError(f"{option}: {_failure(file, path, error)}") from None
    try:
        function = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        remedy = f"use one of {', '.join(own[:MAX_LISTED])}" if own else "define it at the top level"
        raise ArgumentError(f"{option}: {file} defines no {name}: {remedy}") from None
    if not callable(function):
        raise ArgumentError(f"{option}: {name} in {file} is a {type(function).__name__}: name a function")
    return function


@functools.cache  # so that a file which two options name runs once
def _run(path: Path, source: bytes) -> types.ModuleType:
    """Runs a file as a module that can import its neighbours. What it prints stays out of the command's results."""
    module = types.ModuleType(f"flashgen_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # a dataclass looks its module up
    for name in [name for name, folder in _NEIGHBOURS.items() if folder != path.parent]:
        del _NEIGHBOURS[name]
        sys.modules.pop(name, None)  # this folder may have a module of the same name
    earlier = set(sys.modules)
    sys.path.insert(0, str(path.parent))
    try:
        with contextlib.redirect_stdout(sys.stderr):
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    finally:
        with contextlib.suppress(ValueError):
            sys.path.remove(str(path.parent))
        _NEIGHBOURS.update({name: path.parent for name in sys.modules.keys() - earlier if _is_in(name, path.parent)})
    return module


def _is_in(name: str, folder: Path) -> bool:
    """Returns whether a module, or the package that it belongs to, lies directly in this folder."""
    top = name.partition(".")[0]
    found = getattr(sys.modules.get(top), "__dict__", {})
    return found.get("__file__") == str(folder / f"{top}.py") or str(folder / top) in found.get("__path__", ())


def _failure(file: str, path: Path, error: BaseException) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    if not lines:
        place, cause = getattr(error, "lineno", None), getattr(error, "msg", error)
        return f"{file}{f':{place}' if place else ''} is not valid Python ({cause}): correct it, or name another file"
    if isinstance(error, SystemExit):
        return f'{file}:{lines[-1]} exits: put what a script does under `if __name__ == "__main__":`'
    return f"{file}:{lines[-1]} raised {type(error).__name__} ({error}): correct it"


def find_function(field: str, text: str, cache: Cache) -> Function:
    """Returns the function of one item of `--score-mod` or `--mask-mod`, or None for "none"."""
    option = f"--{field.replace('_', '-')}"
    if text.lower() in ("none", "off"):
        return None
    if not re.fullmatch("[0-9a-f]{6,64}", text):
        return load_function(option, text)
    if found := stored_function(field, text, cache):
        return found
    raise ArgumentError(
        f"{option} is {text}, and no record in {cache.path} has such a function: "
        "take a digest from `flashgen list`, or give FILE.py:NAME"
    )


def stored_function(field: str, digest: str, cache: Cache) -> UserFunction | None:
    """Returns the graph of this digest from any record, with the numbers that it was tuned with."""
    for _, winner in cache.winners(f"*/*-{FUNCTION_FIELDS[field]}{digest}[-_]*"):
        if (graph := getattr(winner.problem, field)) and graph.digest == digest:
            return graph  # type: ignore[no-any-return]
    return None
