"""Traces a function for every value that some of its numbers may take, and not only for their present ones."""

import types
from collections.abc import Callable, Mapping
from typing import Any

from flashgen.errors import ArgumentError
from flashgen.spec.expr import Expr, nodes
from flashgen.spec.functions import MAX_INDEX, UserFunction
from flashgen.spec.tracer.operands import Symbolic
from flashgen.spec.tracer.run import trace
from flashgen.spec.tracer.terms import FP32_OVERFLOW, TAPE, Term
from flashgen.tracing import Traced

Variable = tuple[bool, str]  # whether it is a global or in the closure, and its name


class AnyNumber(Symbolic):
    """Stands for a number that may be any of the same type and sign. A branch on it fails the trace.

    `number` says how to get it: from a variable, or by Python's arithmetic on such numbers and on constants.
    """

    __slots__ = "_type", "high", "low", "number"
    shape = ()

    def __init__(self, number: Traced) -> None:
        self.number, self._type = number, type(number.example).__name__
        least, most = (1, MAX_INDEX) if self._type == "int" else (2.0**-126, FP32_OVERFLOW / 2)
        self.low, self.high = (-most, -least) if number.example < 0 else (least, most)

    def __neg__(self) -> "AnyNumber":
        return AnyNumber(-self.number)

    def term(self) -> Term:
        numbers: list[Any] = TAPE.get().numbers
        numbers.append(self)
        bounds = (int(self.low), int(self.high)) if self._type == "int" else (0, 1)
        return Term(Expr("number", (), str(len(numbers) - 1), self._type), *bounds)


def _operator(name: str) -> Callable[[AnyNumber, Any], Any]:
    """Returns an operator that leaves arithmetic between numbers to Python, as the function itself does."""

    def method(self: AnyNumber, other: Any) -> Any:
        if type(other) not in (int, float, AnyNumber):
            return getattr(Symbolic, name)(self, other)
        return AnyNumber(getattr(self.number, name)(other.number if type(other) is AnyNumber else other))

    return method


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod":
    setattr(AnyNumber, f"__{_name}__", _operator(f"__{_name}__"))
    setattr(AnyNumber, f"__r{_name}__", _operator(f"__r{_name}__"))


def trace_for_any(
    function: types.FunctionType, kind: str, device: Any, variables: Mapping[Variable, Traced]
) -> tuple[UserFunction, dict[str, Any]] | None:
    """Traces a copy of the function that has an `AnyNumber` in each of these variables. Its values then have some.

    Returns None if it needs their values, as it also does to refuse an index that is outside its array.
    """
    code, given = function.__code__, {variable: AnyNumber(number) for variable, number in variables.items()}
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
