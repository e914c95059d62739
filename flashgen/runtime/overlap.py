"""Whether arrays share memory. A kernel reads and writes in no fixed order, so its outputs must not overlap."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from flashgen.errors import ArgumentError
from flashgen.runtime.arrays.base import TensorDesc, TensorRef, raw_view

_MAX_WORK = 10_000  # candidates that NumPy's solver may try; slices of a packed buffer take a handful
_FAR = 1 << 62  # an address with room on both sides


class Pair(NamedTuple):
    """Two arrays that must be apart. They are, unless the first's address less the second's is between the bounds."""

    written: str
    other: str
    low: int
    high: int


def _span(form: TensorDesc) -> tuple[int, int]:
    """Returns the offsets from the array's address of its first byte, and of the one after its last."""
    reaches = [(size - 1) * stride for size, stride in zip(form.shape, form.byte_strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + form.itemsize


def pairs_to_check(arrays: Mapping[str, TensorRef], written: Sequence[str]) -> list[Pair]:
    written = [name for name in written if name in arrays]
    spans = {name: _span(operand.form) for name, operand in arrays.items()} if written else {}
    return [
        Pair(name, other, low - spans[name][1], high - spans[name][0])
        for index, name in enumerate(written)
        for other, (low, high) in spans.items()
        if other not in written[: index + 1]
    ]


def check_apart(pairs: Sequence[Pair], arrays: Mapping[str, TensorRef]) -> None:
    """Refuses overlapping arrays. Addresses are not part of a prepared call, so this runs every time."""
    for name, other, low, high in pairs:
        distance = arrays[name].address - arrays[other].address
        if low < distance < high and _interleaved_overlap(arrays[name].form, arrays[other].form, distance):
            # Latent attention keeps one cache. Both appends then write the same values to the same places.
            if (
                (name, other) == ("k_cache", "v_cache")
                and _same_rows(arrays, name, other)
                and _same_rows(arrays, *"kv")
            ):
                continue
            raise ArgumentError(f"{name} overlaps {other} in memory: {name} is written, so give it memory of its own")


def is_first_columns(part: TensorDesc, whole: TensorDesc) -> bool:
    """Returns whether `part` is `whole[..., :n]`, if both start at one address and differ only in their last size."""
    axes = len(part.shape) - (part.shape[-1] == 1)
    return part.shape[-1] <= whole.shape[-1] and part.byte_strides[:axes] == whole.byte_strides[:axes]


def _same_rows(arrays: Mapping[str, TensorRef], first: str, second: str) -> bool:
    a, b = arrays[first], arrays[second]
    return (a.address, a.form.byte_strides) == (b.address, b.form.byte_strides)


@functools.lru_cache(maxsize=1024)  # the K and V halves of one cache ask on every call
def _interleaved_overlap(a: TensorDesc, b: TensorDesc, distance: int) -> bool:
    """Returns whether the arrays share a byte, and True if it would take too long to tell."""
    views = raw_view(TensorRef(a, _FAR + distance, None)), raw_view(TensorRef(b, _FAR, None))
    try:  # the solver looks only at addresses and strides
        return np.shares_memory(*views, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except (np.exceptions.TooHardError, OverflowError):
        return True


def overlaps_itself(form: TensorDesc) -> bool:
    """Returns False if each stride exceeds all that the smaller strides cover, as in any slice of a dense array."""
    if not form.size:
        return False
    covered = form.itemsize
    for stride, size in sorted(zip(map(abs, form.byte_strides), form.shape, strict=True)):
        if size > 1 and stride < covered:
            return True
        covered += (size - 1) * stride
    return False
