"""Where a case's values lie in memory. Every byte that a kernel must ignore is poisoned with NaN."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashgen.arithmetic import ceil_div, round_up
from flashgen.checking.inputs import MASK_AXES, Case, Inputs
from flashgen.checking.reference import NUMPY_TYPES, diagonal, hides
from flashgen.errors import KernelError
from flashgen.kernels import Call, Variant, kernel_strides

POISON = 0xFF  # a NaN in every precision
MARGIN = 256  # bytes; it keeps an allocation's alignment
SPARE_KEYS = 3  # unused, after each sequence that has a length of its own
SPARE_PAGES = 2
WILD_PAGES = (-1, 2**31 - 1)
TENSORS = ("q", "k", "v", "out", "dq", "dk", "dv", "dout")


class Guarded:
    """An array with poison before it, after it, and wherever its strides leave a gap."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...], span: int, lead: int = 0) -> None:
        """The sizes count elements. `span` is what the strides cover, and `lead` is more poison before that."""
        self.strides, self._shape, self._dtype = strides, shape, np.dtype(dtype)
        self.offset = MARGIN + lead * self._dtype.itemsize
        self.bytes = np.full(self.offset + span * self._dtype.itemsize + MARGIN, POISON, np.uint8)

    @classmethod
    def blank(cls, count: int, dtype: Any) -> "Guarded":
        return cls((count,), dtype, (1,), count)

    @classmethod
    def compact(cls, shape: tuple[int, ...], dtype: Any) -> "Guarded":
        guarded = cls.holding(np.zeros(shape, dtype))
        guarded.bytes[...] = POISON
        return guarded

    @classmethod
    def holding(cls, values: NDArray[Any], gap: int = 0, order: list[int] | None = None, align: int = 1) -> "Guarded":
        """Returns a copy with a gap after each axis, so that each outer stride is a multiple of `align`. `order` lists
        the axes that do not broadcast, outermost first."""
        strides, span = [0] * values.ndim, 1
        for axis in reversed(range(values.ndim) if order is None else order):
            if values.shape[axis] > 1:
                strides[axis], span = span, round_up(span * values.shape[axis] + gap, align)
        guarded = cls(values.shape, values.dtype, tuple(strides), span)
        guarded.values[...] = values
        return guarded

    @property
    def values(self) -> NDArray[Any]:
        steps = [stride * self._dtype.itemsize for stride in self.strides]
        return np.ndarray(self._shape, self._dtype, self.bytes, self.offset, steps)

    def take_values(self, what: str) -> NDArray[Any]:
        """Returns the values, or raises KernelError if any byte around them was written."""
        values = self.values.copy()
        _poison(self.values, ...)
        if (self.bytes != POISON).any():
            raise KernelError(f"the kernel wrote outside its {what}")
        return values


def _poison(values: NDArray[Any], where: Any) -> None:
    values.view(f"u{values.itemsize}")[where] = 256**values.itemsize - 1


