"""The kernel that merges results over disjoint keys. It is in the same binary as the copy."""

import math
from collections.abc import Sequence

from flashgen.kernels.copy import (
    DTYPE_CODES,
    MAX_STATES,
    NO_ARRAY,
    NamedView,
    View,
    array_field,
    chunks_in,
    plan_chunks,
)
from flashgen.launch import Launch, Schedule

State = tuple[NamedView, NamedView]  # an output, and an LSE with the same first three axes and then one column


def plan_merge(states: Sequence[State], merged: State) -> Schedule:
    """Returns one launch for up to MAX_STATES states. More are merged in turn, with an fp32 state in between."""
    launches: list[Launch] = []
    scratch: dict[str, int] = {}
    rest = list(states)
    while len(rest) > MAX_STATES:
        turn = len(launches) % 2  # a launch must not write the state that it reads
        out, lse = (_in_fp32(f"{array.name} {turn}", array.view.shape) for array in merged)
        scratch |= {array.name: 4 * math.prod(array.view.shape) for array in (out, lse)}
        launches.append(_launch(rest[:MAX_STATES], (out, lse)))
        rest[:MAX_STATES] = [(out, lse)]
    return Schedule((*launches, _launch(rest, merged)), scratch)


def _in_fp32(name: str, shape: tuple[int, ...]) -> NamedView:
    return NamedView(name, View(shape, tuple([math.prod(shape[axis + 1 :]) for axis in range(4)])), "float32")


def _launch(states: Sequence[State], merged: State) -> Launch:
    outs, lses = zip(*states, *[(NO_ARRAY, NO_ARRAY)] * (MAX_STATES - len(states)), strict=True)
    arrays, view = (*merged, *outs, *lses), merged[0].view
    scalars = (
        *array_field("strides", "q", [step for array in arrays for step in array.view.strides]),
        *array_field("dtypes", "i", [DTYPE_CODES[out.dtype] for out in (merged[0], *outs)]),
        *array_field("sizes", "i", [len(states), chunks_in(view.shape), *view.shape[1:]]),
    )
    return plan_chunks("merge_states", chunks_in(view.shape), arrays, scalars)
