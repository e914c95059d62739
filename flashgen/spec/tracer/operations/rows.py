"""Reductions of a row, and its elements."""

from flashgen.spec.expr import LANE, nodes
from flashgen.spec.expr.graph import REDUCTIONS, rewrite
from flashgen.spec.tracer import terms
from flashgen.spec.tracer.operations.arithmetic import add, clamp, divide, mul
from flashgen.spec.tracer.operations.logic import compare, logical_not, where
from flashgen.spec.tracer.operations.registry import elementwise, named
from flashgen.spec.tracer.terms import LONG, Operand, Term, Untraceable, as_bool, as_index, literal, node, widened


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


@named("sum")
def total(input: Term, dim: int | None = None, keepdim: bool = False) -> Term:
    result = _reduce("sum", input if input.type == "float" else widened(terms.as_integer(input)), dim)
    return result._replace(dtype="uint64") if input.dtype in ("uint8", "uint64") else result  # as in NumPy


_any = named("any")(lambda input, dim=None, keepdim=False: _reduce("any", as_bool(input), dim))
named("all")(lambda input, dim=None, keepdim=False: logical_not(_any(logical_not(input), dim)))
named("mean")(lambda input, dim=None, keepdim=False: divide(total(input, dim), literal(float(input.length or 1))))
elementwise("dot matmul inner vdot vecdot linalg_vecdot")(lambda input, other: total(mul(input, other)))


@elementwise("isin")
def isin(elements: Operand, test_elements: Operand) -> Term:
    if isinstance(elements, Term) and elements.length:
        raise terms.second_axis()
    return _any(compare("eq", elements, test_elements))


def element(row: Term, index: Operand) -> Term:
    """Returns one element of a computed row."""
    at = as_index(index)
    at = where(compare("lt", at, literal(0)), add(at, literal(row.length)), at)
    at = as_index(clamp(at, literal(0), literal(row.length - 1)))
    if any(x.op in REDUCTIONS for x in nodes(row.expr)):
        raise Untraceable("a row that holds a reduction is indexed: index its parts before reducing")
    chosen = rewrite(row.expr, lambda x, args: at.expr if x == LANE else x.with_args(args))
    return row._replace(expr=chosen, length=at.length)
