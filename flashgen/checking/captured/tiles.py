"""A mask's values under which a tile's class is easy to get wrong. Random tables almost never have such a tile.

Either one row or key at its edge decides the class, or the tile is empty or full although its tables are irregular, so
that range analysis may not settle it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flashgen.checking.captured.proposals import NODE_BUDGET, Proposals, Values, stored_as
from flashgen.checking.functions import INDICES, evaluated_nodes, leaves_of
from flashgen.checking.reference import Head, unmodified
from flashgen.problem import Problem
from flashgen.spec.expr import LANE, nodes
from flashgen.spec.expr.float64 import evaluate, gather_indices
from flashgen.spec.functions import CapturedArray

MAX_STEPS = 120


class TileGoal(NamedTuple):
    visible: bool  # whether the tile is to be full or empty, but for its edge
    axis: int | None = None  # of that edge, if it has one: 0 for a row, and 1 for a key
    place: int = 0  # 0 for the first, and -1 for the last


class TileSearch:
    """Finds the values for a case that has one sequence of whole tiles."""

    def __init__(self, problem: Problem, heads: Sequence[Head], goal: TileGoal, proposals: Proposals) -> None:
        self.goal, self.proposals, self.function = goal, proposals, proposals.function
        leaves, hidden, _ = unmodified(problem, heads[0], "fp32")
        # The queries and the keys, with a row for each tile.
        self.indices = [leaves[x].value.reshape(-1, size) for x, size in zip(INDICES[2:], proposals.tile, strict=True)]
        queries, keys = self.indices
        self.is_usable = ~hidden.reshape(*queries.shape, *keys.shape).any(axis=(1, 3))
        self.heads = np.arange(len(heads)).reshape(-1, 1, 1, 1, 1)
        self.sample = 0, self.heads, _sampled(queries)[:, :, None, None], _sampled(keys)

    def values(self) -> Values:
        """If no edge can spoil a tile of the wanted class, this tries the other class."""
        with np.errstate(all="ignore"):
            values, found = self._run(self.goal.visible)
            return values if found or self.goal.axis is None else self._run(not self.goal.visible)[0]

    def _run(self, visible: bool) -> tuple[Values, bool]:
        """Starts from constant arrays, and keeps each change that is no worse."""
        best = self.proposals.first()
        best |= {array.name: np.ones_like(best[array.name]) for array in self.function.arrays}
        rating = self._rate(best, visible)
        for _ in range(min(MAX_STEPS, NODE_BUDGET // evaluated_nodes(self.function))):
            if rating[0]:
                break
            tried = best | self._change(best, *(self.proposals.pick(*tiles) for tiles in self.indices))
            if (new := self._rate(tried, visible)) >= rating:
                best, rating = tried, new
        return best, rating[0]

    def _rate(self, values: Values, visible: bool) -> tuple[Any, ...]:
        """Returns whether the search can end, and then how close it is."""
        keeps = evaluate(self.function.expr, leaves=leaves_of(values, self.sample))[0].value
        differs = np.broadcast_arrays(keeps != visible, *self.sample)[0]
        in_tile = differs.sum(axis=(0, 2, 4))[self.is_usable]
        if self.goal.axis is None:
            return False, (in_tile == 0).sum(), sum(len(np.unique(values[x.name])) for x in self.function.arrays)
        on_edge = np.take(differs, [self.goal.place], 2 + 2 * self.goal.axis).sum(axis=(0, 2, 4))[self.is_usable]
        return ((on_edge > 0) & (on_edge == in_tile)).any(), -(in_tile - on_edge).min(initial=differs.size)

    def _change(self, values: Values, queries: Any, keys: Any) -> Values:
        """Returns a new number, or an array that is new at one corner of this tile's edge, in all of the tile, or
        everywhere. The value is close to one that the function computes at that corner, and may compare with it."""
        pick, order, values = self.proposals.pick, nodes(self.function.expr), values | {LANE.name: 0}
        q, kv = (x[self.goal.place if at == self.goal.axis else pick(0, -1)] for at, x in enumerate((queries, keys)))
        computed = evaluate(*(x for x in order if x.type != "bool"), leaves=leaves_of(values, (0, 0, q, kv)))
        near = 0, q - kv, kv - q, *(x.value for x in computed if abs(1.0 * x.value) <= 2 * self.proposals.length)
        value = pick(*near) + pick(-1, 0, 1)

        captured = pick(*self.function.arrays, *self.function.arrays, *self.function.scalars)
        if not isinstance(captured, CapturedArray):
            return self.proposals.with_alike(captured, int(value) if captured.type == "int" else float(value))
        value = stored_as(pick(0, 1) if captured.type == "bool" else np.asarray(value), captured.dtype)
        if not (scores := pick((q, kv), (q, kv), (queries[:, None], keys), None)):
            return {captured.name: np.full_like(self.proposals.draw(captured), value)}
        array, read = values[captured.name].copy(), pick(*(x for x in order if x.name == captured.name))
        array[gather_indices(read, leaves_of(values, (0, self.heads, *scores)))] = value
        return {captured.name: array}


def _sampled(indices: Any) -> Any:
    """Returns some of each tile's indices: those at its ends, and every seventh."""
    places = np.arange(indices.shape[1])
    return indices[:, (np.minimum(places, places[::-1]) < 3) | (places % 7 == 0)]
