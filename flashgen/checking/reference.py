"""Attention in float64, and how far from it a correct kernel can be.

The tolerance is a bound on rounding error, worked out for each element from the inputs. It has no fitted constant,
and README.md here derives it.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from flashgen.checking.functions import Leaves, leaves_of, mask_outcome, outside_domain
from flashgen.checking.sparsity import EMPTY, FULL, PARTIAL, listed_class
from flashgen.kernels import Variant
from flashgen.problem import Problem
from flashgen.spec.dropout import keep_mask, keep_scale
from flashgen.spec.expr import BIAS, Q_POS, SCORE
from flashgen.spec.expr.float64 import FP32_ULP, Approximation, evaluate
from flashgen.spec.features import OPTIONS
from flashgen.spec.score_mods import score_mod_for

Floats = NDArray[np.float64]

NUMPY_TYPES: dict[str, Any] = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "fp32": np.float32,
    "fp8": ml_dtypes.float8_e4m3fn,
}
# The largest relative rounding error, and below the smallest normal number the largest absolute one.
UNIT = {"fp16": 2.0**-11, "bf16": 2.0**-8, "tf32": 2.0**-11, "fp32": 2.0**-24, "fp8": 2.0**-4}
TINY = dict.fromkeys(UNIT, 2.0**-126) | {"fp16": 2.0**-25, "fp8": 2.0**-10 / 2**8}  # FP8 weights are scaled by 2^8
FP8_SUM_ULP = 2.0**-13
TELLING = 4  # a result this many times its tolerance shows a kernel that is plainly wrong
LARGEST_EXPONENT = 60.0  # an error of e^60 already lets any result pass that is finite


class _MmaAccumulator(NamedTuple):
    """How a tensor core accumulates.

    In each step it truncates `depth` products and the running sum to `term_ulp` of the largest of them. It then
    truncates the new sum to `sum_ulp`.
    """

    depth: int  # the least that any GPU has, since more steps lose more
    span: int  # the channels that one instruction may take in any order
    term_ulp: float
    sum_ulp: float


_ACCUMULATORS = {
    "fp16": _MmaAccumulator(8, 16, FP32_ULP / 2, FP32_ULP),
    "bf16": _MmaAccumulator(8, 16, FP32_ULP / 2, FP32_ULP),
    "tf32": _MmaAccumulator(4, 16, FP32_ULP / 2, FP32_ULP),
    "fp8": _MmaAccumulator(16, 32, FP8_SUM_ULP, FP8_SUM_ULP),
}


def largest(dtype: Any) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def rounded(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Returns the nearest values that the precision holds, in the type that stores them."""
    limit = largest(NUMPY_TYPES[dtype])
    stored: NDArray[Any] = np.ascontiguousarray(np.clip(values, -limit, limit), np.float32).astype(NUMPY_TYPES[dtype])
    if dtype == "tf32":
        return ((stored.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return stored


class Arithmetic(NamedTuple):
    """The precisions in which a kernel computes."""

    dtype: str  # of the operands of both GEMMs
    out_dtype: str
    flush: int  # in FP8, how many keys' P·V is summed in 14 bits before it is added to an fp32 accumulator

    @classmethod
    def of(cls, dtype: str, variant: Variant | None = None, fp8_out: str = "bf16") -> "Arithmetic":
        """Returns this variant's precisions. Without a variant, they are the coarsest that any kernel may use."""
        if variant and variant.spec.backward and variant.family == "simt":
            return cls("fp32", "fp32" if dtype == "tf32" else dtype, 0)
        out_dtype = "fp32" if variant and variant.spec.dtypes.overrides["out_dtype"] else None
        if dtype != "fp8":
            return cls(dtype, out_dtype or dtype, 0)
        if variant is None:
            return cls(dtype, fp8_out, 256)
        return cls(variant.dtypes.mma if variant.tensor_cores else "fp32", out_dtype or fp8_out, variant.block_n)


class Head(NamedTuple):
    """Some query rows of one head of one sequence, and all that they attend to."""

    q: NDArray[Any]  # (rows, head_dim)
    k: NDArray[Any]  # (keys, head_dim)
    v: NDArray[Any]  # (keys, value_dim)
    rows: NDArray[Any]  # each query's index in the sequence
    seqlen_q: int
    scale: float  # times any descales of Q and K
    mask: NDArray[Any] | None = None  # bytes or a bias, which broadcast to (rows, keys)
    arrays: Mapping[str, float] = {}  # this head's element of each array that a score modifier loads from
    sink: float = -math.inf
    value_scale: float = 1.0
    keys: NDArray[Any] | None = None  # if K and V hold only some keys, their indices; the problem then gives the length
    batch: int = 0
    head: int = 0
    values: Mapping[str, Any] = {}  # the call's whole arrays and its numbers, for functions, block lists and dropout

    @property
    def key_indices(self) -> NDArray[Any]:
        return np.arange(len(self.k)) if self.keys is None else self.keys


class RawScores(NamedTuple):
    """A head's scores before any modifier. Each array broadcasts to (rows, keys)."""

    leaves: Leaves  # of the expressions
    hidden: NDArray[np.bool_]  # by anything but a user's function
    listed_full: Any  # whether a block list exempts the score from `mask_mod`


class Logits(NamedTuple):
    """What softmax takes, as (rows, keys + 1). The last column is the sink."""

    values: Floats  # -inf where the key is hidden
    error: Floats  # the most by which a kernel's fp32 value can differ
    derivative: Approximation | None  # of the keys' logits by their scaled scores; None if that is 1
    judged: Any  # (rows, 1): false where a user's function leaves the row's result undefined, so that any passes
    doubtful: Any  # where rounding decides whether `mask_mod` shows the key, which `values` then has
    leaves: Leaves


class Bounded(NamedTuple):
    """Some rows of an exact result, and the error allowed in each element. An infinite one accepts anything."""

    exact: Floats
    tolerance: Floats

    def error_ratios(self, actual: NDArray[Any]) -> Floats:
        """Returns each row's worst ratio of error to tolerance. Above 1 is wrong, and a NaN counts as infinite."""
        return np.asarray(error_ratio(actual, self.exact, self.tolerance).max(axis=-1))


class Expected(NamedTuple):
    """The exact results for some query rows of one head, and the error allowed in each."""

    out: Floats
    out_tolerance: Floats
    lse: Floats
    lse_tolerance: Floats

    def error_ratios(self, out: NDArray[Any], lse: NDArray[Any]) -> Floats:
        """Returns each row's worst ratio of error to tolerance. Above 1 is wrong, and a NaN counts as infinite."""
        ratios = error_ratio(out, self.out, self.out_tolerance).max(axis=-1)
        return np.asarray(np.maximum(ratios, error_ratio(lse, self.lse, self.lse_tolerance)))


def error_ratio(actual: NDArray[Any], exact: Floats, tolerance: Floats) -> Floats:
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        actual = actual.astype(np.float64)
        ratio = np.where(actual == exact, 0, np.abs(actual - exact) / tolerance)
    return np.where(tolerance == np.inf, 0, np.where(np.isnan(ratio), np.inf, ratio))


def diagonal(problem: Problem, seqlen_q: int, seqlen_k: int) -> int:
    """Returns the causal offset: query i of a sequence with these lengths lines up with key i + diagonal."""
    return 0 if problem.causal == "top_left" else seqlen_k - seqlen_q


def within_reach(problem: Problem, q_pos: NDArray[Any], kv_idx: NDArray[Any]) -> NDArray[np.bool_]:
    """Returns which scores the causal mask and the window leave."""
    left, right = problem.reach
    return np.asarray((kv_idx - q_pos >= -left) & (kv_idx - q_pos <= right))


def hides(mask: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(mask == 0 if mask.itemsize == 1 else mask.astype(np.float32) == -np.inf)


def expected(problem: Problem, head: Head, arithmetic: Arithmetic) -> Expected:
    """Returns O and the LSE with their tolerances. The problem gives the features, and the head gives the lengths."""
    logits, logit_error, _, judged, doubtful, _ = logits_of(problem, head, arithmetic.dtype)
    visible = logits[:, :-1] > -np.inf
    v = np.concatenate([head.value_scale * head.v.astype(np.float64), np.zeros((1, head.v.shape[1]))])
    row_max, log_row_sum = max_and_log_sum(logits)
    shifted = logits - row_max
    p = np.exp(shifted - log_row_sum)
    kept = np.pad(dropout_factors(problem, head), ((0, 0), (0, 1))) if problem.dropout else np.ones((1, len(v)))
    out = (p * kept) @ v
    has_logit = np.asarray((logits > -np.inf).any(axis=1))
    lse = np.where(has_logit, (row_max + log_row_sum)[:, 0], -np.inf)

    # Subtracting the maximum and taking the exponential add to each logit's error.
    exponent_error = logit_error + FP32_ULP * (4 - np.where(shifted > -np.inf, shifted, 0))
    least_log_sum = np.add(*max_and_log_sum(np.where(doubtful, -np.inf, shifted - exponent_error)))
    most_log_sum = np.add(*max_and_log_sum(shifted + exponent_error))
    most_p = np.exp(np.minimum(shifted + exponent_error - least_log_sum, LARGEST_EXPONENT))
    p_error = most_p * np.where(doubtful, 1, -np.expm1(-exponent_error))
    from_scores = (p_error * kept) @ np.abs(v) + p_error.sum(axis=1, keepdims=True) * np.abs(out)

    keys = visible.sum(axis=1, keepdims=True)
    summing = sum_error(keys, arithmetic.dtype)
    p_rounding = UNIT[arithmetic.dtype] + np.zeros_like(p)
    if arithmetic.dtype == "fp8":
        # The largest weight is a power of two, and no weight near it rounds by more than its distance from it.
        max_error = np.where(p > 0, exponent_error, 0).max(axis=1, keepdims=True)
        p_rounding = np.minimum(p_rounding, np.expm1(np.minimum(exponent_error + max_error - shifted, 1)))
        p_rounding += FP8_SUM_ULP * arithmetic.flush * (1 + 2 / _ACCUMULATORS["fp8"].depth)
    from_rounding = (p * kept * (p_rounding + UNIT[arithmetic.out_dtype] + summing)) @ np.abs(v)

    from_underflow = TINY[arithmetic.dtype] * ((visible * kept[:, :-1]) @ np.abs(v[:-1])) / np.exp(log_row_sum)
    out_tolerance = from_scores + from_rounding + from_underflow + TINY[arithmetic.out_dtype]
    from_logits = np.maximum(most_log_sum - log_row_sum, log_row_sum - least_log_sum)
    lse_tolerance = from_logits + summing + 4 * FP32_ULP * (np.abs(row_max) + log_row_sum + 2)
    out_tolerance = np.where(judged, out_tolerance * (keys > 0), np.inf)
    return Expected(out, out_tolerance, lse, np.where(judged, lse_tolerance * has_logit[:, None], np.inf)[:, 0])


def sum_error(terms: NDArray[Any], dtype: str) -> Floats:
    """Returns the error of an fp32 sum, relative to the sum of its terms' magnitudes.

    Roundings are independent, but tensor cores truncate, and so also lose up to an ulp in each step.
    """
    return np.asarray(FP32_ULP * (4 + 2 * np.sqrt(terms) + (0 if dtype == "fp32" else terms / 8)))


def dot_error(channels: int) -> float:
    """Returns the same relative error for a dot product and its scaling, without tensor cores."""
    return FP32_ULP * (2 + 1.5 * math.sqrt(channels))


def max_and_log_sum(exponents: Floats) -> tuple[Floats, Floats]:
    """Returns each row's maximum, and log Σ exp(x - maximum). Both are 0 for a row of -inf."""
    row_max = exponents.max(axis=1, keepdims=True)
    row_max[row_max == -np.inf] = 0
    return row_max, np.log(np.maximum(np.exp(exponents - row_max).sum(axis=1, keepdims=True), 1))


def unmodified(problem: Problem, head: Head, dtype: str) -> RawScores:
    """Returns what the score modifiers and `mask_mod` start from, for Q and K of this precision."""
    q, k, rows = head.q.astype(np.float64), head.k.astype(np.float64), head.rows[:, None]
    kv_idx, seqlen_k = head.key_indices, len(k) if head.keys is None else problem.seqlen_k
    q_pos = rows + diagonal(problem, head.seqlen_q, seqlen_k)
    hidden = ~within_reach(problem, q_pos, kv_idx)
    if head.mask is not None:
        hidden |= hides(head.mask)
    listed = listed_class(head.values, head.batch, head.head, rows, kv_idx) if problem.block_mask else PARTIAL
    hidden |= listed == EMPTY

    indices = head.batch, head.head, rows + (seqlen_k - head.seqlen_q) * problem.spec.ragged, kv_idx
    leaves = {
        SCORE.name: Approximation(head.scale * (q @ k.T), abs(head.scale) * product_error(q, k, dtype)),
        Q_POS.name: Approximation(q_pos),
        **{name: Approximation(getattr(problem, name)) for name in OPTIONS},
        **leaves_of({**head.values, **head.arrays}, tuple(map(np.asarray, indices))),
    }
    if problem.mask == "bias":
        leaves[BIAS.name] = Approximation(0.0 if head.mask is None else np.where(hidden, 0, head.mask.astype(float)))
    return RawScores(leaves, hidden, listed == FULL)


def logits_of(problem: Problem, head: Head, dtype: str) -> Logits:
    """Returns the scores after scaling, the score modifiers and the masks, for Q and K of this precision."""
    leaves, hidden, listed_full = unmodified(problem, head, dtype)
    score_mod = score_mod_for(problem.spec)
    doubtful: Any = np.False_
    judged: Any = np.True_
    if problem.mask_mod:
        hides_too, doubtful = mask_outcome(problem.mask_mod, leaves, listed_full)
        hidden = hidden | hides_too
    with np.errstate(all="ignore"):
        logit, derivative = evaluate(score_mod.expr, score_mod.derivative, leaves=leaves)
    if problem.score_mod:
        outside = ~hidden & outside_domain(logit, derivative if problem.backward else None)
        judged = ~outside.any(axis=1, keepdims=True)
        hidden = hidden | (logit.value == -np.inf) | ~judged
        derivative = Approximation(*(np.where(hidden, 0, x) for x in derivative))
    logits, error = logit
    if problem.kvcache:  # split-KV weighs the splits by their LSEs, which are rounded
        error = error + 2 * FP32_ULP * (np.abs(logits) + math.log1p(len(head.k)))

    sink = np.full((len(head.q), 1), head.sink)
    sink_error = 2 * FP32_ULP * np.abs(np.where(sink > -np.inf, sink, 0))
    if not doubtful.any():
        doubtful = np.False_
    else:  # a row needs one key that is surely visible
        judged = judged & ((~hidden & ~doubtful).any(axis=1, keepdims=True) | hidden.all(axis=1, keepdims=True))
        doubtful = np.pad(doubtful & ~hidden, ((0, 0), (0, 1)))
    return Logits(
        np.hstack([np.where(hidden, -np.inf, logits), sink]),
        np.hstack([np.where(hidden, 0, error), sink_error]),
        derivative if score_mod.has_derivative else None,
        judged,
        doubtful,
        leaves,
    )


def dropout_factors(problem: Problem, head: Head) -> Any:
    """Returns what multiplies each weight, as (rows, keys): 0 or 1 / (1 - p), or without dropout the number 1."""
    if not problem.dropout:
        return 1.0
    places = head.batch, head.head, head.rows[:, None], head.key_indices
    return keep_scale(problem.dropout) * keep_mask(int(head.values["seed"][0]), problem.dropout, *places)


def product_error(q: Floats, k: Floats, dtype: str) -> Floats:
    """Returns the error in Q·K and its scaling. Roundings partly cancel, but truncations of one sign add up."""
    error = dot_error(q.shape[1]) * (np.abs(q) @ np.abs(k).T)
    if accumulator := _ACCUMULATORS.get(dtype):
        partial = np.zeros_like(error)
        for at in range(0, q.shape[1], accumulator.span):
            a, b = q[:, at : at + accumulator.span], k[:, at : at + accumulator.span].T
            of_one_sign = (a.shape[1] + np.abs(np.sign(a) @ np.sign(b))) / 2
            steps = math.ceil(a.shape[1] / accumulator.depth)
            loss = (of_one_sign + steps) * accumulator.term_ulp + steps * accumulator.sum_ulp
            error += loss * (np.abs(partial) + np.abs(a) @ np.abs(b))
            partial += a @ b
    return np.asarray(error)
