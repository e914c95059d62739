"""A short random search for captured values that stay inside a function's domain, and put all of its graph to work.

No verdict rests on its success. The reference accepts anything in a row that has no defined result, and a check whose
cases all pass without showing anything gives no verdict.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.captured.points import SAMPLE, Points, points_of, sampled_points
from flashgen.checking.captured.proposals import NODE_BUDGET, Proposals, Values
from flashgen.checking.captured.ratings import USEFUL_ERROR, rate_mask, rate_score
from flashgen.checking.captured.tiles import TileGoal, TileSearch
from flashgen.checking.functions import evaluated_nodes, mask_outcome, outside_domain
from flashgen.checking.reference import Head
from flashgen.problem import Problem
from flashgen.spec.expr import KV_IDX, Q_IDX, SCORE, B, H
from flashgen.spec.expr.float64 import evaluate
from flashgen.spec.functions import CapturedArray, CapturedScalar
from flashgen.spec.score_mods import score_mod_for

FEWEST_STEPS, STEPS_PER_VALUE, MAX_STEPS = 40, 10, 160
ROUNDS = 3


class Invention(NamedTuple):
    arrays: dict[str, NDArray[Any]]
    scalars: dict[str, Any]
    undefined: float  # the share of visible scores outside the score function's domain, or 1 if most bounds are loose


def invent(
    problem: Problem,
    heads: Sequence[Head],
    tile: tuple[int, int],
    random: np.random.Generator,
    at_work: bool = True,
    goal: TileGoal | None = None,
) -> Invention:
    """Returns values for the problem's functions. Unless they are to be `at_work`, they change the scores least.
    With a `goal`, the mask's values serve that alone."""
    points, values, undefined = points_of(problem, heads, tile), {}, 0.0
    extents = {index: int(np.max(points.leaves[index.name].value, initial=0)) + 1 for index in (B, H, Q_IDX, KV_IDX)}
    if mask := problem.mask_mod:
        proposals = Proposals(mask, extents, tile, random)
        if goal:
            values = TileSearch(problem, heads, goal, proposals).values()
        else:
            sample = points.only(sampled_points(points, random) & ~points.listed_full)
            values = _search(proposals, functools.partial(rate_mask, mask.expr, sample), at_work)
        points = points.only(~points.spread(mask_outcome(mask, points.given(values), points.listed_full)[0]))
    if score := problem.score_mod:
        own, undefined = _score_values(problem, Proposals(score, extents, tile, random), points, random, at_work)
        values |= own
    arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
    return Invention(arrays, {name: value for name, value in values.items() if name not in arrays}, undefined)


def _score_values(
    problem: Problem, proposals: Proposals, points: Points, random: np.random.Generator, at_work: bool
) -> tuple[Values, float]:
    """Searches on a sample, and tries the result on every score. Those that leave the domain join the next sample."""
    composed, chosen, values = score_mod_for(problem.spec), sampled_points(points, random), None
    roots = composed.expr, *[composed.derivative] * problem.backward
    for _ in range(ROUNDS):
        values = _search(proposals, functools.partial(rate_score, roots, points.only(chosen)), at_work, values)
        logit, *derivative = evaluate(*roots, leaves=points.given(values))
        outside = points.spread(outside_domain(logit, next(iter(derivative), None)))
        if not outside.any() or outside[chosen].any():
            break
        chosen[random.choice(np.flatnonzero(outside), SAMPLE // 10)] = True
    loose = ~np.less(logit.error, USEFUL_ERROR + 16 * points.leaves[SCORE.name].error)
    return values or {}, 1.0 if 2 * loose.sum() > len(outside) else float(outside.sum() / max(len(outside), 1))


def _search(
    proposals: Proposals, rate: Callable[[Values, bool], float], at_work: bool, start: Values | None = None
) -> Values:
    """Returns the best values that it finds, by changing a few at a time. It starts from the traced numbers."""
    function = proposals.function
    captured: list[CapturedArray | CapturedScalar] = [*function.arrays, *function.scalars]
    best = start or proposals.first()
    steps = min(
        FEWEST_STEPS + STEPS_PER_VALUE * len(captured), NODE_BUDGET // evaluated_nodes(function) + len(captured)
    )
    with np.errstate(all="ignore"):
        rating = rate(best, at_work)
        for step in range(MAX_STEPS if captured else 0):
            if step >= (steps if at_work else steps // 3) and rating >= 0:
                break
            tried = best | proposals.change(captured[step % len(captured)])
            if (new := rate(tried, at_work)) >= rating:
                best, rating = tried, new
    return best
