"""The arrays of a problem at its full size, as a model would hold them: compact, with every sequence at its bound."""

import functools
import itertools
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.arithmetic import ceil_div
from flashgen.checking.captured.proposals import stored_as
from flashgen.checking.captured.search import invent
from flashgen.checking.functions import captured_gradients_repeat, leaves_of, mask_outcome
from flashgen.checking.inputs import with_features
from flashgen.checking.reference import NUMPY_TYPES, Head, unmodified, within_reach
from flashgen.checking.sparsity import EMPTY, FULL, PARTIAL, block_lists
from flashgen.kernels import Call, kernel_strides
from flashgen.problem import Problem
from flashgen.spec.features import OPTIONS

Widths = tuple[int, int]  # the elements in a row of Q and K, and of V and O
Index = int | NDArray[Any]

SAMPLED_ROWS = 6
BLOCK = 128  # the side of a listed block, and of the tiles for which captured values are invented
STRIPE, BIAS_ROWS = 509, 61  # a dense mask repeats after twice the first many rows, and a bias after the second
MAX_MASK_BYTES = 2**31  # a larger dense mask is shared by all heads and sequences
COUNTED_SCORES = 2**21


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
    values `small` holds. `outputs` names the ones that a kernel writes, and `call` is what a variant schedules.

    Of a dense mask, `small` holds some rows, which repeat. The user's functions get the values that they were traced
    with, if the problem still has those, and otherwise invented ones."""

    def __init__(self, problem: Problem, widths: Widths | None = None) -> None:
        self.problem, self.scale, spec = problem, 1 / math.sqrt(problem.head_dim), problem.spec
        self.small, self.outputs = _small_arrays(problem), list(spec.outputs)
        self.scalars: dict[str, Any] = {scalar.name: scalar.default for scalar in spec.scalars}
        self._add_captured_values()
        if problem.block_mask:
            self.scalars |= {"block_size_q": BLOCK, "block_size_kv": BLOCK}
            self.small |= block_lists(self._block_classes())
        sizes: dict[str, Any] = vars(problem) | dict(zip(("head_dim", "value_dim"), widths or (), strict=False))
        sizes |= {"total_q": problem.batch * problem.seqlen_q, "total_k": problem.batch * problem.seqlen_k}
        sizes |= {"capacity": sizes["total_k"] if problem.varlen else problem.seqlen_k, "pages": 0}
        if problem.page_size:
            table = self.small["block_table"]
            sizes |= {"capacity": table.shape[1] * problem.page_size, "pages": table.size}
        added = {arg.gradient.name: arg.name for arg in spec.added_gradients}
        self.arrays = {
            name: Array(arg.shape(sizes), np.dtype(NUMPY_TYPES[arg.dtype]))
            for name, arg in spec.args.items()
            if name in ("q", "k", "v", "out", "lse", "dout", *self.outputs) and name not in added
        }
        if problem.shared_kv:  # V has K's address and strides, and only its first columns count
            self.arrays["v"] = self.arrays["k"]
        small = {name: Array(values.shape, values.dtype) for name, values in self.small.items()}
        if problem.dense_mask:
            small["mask"] = Array(_dense_mask_shape(problem, small["mask"].dtype), small["mask"].dtype)
        self.arrays |= {name: Array(small[of].shape, np.dtype(np.float32)) for name, of in added.items()} | small
        strides = {
            name: [
                math.prod(shape[axis + 1 :]) * (size > 1 or name not in small | added)
                for axis, size in enumerate(shape)
            ]
            for name, (shape, _) in self.arrays.items()
        }
        counts = {name: sizes[name] for name in ("total_q", "capacity", "pages") if spec.ragged}
        if problem.dense_mask and "bias_is_fp32" in self.scalars:
            self.scalars["bias_is_fp32"] = small["mask"].dtype == np.float32
        shapes = {name: array.shape for name, array in small.items()}
        self.call = Call(kernel_strides(spec, strides), scalars=self.scalars, shapes=shapes, **counts)

    def with_features(self, plain: Head, batch: int, head: int) -> Head:
        """Returns the head with its part of each feature's array."""
        arrays = self.small | {name: value for name, value in self.scalars.items() if name not in OPTIONS}
        if self.problem.dense_mask:
            batches, heads, queries, _ = _dense_mask_shape(self.problem, (rows := self.small["mask"]).dtype)
            first = (batch % batches * heads + head % heads) * queries
            arrays["mask"] = rows[((first + plain.rows) % len(rows))[:, None], plain.key_indices][None, None]
        elif self.problem.mask:
            arrays["mask"] = self.small["mask"][..., plain.key_indices]
        return with_features(plain, arrays, batch, head, head // self.problem.spec.group)

    @functools.cached_property
    def flops(self) -> int:
        """The problem's work over the scores that its `mask_mod`, block lists and dense mask leave, from a sample."""
        problem = self.problem
        if not problem.sparse:
            return problem.flops
        visible = candidates = 0
        for head in self._sample_heads(max(COUNTED_SCORES // 4 // problem.seqlen_k, 8)):
            leaves, hidden, listed_full = unmodified(problem, head, "fp32")
            if problem.mask_mod:
                hidden = hidden | mask_outcome(problem.mask_mod, leaves, listed_full)[0]
            visible += int((~hidden).sum())
            candidates += int(within_reach(problem, head.rows[:, None] + problem.diagonal, head.key_indices).sum())
        return problem.flops * visible // max(candidates, 1)

    def _sample_heads(self, count: int) -> list[Head]:
        """Returns random rows of up to four heads. Their scores are about standard normal."""
        problem, random, heads = self.problem, np.random.default_rng(0), []
        pairs = np.unique(np.linspace(0, problem.batch * problem.heads - 1, 4).astype(int))
        for batch, head in zip(*np.divmod(pairs, problem.heads), strict=True):
            starts = np.linspace(0, problem.seqlen_q, count, endpoint=False)
            rows = np.unique((starts + random.random(count) * problem.seqlen_q / count).astype(int))
            q, k = np.ones((len(rows), 1)), random.standard_normal((problem.seqlen_k, 1))
            heads.append(self.with_features(Head(q, k, k, rows, problem.seqlen_q, 1.0), int(batch), int(head)))
        return heads

    def _add_captured_values(self) -> None:
        problem, values = self.problem, dict(self.problem.captured)
        arrays = [array for function in problem.spec.functions for array in function.arrays]
        scalars = [scalar.name for function in problem.spec.functions for scalar in function.scalars]
        if not values.keys() >= {*scalars, *(array.name for array in arrays)}:
            values = dict(problem.examples)
            if arrays:  # the traced numbers suit the problem's size, but not invented arrays
                unlisted = replace(problem, block_mask=False)
                found = invent(unlisted, self._sample_heads(16), (BLOCK, BLOCK), np.random.default_rng(0))
                values = found.arrays | found.scalars
        self.small |= {array.name: stored_as(values[array.name], array.dtype) for array in arrays}
        self.scalars |= {name: values[name] for name in scalars}

    def _block_classes(self) -> NDArray[Any]:
        """Returns the blocks that `mask_mod` shows at nine scores of each, or without one, every fourth diagonal."""
        problem = self.problem
        rows, keys = (np.arange(0, length, BLOCK) for length in (problem.seqlen_q, problem.seqlen_k))
        if not problem.mask_mod:
            return np.where((rows[:, None] - keys) // BLOCK % 4 == 0, FULL, EMPTY)[None, None]
        seen = np.zeros((len(rows), len(keys)), int)
        for row, key in itertools.product((0, BLOCK // 2, BLOCK - 1), repeat=2):
            at = np.minimum(rows + row, problem.seqlen_q - 1)[:, None], np.minimum(keys + key, problem.seqlen_k - 1)
            seen += ~mask_outcome(problem.mask_mod, leaves_of(self.small | self.scalars, (0, 0, *at)), False)[0]
        return np.select([seen == 0, seen == 9], [EMPTY, FULL], PARTIAL)[None, None]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for name, array in self.arrays.items() if not self.is_view(name))

    @property
    def can_be_deterministic(self) -> bool:
        """Whether a backward pass can add up every gradient in a fixed order."""
        problem = self.problem
        scores = problem.batch, problem.heads, problem.seqlen_q, problem.seqlen_k
        return captured_gradients_repeat(problem.spec) and (
            not problem.bias_grad or self.arrays["dmask"].shape == scores
        )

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
        elif arg.name != "mask" and arg.dtype == "fp32" and not arg.sized and problem.spec.takes(arg.name):
            # Each has a batch axis, as `with_features` expects.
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
    if problem.dropout:
        arrays["seed"] = random.integers(2**63, size=1)
    if problem.dense_mask:
        arrays["mask"] = _dense_mask_rows(problem, random)
    elif problem.mask:  # key padding, which hides the last eighth
        keeps = np.tile(np.arange(seqlen_k) < seqlen_k - seqlen_k // 8, (batch, 1, 1, 1))
        bias = np.where(keeps, random.standard_normal(keeps.shape), -np.inf).astype(np.float32)
        arrays["mask"] = keeps if problem.mask == "bool" else bias
    return arrays


def _dense_mask_rows(problem: Problem, random: np.random.Generator) -> NDArray[Any]:
    """Returns the rows that a dense mask repeats: a bias of Q's type, or a chequerboard that hides half the scores."""
    if problem.mask == "bias":
        dtype = problem.dtype if problem.dtype in ("fp16", "bf16") else "fp32"
        return stored_as(random.standard_normal((BIAS_ROWS, problem.seqlen_k), np.float32), dtype)
    stripe = min(STRIPE, ceil_div(problem.seqlen_k, 4))
    return np.asarray(np.arange(2 * stripe)[:, None] // stripe == np.arange(problem.seqlen_k) // stripe % 2)


def _dense_mask_shape(problem: Problem, dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Returns the shape of a bias for each head, or of a boolean mask for each sequence."""
    outer = (1, problem.heads) if problem.mask == "bias" else (problem.batch, 1)
    fits = math.prod(outer) * problem.seqlen_q * problem.seqlen_k * dtype.itemsize <= MAX_MASK_BYTES
    return *(outer if fits else (1, 1)), problem.seqlen_q, problem.seqlen_k
