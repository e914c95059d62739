"""Arithmetic, rounding and extremes. On two bools, + is `or` and * is `and`, as they are on arrays."""

import math
import operator
from collections.abc import Callable

from flashgen.spec.expr import ZERO
from flashgen.spec.tracer import terms
from flashgen.spec.tracer.operations import logic
from flashgen.spec.tracer.operations.logic import are_bools, bitwise_and, bitwise_or, compare, has_float, isnan, where
from flashgen.spec.tracer.operations.registry import Operation, elementwise
from flashgen.spec.tracer.terms import Operand, Term, Untraceable, as_float, as_integer, as_term, literal, node

_LARGEST_FIXED_DIVISOR = 512  # a larger one is likely to be a length, which must not need a kernel of its own


def _monotonic(op: str, function: Callable[[int, int], int], a: Operand, b: Operand) -> Term:
    """Returns an operation whose bounds lie at those of its arguments."""
    if has_float(a, b):
        return node(op, "float", as_float(a), as_float(b))
    a, b = as_integer(a), as_integer(b)
    ends = function(a.low, b.low), function(a.low, b.high), function(a.high, b.low), function(a.high, b.high)
    return terms.integer_node(op, min(ends), max(ends), a, b)


@elementwise("add")
def add(input: Operand, other: Operand) -> Term:
    return bitwise_or(input, other) if are_bools(input, other) else _monotonic("add", operator.add, input, other)


@elementwise("sub subtract")
def sub(input: Operand, other: Operand) -> Term:
    return _monotonic("sub", operator.sub, input, other)


@elementwise("mul multiply")
def mul(input: Operand, other: Operand) -> Term:
    return bitwise_and(input, other) if are_bools(input, other) else _monotonic("mul", operator.mul, input, other)


def minimum(input: Operand, other: Operand) -> Term:
    return bitwise_and(input, other) if are_bools(input, other) else _monotonic("min", min, input, other)


def maximum(input: Operand, other: Operand) -> Term:
    return bitwise_or(input, other) if are_bools(input, other) else _monotonic("max", max, input, other)


def _register_extreme(name: str, pair: Operation) -> None:
    """Registers min, minimum and fmin, or the same for max. Unlike clamp, the first two share a tie's gradient."""

    def of_two(input: Operand, other: Operand) -> Term:
        if isinstance(input, Term) and isinstance(other, Term) and has_float(input, other):
            return node(f"{name}imum", "float", as_float(input), as_float(other))
        return pair(input, other)

    def not_over_an_axis(input: Term, other: Operand | None = None) -> Term:
        if other is None or isinstance(other, int):
            raise Untraceable("min or max over an axis is not supported: for two values use minimum, maximum or clamp")
        return of_two(input, other)

    def without_nan(input: Operand, other: Operand) -> Term:
        return where(isnan(other), input, where(isnan(input), other, pair(input, other)))

    elementwise(f"{name}imum")(of_two)
    elementwise(name)(not_over_an_axis)
    elementwise(f"f{name}")(without_nan)


_register_extreme("min", minimum)
_register_extreme("max", maximum)


@elementwise("clamp clip clamp_min")
def clamp(input: Operand, min: Operand | None = None, max: Operand | None = None) -> Term:
    input = input if min is None else maximum(input, min)
    return as_term(input) if max is None else minimum(input, max)


@elementwise("neg negative")
def neg(input: Operand) -> Term:
    if has_float(input):
        return node("neg", "float", as_term(input))
    x = as_integer(input)
    return terms.integer_node("neg", -x.high, -x.low, x)


@elementwise("abs absolute fabs")
def absolute(input: Operand) -> Term:
    if has_float(input):
        return node("abs", "float", as_term(input))
    x = as_integer(input)
    return terms.integer_node("abs", max(x.low, -x.high, 0), max(-x.low, x.high), x)