class CaseBuffers:
    """One case's buffers, by the names that a Schedule gives them, and the Call that describes them."""

    def __init__(self, variant: Variant, case: Case, inputs: Inputs) -> None:
        self._variant, self._case, self._inputs = variant, case, inputs
        self.buffers: dict[str, Guarded] = {}
        self.outputs = list(case.problem.spec.outputs)
        self._numbers: dict[str, Any] = {}
        features = case.features
        self._q_offsets = np.cumsum([0, *map(len, inputs.q)])
        self._lay_queries()
        self._lay_keys()
        for name, values in inputs.arrays.items():
            if name == "mask":
                order = [MASK_AXES.index(axis) for axis in features.mask_axes]
                self.buffers[name] = Guarded.holding(values, 3, order, 16 if features.aligned_mask else 1)
            else:
                transposed = case.heads_first and case.problem.spec.args[name].sized
                self.buffers[name] = Guarded.holding(values, 3, [*range(values.ndim)][:: -1 if transposed else 1])

    @property
    def call(self) -> Call:
        case, mask = self._case, self._inputs.arrays.get("mask")
        scalars = {
            "bias_is_fp32": mask is None or mask.itemsize == 4,
            "value_scale": self._inputs.value_scale,
            "out_is_fp16": case.features.fp8_out == "fp16",
            **self._inputs.scalars,
        }
        shapes = {name: values.shape for name, values in self._inputs.arrays.items()}
        strides = kernel_strides(case.problem.spec, {name: buffer.strides for name, buffer in self.buffers.items()})
        numbers = self._numbers | {"appended": case.features.appended}
        return Call(strides, case.scale, case.sm_margin, case.backward.deterministic, scalars, shapes, **numbers)

    def results(self) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
        """Returns each sequence's O as (rows, heads, dim), and its LSE as (heads, rows)."""
        problem = self._case.problem
        out = self.buffers["out"].take_values("output")[..., : problem.value_dim]
        lse = self._by_sequence(self.buffers["lse"].take_values("output"))
        return np.split(out[0], self._q_offsets[1:-1]) if problem.varlen else list(out), lse

    def _by_sequence(self, lse: NDArray[Any]) -> list[NDArray[Any]]:
        """Returns each sequence's (heads, rows) view of an array that is laid out as the LSE is."""
        problem = self._case.problem
        if problem.varlen:
            return np.split(lse.reshape(problem.heads, -1), self._q_offsets[1:-1], axis=1)
        return list(lse.reshape(problem.batch, problem.heads, -1))

    def _tensor(self, name: str, batch: int, length: int) -> NDArray[Any]:
        """Returns a new (batch, seq, heads, width) buffer with its own strides, and gaps after rows and sequences."""
        variant, case, problem, i = self._variant, self._case, self._case.problem, TENSORS.index(name)
        arg = problem.spec.args[name]
        heads = getattr(problem, arg.dims[-2])
        width = variant.width if arg.dims[-1] == "head_dim" else variant.value_width
        dtype = NUMPY_TYPES[case.features.fp8_out if name == "out" and variant.call_picks_out_dtype else arg.dtype]
        pitch = width + variant.alignment // variant.kv_itemsize * (1 + i)
        rows = length + (1 if problem.page_size and name in ("k", "v") else max(variant.block_m, variant.block_n))
        inner = (pitch, rows * pitch) if case.heads_first == ((i + i // 4) % 2 == 0) else (heads * pitch, pitch)
        step = rows * heads * pitch
        self.buffers[name] = Guarded((batch, length, heads, width), dtype, (step, *inner, 1), batch * step, 16 * pitch)
        return self.buffers[name].values

    def _integers(self, name: str, values: Any) -> None:
        self.buffers[name] = Guarded.holding(np.asarray(values, np.int32), gap=1)

    def _fill_rows(self, name: str, sequences: Sequence[NDArray[Any]]) -> None:
        """Fills a tensor that has a row for each query."""
        problem, tensor = self._case.problem, self.buffers[name].values
        for b, rows in enumerate(sequences[: problem.batch]):
            tensor[(0, slice(*self._q_offsets[b : b + 2])) if problem.varlen else b] = _widened(rows, tensor)

    def _lay_queries(self) -> None:
        problem, offsets = self._case.problem, self._q_offsets
        shape = (1, int(offsets[-1])) if problem.varlen else (problem.batch, problem.seqlen_q)
        self._tensor("q", *shape)
        self._tensor("out", *shape)
        self.buffers["lse"] = Guarded.blank(int(offsets[-1]) * problem.heads, np.float32)
        self._fill_rows("q", self._inputs.q)
        if problem.varlen:
            self._integers("cu_seqlens_q", offsets[: problem.batch + 1])
            self._numbers["total_q"] = shape[1]

    def _lay_keys(self) -> None:
        problem, features = self._case.problem, self._case.features
        lengths = [keys for _, keys in self._case.lengths]
        offsets = np.cumsum([0, *(max(keys, 0) + SPARE_KEYS * features.lengths_array for keys in lengths)])
        self._k_offsets = offsets
        if problem.spec.ragged and features.lengths_array:
            self._integers("seqused_k", [keys if keys < 0 else keys - features.appended for keys in lengths])
        if problem.varlen and not (problem.page_size and features.lengths_array):
            self._integers("cu_seqlens_k", offsets)

        keys = [np.arange(self._first_key(b), max(length, 0)) for b, length in enumerate(lengths)]
        places: list[tuple[Any, Any]]
        if size := problem.page_size:
            table = self._table([np.unique(used // size) for used in keys])
            shape, capacity = (self._numbers["pages"], size), table.shape[1] * size
            places = [(table[b, used // size], used % size) for b, used in enumerate(keys)]
        elif problem.varlen:
            capacity = int(offsets[-1]) + SPARE_KEYS
            shape, places = (1, capacity), [(0, offsets[b] + used) for b, used in enumerate(keys)]
        else:
            capacity = problem.seqlen_k + SPARE_KEYS * problem.kvcache
            shape, places = (problem.batch, capacity), list(enumerate(keys))
        if problem.spec.ragged:
            self._numbers["capacity"] = capacity

        for name, sequences in ("k", self._inputs.k), ("v", self._inputs.v):
            tensor = self._tensor(name, *shape)
            for place, used, rows in zip(places, keys, sequences, strict=False):
                tensor[place] = _widened(rows[used], tensor)
            if problem.mask and "q" not in features.mask_axes:
                _poison(tensor, self._padding())

    def _first_key(self, batch: int) -> int:
        """Returns the first key that a kernel may read. Before it, the sequence's K and V may hold anything."""
        problem, (queries, keys) = self._case.problem, self._case.lengths[batch]
        if not queries:
            return max(keys, 0)
        first = max(diagonal(problem, queries, keys) - problem.reach[0], 0)
        return first - first % problem.page_size if problem.page_size else 0

    def _table(self, used: list[NDArray[Any]]) -> NDArray[Any]:
        """Returns a block table with shuffled pages. Unused entries name poisoned pages, or ones that do not exist."""
        problem, random = self._case.problem, np.random.default_rng(self._case.seed)
        assert problem.page_size
        pages = random.permutation(sum(map(len, used)) + SPARE_PAGES)
        spare, *shares = np.split(pages, SPARE_PAGES + np.cumsum([0, *map(len, used)])[:-1])
        table = random.choice([*spare, *WILD_PAGES], (problem.batch, ceil_div(problem.seqlen_k, problem.page_size) + 1))
        for row, entries, share in zip(table, used, shares, strict=True):
            row[entries] = share
        self._integers("block_table", table)
        self._numbers["pages"] = len(pages)
        return table

    def _padding(self) -> NDArray[Any]:
        """Returns, for each (batch, key, KV head), whether a key-padding mask hides it from every query head."""
        problem, mask = self._case.problem, self._inputs.arrays["mask"]
        hidden = np.broadcast_to(hides(mask)[:, :, 0], (problem.batch, problem.heads, problem.seqlen_k))
        by_group = hidden.reshape(problem.batch, problem.kv_heads, -1, problem.seqlen_k)
        return np.asarray(by_group.all(axis=2)).swapaxes(1, 2)


def _widened(rows: NDArray[Any], tensor: NDArray[Any]) -> NDArray[Any]:
    """Returns the rows, padded with zeros up to the tensor's width."""
    wide = np.zeros((*rows.shape[:-1], tensor.shape[-1]), rows.dtype)
    wide[..., : rows.shape[-1]] = rows
    return wide
