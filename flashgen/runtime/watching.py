"""Tells in about a microsecond whether tracing a function again would give the same graph, arrays and numbers.

A prepared call then skips the trace. That is certain only for a function that reaches nothing but numbers, plain
containers, other such functions, the operations that can be traced, and tensors whose elements only the kernel reads.
Any other function has no watch, and is traced on every call.
"""

import builtins
import dis
import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from flashgen.spec.tracer import OPERATIONS, operation_name
from flashgen.spec.tracer.operands import Symbolic

_MOST_READS = 200
_CONSTANTS = bool, int, float, str, type(None), type(...), range, np.number, np.bool_, np.dtype
_PURE_BUILTINS = "abs all any bool divmod enumerate float int len list max min pow range reversed round sum tuple zip"
_PURE = {id(x) for x in (*map(vars(builtins).get, _PURE_BUILTINS.split()), *vars(math).values(), functools.reduce)}
_LIBRARIES = "numpy", "torch", "_operator"
_VARIABLE_READS = frozenset((*dis.haslocal, *dis.hasfree, dis.opmap["LOAD_GLOBAL"]))
_EFFECTS = "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_NAME", "LOAD_BUILD_CLASS"
_METADATA = frozenset(("shape", "ndim", "dtype", "device", "requires_grad", "is_cpu"))


class _Unwatchable(Exception):
    """The function reaches something that can change unseen."""


class Watch:
    """Remembers the object in each variable, attribute and item that some functions can reach."""

    def __init__(self) -> None:
        self._getters: list[Callable[[], Any]] = []
        self._seen: list[Any] = []
        self._visited: set[tuple[int, int]] = set()
        self.tensors: dict[int, Any] = {}  # by id

    def unchanged(self) -> bool:
        try:
            return all(map(operator.is_, map(operator.call, self._getters), self._seen))
        except Exception:  # something was deleted
            return False

    def read(self, getter: Callable[..., Any], *arguments: Any) -> Any:
        if len(self._seen) == _MOST_READS:
            raise _Unwatchable
        self._getters.append(functools.partial(getter, *arguments))
        self._seen.append(self._getters[-1]())
        return self._seen[-1]

    def add(self, value: Any) -> bool:
        """Watches all that a value reaches, and returns whether it could."""
        try:
            self._visit(value, ())
        except Exception:  # _Unwatchable, or a variable that only some branch would read is not bound
            return False
        return True

    def _visit(self, value: Any, attributes: tuple[str, ...]) -> None:
        """Watches `value.a.b`, given the names a and b."""
        kind, torch = type(value), sys.modules.get("torch")
        if torch and kind in (torch.Tensor, torch.nn.Parameter):
            self.tensors[id(value)] = value
        elif isinstance(value, _CONSTANTS) or (torch and kind in (torch.dtype, torch.device, torch.Size)):
            pass
        elif kind in (tuple, list, dict):
            self._visit_items(value)
        elif attributes:
            if isinstance(found := getattr(value, attributes[0]), types.MethodType):  # each read makes a new one
                for part in "__func__", "__self__":
                    self.read(operator.attrgetter(f"{attributes[0]}.{part}"), value)
            else:
                found = self.read(getattr, value, attributes[0])
            self._visit(found, attributes[1:])
        elif not _is_pure(value):
            self._visit_callable(value)

    def _visit_items(self, items: Any) -> None:
        if type(items) is not tuple:
            self.read(len, items)
        for key in items if type(items) is dict else range(len(items)):
            self._visit(key, ())
            self._visit(items[key] if type(items) is tuple else self.read(operator.getitem, items, key), ())

    def _visit_callable(self, value: Any) -> None:
        if type(value) is types.FunctionType:
            self._visit_function(value, None)
        elif type(value) is types.MethodType:
            self._visit_function(value.__func__, value.__self__)
        elif type(value) is functools.partial:
            self._visit((value.func, value.args, value.keywords), ())
        else:
            raise _Unwatchable

    def _visit_function(self, function: Any, owner: Any) -> None:
        if (key := (id(function), id(owner))) in self._visited:
            return
        self._visited.add(key)
        code = self.read(getattr, function, "__code__")
        for name in "__defaults__", "__kwdefaults__":
            self._visit(self.read(getattr, function, name), ())
        if owner is not None and not code.co_argcount:
            raise _Unwatchable
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for is_global, name, attributes in _reads(code):
            if is_global:
                value = self.read(function.__globals__.get, name, _Unwatchable)
                self._visit(self.read(getattr, builtins, name) if value is _Unwatchable else value, attributes)
            elif name in cells:
                self._visit(self.read(getattr, cells[name], "cell_contents"), attributes)
            elif owner is not None and name == code.co_varnames[0]:
                self._visit(owner, attributes)


def _is_pure(value: Any) -> bool:
    if id(value) in _PURE or (isinstance(value, type) and issubclass(value, np.generic)):
        return True
    is_of_library = isinstance(value, np.ufunc) or str(value.__module__).partition(".")[0] in _LIBRARIES
    return is_of_library and callable(value) and operation_name(value).rstrip("_") in OPERATIONS


@functools.lru_cache(maxsize=256)
def _reads(code: types.CodeType) -> frozenset[tuple[bool, str, tuple[str, ...]]]:
    """Returns for each use of a variable whether it is a global, its name, and the attributes taken from it at once."""
    return frozenset(_find_reads(code))


def _find_reads(code: types.CodeType) -> Iterator[tuple[bool, str, tuple[str, ...]]]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        if step.opname.startswith(_EFFECTS):
            raise _Unwatchable
        if step.opcode in _VARIABLE_READS and "LOAD" in step.opname:
            *others, name = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # some take two
            yield from ((False, other, ()) for other in others)
            end = place + 1
            while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                end += 1
            yield step.opname == "LOAD_GLOBAL", name, tuple([later.argval for later in steps[place + 1 : end]])
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from (read for read in _find_reads(inner) if read[0])  # passing it a variable is a use of that


def computes_on_the_host(action: Callable[[], Any]) -> tuple[Any, bool]:
    """Returns an action's result, and whether it made a call of PyTorch's without a traced value, as in `t.item()`."""
    if not (overrides := getattr(sys.modules.get("torch"), "overrides", None)):
        return action(), False
    calls = []

    def observe(mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_metadata = getattr(getattr(function, "__self__", None), "__name__", None) in _METADATA
        is_itself = function.__name__ == "to" and result is args[0]
        if not (is_metadata or is_itself or issubclass(type(result), Symbolic)):
            calls.append(function)
        return result

    with type("Observer", (overrides.TorchFunctionMode,), {"__torch_function__": observe})():
        return action(), bool(calls)