@elementwise("truediv true_divide div divide")
def divide(input: Operand, other: Operand, rounding_mode: str | None = None) -> Term:
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode == "trunc" and not has_float(input, other):
        return floor_divide(sub(input, fmod(input, other)), other)
    if rounding_mode not in (None, "trunc"):
        raise Untraceable("rounding_mode must be None, 'floor' or 'trunc'")
    _require_nonzero(other)
    quotient = node("div", "float", as_float(input), as_float(other))
    return trunc(quotient) if rounding_mode else quotient


def _require_nonzero(divisor: Operand) -> None:
    if not isinstance(divisor, Term) and divisor == 0:
        raise Untraceable("it divides by 0: give the divisor another value")


def _is_power_of_two(x: Operand) -> bool:
    return isinstance(x, int) and 0 < x <= _LARGEST_FIXED_DIVISOR and x & (x - 1) == 0


def _divisor(x: Operand) -> Term:
    return logic.compiled_in(x) if isinstance(x, int) and abs(x) <= _LARGEST_FIXED_DIVISOR else as_integer(x)


def _float_divmod(input: Operand, other: Operand) -> tuple[Term, Term]:
    """A quotient can round up to a whole number, as 1 / 0.1 does. The exact remainder's sign shows that."""
    a, b = as_float(input), as_float(other)
    quotient = floor(divide(a, b))
    rest = node("fma_rn", "float", neg(quotient), b, a)
    is_over = compare("lt", mul(rest, b), Term(ZERO))
    return where(is_over, sub(quotient, literal(1.0)), quotient), where(is_over, add(rest, b), rest)


@elementwise("floordiv floor_divide")
def floor_divide(input: Operand, other: Operand) -> Term:
    _require_nonzero(other)
    if has_float(input, other):
        return _float_divmod(input, other)[0]
    if isinstance(other, int) and _is_power_of_two(other):
        return logic.right_shift(input, other.bit_length() - 1)
    a, b = as_integer(input), _divisor(other)
    if b.low > 0:
        return _monotonic("floordiv", operator.floordiv, a, b)
    return terms.integer_node("floordiv", -max(-a.low, a.high), max(-a.low, a.high), a, b)


@elementwise("mod remainder")
def remainder(input: Operand, other: Operand) -> Term:
    _require_nonzero(other)
    if has_float(input, other):
        return _float_divmod(input, other)[1]
    if isinstance(other, int) and _is_power_of_two(other):
        return bitwise_and(as_integer(input), other - 1)
    a, b = as_integer(input), _divisor(other)
    return terms.integer_node("mod", min(b.low + 1, 0), max(b.high - 1, 0), a, b)


@elementwise("fmod")
def fmod(input: Operand, other: Operand) -> Term:
    size = remainder(absolute(input), absolute(other) if isinstance(other, Term) else abs(other))
    return where(compare("lt", input, literal(0)), neg(size), size)


def _rounding(names: str, function: Operation) -> Operation:
    return elementwise(names)(lambda input: function(input) if has_float(input) else as_term(input))


floor = _rounding("floor", lambda x: node("floor", "float", as_term(x)))
ceil = _rounding("ceil", lambda x: neg(floor(neg(x))))
trunc = _rounding("trunc fix", lambda x: where(compare("lt", x, Term(ZERO)), ceil(x), floor(x)))
_rounding("round rint around", lambda x: node("round", "float", as_term(x)))
elementwise("clamp_max")(lambda input, max: minimum(input, max))
elementwise("isinf")(lambda input: compare("eq", absolute(input), math.inf))
elementwise("isfinite")(lambda input: compare("lt", absolute(input), math.inf))


@elementwise("sign sgn")
def sign(input: Operand) -> Term:
    zero, one = (literal(0.0), literal(1.0)) if has_float(input) else (literal(0), literal(1))
    return where(compare("gt", input, zero), one, where(compare("lt", input, zero), neg(one), zero))


@elementwise("invert bitwise_not")
def invert(input: Operand) -> Term:
    if has_float(input):
        raise Untraceable("~ is applied to a float: put parentheses around the comparison after it")
    return logic.logical_not(input) if are_bools(input) else sub(literal(-1), input)
