"""Writes the watch of a score or mask function.

A watch is a short generated function that walks to all that the user's function reaches, compares the code and the
numbers, and picks up the tensors. So it serves a fresh closure of the same code too, and keeps no tensor alive.
It also picks up a number of the function's own that has changed before, if the graph does not depend on its value,
and repeats the function's arithmetic on such numbers.
"""

import builtins
import dis
import functools
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from flashgen.runtime.torch_internals import tensor_guard
from flashgen.spec.tracer import OPERATIONS, operation_name
from flashgen.spec.tracer.variables import AnyNumber, Variable
from flashgen.tracing import Stage, Trace, Traced

Arguments = dict[str, Any]

_MOST_READS = 200
_CONSTANTS = bool, int, float, str, type(None), type(...), range, np.number, np.bool_, np.dtype
_PURE_BUILTINS = "abs all any bool divmod enumerate float int len list max min pow range reversed round sum tuple zip"
_PURE = {id(x) for x in (*map(vars(builtins).get, _PURE_BUILTINS.split()), *vars(math).values(), functools.reduce)}
_LIBRARIES = "numpy", "torch", "_operator"
_VARIABLE_READS = frozenset((*dis.haslocal, *dis.hasfree, dis.opmap["LOAD_GLOBAL"]))
_EFFECTS = "STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_NAME", "LOAD_BUILD_CLASS"
_INSPECTIONS = "IS_OP", "MATCH_", "FORMAT_", "PUSH_EXC_INFO"
TENSOR_FORM = "shape", "dtype", "device", "requires_grad"


class _Unwatchable(Exception):
    """The function reaches something that can change unseen."""


class Watch(NamedTuple):
    """Each of these takes a function and a device, and returns MISS if the watch does not serve them."""

    arguments: Callable[[Any, Any], Any]
    snapshot: Callable[[Any, Any], Any]  # see `Watches.snapshot`


