"""Traces a function for every value that some of its numbers may take, and not only for their present ones."""

import types
from collections.abc import Collection
from typing import Any

from flashgen.errors import ArgumentError
from flashgen.spec.expr import Expr, nodes
from flashgen.spec.functions import MAX_INDEX, UserFunction
from flashgen.spec.tracer.operands import Symbolic
from flashgen.spec.tracer.run import trace
from flashgen.spec.tracer.terms import FP32_OVERFLOW, TAPE, Term

Variable = tuple[bool, str]  # whether it is a global or in the closure, and its name


class AnyNumber(Symbolic):
    """Stands for a variable's number, which may be any of the same type and sign. A branch on it fails the trace."""

    __slots__ = "_type", "high", "low", "variable"
    shape = ()

    def __init__(self, variable: Variable, example: int | float) -> None:
        self.variable, self._type = variable, type(example).__name__
        least, most = (1, MAX_INDEX) if type(example) is int else (2.0**-126, FP32_OVERFLOW / 2)
        self.low, self.high = (-most, -least) if example < 0 else (least, most)

    def term(self) -> Term:
        numbers: list[Any] = TAPE.get().numbers
        numbers.append(self)
        bounds = (int(self.low), int(self.high)) if self._type == "int" else (0, 1)
        return Term(Expr("number", (), str(len(numbers) - 1), self._type), *bounds)


def trace_for_any(
    function: types.FunctionType, kind: str, device: Any, variables: Collection[AnyNumber]
) -> tuple[UserFunction, dict[str, Any]] | None:
    """Traces a copy of the function that has these in place of its numbers. They are then among its values.

    Returns None if it needs their values, as it also does to refuse an index that is outside its array.
    """
    code, given = function.__code__, {one.variable: one for one in variables}
    scope = function.__globals__ | {name: one for (is_global, name), one in given.items() if is_global}
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(types.CellType(given[False, name]) if (False, name) in given else cell for name, cell in cells)
    copy = types.FunctionType(code, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    try:
        graph, values = trace(copy, kind, device)
    except ArgumentError:
        return None
    indices = (index for node in nodes(graph.expr) if node.op == "gather" for index in node.args)
    return None if any(type(values.get(index.name)) is AnyNumber for index in indices) else (graph, values)
