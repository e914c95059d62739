"""The derivatives of an expression: by the score, and by each element that it reads from an array."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from flashgen.spec.expr.graph import LANE, ONE, SCORE, ZERO, Expr, apply, constant, dependents, nodes, scalar

_HIDDEN = Expr("constant", name="-inf")
_MOST_FACTORS = 8  # a longer product is not searched for factors that cancel

# The derivative by each argument, given the result and the arguments. Any other operation is constant in pieces.
_PARTIALS: dict[str, Callable[..., tuple[Expr, ...]]] = {
    "add": lambda y, a, b: (ONE, ONE),
    "sub": lambda y, a, b: (ONE, constant(-1)),
    "mul": lambda y, a, b: (b, a),
    "div": lambda y, a, b: (apply("div", 1, b), -apply("div", y, b)),
    "fma_rn": lambda y, a, b, c: (b, a, ONE),
    "neg": lambda y, x: (constant(-1),),
    "abs": lambda y, x: (apply("copysign", 1, x),),
    "to_fp16": lambda y, x: (ONE,),
    "to_bf16": lambda y, x: (ONE,),
    "sqrt": lambda y, x: (apply("div", 0.5, y),),
    "tanh": lambda y, x: (1 - y * y,),
    "exp": lambda y, x: (y,),
    "exp2": lambda y, x: (y * math.log(2),),
    "expm1": lambda y, x: (y + 1,),
    "log": lambda y, x: (apply("div", 1, x),),
    "log2": lambda y, x: (apply("div", 1 / math.log(2), x),),
    "log1p": lambda y, x: (apply("div", 1, 1 + x),),
    "pow": lambda y, a, b: (_unless_zero(b, b * apply("pow", a, b - 1)), _unless_zero(a, y * apply("log", a))),
    "erf": lambda y, x: (apply("exp", -(x * x)) * (2 / math.sqrt(math.pi)),),
    "sigmoid": lambda y, x: (y * (1 - y),),
    "sinpi": lambda y, x: (apply("cospi", x) * math.pi,),
    "cospi": lambda y, x: (apply("sinpi", x) * -math.pi,),
}
_PARTIALS |= {f"{op}_rn": _PARTIALS[op] for op in ("add", "sub", "mul", "div", "sqrt")}


class _Tangent(NamedTuple):
    """A derivative, which is `value` where `condition` holds and 0 elsewhere.

    Later factors multiply the value alone. So the infinite slope of sqrt(relu(x)) at a negative x makes no NaN.
    """

    value: Expr
    condition: Expr | None = None

    @property
    def expr(self) -> Expr:
        return self.value if self.condition is None else Expr("where", (self.condition, self.value, ZERO))

    def only_if(self, condition: Expr) -> "_Tangent":
        return _Tangent(self.value, condition if self.condition is None else _bool("and", condition, self.condition))


class LoadGradient(NamedTuple):
    """One read of an array. The gradient of that element grows by `factor` times the gradient of the result."""

    load: Expr
    factor: Expr
    # Inside a reduction, the load and the factor read LANE, which runs up to this. Otherwise it is 1.
    count: int  # type: ignore[assignment]


def derivative(expr: Expr, wrt: Expr = SCORE) -> Expr:
    """Returns the derivative with respect to a node. It is `ONE` for a modifier that only adds to the score."""
    order = nodes(expr)
    is_in_row = wrt in dependents(order, LANE)
    known = {wrt: _Tangent(ONE)}
    for node in order:
        if node.type != "float" or node in known or not any(arg in known for arg in node.args):
            continue
        if node.op == "sum":
            term = known[node.args[0]]
            known[node] = term if is_in_row else _Tangent(node.with_args([term.expr]))
        elif terms := _terms(node, known):
            known[node] = terms[0] if len(terms) == 1 else _sum(terms)
    if wrt == SCORE and expr.op == "where" and {known.get(x, x) for x in expr.args[1:]} == {_Tangent(ONE), _HIDDEN}:
        return ONE  # a hidden score has no weight, so its slope does not matter
    return known[expr].expr if expr in known else ZERO


def gradients(expr: Expr, names: Collection[str]) -> list[LoadGradient]:
    """Returns each distinct read of these arrays on which the result depends smoothly."""
    order = nodes(expr)
    varying = dependents(order, LANE)
    counts = {x: int(node.name) for node in order if node.op == "sum" for x in nodes(*node.args) if x in varying}
    loads = (node for node in order if node.op in ("gather", "load") and node.name in names and node.type == "float")
    found = (LoadGradient(load, derivative(expr, load), counts.get(load, 1)) for load in loads)
    return [gradient for gradient in found if gradient.factor != ZERO]


def partials(node: Expr) -> tuple[Expr, ...]:
    """Returns a smooth operation's derivative by each of its arguments, and nothing for any other node."""
    return _PARTIALS[node.op](node, *node.args) if node.op in _PARTIALS and node.type == "float" else ()


