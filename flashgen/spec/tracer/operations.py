"""What a traced function may call, by its name in PyTorch, in NumPy or in Python's `operator`.

Each takes terms and plain numbers, and names its parameters as PyTorch does. A number becomes a run-time argument,
except where compiling it in saves many instructions: a small divisor or exponent, a shift, or a bit mask.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from flashgen.spec.expr import LANE, ZERO, nodes
from flashgen.spec.expr.graph import REDUCTIONS, rewrite
from flashgen.spec.tracer.terms import (
    LONG,
    Operand,
    Term,
    Untraceable,
    alike,
    as_bool,
    as_float,
    as_index,
    as_integer,
    as_term,
    dtype_name,
    integer_node,
    lane,
    literal,
    narrowed,
    node,
    second_axis,
    type_of,
    widened,
)

OPERATIONS: dict[str, Callable[..., Any]] = {}
_MOST_MULTIPLIED = 16  # a power up to this one is computed by multiplying
_LARGEST_FIXED_DIVISOR = 512  # a larger one is likely to be a length, which must not need a kernel of its own
_Function = Callable[..., Term]


def _named(names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _are_bools(*operands: Operand) -> bool:
    return all(type_of(x) == "bool" for x in operands)


def _has_float(*operands: Operand) -> bool:
    return "float" in map(type_of, operands)


def _compiled_in(x: Operand) -> Term:
    return as_integer(x) if isinstance(x, Term) else literal(math.trunc(x))


def _monotonic(op: str, function: Callable[[int, int], int], a: Operand, b: Operand) -> Term:
    """Returns an operation whose bounds lie at those of its arguments."""
    if _has_float(a, b):
        return node(op, "float", as_float(a), as_float(b))
    a, b = as_integer(a), as_integer(b)
    ends = function(a.low, b.low), function(a.low, b.high), function(a.high, b.low), function(a.high, b.high)
    return integer_node(op, min(ends), max(ends), a, b)


# Arithmetic. On two bools, + is `or` and * is `and`, as they are on arrays.


@_named("add")
def add(input: Operand, other: Operand) -> Term:
    return bitwise_or(input, other) if _are_bools(input, other) else _monotonic("add", operator.add, input, other)


@_named("sub subtract")
def sub(input: Operand, other: Operand) -> Term:
    return _monotonic("sub", operator.sub, input, other)


@_named("mul multiply")
def mul(input: Operand, other: Operand) -> Term:
    return bitwise_and(input, other) if _are_bools(input, other) else _monotonic("mul", operator.mul, input, other)


def minimum(input: Operand, other: Operand) -> Term:
    return bitwise_and(input, other) if _are_bools(input, other) else _monotonic("min", min, input, other)


def maximum(input: Operand, other: Operand) -> Term:
    return bitwise_or(input, other) if _are_bools(input, other) else _monotonic("max", max, input, other)


def _sharing_ties(op: str, otherwise: _Function) -> _Function:
    """Returns PyTorch's minimum or maximum, which unlike its clamp gives each side half of a tie's gradient."""

    def extreme(input: Operand, other: Operand) -> Term:
        if isinstance(input, Term) and isinstance(other, Term) and _has_float(input, other):
            return node(op, "float", as_float(input), as_float(other))
        return otherwise(input, other)

    return _named(op)(extreme)


def _dropping_nan(pair: _Function) -> _Function:
    return lambda input, other: where(isnan(other), input, where(isnan(input), other, pair(input, other)))


_minimum, _maximum = _sharing_ties("minimum", minimum), _sharing_ties("maximum", maximum)
_named("fmin")(_dropping_nan(minimum))
_named("fmax")(_dropping_nan(maximum))


@_named("clamp clip")
def clamp(input: Operand, min: Operand | None = None, max: Operand | None = None) -> Term:
    input = input if min is None else maximum(input, min)
    return as_term(input) if max is None else minimum(input, max)


@_named("neg negative")
def neg(input: Operand) -> Term:
    if _has_float(input):
        return node("neg", "float", as_term(input))
    x = as_integer(input)
    return integer_node("neg", -x.high, -x.low, x)


@_named("abs absolute fabs")
def absolute(input: Operand) -> Term:
    if _has_float(input):
        return node("abs", "float", as_term(input))
    x = as_integer(input)
    return integer_node("abs", max(x.low, -x.high, 0), max(-x.low, x.high), x)


@_named("truediv true_divide div divide")
def divide(input: Operand, other: Operand, rounding_mode: str | None = None) -> Term:
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode == "trunc" and not _has_float(input, other):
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
    return _compiled_in(x) if isinstance(x, int) and abs(x) <= _LARGEST_FIXED_DIVISOR else as_integer(x)


def _float_divmod(input: Operand, other: Operand) -> tuple[Term, Term]:
    """A quotient can round up to a whole number, as 1 / 0.1 does. The exact remainder's sign shows that."""
    a, b = as_float(input), as_float(other)
    quotient = floor(divide(a, b))
    rest = node("fma_rn", "float", neg(quotient), b, a)
    is_over = _compare("lt", mul(rest, b), Term(ZERO))
    return where(is_over, sub(quotient, literal(1.0)), quotient), where(is_over, add(rest, b), rest)


