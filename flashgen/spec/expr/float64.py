"""The value of an expression in float64, and the most by which a kernel's value can differ from it.

The package does not import this module, because a call on a GPU builds expressions too, and never needs NumPy.
"""

import functools
import importlib
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from flashgen.spec.expr.graph import LANE, Expr, outside_reductions
from flashgen.spec.expr.ops import COMPARISONS, OPS

FP32_ULP = 2.0**-23  # the largest gap between neighbouring floats, relative to their size
_TINY, _HUGE = 2.0**-126, 2.0**128
_MAY_LEAVE_FP32 = "exp", "exp2", "expm1", "pow", "sigmoid", "div"  # a modest argument can overflow or underflow these
_NOT_MONOTONIC = "mod", "shl", "shr", "int_pow", "and", "or", "xor", "narrow", "floordiv"  # of integers


class Approximation(NamedTuple):
    """A number or an array in float64, and the most by which a kernel's fp32 value of it can differ.

    An integer is int64, and a bool is bool. Their error is 0, unless they come from a float that is close to a tie.
    """

    value: Any
    error: Any = 0.0


def evaluate(*roots: Expr, leaves: Mapping[str, Approximation]) -> list[Approximation]:
    """Returns these values with a running error bound, given the inputs, indices, numbers and arrays by name.

    An operation's error is the most that its result moves while each argument stays within its own error, plus its
    rounding. That also bounds an FMA, which rounds less. The error is infinite where nothing can be said, as near a
    pole. Overflow and underflow of sums and products are left out.
    """
    order, loops = outside_reductions(*roots)
    known: dict[Expr, Approximation] = {}
    with np.errstate(all="ignore"):
        for node in order:
            known[node] = _reduce(node, loops[node], known, leaves) if node in loops else _node(node, known, leaves)
    return [known[root] for root in roots]


def gather_indices(gather: Expr, leaves: Mapping[str, Approximation]) -> tuple[Any, ...]:
    """Returns the element that a gather reads, as one array of indices for each axis."""
    indices = evaluate(*gather.args, leaves=leaves)
    return tuple(_wrap(index.value, size) for index, size in zip(indices, leaves[gather.name].value.shape, strict=True))


def _node(node: Expr, known: Mapping[Expr, Approximation], leaves: Mapping[str, Approximation]) -> Approximation:
    args = [known[arg] for arg in node.args]
    if node.op == "gather":
        return _gather(node, leaves[node.name].value, args)
    if not args:
        return _leaf(node, leaves)
    if node.op == "where":
        return _where(*args)
    if node.type == "float":
        return _float(node.op, args)
    return _bool(node.op, args) if node.type == "bool" else _integer(node, args)


def _reduce(
    node: Expr, loop: list[Expr], known: Mapping[Expr, Approximation], leaves: Mapping[str, Approximation]
) -> Approximation:
    total, inside = Approximation(_stored(0, node.type)), dict(known)
    for lane in range(int(node.name)):
        for each in loop:
            inside[each] = _node(each, inside, {**leaves, LANE.name: Approximation(lane)})
        step = Expr("add" if node.op == "sum" else "or", (node, node.args[0]), type=node.type)
        total = _node(step, {node: total, node.args[0]: inside[node.args[0]]}, leaves)
    return total


# Leaves


def _stored(value: Any, type: str) -> Any:
    """Returns a value as a kernel gets it, which for a float is rounded to fp32."""
    if type == "float":
        return np.asarray(value).astype(np.float32).astype(np.float64)
    return np.asarray(value).astype(bool if type == "bool" else np.int64)


