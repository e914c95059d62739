"""Whether arrays share memory. A kernel reads and writes in no fixed order, so its outputs must not overlap."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.errors import ArgumentError
from flashgen.runtime.arrays.base import TensorDesc, TensorRef, raw_view
from flashgen.tracing import settled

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
        near = (low < distance) & (distance < high)  # a fast path then has one guard, whichever array comes first
        if near and _interleaved_overlap(arrays[name].form, arrays[other].form, distance := settled(distance)):
            if (name, other) == ("k_cache", "v_cache") and _may_share_a_buffer(arrays, distance):
                continue
            raise ArgumentError(f"{name} overlaps {other} in memory: {name} is written, so give it memory of its own")


def _may_share_a_buffer(arrays: Mapping[str, TensorRef], distance: int) -> bool:
    """Returns whether a K cache and a V cache that overlap can still take new rows."""
    if not distance:  # latent attention keeps one cache, and V's new rows must be part of K's too
        return _same_rows(arrays, "k_cache", "v_cache") and _same_rows(arrays, "k", "v")
    return _each_slot_is_apart(arrays["k_cache"].form, arrays["v_cache"].form, distance)


@functools.lru_cache(maxsize=1024)
def _each_slot_is_apart(k: TensorDesc, v: TensorDesc, distance: int) -> bool:
    """Returns whether no slot's K overlaps the same slot's V. If both step alike, the first slot speaks for all."""
    return k.byte_strides[:2] == v.byte_strides[:2] and not _collide(k, v, distance, *np.zeros((2, 1), np.int64))


def caches_overlap(arrays: Mapping[str, TensorRef]) -> bool:
    """Returns whether K's cache and V's share memory, other than as one latent cache."""
    k, v = arrays["k_cache"], arrays["v_cache"]
    return k.address != v.address and _interleaved_overlap(k.form, v.form, k.address - v.address)


def check_rows_apart(arrays: Mapping[str, TensorRef], pages: NDArray[Any], rows: NDArray[Any]) -> None:
    """Refuses to write these rows of caches that overlap, if a row of K would land on a row of V."""
    k, v = arrays["k_cache"], arrays["v_cache"]
    if _collide(k.form, v.form, k.address - v.address, pages, rows):
        raise ArgumentError(
            "k_cache overlaps v_cache in memory, and a new row of K would land on one of V: use slots that are apart"
        )


def _collide(k: TensorDesc, v: TensorDesc, distance: int, pages: NDArray[Any], rows: NDArray[Any]) -> bool:
    """Returns whether these rows of K share a byte with the same rows of V, whose address is `distance` less."""

    def runs(form: TensorDesc, address: int) -> tuple[NDArray[Any], int]:
        """Returns where each run of adjacent bytes starts, in order, and their one length."""
        (_, _, heads, width), (page, row, head, column) = form.shape, form.byte_strides
        run = width if column == form.itemsize else 1
        within = np.arange(heads)[:, None] * head + np.arange(0, width, run) * column
        return np.sort((address + pages * page + rows * row)[:, None, None] + within, None), run * form.itemsize

    (k_starts, k_bytes), (v_starts, v_bytes) = runs(k, distance), runs(v, 0)
    return bool((v_starts.searchsorted(k_starts - v_bytes, "right") < v_starts.searchsorted(k_starts + k_bytes)).any())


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
