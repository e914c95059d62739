"""What the reference and the cases need to know of a user's score and mask functions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.problem import AttentionSpec
from flashgen.spec import expr
from flashgen.spec.expr import KV_IDX, LANE, Q_IDX, B, Expr, H
from flashgen.spec.expr.float64 import Approximation, evaluate, gather_indices
from flashgen.spec.expr.graph import outside_reductions
from flashgen.spec.functions import UserFunction
from flashgen.spec.score_mods import score_mod_for

Leaves = Mapping[str, Approximation]

INDICES = B.name, H.name, Q_IDX.name, KV_IDX.name
MAX_REACH = 2**13  # no case is made longer than this for the sake of a constant
_FP32_MAX = float(np.finfo(np.float32).max)


class Read(NamedTuple):
    """One place at which the logits read an array. Its fields broadcast to (rows, keys)."""

    name: str
    partial: Approximation = Approximation(1.0)  # the logit's derivative by what is read
    indices: tuple[Any, ...] | None = None  # None for an array whose axes are those of the scores
    doubtful: Any = False  # whether rounding decides an index


def leaves_of(values: Mapping[str, Any], indices: tuple[Any, ...]) -> Leaves:
    """Returns the leaves of a mask function, from what it captures and from b, h, q_idx and kv_idx."""
    return {name: Approximation(value) for name, value in (*values.items(), *zip(INDICES, indices, strict=True))}


def mask_outcome(mask_mod: UserFunction, leaves: Leaves, exempt: Any) -> tuple[Any, Any]:
    """Returns where the function surely hides a score, and where rounding decides."""
    keeps, error = evaluate(mask_mod.expr, leaves=leaves)[0]
    doubtful = np.not_equal(error, 0) & ~np.asarray(exempt)
    return ~(keeps | exempt | doubtful), doubtful


def outside_domain(logit: Approximation, derivative: Approximation | None) -> NDArray[np.bool_]:
    """Returns where fp32 may have no logit, or no derivative. A logit that is surely -inf only hides its key."""
    with np.errstate(invalid="ignore"):
        fits = (np.abs(logit.value) <= _FP32_MAX) & np.isfinite(logit.error)
        if derivative is not None:
            fits = fits & (np.abs(derivative.value) + derivative.error <= _FP32_MAX)
        return np.asarray(~fits & ~((logit.value == -np.inf) & np.equal(logit.error, 0)))


def reads(spec: AttentionSpec, leaves: Leaves) -> list[Read]:
    """Returns the reads of ALiBi's slopes and of captured arrays whose gradients are wanted."""
    found = []
    for load, factor, count in _wanted_loads(spec):
        for lane in range(count):
            here = {**leaves, LANE.name: Approximation(lane)}
            partial, *indices = evaluate(factor, *load.args, leaves=here)
            doubtful = np.not_equal(sum(index.error for index in indices), 0)
            places = gather_indices(load, here) if load.op == "gather" else None
            found.append(Read(load.name, partial, places, doubtful))
    return found


def _wanted_loads(spec: AttentionSpec) -> list[expr.LoadGradient]:
    names = [arg.name for arg in spec.added_gradients]
    return expr.gradients(score_mod_for(spec).expr, names) if names else []


def captured_gradients_repeat(spec: AttentionSpec) -> bool:
    """Returns whether `deterministic` serves the class, which needs each wanted element to belong to whole heads."""
    indices = (index for wanted in _wanted_loads(spec) for index in wanted.load.args)
    return not any(node.op in ("index", "input", "lane") and node not in (B, H) for node in expr.nodes(*indices))


def evaluated_nodes(function: UserFunction) -> int:
    """Returns the nodes of a function, counting those of a reduction once for each of its steps."""
    order, loops = outside_reductions(function.expr)
    return len(order) + sum(int(node.name) * len(loop) for node, loop in loops.items())


def compiled_reach(spec: AttentionSpec, indices: tuple[Expr, ...] = (Q_IDX, KV_IDX), most: int = MAX_REACH) -> int:
    """Returns the value of these indices past which the functions' compiled divisors and shifts all have an effect."""
    steps: dict[Expr, int] = {}  # how far an index must move to change each node
    periods = [0]
    for node in expr.nodes(*(function.expr for function in spec.functions)):
        steps[node] = max((steps[arg] for arg in node.args), default=int(node in indices))
        if node.op in ("floordiv", "mod", "shr") and node.args[1].op == "constant":
            constant = abs(int(node.args[1].name))
            periods.append(steps[node] * (1 << min(constant, 63) if node.op == "shr" else constant))
            steps[node] = steps[node] if node.op == "mod" else periods[-1]
    return max(period for period in periods if period <= most)
