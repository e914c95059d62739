"""The log that FLASHGEN_RECORD names. It gets a line for each class and bucket that a process plans a call for.

Only planning comes here, so a warm call costs nothing. Any number of processes may share the file.
"""

import contextlib
import dataclasses
import json
import os
import threading
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from flashgen.cache.problem_files import MAX_ENTRIES, ListedProblem, parse_problems
from flashgen.errors import ArgumentError, warn
from flashgen.problem import Problem
from flashgen.reading import MAX_TEXT_BYTES
from flashgen.runtime.arrays import TensorDesc
from flashgen.settings import SWITCH_WORDS
from flashgen.spec.features import FUNCTION_FIELDS
from flashgen.tracing import example

VARIABLE = "FLASHGEN_RECORD"


class _Log:
    """Knows which entries a file has. Before it adds one, it reads what other processes have added."""

    def __init__(self, name: str) -> None:
        self._name, self._path = name, Path(name)
        self._keys: set[Hashable] = set()
        self._read, self._stopped = 0, False  # how many of the file's bytes `_keys` accounts for
        self._lock = threading.Lock()

    def wants(self, entry: ListedProblem) -> bool:
        """Every entry gets the copy kernels built, so they need a line only in an empty log."""
        only_copies = entry.problem.empty and not entry.problem.mask_mod
        return not (self._stopped or entry.key in self._keys or (only_copies and self._keys))

    def add(self, entry: ListedProblem) -> None:
        with self._lock:
            try:
                if self.wants(entry):
                    self._append(entry)
            except (OSError, RuntimeError, ValueError) as error:
                self._stopped, cause = True, getattr(error, "strerror", None) or error
                message = f"{VARIABLE} is {self._name}, and nothing more is recorded there ({cause})"
                warn(f"{message}: name a new file in a writable folder")

    def _append(self, entry: ListedProblem) -> None:
        if self._name.lower() in SWITCH_WORDS:
            raise ArgumentError("it takes a path, and is no switch")
        self._path = self._path.expanduser().absolute()  # the program may change its folder later
        with contextlib.ExitStack() as held:
            file = held.enter_context(self._path.open("a+b", buffering=0))
            with contextlib.suppress(ImportError, OSError):  # without locks, a line may be there twice
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX)
                held.callback(fcntl.flock, file, fcntl.LOCK_UN)
            line, size = f"{entry.to_line()}\n".encode(), os.fstat(file.fileno()).st_size
            if size + len(line) >= MAX_TEXT_BYTES:
                raise ArgumentError(f"it has reached the limit of {MAX_TEXT_BYTES >> 20} MiB")
            if size > self._read:
                file.seek(self._read)
                self._learn(file.read(size - self._read))
            self._read = size
            if self.wants(entry):
                if len(self._keys) >= MAX_ENTRIES:
                    raise ArgumentError(f"it has reached the limit of {MAX_ENTRIES} problems")
                if size:
                    file.seek(size - 1)
                    line = line if file.read(1) == b"\n" else b"\n" + line  # a killed writer left its line open
                while line:  # one write keeps the line whole; a second reports why the first fell short
                    line = line[file.write(line) :]
                self._keys.add(entry.key)

    def _learn(self, added: bytes) -> None:
        """Raises ArgumentError if the file was no log to begin with, so that nothing is appended to it."""
        if not self._read and not json.detect_encoding(added).startswith("utf-8"):
            raise ArgumentError("it is not in UTF-8")
        try:
            listed, logged, _ = parse_problems(added.decode(errors="replace"), self._name)
        except ArgumentError:
            if not self._read:
                raise
        else:
            self._keys.update(entry.key for entry in (*listed, *logged))


_logs: dict[str, _Log] = {}  # by the variable's value


def record(
    entry: ListedProblem, forms: Mapping[str, TensorDesc] | None = None, numbers: Mapping[str, Any] | None = None
) -> None:
    """Logs an entry if the variable is set. `forms` and `numbers` are a call's. The caller holds `fork_guard`."""
    name = os.environ.get(VARIABLE, "").strip()
    if not name or SWITCH_WORDS.get(name.lower()) is False:
        return
    log = _logs.get(name) or _logs.setdefault(name, _Log(name))
    if log.wants(entry):
        log.add(entry if forms is None else entry._replace(problem=_as_called(entry.problem, forms, numbers or {})))


def _as_called(problem: Problem, forms: Mapping[str, TensorDesc], numbers: Mapping[str, Any]) -> Problem:
    """Returns the problem with the shapes and numbers that its functions read in this call. Calls share one graph,
    which has those of an earlier one. No element of an array is read, as that would wait for the GPU."""
    functions: dict[str, Any] = {}
    for field in FUNCTION_FIELDS:
        if function := getattr(problem, field):
            shapes = {array.name: tuple(map(example, forms[array.name].shape)) for array in function.arrays}
            values = {scalar.name: example(numbers[scalar.name]) for scalar in function.scalars}
            functions[field] = dataclasses.replace(function, examples=shapes | values).to_json()
    try:
        return dataclasses.replace(problem, **functions)
    except ArgumentError:  # an op may be given a number that no graph's JSON holds, such as an infinity
        return problem