class WatchWriter:
    """Writes a guard on each variable, attribute and item that a function can reach.

    The trace's first stage is the watch. Its second is a snapshot, which guards only identities, lengths and
    `requires_grad`.
    """

    def __init__(self) -> None:
        self._source, self._reads = Trace(staged=True), 0
        self._tensors: dict[int, Traced] = {}  # by id
        self._functions: dict[tuple[int, int], tuple[Traced, Traced | None]] = {}  # by their ids and their owners'
        self.numbers: dict[Variable, Traced] = {}  # the outermost function's own, which `finish` guards
        self._needs_numbers = False  # whether it may act on their values in a way that no trace of `AnyNumber` shows

    def add(self, function: Any) -> bool:
        """Guards all that the function reaches, and returns whether it could."""
        self._outermost = self._source.read("function", function, stage=Stage.FIRST)
        try:
            self._visit(self._outermost)
        except Exception:  # _Unwatchable, or a variable that only some branch would read is not bound
            return False
        return True

    def finish(self, name: str, arguments: Arguments, device: Any) -> Watch | None:
        """Returns the watch that gives these arguments, or None unless their arrays are just the tensors reached."""
        source, arrays = self._source, [array.name for array in arguments[name].arrays]
        if self._tensors.keys() != {id(arguments[array]) for array in arrays}:
            return None
        self._require("device", "==", device)
        free = [value for value in arguments.values() if type(value) is AnyNumber]
        for number in self.numbers.values():
            if self._needs_numbers or not any(number.inputs <= value.number.inputs for value in free):
                self._visit(number)
        for value in free:
            source.require(f"{value.low} <= {value.number.name} <= {value.high}", Stage.FIRST)
        for tensor in self._tensors.values():  # these are the slowest guards, so they come last
            code, x = tensor.name, tensor.example
            same = [f"{code}.{name} == {source.text(getattr(x, name))}" for name in TENSOR_FORM]
            quick = tensor_guard(sys.modules["torch"], [x], [x.shape], [[None] * x.ndim])
            slow = f"type({code}) is {source.text(type(x))} and {' and '.join(same)}"
            source.require(f"{source.text(quick)}({code}) or {slow}" if quick else slow, Stage.FIRST)
            source.require(f"{code}.requires_grad is {x.requires_grad}", Stage.SECOND)
        if len(arrays) > 1:  # two names for one tensor would make another graph
            self._require(f"len({{{', '.join(f'id({x.name})' for x in self._tensors.values())}}})", "==", len(arrays))
        scalars = {key: x.number if type(x) is AnyNumber else x for key, x in arguments.items()}
        values = {key: source.text(value) for key, value in scalars.items() if key not in arrays}
        for array in arrays:
            values[array] = self._tensors[id(arguments[array])].name
            if name == "mask_mod" and arguments[array].requires_grad:
                values[array] += ".detach()"
                source.require("False", Stage.SECOND)  # a kept view would not follow an assignment to `data`
        items = ", ".join(f"{key!r}: {values[key]}" for key in arguments)
        parameters, result = "function=None, device=None", source.read(f"{{{items}}}", None, stage=Stage.FIRST)
        return Watch(source.function(parameters, result, first_only=True), source.function(parameters, result))

    def _read(self, code: str, value: Any) -> Traced:
        self._reads += 1
        if self._reads > _MOST_READS:
            raise _Unwatchable
        variable: Traced = self._source.read(code, value, code, stage=Stage.FIRST)
        self._source.require(f"{code} is {variable.name}", Stage.SECOND)
        return variable

    def _attribute(self, owner: Traced, name: str) -> Traced:
        return self._read(f"{owner.name}.{name}", getattr(owner.example, name))

    def _require(self, code: str, comparison: str, value: Any, stage: Stage = Stage.FIRST) -> None:
        self._source.require(f"{code} {comparison} {self._source.text(value)}", stage)

    def _visit(self, variable: Traced, attributes: tuple[str, ...] = ()) -> None:
        """Guards `variable.a.b`, given the names a and b."""
        code, value, torch = variable.name, variable.example, sys.modules.get("torch")
        kind = type(value)
        if value is None:
            self._require(code, "is", None)
        elif torch and kind in (torch.Tensor, torch.nn.Parameter):
            self._visit_tensor(variable)
        elif isinstance(value, _CONSTANTS) or (torch and kind in (torch.dtype, torch.device, torch.Size)):
            self._require(f"type({code})", "is", kind)
            self._require(code, "==", value)
            self._needs_numbers |= _is_format(value)
            if isinstance(value, float | np.floating) and not value:  # a function can tell 0.0 from -0.0
                self._require(f"repr({code})", "==", repr(value))
        elif kind in (tuple, list, dict):
            self._visit_items(variable)
        elif attributes:
            self._visit(self._attribute(variable, attributes[0]), attributes[1:])
        elif kind is not types.MethodType and _is_pure(value):
            self._require(code, "is", value)
        else:
            self._visit_callable(variable)

    def _visit_tensor(self, tensor: Traced) -> None:
        if (first := self._tensors.setdefault(id(tensor.example), tensor)) is not tensor:
            self._require(tensor.name, "is", first)
        else:
            self._visit_own_attributes(tensor)

    def _visit_own_attributes(self, owner: Traced) -> None:
        """Users may set attributes on tensors and on functions."""
        if owner.example.__dict__:
            self._visit_items(self._attribute(owner, "__dict__"))
        else:
            self._source.require(f"not {owner.name}.__dict__")

    def _visit_items(self, container: Traced) -> None:
        code, items = container.name, container.example
        self._require(f"type({code})", "is", type(items))
        self._require(f"len({code})", "==", len(items), Stage.BOTH)
        if type(items) is dict:
            items = *items, *items.values()
            code = self._source.read(f"(*{code}, *{code}.values())", items).name
        for index, item in enumerate(items):
            self._visit(self._read(f"{code}[{index}]", item))

    def _visit_callable(self, variable: Traced) -> None:
        kind = type(variable.example)
        self._require(f"type({variable.name})", "is", kind)
        if kind is types.FunctionType:
            self._visit_function(variable, None)
        elif kind is types.MethodType:
            self._visit_function(self._attribute(variable, "__func__"), self._attribute(variable, "__self__"))
        elif kind is functools.partial:
            for name in "func", "args", "keywords":
                self._visit(self._attribute(variable, name))
        else:
            raise _Unwatchable

    def _visit_function(self, variable: Traced, owner: Traced | None) -> None:
        function = variable.example
        key = id(function), 0 if owner is None else id(owner.example)
        first, first_owner = self._functions.setdefault(key, (variable, owner))
        if first is not variable:
            self._require(variable.name, "is", first)
            self._require(self._source.text(owner), "is", first_owner)
            if first is self._outermost:
                self._needs_numbers = True  # the inner call has the real ones
                self._visit_own_attributes(variable)
            return
        code, cells = function.__code__, function.__closure__ or ()
        if type(function) is not types.FunctionType or (owner is not None and not code.co_argcount):
            raise _Unwatchable
        self._require(f"{variable.name}.__code__", "is", code, Stage.BOTH)
        self._needs_numbers |= _inspects_values(code)
        # The outermost function needs no defaults if it ran without any, and sees its attributes only through itself.
        for name in "__defaults__", "__kwdefaults__":
            if variable is not self._outermost or getattr(function, name):
                self._visit(self._attribute(variable, name))
        if variable is not self._outermost:
            self._visit_own_attributes(variable)
        for is_global, name, attributes in set(_reads(code)):
            if is_global:
                scope = "__globals__" if name in function.__globals__ else "__builtins__"
                if scope == "__builtins__":
                    self._source.require(f"{name!r} not in {variable.name}.__globals__")
                found = self._read(f"{variable.name}.{scope}[{name!r}]", getattr(function, scope)[name])
            elif name in code.co_freevars:
                at = code.co_freevars.index(name)
                cell = self._source.read(f"{variable.name}.__closure__[{at}]", cells[at], stage=Stage.FIRST)
                found = self._attribute(cell, "cell_contents")
            elif owner is not None and name == code.co_varnames[0]:
                found = owner
            else:
                continue
            if variable is self._outermost and type(found.example) in (int, float) and not attributes:
                self._require(f"type({found.name})", "is", type(found.example))
                self.numbers[is_global, name] = found
            else:
                self._visit(found, attributes)


def _is_pure(value: Any) -> bool:
    if id(value) in _PURE or (isinstance(value, type) and issubclass(value, np.generic)):
        return True
    is_of_library = isinstance(value, np.ufunc) or str(value.__module__).partition(".")[0] in _LIBRARIES
    return is_of_library and callable(value) and operation_name(value).rstrip("_") in OPERATIONS


def _reads(code: types.CodeType) -> Iterator[tuple[bool, str, tuple[str, ...]]]:
    """Yields for each use of a variable whether it is a global, its name, and the attributes taken from it at once."""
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
            yield from (read for read in _reads(inner) if read[0])  # passing it a variable is a use of that


def _inspects_values(code: types.CodeType) -> bool:
    """Returns whether the code has `is`, `match`, `except` or formatting, which take an `AnyNumber` in silence."""
    return any(
        step.opname.startswith(_INSPECTIONS) or (step.opcode in dis.hasconst and _is_format(step.argval))
        for step in dis.get_instructions(code)
    ) or any(_inspects_values(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))


def _is_format(value: Any) -> bool:
    return isinstance(value, str) and ("%" in value or "{" in value)
