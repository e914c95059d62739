"""The expression graph of a score modifier, which gives its CUDA, its derivative, and its value with an error bound.

An expression is built from the leaves below with Python's operators, as in `SCORE + load("gain") * (KV_IDX - Q_POS)`.
Nothing here reorders its terms, so a kernel rounds in the order that was written, but for the rewrites in `lowering`.
"""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

FP32_ULP = 2.0**-23  # the largest gap between neighbouring floats, relative to their size


@dataclass(frozen=True)
class Expr:
    """A leaf, or an operation of `OPS` on `args`. It is plain data, so it compares by structure and can be pickled."""

    op: str
    args: tuple["Expr", ...] = ()
    name: str = ""  # of a leaf, or of the device function in a "call"; for a constant, its digits

    def __add__(self, other: "Expr | float") -> "Expr":
        return _apply("add", self, other)

    def __radd__(self, other: float) -> "Expr":
        return _apply("add", other, self)

    def __sub__(self, other: "Expr | float") -> "Expr":
        return _apply("sub", self, other)

    def __rsub__(self, other: float) -> "Expr":
        return _apply("sub", other, self)

    def __mul__(self, other: "Expr | float") -> "Expr":
        return _apply("mul", self, other)

    def __rmul__(self, other: float) -> "Expr":
        return _apply("mul", other, self)

    def __neg__(self) -> "Expr":
        return _apply("neg", self)

    def __abs__(self) -> "Expr":
        return _apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value, since only the kernel knows its inputs")

    def __str__(self) -> str:
        return f"{self.op}({', '.join(map(str, self.args))})" if self.args else self.name


# Leaves

SCORE = Expr("input", name="score")  # Q·K times the softmax scale, after any earlier modifier
BIAS = Expr("input", name="bias")  # this score's element of a float mask
Q_POS = Expr("index", name="q_pos")  # the key that the query lines up with: its own index plus the causal offset
KV_IDX = Expr("index", name="kv_idx")


def constant(value: float) -> Expr:
    """Returns a number that is compiled into the kernel."""
    if not abs(value) < 2.0**127:
        raise ValueError(f"the constant {value} does not fit fp32")
    return Expr("constant", name=repr(float(value)))


def scalar(name: str) -> Expr:
    """Returns a run-time number: the field of this name in `Problem`, and in the kernel's `Params`."""
    return Expr("scalar", name=name)


def inverse(name: str) -> Expr:
    """Returns 1 / scalar(name). The host does the division, and passes it in the `Params` field `inverse_NAME`."""
    return Expr("inverse", name=name)


def load(name: str) -> Expr:
    """Returns the query's element of an fp32 array of shape (batch, heads), which `Params` holds with its strides."""
    return Expr("load", name=name)


ZERO, ONE = constant(0), constant(1)


# Operations


class Op(NamedTuple):
    """One operation. `evaluate`'s bound holds for `abs`, and for any function that is monotonic in each argument."""

    cuda: str  # with {} for each argument
    ufunc: str  # its name in NumPy
    ulps: float  # the most error that it may add in fp32
    partials: Callable[..., tuple[Expr, ...]]  # its derivative by each argument, given its result and its arguments


# The ulps of tanhf and expf are those of the CUDA Programming Guide.
OPS = {
    "add": Op("{} + {}", "add", 0.5, lambda y, a, b: (ONE, ONE)),
    "sub": Op("{} - {}", "subtract", 0.5, lambda y, a, b: (ONE, constant(-1))),
    "mul": Op("{} * {}", "multiply", 0.5, lambda y, a, b: (b, a)),
    "neg": Op("-{}", "negative", 0, lambda y, x: (constant(-1),)),
    "abs": Op("fabsf({})", "abs", 0, lambda y, x: (_apply("copysign", 1, x),)),
    "copysign": Op("copysignf({}, {})", "copysign", 0, lambda y, one, x: (ZERO, ZERO)),  # only ever of a constant
    "tanh": Op("tanhf({})", "tanh", 2.5, lambda y, x: (1 - y * y,)),
    "exp": Op("expf({})", "exp", 2.5, lambda y, x: (y,)),  # CUDA's 2 ulps are from the rounded result
    # These two take indices, and `_apply` chooses them. A kernel converts an index in two steps.
    "index_sub": Op("{} - {}", "subtract", 0, lambda y, a, b: (ZERO, ZERO)),
    "to_float": Op("to_float({})", "positive", 1, lambda y, x: (ZERO,)),
}


def tanh(x: Expr) -> Expr:
    return _apply("tanh", x)


def exp(x: Expr) -> Expr:
    return _apply("exp", x)


def _apply(op: str, *operands: Expr | float) -> Expr:
    """Returns the node for an operation. The difference of two indices is exact, and other operations work in fp32."""
    args = tuple(x if isinstance(x, Expr) else constant(x) for x in operands)
    if op == "sub" and all(map(_is_index, args)):
        return Expr("index_sub", args)
    return Expr(op, tuple(Expr("to_float", (x,)) if _is_index(x) else x for x in args))


def _is_index(expr: Expr) -> bool:
    return expr.op in ("index", "index_sub")


# Walking and rewriting


def nodes(*roots: Expr) -> list[Expr]:
    """Returns each distinct node once, after its arguments."""
    found: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in found:
            for arg in node.args:
                visit(arg)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


def leaf_names(expr: Expr, *kinds: str) -> tuple[str, ...]:
    """Returns the names of the leaves of these kinds: "input", "index", "scalar", "inverse" or "load"."""
    return tuple(dict.fromkeys(node.name for node in nodes(expr) if node.op in kinds))


def compose(first: Expr, then: Expr) -> Expr:
    """Returns `then` with `first` as its score."""
    return first if then == SCORE else Expr(then.op, tuple(compose(first, arg) for arg in then.args), then.name)


