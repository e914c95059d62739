"""Checks the values of the small arrays that are on the host. The kernels clamp those that are on the GPU."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashgen.arithmetic import ceil_div
from flashgen.errors import ArgumentError
from flashgen.runtime.arrays import TensorRef
from flashgen.runtime.arrays.base import numpy_dtype
from flashgen.runtime.arrays.libraries import dtype_name
from flashgen.runtime.bind import BoundCall
from flashgen.runtime.overlap import caches_overlap, check_rows_apart
from flashgen.runtime.request import SMALL_ARRAYS, without_repeats
from flashgen.runtime.validation import DIVIDES, quantises
from flashgen.scalars import counted
from flashgen.spec.features import FEATURE_ARGS

Values = NDArray[Any]
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_NO_INDEX, _LARGEST_INDEX = np.array(-1), np.array(2**31 - 1)  # NumPy takes an array faster than a number


def check_contents(
    bound: BoundCall, host_arrays: Mapping[str, Values], arrays: Mapping[str, TensorRef]
) -> tuple[int, int]:
    """Returns the problem's two lengths, lowered to the bucket of the longest sequence where that can be seen."""
    problem, sizes, options = bound.problem, bound.sizes, bound.options
    for name, values in host_arrays.items():
        if SMALL_ARRAYS.get(name) == "float32":
            _check_numbers(name, values)
            if name in ("k_descale", "v_descale") and quantises(bound.forms):
                _refuse(name, values, values.astype(np.float32) == 0, DIVIDES)
    if "slots" in host_arrays:
        _check_slots(host_arrays["slots"], sizes["capacity"], arrays)
    if "slots" in bound.forms:
        return 0, 0
    if problem.block_mask:
        _check_block_lists(host_arrays, ceil_div(problem.seqlen_k, options["block_size_kv"]))
    queries = None
    if "cu_seqlens_q" in host_arrays:
        queries = _lengths_between("cu_seqlens_q", host_arrays["cu_seqlens_q"], sizes["total_q"])
    keys = _key_counts(bound, host_arrays)
    if keys is not None and "block_table" in host_arrays:
        _check_pages(bound, host_arrays["block_table"], keys, queries)
    if sizes["appended"] and "cache_seqlens" in host_arrays:
        _check_new_rows_apart(bound, host_arrays, arrays)
    if "rotary_cos" in bound.forms:
        _check_positions(bound, host_arrays)
    return (
        _bucket(None if "max_seqlen_q" in options else queries, problem.seqlen_q),
        _bucket(None if "max_seqlen_k" in options else keys, problem.seqlen_k),
    )


def for_the_device(name: str, values: Values) -> Values:
    """Returns the values as the kernels read them. An unused entry may be too large, and must not wrap into range."""
    if name not in SMALL_ARRAYS:
        return np.asarray(without_repeats(values), numpy_dtype(dtype_name(values.dtype)), order="C")
    if SMALL_ARRAYS[name] != "int32":
        return values.astype(SMALL_ARRAYS[name], order="C")
    clamped: Values = np.maximum(np.minimum(values, _LARGEST_INDEX), _NO_INDEX)
    return clamped.astype(np.int32, order="C")


def _bucket(lengths: Values | None, bound: int) -> int:
    """Returns the longest length, rounded up so that one prepared call serves many steps of decoding."""
    return bound if lengths is None else min(1 << (int(lengths.max(initial=1)) - 1).bit_length(), bound)


def _refuse(name: str, values: Values, wrong: Values, reason: str) -> None:
    if np.count_nonzero(wrong):  # several times as quick as `any`
        index = tuple(np.argwhere(wrong)[0].tolist())
        raise ArgumentError(f"{name}{list(index) if index else ''} is {values[index]}{reason}")


def _check_numbers(name: str, values: Values) -> None:
    if meaning := FEATURE_ARGS[name].minus_infinity:
        wrong = ~(np.abs(values) <= _LARGEST_FLOAT) & (values != -np.inf)
        _refuse(name, values, wrong, f": it must be finite and fit fp32, or be -inf for {meaning}")
    else:
        _refuse(name, values, ~(np.abs(values) <= _LARGEST_FLOAT), ": it must be finite and fit fp32")


def _lengths_between(name: str, offsets: Values, rows: int | None) -> Values:
    _refuse(name, offsets, offsets[:1] != 0, ": offsets start at 0")
    steps = np.concatenate(([False], offsets[1:] < offsets[:-1]))
    _refuse(name, offsets, steps, ", less than the one before: pass the running sum of the lengths")
    if rows is not None:
        _refuse(
            name, offsets, offsets > rows, f", and {name[-1]} has {counted(rows, 'row')}: no sequence may pass the end"
        )
    return offsets[1:] - offsets[:-1]


