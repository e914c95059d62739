"""Powers, transcendental functions and activations."""

import math

from flashgen.spec.expr import ZERO
from flashgen.spec.tracer import terms
from flashgen.spec.tracer.operations.arithmetic import add, divide, maximum, mul, neg, sub
from flashgen.spec.tracer.operations.casts import full_like
from flashgen.spec.tracer.operations.logic import compare, has_float, left_shift, where
from flashgen.spec.tracer.operations.registry import Operation, elementwise
from flashgen.spec.tracer.terms import LONG, Operand, Term, as_float, as_integer, as_term, literal, node, widened

_MOST_MULTIPLIED = 16  # a power up to this one is computed by multiplying


@elementwise("pow power")
def power(input: Operand, exponent: Operand) -> Term:
    if not isinstance(exponent, Term):
        base = as_float(input) if has_float(input, exponent) or exponent < 0 else as_integer(input)
        if abs(exponent) == 0.5:
            return sqrt(base) if exponent > 0 else rsqrt(base)
        if abs(exponent) <= _MOST_MULTIPLIED and exponent == int(exponent):
            result = _multiplied(base, abs(int(exponent)))
            return reciprocal(result) if exponent < 0 else result
    if not has_float(input, exponent):
        count = as_integer(exponent)
        if count.low >= 0 or ((count.from_array or count.dtype) and count.high > 0):  # a negative power is a float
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


def _of_float(op: str, names: str) -> Operation:
    return elementwise(names)(lambda input: node(op, "float", as_float(input)))


tanh, sigmoid = _of_float("tanh", "tanh approx_tanh"), _of_float("sigmoid", "sigmoid expit special_expit")
exp = _of_float("exp", "exp")
log, log1p = _of_float("log", "log"), _of_float("log1p", "log1p")
sqrt, erf = _of_float("sqrt", "sqrt"), _of_float("erf", "erf special_erf")
_of_float("expm1", "expm1")
_of_float("log2", "log2")
reciprocal = elementwise("reciprocal")(lambda input: divide(literal(1.0), input))
rsqrt = elementwise("rsqrt")(lambda input: reciprocal(sqrt(input)))
elementwise("relu")(lambda input, inplace=False: maximum(literal(0.0 if has_float(input) else 0), input))
elementwise("log10")(lambda input: mul(log(input), literal(1 / math.log(10))))
elementwise("sin")(lambda input: node("sinpi", "float", mul(input, literal(1 / math.pi))))
elementwise("cos")(lambda input: node("cospi", "float", mul(input, literal(1 / math.pi))))
elementwise("square")(lambda input: mul(input, input))
elementwise("silu")(lambda input, inplace=False: mul(input, sigmoid(input)))
elementwise("detach")(lambda input: node("detach", "float", input) if has_float(input) else input)


@elementwise("exp2 special_exp2")
def exp2(input: Operand) -> Term:
    if has_float(input):
        return node("exp2", "float", as_term(input))
    return node("two_to", "float", terms.as_index(as_integer(input)))


@elementwise("gelu")
def gelu(input: Operand, approximate: str = "none") -> Term:
    x = as_float(input)
    if approximate == "tanh":
        curve = tanh(mul(add(x, mul(literal(0.044715), _multiplied(x, 3))), literal(math.sqrt(2 / math.pi))))
    else:
        curve = erf(mul(x, literal(math.sqrt(0.5))))
    half = mul(x, literal(0.5))
    return add(half, mul(half, curve))


@elementwise("leaky_relu")
def leaky_relu(input: Operand, negative_slope: Operand = 0.01, inplace: bool = False) -> Term:
    return where(compare("gt", input, Term(ZERO)), input, mul(input, negative_slope))


@elementwise("softplus")
def softplus(input: Operand, beta: Operand = 1.0, threshold: Operand = 20.0) -> Term:
    x = mul(as_float(input), beta)
    return where(compare("gt", x, threshold), input, divide(log1p(exp(x)), beta))


@elementwise("log_sigmoid logsigmoid")
def log_sigmoid(input: Operand) -> Term:
    x = as_float(input)
    is_negative = compare("lt", x, Term(ZERO))
    return sub(where(is_negative, x, Term(ZERO)), log1p(exp(where(is_negative, x, neg(x)))))