def derivative(expr: Expr) -> Expr:
    """Returns the derivative with respect to the score. It is `ONE` for a modifier that only adds to the score."""
    if not expr.args:
        return ONE if expr == SCORE else ZERO
    partials = OPS[expr.op].partials(expr, *expr.args)
    products = (_product(derivative(arg), partial) for arg, partial in zip(expr.args, partials, strict=True))
    terms = [term for term in products if term != ZERO]
    return functools.reduce(operator.add, terms) if terms else ZERO


def _product(a: Expr, b: Expr) -> Expr:
    """Returns a * b, without factors of 1, and without a scalar that meets its own inverse."""
    factors = [x for x in (*_factors(a), *_factors(b)) if x != ONE]
    if ZERO in factors:
        return ZERO
    for name in [x.name for x in factors if x.op == "inverse"]:
        if scalar(name) in factors:
            factors.remove(scalar(name))
            factors.remove(inverse(name))
    return functools.reduce(operator.mul, factors) if factors else ONE


def _factors(expr: Expr) -> Iterator[Expr]:
    if expr.op == "mul":
        for arg in expr.args:
            yield from _factors(arg)
    else:
        yield expr


# CUDA


class CudaVariable(NamedTuple):
    kind: str  # the `op` of its node
    name: str
    value: str  # empty for a load or an index, which the template must fetch


class CudaCode(NamedTuple):
    """The body of a device function, which has `p` and the inputs in scope."""

    variables: tuple[CudaVariable, ...]  # in the order in which to define them
    results: tuple[str, ...]


_NUMBERS = {"constant": "{}f", "scalar": "p.{}", "inverse": "p.inverse_{}"}  # the CUDA for each kind


def to_cuda(*roots: Expr, named: Iterable[Expr] = (), repeatable: bool = False) -> CudaCode:
    """Returns code for these values, with a variable for each node that is shared or `named`.

    `a + b * c` and `a - b * c` become one FMA. The compiler may fuse any other product with the code around it, unless
    the code must be `repeatable`, which means that it gives the same bits wherever it is inlined.
    """
    order = nodes(*roots)
    uses = Counter([*roots, *named, *(arg for node in order for arg in node.args)])
    variables: list[CudaVariable] = []
    text: dict[Expr, str] = {}  # each node's code
    operand: dict[Expr, str] = {}  # the same, with the parentheses that it needs beside an operator
    for node in order:
        form, is_infix = _cuda_form(node, repeatable), False
        if not node.args:
            code = form.format(node.name)
        elif node.op in ("add", "sub") and node.args[1].op == "mul" and uses[node.args[1]] == 1:
            a, (b, c) = node.args[0], node.args[1].args
            code = f"fmaf({'-' + operand[b] if node.op == 'sub' else text[b]}, {text[c]}, {text[a]})"
        else:
            is_infix = not form.partition("(")[0].isidentifier()
            code = form.format(*((operand if is_infix else text)[arg] for arg in node.args))

        if node.op in ("load", "index"):
            variables.append(CudaVariable(node.op, node.name, ""))
        elif node.args and not _is_index(node) and uses[node] > 1:
            variables.append(CudaVariable(node.op, f"x{sum(bool(known.value) for known in variables)}", code))
            code, is_infix = variables[-1].name, False
        text[node], operand[node] = code, f"({code})" if is_infix or code.startswith("-") else code
    return CudaCode(tuple(variables), tuple(text[root] for root in roots))


def _cuda_form(node: Expr, repeatable: bool) -> str:
    """Returns a node's code, with {} for each argument, or for a leaf's name."""
    if not node.args:
        return _NUMBERS.get(node.op, "{}")
    if node.op == "call":
        return f"{node.name}({{}})"
    return "__fmul_rn({}, {})" if repeatable and node.op == "mul" else OPS[node.op].cuda


# Float64


class Approximation(NamedTuple):
    """A number or an array in float64, and the most by which a kernel's fp32 value of it can differ."""

    value: Any
    error: Any = 0.0


def evaluate(*roots: Expr, leaves: Mapping[str, Approximation]) -> list[Approximation]:
    """Returns these values with a running error bound, given the inputs, indices, scalars and loads by name.

    An operation's error is the most that its result moves while each argument stays within its own error, plus its
    rounding. That also bounds an FMA, which rounds less. Overflow and underflow are left out.
    """
    import numpy as np  # a call on a GPU builds expressions too, and never needs NumPy

    known: dict[Expr, Approximation] = {}
    for node in nodes(*roots):
        if not node.args:
            known[node] = _leaf_value(node, leaves)
            continue
        op, args = OPS[node.op], [known[arg] for arg in node.args]
        function = getattr(np, op.ufunc)
        value = function(*(arg.value for arg in args))
        ends = [(x - error, x + error) if np.any(error) else (x,) for x, error in args]
        inherited = functools.reduce(np.maximum, (np.abs(function(*at) - value) for at in itertools.product(*ends)))
        known[node] = Approximation(value, inherited + op.ulps * FP32_ULP * (np.abs(value) + inherited))
    return [known[root] for root in roots]


def _leaf_value(leaf: Expr, leaves: Mapping[str, Approximation]) -> Approximation:
    """Returns a leaf's value. Constants and scalars are rounded to fp32 once, which leaves a power of two exact."""
    if leaf.op not in _NUMBERS:
        return leaves[leaf.name]
    number = float(leaf.name) if leaf.op == "constant" else leaves[leaf.name].value
    value = 1 / number if leaf.op == "inverse" else number
    return Approximation(value, 0.0 if abs(math.frexp(value)[0]) == 0.5 else FP32_ULP / 2 * abs(value))
