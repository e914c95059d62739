"""The operations with which launches are planned.

On numbers they are ordinary Python. `flashgen export` runs the same code on symbols, and writes down what it does as C.
A symbol has no truth value, so such code never branches on a size: it uses these, and `&` and `|` for conditions.
A call's fast path comes from running it on traced numbers, where these leave arithmetic and a branch leaves a guard.
"""

from typing import Any, TypeVar

from flashgen.errors import ArgumentError
from flashgen.tracing import Traced, computed, example

Number = TypeVar("Number", int, float)


class SymbolicValue(TypeError):
    """A symbol was asked for its value. Its `program` implements each of the operations below for it."""

    def __init__(self, program: Any) -> None:
        super().__init__("this is known only when an exported kernel is called: use flashgen.arithmetic")
        self.program = program


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def _either(condition: Any, chosen: Number, otherwise: Number) -> Number:
    if type(condition) is Traced:
        value = example(chosen if condition.example else otherwise)
        return condition.trace.derive("{} if {} else {}", (chosen, condition, otherwise), value)  # type: ignore[no-any-return]
    return chosen if condition else otherwise


def minimum(a: int, b: int) -> int:
    try:
        return _either(b < a, b, a)
    except SymbolicValue as symbol:
        return symbol.program.minimum(a, b)  # type: ignore[no-any-return]


def maximum(a: int, b: int) -> int:
    try:
        return _either(b > a, b, a)
    except SymbolicValue as symbol:
        return symbol.program.maximum(a, b)  # type: ignore[no-any-return]


def truncated(value: float) -> int:
    try:
        return computed(int, value)  # type: ignore[no-any-return]
    except SymbolicValue as symbol:
        return symbol.program.truncated(value)  # type: ignore[no-any-return]


def select(condition: bool, chosen: Number, otherwise: Number) -> Number:
    try:
        return _either(condition, chosen, otherwise)
    except SymbolicValue as symbol:
        return symbol.program.select(condition, chosen, otherwise)  # type: ignore[no-any-return]


def maybe_nonzero(count: int) -> bool:
    """Returns whether a count may be other than 0. In C, an empty launch is skipped, and empty scratch is null."""
    try:
        return bool(count)
    except SymbolicValue:
        return True


def refuse(condition: bool, message: str, *values: object) -> None:
    """Refuses a call that is too large, if the condition holds. The values go into the message's braces."""
    try:
        if condition:
            raise ArgumentError(message.format(*values))
    except SymbolicValue as symbol:
        symbol.program.refuse(condition, message, *values)


def named(name: str, value: Number) -> Number:
    """Returns the same value. C keeps it in a variable of this name."""
    return value.named(name) if hasattr(value, "named") else value
