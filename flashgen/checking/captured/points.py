"""The scores of a case as one flat list, on which invented values are tried."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.functions import INDICES
from flashgen.checking.reference import Head, unmodified
from flashgen.problem import Problem
from flashgen.spec.expr import BIAS, KV_IDX, Q_IDX, Q_POS, SCORE
from flashgen.spec.expr.float64 import Approximation
from flashgen.spec.score_mods import score_mod_for

SAMPLE = 600  # the scores on which values are rated, beside the corners of tiles and the diagonal


class Points(NamedTuple):
    """Scores that no built-in option hides. Each array has one element for each."""

    leaves: dict[str, Approximation]
    tile: NDArray[Any]
    corner: NDArray[Any]  # whether it is one of the four scores at a corner of its tile
    whole: NDArray[Any]  # whether its tile has all of its rows and keys
    listed_full: NDArray[Any]

    def only(self, chosen: NDArray[Any]) -> "Points":
        leaves = {name: Approximation(*(x[chosen] if np.ndim(x) else x for x in v)) for name, v in self.leaves.items()}
        return Points(leaves, *(x[chosen] for x in self[1:]))

    def given(self, values: Mapping[str, Any]) -> dict[str, Approximation]:
        return self.leaves | {name: Approximation(value) for name, value in values.items()}

    def spread(self, values: Any) -> NDArray[Any]:
        return np.broadcast_to(values, self.tile.shape)


def points_of(problem: Problem, heads: Sequence[Head], tile: tuple[int, int]) -> Points:
    names = SCORE.name, Q_POS.name, *INDICES, *score_mod_for(problem.spec).arrays
    parts, first_tile = [], 0
    for head in heads:
        leaves, hidden, listed_full = unmodified(problem, head, problem.spec.dtypes.mma)
        rows, keys = head.rows[:, None], head.key_indices
        across = len(keys) // tile[1] + 1
        tiles = first_tile + rows // tile[0] * across + keys // tile[1]
        whole = (rows < head.seqlen_q // tile[0] * tile[0]) & (keys < len(keys) // tile[1] * tile[1])
        corner = ((rows + 2) % tile[0] < 4) & ((keys + 2) % tile[1] < 4)
        fields = [tiles, corner, whole, listed_full, leaves[SCORE.name].error]
        fields += [leaves[name].value for name in names]
        parts.append([np.broadcast_to(field, hidden.shape)[~hidden] for field in fields])
        first_tile += (head.seqlen_q // tile[0] + 1) * across
    tiles, corner, whole, listed_full, score_error, *values = map(np.concatenate, zip(*parts, strict=True))
    found = {name: leaves[name] for name in score_mod_for(problem.spec).scalars} | {BIAS.name: Approximation(0.0)}
    found |= {name: Approximation(value) for name, value in zip(names, values, strict=True)}
    found[SCORE.name] = Approximation(values[0], score_error)
    return Points(found, tiles, corner, whole, listed_full)


def sampled_points(points: Points, random: np.random.Generator) -> NDArray[np.bool_]:
    """Returns which points to rate on: some of all, of the corners, and of those that are close to the diagonal."""
    close = np.abs(points.leaves[Q_IDX.name].value - points.leaves[KV_IDX.name].value) <= 2
    draws, chosen = random.random(len(close)), np.zeros_like(close)
    for kind, count in (~chosen, SAMPLE), (points.corner, SAMPLE // 2), (close, SAMPLE // 6):
        chosen |= kind & (draws * kind.sum() < count)
    return np.asarray(chosen)