def _key_counts(bound: BoundCall, host_arrays: Mapping[str, Values]) -> Values | None:
    """Returns how many keys each sequence attends to, if the host can tell. It may be one count for all."""
    capacity, appended = bound.sizes["capacity"], bound.sizes["appended"]
    paged = bound.problem.page_size is not None
    room, reason = capacity - appended, f"a sequence's cache holds {counted(capacity, 'row')}"
    name = "seqused_k" if bound.problem.varlen else "cache_seqlens"
    spans = None
    if "cu_seqlens_k" in host_arrays:
        spans = _lengths_between("cu_seqlens_k", host_arrays["cu_seqlens_k"], None if paged else capacity)

    if name in host_arrays:
        lengths = host_arrays[name]
        if spans is not None and not paged:
            _refuse(name, lengths, lengths > spans, ", more than cu_seqlens_k gives that sequence: pass at most that")
        appending = f", and {counted(appended, 'more is', 'more are')} appended" if appended else ""
        _refuse(name, lengths, lengths > room, f"{appending}, but {reason}: use a larger cache, or a shorter length")
        return np.where(lengths < 0, 0, lengths + appended) if appended else np.maximum(lengths, 0)
    if name in bound.forms:
        return None
    if spans is not None:
        _refuse("the length from cu_seqlens_k", spans, spans > room, f", but {reason}: use a wider block_table")
    return np.array(capacity) if bound.problem.kvcache else spans


def _check_pages(bound: BoundCall, table: Values, keys: Values, queries: Values | None) -> None:
    """A page is used if it holds a key that some query's window reaches, or a new row."""
    problem, pages, page_size = bound.problem, bound.sizes["pages"], bound.sizes["page_size"]
    starts = np.arange(table.shape[1]) * page_size
    used = starts < keys.reshape(-1, 1)
    if problem.window and problem.causal != "top_left":
        # Where only the device knows how many queries a sequence has, the last one's window is all that is certain.
        rows = (1 if queries is None else queries) if problem.varlen else problem.seqlen_q
        first = keys - np.maximum(rows + problem.reach[0], bound.sizes["appended"])
        used = used & (starts + page_size > first.reshape(-1, 1))
    reason = f", and the cache has {counted(pages, 'page')}: every entry that a sequence uses must name one of them"
    _refuse("block_table", table, used & ((table < 0) | (table >= pages)), reason)


def _check_block_lists(host_arrays: Mapping[str, Values], blocks: int) -> None:
    for count_name, name in ("kv_num_blocks", "kv_indices"), ("full_kv_num_blocks", "full_kv_indices"):
        if count_name in host_arrays and name in host_arrays:
            counts, indices = host_arrays[count_name], host_arrays[name]
            width = indices.shape[-1]
            reason = f", and a row of {name} has {counted(width, 'entry', 'entries')}: count from 0 to that many"
            _refuse(f"block_mask.{count_name}", counts, (counts < 0) | (counts > width), reason)
            wrong = (np.arange(width) < counts[..., None]) & ((indices < 0) | (indices >= blocks))
            _refuse(
                f"block_mask.{name}", indices, wrong, f", and the keys have {counted(blocks, 'block')}: list only those"
            )


def _check_slots(slots: Values, capacity: int, arrays: Mapping[str, TensorRef]) -> None:
    reason = f", and the cache has {counted(capacity, 'slot')}: name one of them, or pass -1 to skip the row"
    _refuse("slots", slots, (slots < -1) | (slots >= capacity), reason)
    used, first = np.unique(slots, return_index=True)
    repeated = slots >= 0
    repeated[first] = False
    _refuse("slots", slots, repeated, ", as an earlier one is: give each row a slot of its own")
    if caches_overlap(arrays):
        check_rows_apart(arrays, *np.divmod(used[used >= 0], arrays["k_cache"].form.shape[1]))


def _check_new_rows_apart(bound: BoundCall, host_arrays: Mapping[str, Values], arrays: Mapping[str, TensorRef]) -> None:
    paged = "block_table" in bound.forms
    if (paged and "block_table" not in host_arrays) or not caches_overlap(arrays):
        return
    lengths = np.broadcast_to(host_arrays["cache_seqlens"], bound.sizes["batch"])
    pages, rows = np.nonzero(np.repeat(lengths[:, None] >= 0, bound.sizes["appended"], 1))
    rows = rows + lengths[pages]
    if paged:
        entries, rows = np.divmod(rows, bound.sizes["page_size"])
        pages = host_arrays["block_table"][pages, entries]
    check_rows_apart(arrays, pages, rows)


def _check_positions(bound: BoundCall, host_arrays: Mapping[str, Values]) -> None:
    """Checks that the rotary tables have a row for each new token of each sequence that is not idle."""
    name = "rotary_seqlens" if "rotary_seqlens" in bound.forms else "cache_seqlens"
    if name in host_arrays:
        first, positions = host_arrays[name], bound.forms["rotary_cos"].shape[0]
        tokens = max(bound.sizes["appended"], bound.sizes["seqlen_q"] if bound.queries_advance else 1)
        active = np.asarray(host_arrays.get("cache_seqlens", 0)) >= 0
        wrong = ((first < 0) | (first > positions - tokens)) & (active if first.ndim else active.any())
        reason = f", and rotary_cos has {counted(positions, 'row')}: it needs {tokens} from that position on"
        _refuse(name, first, wrong, reason)
