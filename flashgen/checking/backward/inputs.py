"""What a backward case is given beside Q, K and V, and what it should return."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.backward.added import added_gradient
from flashgen.checking.backward.reference import Shares, attend, exact_rows, finished, shares
from flashgen.checking.inputs import Case, Inputs
from flashgen.checking.reference import Arithmetic, Bounded, rounded

EDGE_GAIN = 8


class Given(NamedTuple):
    """The backward inputs of one sequence. O and the LSE are exact, rounded to the types that store them."""

    dout: NDArray[Any]  # (rows, heads, dim)
    out: NDArray[Any]
    lse: NDArray[Any]  # (heads, rows)
    dlse: NDArray[Any]


def gradient_shape(inputs: Inputs, name: str) -> tuple[int, ...]:
    """Returns the shape of the gradient of a feature's array. A bias may be a view that broadcasts without its own."""
    problem = inputs.problem
    whole = problem.batch, problem.heads, problem.seqlen_q, problem.seqlen_k
    return whole if name == "mask" and inputs.whole_dmask else inputs.arrays[name].shape


def given_for(case: Case, inputs: Inputs) -> list[Given]:
    """Returns each sequence's inputs. dO has a mean, so that the terms of dV do not cancel. It is greater at the edges
    of a tile of queries, so that one score too many or too few there stands out from the rounding of the others."""
    problem, form, random = case.problem, case.backward, np.random.default_rng(case.seed + 1)
    sequences = []
    for batch, q in enumerate(inputs.q):
        rows = np.arange(len(q))
        at_edge = ((rows + 1) % form.tile <= 1) | (rows == len(q) - 1)
        gain = form.gain * np.where(at_edge, EDGE_GAIN, 1)
        dout = gain[:, None, None] * random.normal(0.5, 1, (len(q), problem.heads, problem.value_dim))
        dlse = gain * form.dlse * np.sqrt(problem.value_dim) * random.normal(0.25, 0.5, (problem.heads, len(q)))
        out, lse = zip(*(attend(problem, inputs.head(batch, head)) for head in range(problem.heads)), strict=True)
        sequences.append(
            Given(
                rounded(dout, problem.dtype),
                rounded(np.stack(out, axis=1), problem.spec.dtypes.out),
                np.array(lse, np.float32),
                dlse.astype(np.float32),
            )
        )
    return sequences


def expected_gradients(
    inputs: Inputs, given: list[Given], arithmetic: Arithmetic
) -> Iterator[tuple[str, int, int, Bounded]]:
    """Yields each gradient's name, sequence, head and (rows, dim) values. A feature's belongs to sequence 0."""
    problem, group = inputs.problem, inputs.problem.spec.group
    parts: dict[tuple[int, int], Shares] = {}
    for batch, (dout, out, lse, dlse) in enumerate(given):
        for h in range(problem.heads):
            head = inputs.head(batch, h)
            rows = exact_rows(problem, head, dout[:, h], out[:, h], lse[h], dlse[h])
            parts[batch, h] = shares(problem, head, rows, arithmetic)

    def gradient(name: str, batch: int, head: int, pairs: list[tuple[int, int]]) -> tuple[str, int, int, Bounded]:
        sums = [getattr(parts[pair], name) for pair in pairs]
        return name, batch, head, finished(name, sums, inputs.scale, arithmetic)

    for batch, h in parts:
        yield gradient("dq", batch, h, [(batch, h)])
        if h % group == 0:
            for name in "dk", "dv":
                yield gradient(name, batch, h // group, [(batch, h + member) for member in range(group)])
        for arg in problem.spec.summed_gradients if batch == 0 else ():
            yield gradient(arg.gradient.name, 0, h, [(sequence, h) for sequence in range(len(given))])
    for arg in problem.spec.added_gradients:
        heads = ((inputs.head(*pair), part) for pair, part in parts.items())
        yield arg.gradient.name, 0, 0, added_gradient(arg.name, gradient_shape(inputs, arg.name), heads)
