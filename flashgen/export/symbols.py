"""Numbers that only the C launcher will know. Arithmetic on them builds C expressions.

Each has a range. That settles many comparisons at once, and shows where C could overflow or round the other way.
"""

import operator
from collections.abc import Callable
from enum import IntEnum
from typing import Any, Literal, Protocol

from flashgen.arithmetic import SymbolicValue

Type = Literal["bool", "int", "int64_t", "double"]

HUGE = 2**60  # products saturate here, which is past every checked limit and leaves room to add a few


class Level(IntEnum):
    """How loosely an expression binds."""

    ATOM, PRODUCT, SUM, COMPARISON, LOGIC, CHOICE = range(6)


class SymbolTable(Protocol):
    """What a symbol needs from the `CProgram` that it belongs to."""

    def make(self, form: str, operands: tuple[Any, ...], level: Level, kind: Type, span: tuple[Any, Any]) -> Any: ...
    def name(self, symbol: "Symbol", name: str) -> None: ...
    def mark(self, symbol: "Symbol") -> str: ...


class Symbol:
    """`form` has a pair of braces for each operand. A symbol prints as a mark, which its program later resolves."""

    def __init__(
        self,
        program: SymbolTable,
        form: str,
        operands: tuple[Any, ...],
        level: Level,
        kind: Type,
        span: tuple[Any, Any],
    ) -> None:
        self.program, self.form, self.operands = program, form, operands
        self.level, self.type, self.span = level, kind, span
        self.name: str | None = None

    def named(self, name: str) -> "Symbol":
        self.program.name(self, name)
        return self

    def __str__(self) -> str:
        return self.program.mark(self)

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> bool:
        if self.span[0] <= 0 <= self.span[1]:
            raise SymbolicValue(self.program)
        return True

    def __int__(self) -> int:
        raise SymbolicValue(self.program)

    def _arithmetic(self, sign: str, level: Level, apply: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        ends = [apply(x, y) for x in span_of(a) for y in span_of(b)]
        low, high, kind = min(ends), max(ends), common_type(a, b)
        if kind != "double" and sign == "*" and high > HUGE:
            assert min(*span_of(a), *span_of(b)) >= 0
            return self.program.make("times({}, {})", (a, b), Level.ATOM, "int64_t", (min(low, HUGE), HUGE))
        if kind == "int" and max(-low, high) >= 2**31:
            a, kind = self.program.make("(int64_t)({})", (a,), Level.ATOM, "int64_t", span_of(a)), "int64_t"
        assert kind == "double" or max(-low, high) < 2**63
        return self.program.make(f"{{}} {sign} {{}}", (a, b), level, kind, (low, high))

    def __add__(self, other: Any) -> Any:
        return self if _is(other, 0) else self._arithmetic("+", Level.SUM, operator.add, self, other)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, int) and self.form in ("{} * {}", "times({}, {})") and not self.name:
            first, second = self.operands
            if isinstance(second, int):
                return first * (second * other)
        return self if _is(other, 1) else self._arithmetic("*", Level.PRODUCT, operator.mul, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Any:
        return self._arithmetic("-", Level.SUM, operator.sub, self, other)

    def _divide(self, a: Any, b: Any) -> Any:
        assert span_of(a)[0] >= 0 and span_of(b)[0] > 0, "C rounds toward zero, and traps on a zero"
        return a if _is(b, 1) else self._arithmetic("/", Level.PRODUCT, operator.floordiv, a, b)

    def __floordiv__(self, other: Any) -> Any:
        return self._divide(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._divide(other, self)

    def __rtruediv__(self, other: Any) -> Any:
        assert self.span[0] > 0
        return self._arithmetic("/", Level.PRODUCT, operator.truediv, float(other), self)

    def __abs__(self) -> Any:
        return self.program.make("magnitude({})", (self,), Level.ATOM, "double", (0, max(map(abs, self.span))))

    def _compare(self, sign: str, other: Any, always: bool, never: bool) -> Any:
        return self.program.make(f"{{}} {sign} {{}}", (self, other), Level.COMPARISON, "bool", (always, not never))

    def __lt__(self, other: Any) -> Any:
        return self._compare("<", other, self.span[1] < span_of(other)[0], self.span[0] >= span_of(other)[1])

    def __gt__(self, other: Any) -> Any:
        return self._compare(">", other, self.span[0] > span_of(other)[1], self.span[1] <= span_of(other)[0])

    def __le__(self, other: Any) -> Any:
        return self._compare("<=", other, self.span[1] <= span_of(other)[0], self.span[0] > span_of(other)[1])

    def __ge__(self, other: Any) -> Any:
        return self._compare(">=", other, self.span[0] >= span_of(other)[1], self.span[1] < span_of(other)[0])

    def _misses(self, other: Any) -> bool:
        return bool(self.span[1] < span_of(other)[0] or self.span[0] > span_of(other)[1])

    def __eq__(self, other: Any) -> Any:
        if self.type == "bool" and _is(other, 0):
            return self.program.make("!({})", (self,), Level.ATOM, "bool", self.span)
        return self._compare("==", other, False, self._misses(other))

    def __ne__(self, other: Any) -> Any:
        return self._compare("!=", other, self._misses(other), False)

    def __and__(self, other: Any) -> Any:
        if not isinstance(other, Symbol):
            return other and self
        return self.program.make("{} && {}", (self, other), Level.LOGIC, "bool", self.span)

    def __or__(self, other: Any) -> Any:
        if not isinstance(other, Symbol):
            return other or self
        return self.program.make("{} || {}", (self, other), Level.LOGIC, "bool", self.span)

    __rand__, __ror__ = __and__, __or__


class Either:
    """One of two true Python values, which a boolean field of the C arguments chooses between."""

    def __init__(self, switch: Symbol, on: object, off: object) -> None:
        self._switch, self._on, self._off = switch, on, off

    def __eq__(self, other: object) -> Any:
        return self._switch if other == self._on else other == self._off and self._switch == 0


def span_of(value: Any) -> tuple[Any, Any]:
    return value.span if isinstance(value, Symbol) else (value, value)


def common_type(*values: Any) -> Type:
    """Returns the type to which C promotes the values."""

    def type_of(value: Any) -> Type:
        if isinstance(value, Symbol):
            return value.type
        return "double" if isinstance(value, float) else "int" if abs(value) < 2**31 else "int64_t"

    types = set(map(type_of, values))
    return "double" if "double" in types else "int64_t" if "int64_t" in types else "int"


def _is(value: Any, number: int) -> bool:
    return isinstance(value, int) and value == number
