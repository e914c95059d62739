"""The arrays of a problem at its full size, as a model would hold them: compact, with every sequence at its bound."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.inputs import DESCALES
from flashgen.checking.reference import NUMPY_TYPES, Arithmetic
from flashgen.kernels import Call, HeadStrides, MaskStrides, Strides
from flashgen.problem import Problem

Widths = tuple[int, int]  # the elements in a row of Q and K, and of V and O
Index = int | NDArray[Any]

SAMPLED_ROWS = 6


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def sampled(length: int) -> NDArray[Any]:
    """The first row, the last, and a few between."""
    return np.unique(np.linspace(0, length - 1, SAMPLED_ROWS).astype(np.int64))


class Compact:
    """`arrays` describes each buffer, by its name in a Call: q, k, v, o and lse; for a backward pass dout, dq, dk, dv
    and any dsinks; and then those whose values `small` holds. `outputs` names the ones that a kernel writes, and `call`
    is what a variant needs to schedule them."""

    def __init__(self, problem: Problem, widths: Widths | None = None) -> None:
        self.problem, self.scale = problem, 1 / math.sqrt(problem.head_dim)
        self.small = _small_arrays(problem)
        batch, seqlen_q, seqlen_k = problem.batch, problem.seqlen_q, problem.seqlen_k
        width, value_width = widths or (problem.head_dim, problem.value_dim)
        dtype = np.dtype(NUMPY_TYPES[problem.dtype])
        out_dtype = np.dtype(NUMPY_TYPES[Arithmetic.of(problem.dtype).out_dtype])
        queries = (batch * seqlen_q,) if problem.varlen else (batch, seqlen_q)
        keys = (batch * seqlen_k,) if problem.varlen else (batch, seqlen_k)
        capacity, pages, entries = keys[-1], 0, 0
        if problem.page_size:
            pages, entries = self.small["table"].size, self.small["table"].shape[1]
            keys, capacity = (pages, problem.page_size), entries * problem.page_size
        self.arrays = {
            "q": Array((*queries, problem.heads, width), dtype),
            "k": Array((*keys, problem.kv_heads, width), dtype),
            "v": Array((*keys, problem.kv_heads, value_width), dtype),
            "o": Array((*queries, problem.heads, value_width), out_dtype),
            "lse": Array((*queries[:-1], problem.heads, queries[-1]), np.dtype(np.float32)),
        }
        self.outputs = ["o", "lse"]
        if problem.backward:
            gradients = {f"d{name}": self.arrays[name] for name in "qkv"}
            gradients |= {"dsinks": Array((problem.heads,), np.dtype(np.float32))} if problem.sinks else {}
            self.arrays |= {"dout": self.arrays["o"], **gradients}
            self.outputs = list(gradients)
        self.arrays |= {name: Array(values.shape, values.dtype) for name, values in self.small.items()}

        def strides(names: str) -> list[Strides]:
            shapes = (self.arrays[name].shape for name in names)
            return [Strides(math.prod(shape[-3:]), math.prod(shape[-2:]), shape[-1]) for shape in shapes]

        self.call = Call(
            strides("qkvo"),
            mask_strides=MaskStrides(batch=seqlen_k, key=1),
            slope_strides=HeadStrides(head=1),
            descale_strides=[HeadStrides(problem.kv_heads, 1)] * 3,
            total_q=queries[0] if problem.varlen else 0,
            capacity=capacity if problem.spec.ragged else 0,
            pages=pages,
            table_stride=entries,
            gradient_strides=strides("oqkv") if problem.backward else (),
        )

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def query_rows(self, batch: Index, head: int, rows: NDArray[Any]) -> NDArray[Any]:
        """Where these queries lie among all the rows of Q or O."""
        return np.asarray((batch * self.problem.seqlen_q + rows) * self.problem.heads + head)

    def key_rows(self, batch: int, kv_head: int, keys: NDArray[Any] | None = None) -> NDArray[Any]:
        """Where the sequence's keys, or these of them, lie among all the rows of K or V."""
        problem, keys = self.problem, np.arange(self.problem.seqlen_k) if keys is None else keys
        if size := problem.page_size:
            tokens = self.small["table"][batch, keys // size].astype(np.int64) * size + keys % size
        else:
            tokens = batch * problem.seqlen_k + keys
        return np.asarray(tokens * problem.kv_heads + kv_head)

    def lse_places(self, batch: Index, head: int, rows: NDArray[Any]) -> NDArray[Any]:
        problem = self.problem
        pair = head * problem.batch + batch if problem.varlen else batch * problem.heads + head
        return np.asarray(pair * problem.seqlen_q + rows)


def _small_arrays(problem: Problem) -> dict[str, NDArray[Any]]:
    batch, heads, seqlen_k, random = problem.batch, problem.heads, problem.seqlen_k, np.random.default_rng(0)
    floats: dict[str, NDArray[Any]] = {}
    integers: dict[str, NDArray[Any]] = {}
    if problem.alibi:
        floats["slopes"] = 2 ** (-8 * np.arange(1, heads + 1)[None] / heads)
    if problem.sinks:
        floats["sinks"] = random.standard_normal((1, heads))
    if problem.dtype == "fp8":
        floats |= {name: random.uniform(0.5, 1.5, (batch, problem.kv_heads)) for name in DESCALES}
    if problem.varlen:
        integers["q_offsets"] = np.arange(batch + 1) * problem.seqlen_q
    if problem.kvcache or problem.page_size:
        integers["lengths"] = np.full(batch, seqlen_k)
    elif problem.varlen:
        integers["k_offsets"] = np.arange(batch + 1) * seqlen_k
    if problem.page_size:
        integers["table"] = random.permutation(batch * -(-seqlen_k // problem.page_size)).reshape(batch, -1)
    arrays: dict[str, NDArray[Any]] = {name: values.astype(np.float32) for name, values in floats.items()}
    arrays |= {name: values.astype(np.int32) for name, values in integers.items()}
    if problem.mask:  # key padding, which hides the last eighth
        keeps = np.tile(np.arange(seqlen_k) < seqlen_k - seqlen_k // 8, (batch, 1, 1, 1))
        bias = np.where(keeps, random.standard_normal(keeps.shape), -np.inf).astype(np.float32)
        arrays["mask"] = keeps if problem.mask == "bool" else bias
    return arrays