def _leaf(leaf: Expr, leaves: Mapping[str, Approximation]) -> Approximation:
    """Returns a leaf's value. Constants and scalars are rounded to fp32 once, which leaves a power of two exact."""
    if leaf.op == "constant" and leaf.type != "float":
        return Approximation(_stored(leaf.name == "True" if leaf.type == "bool" else int(leaf.name), leaf.type))
    if leaf.op in ("number", "index", "lane"):
        return Approximation(_stored(leaves[leaf.name].value, leaf.type))
    if leaf.op not in ("constant", "scalar", "inverse"):
        return leaves[leaf.name]
    number = float(leaf.name) if leaf.op == "constant" else leaves[leaf.name].value
    value = 1 / number if leaf.op == "inverse" else number
    is_exact = abs(math.frexp(value)[0]) in (0.5, math.inf)
    return Approximation(value, 0.0 if is_exact else FP32_ULP / 2 * abs(value))


def _wrap(index: Any, size: int) -> Any:
    return np.clip(np.where(index < 0, index + size, index), 0, size - 1)


def _gather(node: Expr, array: Any, indices: list[Approximation]) -> Approximation:
    """Reads an array. An index that may be off by 1 may read a neighbour, and one that is less sure, any element."""

    def read(*at: Any) -> Any:
        return _stored(array[tuple(map(_wrap, at, array.shape))], node.type)

    array = np.asarray(array)
    value = read(*(index.value for index in indices))
    if not any(np.any(index.error) for index in indices):
        return Approximation(value)
    choices = [(x - (error > 0), x, x + (error > 0)) if np.any(error) else (x,) for x, error in indices]
    near = functools.reduce(np.maximum, (_distance(read(*at), value) for at in itertools.product(*choices)))
    every = _stored(array, node.type)
    far = np.maximum(_distance(every.min(), value), _distance(every.max(), value))
    return Approximation(value, np.where(functools.reduce(np.maximum, [x.error for x in indices]) > 1, far, near))


# Operations


def _distance(a: Any, b: Any) -> Any:
    """Returns |a - b|, which is 0 between equal infinities, and infinite from a NaN."""
    distance = np.abs(np.subtract(a, b, dtype=np.float64))
    return (
        np.where(a == b, 0.0, np.where(np.isnan(distance), np.inf, distance)) if np.isnan(distance).any() else distance
    )


def _ends(x: Approximation) -> tuple[Any, ...]:
    if not np.any(x.error):
        return (x.value,)
    ends = x.value - x.error, x.value + x.error
    if np.isfinite(x.error).all():
        return ends
    return np.where(np.isfinite(x.error), ends[0], -np.inf), np.where(np.isfinite(x.error), ends[1], np.inf)


def _spread(function: Callable[..., Any], args: list[Approximation], value: Any) -> Any:
    """Returns how far a result can move, if the function is `abs` or is monotonic in each argument."""
    corners = itertools.product(*map(_ends, args))
    return functools.reduce(np.maximum, (_distance(function(*at), value) for at in corners))


def _is_unsure(args: list[Approximation]) -> Any:
    return functools.reduce(np.logical_or, (np.not_equal(x.error, 0) for x in args))


def _where(condition: Approximation, a: Approximation, b: Approximation) -> Approximation:
    value, error = np.where(condition.value, a.value, b.value), np.where(condition.value, a.error, b.error)
    if np.any(condition.error):
        other = _distance(a.value, b.value) + np.where(condition.value, b.error, a.error)
        error = np.where(condition.error > 0, np.maximum(error, other), error)
    return Approximation(value, error)


def _rounded_to(dtype: Any, x: Any) -> Any:
    return _stored(x, "float").astype(dtype).astype(float)


def _float_function(op: str) -> Any:
    own: dict[str, Callable[..., Any]] = {
        "erf": np.vectorize(math.erf, otypes=[float]),
        "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "sinpi": lambda x: np.sin(np.pi * (x - np.rint(x))) * (1 - 2 * np.mod(np.rint(x), 2)),
        "cospi": lambda x: np.sin(np.pi * (0.5 - np.abs(x - np.rint(x)))) * (1 - 2 * np.mod(np.rint(x), 2)),
        "convert": lambda x: np.asarray(x, np.float64),
        "fma_rn": lambda a, b, c: a * b + c,
        "two_to": lambda n: np.where(n < -126, 0.0, np.where(n > 127, np.inf, np.exp2(1.0 * n))),
        "to_fp16": lambda x: _rounded_to(np.float16, x),
        "to_bf16": lambda x: _rounded_to(importlib.import_module("ml_dtypes").bfloat16, x),
    }
    return own.get(op) or getattr(np, OPS[op].ufunc)


