"""Inventing what a user's functions capture, since a record holds only their graphs.

A short random search looks for values that keep every visible score inside the function's domain, and that put all of
the graph to work. No verdict rests on its success: the reference accepts anything in a row that has no defined result,
and a check in which no case is telling gives no verdict.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.functions import INDICES, mask_outcome, outside_domain
from flashgen.checking.proposals import Proposals
from flashgen.checking.reference import Head, unmodified
from flashgen.problem import Problem
from flashgen.spec import expr
from flashgen.spec.expr import BIAS, KV_IDX, Q_IDX, Q_POS, SCORE, Approximation, B, Expr, H, evaluate
from flashgen.spec.expr.graph import outside_reductions, rewrite
from flashgen.spec.functions import UserFunction
from flashgen.spec.score_mods import score_mod_for

Values = dict[str, Any]

SAMPLE = 600  # the scores on which the search rates values, beside the corners of tiles
FEWEST_STEPS, STEPS_PER_VALUE, MAX_STEPS = 40, 10, 160
NODE_BUDGET = 3000  # the most nodes that one search evaluates
USEFUL_ERROR = 2.0**-4  # of a logit; a row with a greater one shows little


class Invention(NamedTuple):
    arrays: dict[str, NDArray[Any]]
    scalars: dict[str, Any]
    undefined: (
        float  # the share of the visible scores that are outside the score function's domain; 1 if most are loose
    )
    telling: bool  # whether some row has two visible scores, and a useful bound on all of them


class _Points(NamedTuple):
    """Scores that no built-in option hides. Each array has one element for each."""

    leaves: dict[str, Approximation]
    row: NDArray[Any]  # numbered through all heads
    tile: NDArray[Any]
    edges: NDArray[Any]  # a bit for each edge of its tile that it lies on: first row, last row, first key, last key
    whole: NDArray[Any]  # whether its tile has all of its rows and keys
    listed_full: NDArray[Any]

    def only(self, chosen: NDArray[Any]) -> "_Points":
        leaves = {name: Approximation(*(x[chosen] if np.ndim(x) else x for x in v)) for name, v in self.leaves.items()}
        return _Points(leaves, *(x[chosen] for x in self[1:]))

    def given(self, values: Mapping[str, Any]) -> dict[str, Approximation]:
        return self.leaves | {name: Approximation(value) for name, value in values.items()}

    def spread(self, values: Any) -> NDArray[Any]:
        return np.broadcast_to(values, self.row.shape)


def invent(
    problem: Problem, heads: Sequence[Head], tile: tuple[int, int], random: np.random.Generator, at_work: bool = True
) -> Invention:
    """Returns values for the problem's functions. Unless they are to be `at_work`, they change the scores least."""
    points, values, undefined = _points(problem, heads, tile), {}, 0.0
    last = {index: int(np.max(points.leaves[index.name].value, initial=0)) for index in (B, H, Q_IDX, KV_IDX)}
    extents = {index: value + 1 for index, value in last.items()}

    if mask := problem.mask_mod:
        sample = points.only(_sampled(points, random) & ~points.listed_full)
        proposals = Proposals(mask, extents, tile, random)
        values |= _search(mask, proposals, lambda tried: _rate_mask(mask.expr, sample, tried, at_work), None, at_work)
        hidden, doubtful = map(points.spread, mask_outcome(mask, points.given(values), points.listed_full))
        points, useful = points.only(~hidden), ~doubtful[~hidden]
    else:
        useful = points.spread(True)
    loose = points.spread(False)

    if score := problem.score_mod:
        composed, chosen, best = score_mod_for(problem.spec), _sampled(points, random), None
        roots = composed.expr, *[composed.derivative] * problem.backward
        proposals = Proposals(score, extents, tile, random)
        for _ in range(3):  # a pole that the sample missed joins it for the next round
            sample = points.only(chosen)
            best = _search(score, proposals, lambda tried: _rate_score(roots, sample, tried, at_work), best, at_work)  # noqa: B023
            logit, *derivative = evaluate(*roots, leaves=points.given(best))
            outside = points.spread(outside_domain(logit, next(iter(derivative), None)))
            if not outside.any() or outside[chosen].any():
                break
            chosen[random.choice(np.flatnonzero(outside), SAMPLE // 10)] = True
        values, undefined = values | (best or {}), float(outside.sum() / max(len(outside), 1))
        blurred = ~np.less(logit.error, USEFUL_ERROR + 16 * points.leaves[SCORE.name].error)
        undefined = 1.0 if 2 * blurred.sum() > len(outside) else undefined
        useful = useful & (logit.value > -np.inf)
        loose = outside | ~points.spread(np.less(logit.error, USEFUL_ERROR)) | (problem.backward and outside.any())

    good_rows = (np.bincount(points.row, useful) >= 2) & (np.bincount(points.row, loose) == 0)
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    return Invention(arrays, {name: values[name] for name in values.keys() - arrays}, undefined, bool(good_rows.any()))


def _points(problem: Problem, heads: Sequence[Head], tile: tuple[int, int]) -> _Points:
    names = SCORE.name, Q_POS.name, *INDICES, *score_mod_for(problem.spec).arrays
    parts, first_row, first_tile = [], 0, 0
    for head in heads:
        leaves, hidden, listed_full = unmodified(problem, head, problem.spec.dtypes.mma)
        rows, keys = head.rows[:, None], head.key_indices
        across = len(keys) // tile[1] + 1
        edges = (
            (rows % tile[0] == 0) + 2 * (~rows % tile[0] == 0) + 4 * (keys % tile[1] == 0) + 8 * (~keys % tile[1] == 0)
        )
        places = first_row + np.arange(len(rows))[:, None], first_tile + rows // tile[0] * across + keys // tile[1]
        whole = (rows < head.seqlen_q // tile[0] * tile[0]) & (keys < len(keys) // tile[1] * tile[1])
        fields = [*places, edges, whole, listed_full, leaves[SCORE.name].error]
        fields += [leaves[name].value for name in names]
        parts.append([np.broadcast_to(field, hidden.shape)[~hidden] for field in fields])
        first_row, first_tile = first_row + len(rows), first_tile + (head.seqlen_q // tile[0] + 1) * across
    row, tiles, edges, whole, listed_full, score_error, *values = map(np.concatenate, zip(*parts, strict=True))
    found = {name: leaves[name] for name in score_mod_for(problem.spec).scalars} | {BIAS.name: Approximation(0.0)}
    found |= {name: Approximation(value) for name, value in zip(names, values, strict=True)}
    found[SCORE.name] = Approximation(values[0], score_error)
    return _Points(found, row, tiles, edges, whole, listed_full)


def _sampled(points: _Points, random: np.random.Generator) -> NDArray[np.bool_]:
    """Returns which points to rate on: some of all, of the corners, and of those that are close to the diagonal."""
    close = np.abs(points.leaves[Q_IDX.name].value - points.leaves[KV_IDX.name].value) <= 2
    draws, chosen = random.random(len(close)), np.zeros_like(close)
    corner = (points.edges & 3 > 0) & (points.edges > 3)
    for kind, count in (~chosen, SAMPLE), (corner, SAMPLE // 2), (close, SAMPLE // 6):
        chosen |= kind & (draws * kind.sum() < count)
    return chosen


def _search(
    function: UserFunction, proposals: Proposals, rate: Callable[[Values], float], start: Values | None, thorough: bool
) -> Values:
    """Returns the best values that it finds, by changing a few at a time. It starts from the traced numbers."""
    captured = *function.arrays, *function.scalars
    best = start or {one.name: proposals.draw(one) for one in function.arrays}
    best = {one.name: function.examples[one.name] for one in function.scalars} | best
    order, loops = outside_reductions(function.expr)
    size = len(order) + sum(int(node.name) * len(loop) for node, loop in loops.items())
    steps = min(FEWEST_STEPS + STEPS_PER_VALUE * len(captured), MAX_STEPS, NODE_BUDGET // size + len(captured)) // (
        1 if thorough else 3
    )
    with np.errstate(all="ignore"):
        rating = rate(best)
        for step in range(MAX_STEPS if captured else 0):
            if step >= steps and rating >= 0:  # a negative rating is outside the domain, or has nothing visible
                break
            tried = best | proposals.change(captured[step % len(captured)])
            if (new := rate(tried)) >= rating:
                best, rating = tried, new
    return best


def _evaluate_all(roots: Sequence[Expr], points: _Points, values: Values) -> dict[Expr, Approximation]:
    order = outside_reductions(*roots)[0]
    return dict(zip(order, evaluate(*order, leaves=points.given(values)), strict=True))


def _rate_mask(root: Expr, points: _Points, values: Values, at_work: bool) -> float:
    if not len(points.row):
        return 0
    known = _evaluate_all([root], points, values)
    keeps, doubtful = (points.spread(x).astype(bool) for x in known[root])
    keeps = keeps & ~doubtful
    if not at_work or not keeps.any():
        return float(keeps.mean() or _coverage(root, known, values) - 2)
    counted = np.bincount(points.tile, points.whole | ~points.whole.any()) > 4  # a kernel masks the others anyway

    def classes(chosen: Any) -> NDArray[Any]:
        shown, hidden = (np.bincount(points.tile, chosen & x)[counted] > 0 for x in (keeps, ~keeps))
        return np.asarray(2 * shown + hidden)

    # An off-by-one error in classing shows only in a tile whose class rests on one of its edges.
    whole = classes(True)
    edges = sum((classes(points.edges & 1 << edge == 0) != whole).any() for edge in range(4))
    variety = 2 * len(np.unique(whole)) + edges / 2 + 2 * min(keeps.mean() / 0.3, 1)
    return float(variety + 6 * _coverage(root, known, values) + 2 * _sensitivity(root, known, points, values))


def _rate_score(roots: Sequence[Expr], points: _Points, values: Values, at_work: bool) -> float:
    if not len(points.row):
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


def _sensitivity(root: Expr, known: Mapping[Expr, Approximation], points: _Points, values: Values) -> float:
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