def _terms(node: Expr, known: dict[Expr, _Tangent]) -> list[_Tangent]:
    """Returns what each argument adds to a node's derivative."""
    if node.op in ("where", "min", "max"):  # a tie takes the first argument, which makes clamp and relu PyTorch's
        first = node.args[0] if node.op == "where" else _bool("le" if node.op == "min" else "ge", *node.args)
        a, b = (known.get(arg) for arg in node.args[-2:])
        if a and b and a.condition == b.condition:
            return [_Tangent(a.value if a.value == b.value else Expr("where", (first, a.value, b.value)), a.condition)]
        return [side.only_if(taken) for side, taken in ((a, first), (b, _bool("not", first))) if side]
    if node.op in ("minimum", "maximum"):
        wins = "le" if node.op == "minimum" else "ge"
        share = Expr("where", (_bool("eq", *node.args), constant(0.5), ONE))
        return [
            known[x]._replace(value=_product(known[x].value, share)).only_if(_bool(wins, x, other))
            for x, other in (node.args, node.args[::-1])
            if x in known
        ]
    if node.op not in _PARTIALS:
        return []
    pairs = zip(node.args, partials(node), strict=True)
    terms = [
        _Tangent(_product(known[arg].value, partial), known[arg].condition) for arg, partial in pairs if arg in known
    ]
    if node.op == "abs":
        terms = [terms[0].only_if(_bool("ne", node.args[0], ZERO))]
    return [term for term in terms if term.value != ZERO]


def _sum(terms: list[_Tangent]) -> _Tangent:
    a, b = terms
    if a.condition == b.condition:
        return _Tangent(a.value + b.value, a.condition)
    either = None if a.condition is None or b.condition is None else _bool("or", a.condition, b.condition)
    return _Tangent(a.expr + b.expr, either)


def _bool(op: str, *args: Expr) -> Expr:
    return Expr(op, args, type="bool")


def _unless_zero(x: Expr, value: Expr) -> Expr:
    return Expr("where", (_bool("ne", x, ZERO), value, ZERO))


def _product(a: Expr, b: Expr) -> Expr:
    """Returns a * b, without factors of 1, and without a scalar that meets its own inverse."""
    found = list(itertools.islice(_factors(a, b), _MOST_FACTORS + 1))
    factors = [x for x in (found if len(found) <= _MOST_FACTORS else (a, b)) if x != ONE]
    if ZERO in factors:
        return ZERO
    for inverse in [x for x in factors if x.op == "inverse"]:
        if scalar(inverse.name) in factors:
            factors.remove(scalar(inverse.name))
            factors.remove(inverse)
    return functools.reduce(operator.mul, factors) if factors else ONE


def _factors(a: Expr, b: Expr) -> Iterator[Expr]:
    waiting = [b, a]
    while waiting:
        if (node := waiting.pop()).op == "mul":
            waiting += reversed(node.args)
        else:
            yield node
