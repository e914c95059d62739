"""The gradients of a bias, of ALiBi's slopes and of captured arrays, which are added up from those of the logits."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from flashgen.checking.backward.reference import Shares, Sum, finished, multiply
from flashgen.checking.functions import Read
from flashgen.checking.reference import Arithmetic, Bounded, Floats, Head


def added_gradient(name: str, shape: tuple[int, ...], heads: Iterable[tuple[Head, Shares]]) -> Bounded:
    """Returns the gradient of the named array, as one row for each index but the last."""
    sums = np.zeros((4, math.prod(shape)))
    for head, shares in heads:
        for read in _reads(name, shape, head, shares):
            sums += _scattered(read, shape, shares.dlogits)
    return finished(name, [Sum(*sums.reshape(4, -1, shape[-1] if shape else 1))], 1, Arithmetic.of("fp32"))


def _reads(name: str, shape: tuple[int, ...], head: Head, shares: Shares) -> Iterator[Read]:
    """Yields each place at which the logits read the array."""
    indices: Any = head.batch, head.head, head.rows[:, None], np.arange(len(head.k))
    for read in [Read(name)] if name == "mask" else shares.reads:
        if read.name == name:
            broadcast = tuple(index % size for index, size in zip(indices, shape, strict=False))
            yield read._replace(indices=broadcast) if read.indices is None else read


def _scattered(read: Read, shape: tuple[int, ...], dlogits: Floats) -> Floats:
    """Returns the fields of a Sum, for each element of the array."""
    visible, size = dlogits[2] > 0, math.prod(shape)

    def of_visible(values: Any) -> Any:
        return np.broadcast_to(values, visible.shape)[visible]

    places = of_visible(np.ravel_multi_index(read.indices, shape) if read.indices else 0)
    with np.errstate(invalid="ignore", over="ignore"):
        terms, errors = multiply(*dlogits[:2, visible], *map(of_visible, read.partial))
    known = np.isfinite(terms) & np.isfinite(errors)
    terms, errors = np.where(known, terms, 0), np.where(known, errors, np.inf)
    sums = np.array([np.bincount(places, x, size) for x in (terms, errors, np.abs(terms), None)], np.float64)
    if (doubtful := of_visible(read.doubtful)).any():  # rounding decides which element these terms go to
        sums[1] += (np.abs(terms) + errors)[doubtful].sum()
        sums[3] += doubtful.sum()
    return sums