@_named("floordiv floor_divide")
def floor_divide(input: Operand, other: Operand) -> Term:
    _require_nonzero(other)
    if _has_float(input, other):
        return _float_divmod(input, other)[0]
    if isinstance(other, int) and _is_power_of_two(other):
        return right_shift(input, other.bit_length() - 1)
    a, b = as_integer(input), _divisor(other)
    if b.low > 0:
        return _monotonic("floordiv", operator.floordiv, a, b)
    return integer_node("floordiv", -max(-a.low, a.high), max(-a.low, a.high), a, b)


@_named("mod remainder")
def remainder(input: Operand, other: Operand) -> Term:
    _require_nonzero(other)
    if _has_float(input, other):
        return _float_divmod(input, other)[1]
    if isinstance(other, int) and _is_power_of_two(other):
        return bitwise_and(as_integer(input), other - 1)
    a, b = as_integer(input), _divisor(other)
    return integer_node("mod", min(b.low + 1, 0), max(b.high - 1, 0), a, b)


@_named("fmod")
def fmod(input: Operand, other: Operand) -> Term:
    size = remainder(absolute(input), absolute(other) if isinstance(other, Term) else abs(other))
    return where(_compare("lt", input, literal(0)), neg(size), size)


@_named("pow power")
def power(input: Operand, exponent: Operand) -> Term:
    if not isinstance(exponent, Term):
        base = as_float(input) if _has_float(input, exponent) or exponent < 0 else as_integer(input)
        if abs(exponent) == 0.5:
            return sqrt(base) if exponent > 0 else rsqrt(base)
        if abs(exponent) <= _MOST_MULTIPLIED and exponent == int(exponent):
            result = _multiplied(base, abs(int(exponent)))
            return reciprocal(result) if exponent < 0 else result
    if not _has_float(input, exponent):
        count = as_integer(exponent)
        if count.low >= 0 or (count.from_array and count.high > 0):  # a negative power of an integer is a float
            if not isinstance(input, Term) and input == 2 and count.low >= 0:
                return left_shift(literal(1), count)
            return node("int_pow", "long", widened(as_integer(input)), widened(count), low=-LONG, high=LONG - 1)
    if not isinstance(input, Term) and input == 2:
        return exp2(exponent)
    return node("pow", "float", as_float(input), as_float(exponent))


