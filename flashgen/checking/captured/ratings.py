"""How good some captured values are for the check. Below 0, they leave the domain or hide every score."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from flashgen.checking.captured.points import Points
from flashgen.checking.captured.proposals import Values
from flashgen.checking.functions import outside_domain
from flashgen.spec import expr
from flashgen.spec.expr import SCORE, Expr
from flashgen.spec.expr.float64 import Approximation, evaluate
from flashgen.spec.expr.graph import outside_reductions, rewrite

USEFUL_ERROR = 2.0**-4  # of a logit; a row with a greater one shows little


def _evaluate_all(roots: Sequence[Expr], points: Points, values: Values) -> dict[Expr, Approximation]:
    order = outside_reductions(*roots)[0]
    return dict(zip(order, evaluate(*order, leaves=points.given(values)), strict=True))


def rate_mask(root: Expr, points: Points, values: Values, at_work: bool) -> float:
    """Prefers tiles of all three classes, or unless the mask is to be `at_work`, the most visible scores."""
    if not len(points.tile):
        return 0
    known = _evaluate_all([root], points, values)
    keeps, doubtful = (points.spread(x).astype(bool) for x in known[root])
    keeps = keeps & ~doubtful
    if not at_work or not keeps.any():
        return float(keeps.mean() or _coverage(root, known, values) - 3)
    counted = np.bincount(points.tile, points.whole | ~points.whole.any()) > 4  # a kernel masks the others anyway
    shown, hidden = (np.bincount(points.tile, x)[counted] > 0 for x in (keeps, ~keeps))
    variety = 2 * len(np.unique(2 * shown + hidden)) + 2 * min(keeps.mean() / 0.3, 1)
    return float(variety + 6 * _coverage(root, known, values) + 2 * _sensitivity(root, known, points, values))


def rate_score(roots: Sequence[Expr], points: Points, values: Values, at_work: bool) -> float:
    """Prefers a tight bound, and a change of about 1 in each score, or unless it is to be `at_work`, the least change.
    The roots are the logit, and in a backward pass its derivative."""
    if not len(points.tile):
        return 0
    known, score = _evaluate_all(roots, points, values), points.leaves[SCORE.name]
    logit, error = map(points.spread, known[roots[0]])
    if (outside := outside_domain(known[roots[0]], known[roots[1]] if roots[1:] else None)).any():
        return float(-2 - outside.mean())
    if not (live := logit > -np.inf).any():
        return -1
    tight = live & (error < 2.0**-12 + 16 * score.error)
    change = (logit - score.value)[live]
    if not at_work:
        return float(4 * tight.mean() + 1 / (1 + np.log1p(np.abs(change - np.median(change))).mean()))
    # Logits that lie far apart leave most keys without weight, and a function that changes little hides its faults.
    sizes = (
        np.std(change),
        np.std(logit[live]) / (np.std(score.value) + 1),
        *(np.abs(known[x].value).mean() for x in roots[1:]),
    )
    balance = sum(1 / (1 + abs(math.log2(size + 2.0**-30)) / 2) for size in np.nan_to_num(sizes))
    variety = 6 * _coverage(roots[0], known, values) + _sensitivity(roots[0], known, points, values)
    return float(6 * min(tight.mean() / 0.7, 1) + 2 * balance + variety)


def _coverage(root: Expr, known: Mapping[Expr, Approximation], values: Values) -> float:
    """Returns about the share of the things that the graph can do which it does."""
    operations = [node for node in expr.nodes(root) if node.args and node in known]
    events = [event for node in operations for event in _events(node, known, values)]
    return sum(events) / max(len(events), 1)


def _events(node: Expr, known: Mapping[Expr, Approximation], values: Values) -> Iterator[float]:
    """Yields how far each thing that an operation can do happens, from 0 to 1."""

    def often(happens: Any) -> float:
        return min(float(np.mean(happens)) * 10, 1)

    value, args = np.ravel(known[node].value), [known[arg].value for arg in node.args if arg in known]
    yield often(value != value[len(value) // 2]) * often(value != value[0])
    if node.op in ("floordiv", "mod"):  # flooring differs from truncating
        yield 3 * often(((args[0] < 0) != (args[1] < 0)) & (np.mod(args[0], args[1]) != 0) & (np.abs(args[1]) > 1))
    elif node.op == "gather":
        for index, size in zip(args, values[node.name].shape, strict=True):
            yield float(np.mean((index >= -size) & (index < size)))
            yield from (0.5 * np.any(case) for case in (index >= size, (index < 0) & (index > -size), index < -size))
    elif node.op in ("add", "sub") and node.type == "float":  # neither term drowns the other
        sizes = [float(np.abs(x).mean()) for x in args]
        yield 1.0 * (16 * min(sizes) > max(sizes))


def _sensitivity(root: Expr, known: Mapping[Expr, Approximation], points: Points, values: Values) -> float:
    """Returns how many of three misreadings change the result: division that truncates, an index that does not wrap,
    and one that is not clamped."""
    truncated: dict[Expr, Any] = {}
    unwrapped: dict[Expr, Any] = {}
    unclamped: dict[Expr, Any] = {}
    for node in known:
        args = [known[arg].value for arg in node.args if arg in known]
        if node.op in ("floordiv", "mod"):
            remainder = np.fmod(*args)
            truncated[node] = remainder if node.op == "mod" else (args[0] - remainder) // args[1]
        elif node.op == "gather" and args:
            array = values[node.name]
            unwrapped[node] = array[tuple(np.clip(i, 0, size - 1) for i, size in zip(args, array.shape, strict=True))]
            unclamped[node] = array[tuple(map(np.mod, args, array.shape))]
    total = 0.0
    for misread in truncated, unwrapped, unclamped:
        if changed := [node for node, value in misread.items() if np.any(value != known[node].value)]:
            leaves = {node: Expr("number", (), f"misread{at}", node.type) for at, node in enumerate(changed)}
            wrong = rewrite(root, lambda node, args: leaves.get(node, node.with_args(args)))  # noqa: B023
            given = points.given(values | {leaf.name: misread[node] for node, leaf in leaves.items()})
            differs = np.abs(1.0 * evaluate(wrong, leaves=given)[0].value - known[root].value) > USEFUL_ERROR
            total += min(float(np.mean(differs)) * 50, 1)
    return total