def _float(op: str, args: list[Approximation]) -> Approximation:
    function = _float_function(op)
    value = function(*(x.value for x in args))
    inherited = np.minimum(np.pi * args[0].error, 2) if op in ("sinpi", "cospi") else _spread(function, args, value)
    if op in ("div", "div_rn", "pow"):  # these are monotonic only on each side of 0
        x, x_error = args[0] if op == "pow" else args[1]
        is_between = (np.abs(x) <= x_error) & (x_error > 0)
        if op == "pow":
            is_between |= (x < 0) & (args[1].error > 0)
        inherited = np.where(is_between, np.inf, inherited)
    ulps = 0.5 if op == "convert" else OPS[op].ulps
    error = inherited + ulps * FP32_ULP * (np.abs(value) + inherited)
    if not np.isfinite(error).all():
        error = np.where(np.isinf(value) & (inherited == 0), 0.0, np.where(np.isnan(error), np.inf, error))
    if op in _MAY_LEAVE_FP32:
        overflows = np.isfinite(value) & (np.abs(value) + error >= _HUGE * (1 - FP32_ULP))
        error = np.where(overflows, np.inf, error + _TINY * np.isfinite(value))
    if op == "convert" or op.endswith("_rn"):  # on exact arguments, the kernel's very result is known
        is_exact = ~_is_unsure(args) & ~np.isnan(value)
        return Approximation(np.where(is_exact, _stored(value, "float"), value), np.where(is_exact, 0.0, error))
    return Approximation(value, error)


def _bool(op: str, args: list[Approximation]) -> Approximation:
    value, is_unsure = getattr(np, OPS[op].ufunc)(*(x.value for x in args)), _is_unsure(args)
    if not np.any(is_unsure):
        return Approximation(value)
    if op in COMPARISONS:
        is_unsure = is_unsure & (_distance(args[0].value, args[1].value) <= args[0].error + args[1].error)
    elif op in ("and", "or"):
        for x in args:  # one sure operand can settle the result
            is_unsure = is_unsure & ~((x.value == (op == "or")) & np.equal(x.error, 0))
    return Approximation(value, 1.0 * is_unsure)


def _integer(node: Expr, args: list[Approximation]) -> Approximation:
    """Computes what the CUDA does, which wraps around where a result passes its type."""

    def truncate(x: Any) -> Any:
        return np.where(x >= 2.0**63, 2**63 - 1, np.fmax(x, -(2.0**63)).astype(np.int64))

    def power(base: Any, exponent: Any) -> Any:
        small = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
        return np.where(exponent < 0, small, np.power(base, np.maximum(exponent, 0)))

    own: dict[str, Callable[..., Any]] = {
        "saturate": lambda x: np.clip(x, -(2**31), 2**31 - 1),
        "trunc": truncate,
        "int_pow": power,
    }
    function = own.get(node.op) or getattr(np, OPS[node.op].ufunc)
    exact = np.asarray(function(*(x.value for x in args)))
    value = exact.astype(np.int32).astype(np.int64) if node.type == "int" else exact
    if not np.any(is_unsure := _is_unsure(args)):
        return Approximation(value)
    error: Any = np.inf
    if node.op == "narrow":
        error = np.where(np.abs(1.0 * exact) + args[0].error < 2**31, args[0].error, np.inf)
    elif node.op == "floordiv":
        error = np.where(args[1].error == 0, args[0].error, np.inf)
    elif node.op not in _NOT_MONOTONIC:
        error = _spread(np.trunc if node.op == "trunc" else function, args, value)
    return Approximation(value, np.where(is_unsure, error, 0.0))
