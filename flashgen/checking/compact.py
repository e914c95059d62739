"""The arrays of a problem at its full size, as a model would hold them: compact, with every sequence at its bound."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.arithmetic import ceil_div
from flashgen.checking.reference import NUMPY_TYPES
from flashgen.kernels import Call, kernel_strides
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
    """Returns the first row, the last, and a few between."""
    return np.unique(np.linspace(0, length - 1, SAMPLED_ROWS).astype(np.int64))


class BenchmarkInputs:
    """The buffers of a problem. `arrays` describes each, by its name in `AttentionSpec.args`, and ends with those whose
    values `small` holds. `outputs` names the ones that a kernel writes, and `call` is what a variant schedules."""

    def __init__(self, problem: Problem, widths: Widths | None = None) -> None:
        self.problem, self.scale, spec = problem, 1 / math.sqrt(problem.head_dim), problem.spec
        self.small, self.outputs = _small_arrays(problem), list(spec.outputs)
        sizes: dict[str, Any] = vars(problem) | dict(zip(("head_dim", "value_dim"), widths or (), strict=False))
        sizes |= {"total_q": problem.batch * problem.seqlen_q, "total_k": problem.batch * problem.seqlen_k}
        sizes |= {"capacity": sizes["total_k"] if problem.varlen else problem.seqlen_k, "pages": 0}
        if problem.page_size:
            table = self.small["block_table"]
            sizes |= {"capacity": table.shape[1] * problem.page_size, "pages": table.size}
        self.arrays = {
            name: Array(arg.shape(sizes), np.dtype(NUMPY_TYPES[arg.dtype]))
            for name, arg in spec.args.items()
            if name in ("q", "k", "v", "out", "lse", "dout", *self.outputs)
        }
        if problem.shared_kv:  # V has K's address and strides, and only its first columns count
            self.arrays["v"] = self.arrays["k"]
        self.arrays |= {name: Array(values.shape, values.dtype) for name, values in self.small.items()}
        strides = {
            name: [
                math.prod(shape[axis + 1 :]) * (size > 1 or name not in self.small) for axis, size in enumerate(shape)
            ]
            for name, (shape, _) in self.arrays.items()
        }
        counts = {name: sizes[name] for name in ("total_q", "capacity", "pages") if spec.ragged}
        scalars = {scalar.name: scalar.default for scalar in spec.scalars}
        self.call = Call(kernel_strides(spec, strides), scalars=scalars, **counts)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for name, array in self.arrays.items() if not self.is_view(name))

    def is_view(self, name: str) -> bool:
        """Returns whether the array is a V that lies in K's memory."""
        return name == "v" and self.problem.shared_kv

    def query_rows(self, batch: Index, head: int, rows: NDArray[Any]) -> NDArray[Any]:
        """Returns where these queries lie among all the rows of Q or O."""
        return np.asarray((batch * self.problem.seqlen_q + rows) * self.problem.heads + head)

    def key_rows(self, batch: int, kv_head: int, keys: NDArray[Any] | None = None) -> NDArray[Any]:
        """Returns where the sequence's keys, or these of them, lie among all the rows of K or V."""
        problem, keys = self.problem, np.arange(self.problem.seqlen_k) if keys is None else keys
        if size := problem.page_size:
            tokens = self.small["block_table"][batch, keys // size].astype(np.int64) * size + keys % size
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
    for arg in problem.spec.feature_args:
        if arg.name == "alibi_slopes":
            floats[arg.name] = 2 ** (-8 * np.arange(1, heads + 1)[None] / heads)
        elif arg.name != "mask" and problem.spec.takes(arg.name):  # each has a batch axis, as `with_features` expects
            floats[arg.name] = random.uniform(0.5, 1.5, (1, *arg.shape(vars(problem)))[-2:])
    if problem.varlen:
        integers["cu_seqlens_q"] = np.arange(batch + 1) * problem.seqlen_q
    if problem.kvcache or problem.page_size:
        integers["seqused_k"] = np.full(batch, seqlen_k)
    elif problem.varlen:
        integers["cu_seqlens_k"] = np.arange(batch + 1) * seqlen_k
    if problem.page_size:
        integers["block_table"] = random.permutation(batch * ceil_div(seqlen_k, problem.page_size)).reshape(batch, -1)
    arrays: dict[str, NDArray[Any]] = {name: values.astype(np.float32) for name, values in floats.items()}
    arrays |= {name: values.astype(np.int32) for name, values in integers.items()}
    if problem.mask:  # key padding, which hides the last eighth
        keeps = np.tile(np.arange(seqlen_k) < seqlen_k - seqlen_k // 8, (batch, 1, 1, 1))
        bias = np.where(keeps, random.standard_normal(keeps.shape), -np.inf).astype(np.float32)
        arrays["mask"] = keeps if problem.mask == "bool" else bias
    return arrays
