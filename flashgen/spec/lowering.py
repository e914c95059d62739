"""Rewrites of a score modifier's expression that spare a tensor-core kernel instructions for each score.

The result is only for `to_cuda`. It reads the unscaled `score` and the `scale`, and calls `scaled_tanh`, which
templates/common/tanh.cuh.jinja explains. Numbers are multiplied together first, so the compiler does that once a step.
"""

from collections.abc import Collection

from flashgen.spec.expr import ONE, SCORE, Expr, nodes

SCALE, TANH_IN, TANH_OUT = (Expr("symbol", name=name) for name in ("scale", "TANH_IN", "TANH_OUT"))


def lower(node: Expr) -> Expr:
    """Returns an expression of the same value, whose `score` is an element of Q K^T."""
    if node == SCORE:
        return SCORE * SCALE
    args = tuple(map(lower, node.args))
    if node.op == "tanh":
        return Expr("call", (_times(args[0], TANH_IN),), "scaled_tanh") * TANH_OUT
    if node.op == "mul":
        for at in (0, 1):
            if node.args[at].op == "tanh" and _is_number(args[1 - at]):
                return _times(args[at], args[1 - at])
    if node.op in ("add", "sub") and args[0].op == "mul" and SCORE not in nodes(args[1]):
        # `to_cuda` fuses the product on the right. The other term is then free to be shared between scores.
        return (args[1] if node.op == "add" else -args[1]) + args[0]
    return Expr(node.op, args, node.name)


def split_factor(lowered: Expr, positive: Collection[str]) -> tuple[Expr, Expr]:
    """Returns an expression and a positive number whose product is `lowered`, given the scalars that are positive."""
    if lowered.op == "mul":
        rest, factor = lowered.args
        if all(x.op == "mul" or x == TANH_OUT or (x.op == "scalar" and x.name in positive) for x in nodes(factor)):
            return rest, factor
    return lowered, ONE


def _times(product: Expr, number: Expr) -> Expr:
    """Returns product * number, with the numbers in `product` multiplied by this one first."""
    if product.op == "mul":
        for rest, factor in (product.args, product.args[::-1]):
            if _is_number(factor):
                return _times(rest, factor * number)
    return product * number


def _is_number(expr: Expr) -> bool:
    return all(node.op in ("mul", "constant", "scalar", "inverse", "symbol") for node in nodes(expr))