def _multiplied(base: Term, count: int) -> Term:
    if count < 2:
        return base if count else full_like(base, True)
    half = _multiplied(base, count // 2)
    return mul(mul(half, half), base) if count % 2 else mul(half, half)


# Functions of floats


def _of_float(op: str, names: str) -> _Function:
    return _named(names)(lambda input: node(op, "float", as_float(input)))


def _rounding(names: str, function: _Function) -> _Function:
    return _named(names)(lambda input: function(input) if _has_float(input) else as_term(input))


tanh, sigmoid = _of_float("tanh", "tanh approx_tanh"), _of_float("sigmoid", "sigmoid expit special_expit")
exp = _of_float("exp", "exp")
log, log1p = _of_float("log", "log"), _of_float("log1p", "log1p")
sqrt, erf = _of_float("sqrt", "sqrt"), _of_float("erf", "erf special_erf")
_of_float("expm1", "expm1")
_of_float("log2", "log2")
floor = _rounding("floor", lambda x: node("floor", "float", as_term(x)))
ceil = _rounding("ceil", lambda x: neg(floor(neg(x))))
trunc = _rounding("trunc fix", lambda x: where(_compare("lt", x, Term(ZERO)), ceil(x), floor(x)))
_rounding("round rint around", lambda x: node("round", "float", as_term(x)))
reciprocal = _named("reciprocal")(lambda input: divide(literal(1.0), input))
rsqrt = _named("rsqrt")(lambda input: reciprocal(sqrt(input)))
relu = _named("relu")(lambda input, inplace=False: maximum(literal(0.0 if _has_float(input) else 0), input))
_named("log10")(lambda input: mul(log(input), literal(1 / math.log(10))))
_named("sin")(lambda input: node("sinpi", "float", mul(input, literal(1 / math.pi))))
_named("cos")(lambda input: node("cospi", "float", mul(input, literal(1 / math.pi))))
_named("square")(lambda input: mul(input, input))
_named("silu")(lambda input, inplace=False: mul(input, sigmoid(input)))
_named("clamp_min")(lambda input, min: maximum(input, min))
_named("clamp_max")(lambda input, max: minimum(input, max))
_named("detach")(lambda input: node("detach", "float", input) if _has_float(input) else input)


@_named("exp2 special_exp2")
def exp2(input: Operand) -> Term:
    if _has_float(input):
        return node("exp2", "float", as_term(input))
    return node("two_to", "float", as_index(as_integer(input)))


@_named("sign sgn")
def sign(input: Operand) -> Term:
    zero, one = (literal(0.0), literal(1.0)) if _has_float(input) else (literal(0), literal(1))
    return where(_compare("gt", input, zero), one, where(_compare("lt", input, zero), neg(one), zero))


@_named("gelu")
def gelu(input: Operand, approximate: str = "none") -> Term:
    x = as_float(input)
    if approximate == "tanh":
        curve = tanh(mul(add(x, mul(literal(0.044715), _multiplied(x, 3))), literal(math.sqrt(2 / math.pi))))
    else:
        curve = erf(mul(x, literal(math.sqrt(0.5))))
    half = mul(x, literal(0.5))
    return add(half, mul(half, curve))


@_named("leaky_relu")
def leaky_relu(input: Operand, negative_slope: Operand = 0.01, inplace: bool = False) -> Term:
    return where(_compare("gt", input, Term(ZERO)), input, mul(input, negative_slope))


@_named("softplus")
def softplus(input: Operand, beta: Operand = 1.0, threshold: Operand = 20.0) -> Term:
    x = mul(as_float(input), beta)
    return where(_compare("gt", x, threshold), input, divide(log1p(exp(x)), beta))


@_named("log_sigmoid logsigmoid")
def log_sigmoid(input: Operand) -> Term:
    x = as_float(input)
    is_negative = _compare("lt", x, Term(ZERO))
    return sub(where(is_negative, x, Term(ZERO)), log1p(exp(where(is_negative, x, neg(x)))))


# Bits and bools


def _bits(op: str, a: Operand, b: Operand) -> Term:
    if _has_float(a, b):
        raise Untraceable("&, | or ^ is applied to a float: put parentheses around each comparison beside it")
    if _are_bools(a, b):
        neutral = literal(op == "and").expr  # and_masks and or_masks start from one
        a, b = as_term(a), as_term(b)
        return b if a.expr == neutral else a if b.expr == neutral else node(op, "bool", a, b)
    a, b = _compiled_in(a), _compiled_in(b)
    if op == "and" and (ceilings := [x.high for x in (a, b) if x.low >= 0]):
        return integer_node(op, 0, min(ceilings), a, b)
    limit = 1 << max(-a.low - 1, a.high, -b.low - 1, b.high).bit_length()
    return integer_node(op, 0 if min(a.low, b.low) >= 0 else -limit, limit - 1, a, b)


bitwise_and = _named("and bitwise_and")(lambda input, other: _bits("and", input, other))
bitwise_or = _named("or bitwise_or")(lambda input, other: _bits("or", input, other))
_named("xor bitwise_xor")(lambda input, other: _bits("xor", input, other))
_named("logical_and")(lambda input, other: _bits("and", as_bool(input), as_bool(other)))
_named("logical_or")(lambda input, other: _bits("or", as_bool(input), as_bool(other)))
_named("logical_xor")(lambda input, other: _bits("xor", as_bool(input), as_bool(other)))
logical_not = _named("logical_not")(lambda input: node("not", "bool", as_bool(input)))


@_named("invert bitwise_not")
def invert(input: Operand) -> Term:
    if _has_float(input):
        raise Untraceable("~ is applied to a float: put parentheses around the comparison after it")
    return logical_not(input) if _are_bools(input) else sub(literal(-1), input)


def _shift(op: str, function: Callable[[int, int], int], x: Operand, count: Operand) -> Term:
    if _has_float(x, count):
        raise Untraceable("a float is shifted: convert it with .long() or .astype(int)")
    if not isinstance(count, Term) and count < 0:
        raise Untraceable(f"a shift's count is {count}: it must not be negative")
    x, count = as_integer(x), _compiled_in(count)
    ends = [function(a, min(max(b, 0), 64)) for a in (x.low, x.high) for b in (count.low, count.high)]
    if count.low < 0 or count.high > 31:  # every bit may be shifted out
        ends += 0, -(x.low < 0)
    return integer_node(op, min(ends), max(ends), x, count)


left_shift = _named("lshift left_shift bitwise_left_shift")(lambda x, n: _shift("shl", operator.lshift, x, n))
right_shift = _named("rshift right_shift bitwise_right_shift")(lambda x, n: _shift("shr", operator.rshift, x, n))


def _compare(op: str, input: Operand, other: Operand) -> Term:
    if op in ("eq", "ne") and _are_bools(input, other):
        differ = _bits("xor", input, other)
        return logical_not(differ) if op == "eq" else differ
    return node(op, "bool", *alike(input, other))


for _op, _names in {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}.items():
    _named(f"{_op} {_names}")(functools.partial(_compare, _op))
isnan = _named("isnan")(lambda input: _compare("ne", input, input))
_named("isinf")(lambda input: _compare("eq", absolute(input), math.inf))
_named("isfinite")(lambda input: _compare("lt", absolute(input), math.inf))


@_named("where")
def where(condition: Operand, input: Operand, other: Operand) -> Term:
    condition = as_bool(condition)
    if _are_bools(input, other):
        return bitwise_or(bitwise_and(condition, input), bitwise_and(logical_not(condition), other))
    a, b = alike(input, other)
    if a.type == "float":
        return node("where", "float", condition, a, b)
    return integer_node("where", min(a.low, b.low), max(a.high, b.high), a, b, condition=(condition,))


_named("masked_fill")(lambda input, mask, value: where(mask, cast(value, type_of(input)), input))


# Rows


def _reduce(op: str, row: Term, dim: int | None) -> Term:
    if dim not in (None, 0, -1):
        raise Untraceable(f"a reduction runs over axis {dim}, and a row has only one: use dim=-1")
    if not row.length:
        return row
    if any(x.op in REDUCTIONS for x in nodes(row.expr)):
        raise Untraceable("one reduction is inside another: compute the inner one into an array first")
    is_sum = row.type == "long"
    low, high = (max(row.low * row.length, -LONG), min(row.high * row.length, LONG - 1)) if is_sum else (0, 1)
    return node(op, row.type, row, low=low, high=high, name=str(row.length))._replace(length=0)


@_named("sum")
def total(input: Term, dim: int | None = None, keepdim: bool = False) -> Term:
    return _reduce("sum", input if input.type == "float" else widened(as_integer(input)), dim)


_any = _named("any")(lambda input, dim=None, keepdim=False: _reduce("any", as_bool(input), dim))
_named("all")(lambda input, dim=None, keepdim=False: logical_not(_any(logical_not(input), dim)))
_named("mean")(lambda input, dim=None, keepdim=False: divide(total(input, dim), literal(float(input.length or 1))))
_named("dot matmul inner vdot vecdot linalg_vecdot")(lambda input, other: total(mul(input, other)))


@_named("isin")
def isin(elements: Operand, test_elements: Operand) -> Term:
    if isinstance(elements, Term) and elements.length:
        raise second_axis()
    return _any(_compare("eq", elements, test_elements))


def element(row: Term, index: Operand) -> Term:
    """Returns one element of a computed row."""
    at = as_index(index)
    at = clamp(
        where(_compare("lt", at, literal(0)), add(at, literal(row.length)), at), literal(0), literal(row.length - 1)
    )
    at = as_index(at)
    if any(x.op in REDUCTIONS for x in nodes(row.expr)):
        raise Untraceable("a row that holds a reduction is indexed: index its parts before reducing")
    chosen = rewrite(row.expr, lambda x, args: at.expr if x == LANE else x.with_args(args))
    return row._replace(expr=chosen, length=at.length)


def _extreme(pair: _Function) -> _Function:
    def extreme(input: Term, other: Operand | None = None) -> Term:
        if other is None or isinstance(other, int):  # that is an axis
            raise Untraceable("min or max over an axis is not supported: for two values use minimum, maximum or clamp")
        return pair(input, other)

    return extreme


_named("min")(_extreme(_minimum))
_named("max")(_extreme(_maximum))


# Casts, and what only moves or reshapes a tensor


def cast(input: Operand, dtype: Any) -> Term:
    """Every float is held in fp32, even after it is rounded to 16 bits. An integer is already as wide as it must be."""
    name = dtype_name(dtype)
    if name in ("bool", "bool_"):
        return as_bool(input)
    if name in ("fp16", "half", "bf16"):
        return node("to_bf16" if name == "bf16" else "to_fp16", "float", as_float(input))._replace(is_double=False)
    if name == "fp32":
        return as_float(input)._replace(is_double=False)
    if name in ("float64", "double") or dtype is float:  # fp32 holds an index exactly, but not every integer
        x = as_float(input)
        return x._replace(is_double=True) if x.from_array and type_of(input) != "float" else x
    if name == "float":  # this is a term's own type
        return as_float(input)
    x = as_integer(input)
    if name in ("int64", "int", "long"):
        return x
    if name == "int32":
        return narrowed(x)
    if name in ("int8", "uint8", "int16") and x.low >= 0 and x.high < 128:
        return x
    raise Untraceable(f"a cast to {name} is not supported: use bool, int32, int64 or float32")


def _cast_to(dtype: str) -> _Function:
    return lambda input: cast(input, dtype)


for _op in "double", "half", "bfloat16", "long", "bool":
    _named(_op)(_cast_to(_op))
_named("float")(_cast_to("float32"))
_named("int")(_cast_to("int32"))
_named("astype type")(lambda input, dtype, copy=True: cast(input, dtype))


@_named("to type_as as_tensor")
def to(input: Operand, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> Term:
    for target in (*targets, dtype):
        if isinstance(target, Term):
            input = cast(input, target.type)
        elif isinstance(target, type) or type(target).__name__.lower().endswith("dtype"):
            input = cast(input, target)
    return as_term(input)


@_named("full_like")
def full_like(input: Term, fill_value: Operand, dtype: Any = None, device: Any = None) -> Term:
    value = cast(fill_value, input.type if dtype is None else dtype)
    return where(_compare("ge", lane(input.length), literal(0)), value, value) if input.length else value


def _new_full(input: Term, size: Any, fill_value: Operand, dtype: Any = None, device: Any = None) -> Term:
    if any(length != 1 for length in (size if isinstance(size, tuple | list) else (size,))):
        raise Untraceable("it makes an array of several elements: make that outside the function")
    return full_like(input._replace(length=0), fill_value, dtype)


_named("zeros_like")(lambda input, dtype=None, device=None: full_like(input, False, dtype))
_named("ones_like")(lambda input, dtype=None, device=None: full_like(input, True, dtype))
_named("new_zeros")(lambda input, size, dtype=None, device=None: _new_full(input, size, False, dtype))
_named("new_ones")(lambda input, size, dtype=None, device=None: _new_full(input, size, True, dtype))
_named("new_tensor")(lambda input, data, dtype=None, device=None: _new_full(input, (), data, dtype))
_named("new_full")(_new_full)
_named("pos positive clone copy contiguous cpu cuda squeeze view_as")(lambda input, *unused, **options: as_term(input))


@_named("unsqueeze expand_dims")
def unsqueeze(input: Term, dim: Any) -> Term:
    if input.length:
        raise second_axis()
    return input
