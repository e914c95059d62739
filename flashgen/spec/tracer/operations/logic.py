"""Bit operations, shifts, comparisons and `where`."""

import functools
import math
import operator
from collections.abc import Callable

from flashgen.spec.tracer import terms
from flashgen.spec.tracer.operations.registry import elementwise, named, promoting
from flashgen.spec.tracer.terms import Operand, Term, Untraceable, alike, as_bool, integer_node, literal, node, type_of


def are_bools(*operands: Operand) -> bool:
    return all(type_of(x) == "bool" for x in operands)


def has_float(*operands: Operand) -> bool:
    return "float" in map(type_of, operands)


def compiled_in(x: Operand) -> Term:
    return terms.as_integer(x) if isinstance(x, Term) else literal(math.trunc(x))


def _bits(op: str, a: Operand, b: Operand) -> Term:
    if has_float(a, b):
        raise Untraceable("&, | or ^ is applied to a float: put parentheses around each comparison beside it")
    if are_bools(a, b):
        neutral = literal(op == "and").expr  # and_masks and or_masks start from one
        a, b = terms.as_term(a), terms.as_term(b)
        return b if a.expr == neutral else a if b.expr == neutral else node(op, "bool", a, b)
    a, b = compiled_in(a), compiled_in(b)
    if op == "and" and (ceilings := [x.high for x in (a, b) if x.low >= 0]):
        return integer_node(op, 0, min(ceilings), a, b)
    limit = 1 << max(-a.low - 1, a.high, -b.low - 1, b.high).bit_length()
    return integer_node(op, 0 if min(a.low, b.low) >= 0 else -limit, limit - 1, a, b)


bitwise_and = elementwise("and bitwise_and")(lambda input, other: _bits("and", input, other))
bitwise_or = elementwise("or bitwise_or")(lambda input, other: _bits("or", input, other))
elementwise("xor bitwise_xor")(lambda input, other: _bits("xor", input, other))
elementwise("logical_and")(lambda input, other: _bits("and", as_bool(input), as_bool(other)))
elementwise("logical_or")(lambda input, other: _bits("or", as_bool(input), as_bool(other)))
elementwise("logical_xor")(lambda input, other: _bits("xor", as_bool(input), as_bool(other)))
logical_not = elementwise("logical_not")(lambda input: node("not", "bool", as_bool(input)))


def _shift(op: str, function: Callable[[int, int], int], x: Operand, count: Operand) -> Term:
    if has_float(x, count):
        raise Untraceable("a float is shifted: convert it with .long() or .astype(int)")
    if not isinstance(count, Term) and count < 0:
        raise Untraceable(f"a shift's count is {count}: it must not be negative")
    x, count = terms.as_integer(x), compiled_in(count)
    ends = [function(a, min(max(b, 0), 64)) for a in (x.low, x.high) for b in (count.low, count.high)]
    if count.low < 0 or count.high > 31:  # every bit may be shifted out
        ends += 0, -(x.low < 0)
    return integer_node(op, min(ends), max(ends), x, count)


left_shift = elementwise("lshift left_shift bitwise_left_shift")(lambda x, n: _shift("shl", operator.lshift, x, n))
right_shift = elementwise("rshift right_shift bitwise_right_shift")(lambda x, n: _shift("shr", operator.rshift, x, n))


def compare(op: str, input: Operand, other: Operand) -> Term:
    if op in ("eq", "ne") and are_bools(input, other):
        differ = _bits("xor", input, other)
        return logical_not(differ) if op == "eq" else differ
    return node(op, "bool", *alike(input, other))


for _names in "lt less", "le less_equal", "gt greater", "ge greater_equal", "eq equal", "ne not_equal":
    elementwise(_names)(functools.partial(compare, _names[:2]))
isnan = elementwise("isnan")(lambda input: compare("ne", input, input))


def where(condition: Operand, input: Operand, other: Operand) -> Term:
    condition = as_bool(condition)
    if are_bools(input, other):
        return bitwise_or(bitwise_and(condition, input), bitwise_and(logical_not(condition), other))
    a, b = alike(input, other)
    if a.type == "float":
        return node("where", "float", condition, a, b)
    return integer_node("where", min(a.low, b.low), max(a.high, b.high), a, b, condition=(condition,))


@named("where")
def promoted_where(condition: Operand, input: Operand, other: Operand) -> Term:
    return promoting(where)(terms.as_bool(condition), input, other)
