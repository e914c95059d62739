"""Attention in float64, and how far from it a correct kernel can be.

The tolerance is a bound on rounding error, worked out for each element from the inputs. It has no fitted constant,
and docs/checking.md derives it.
"""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from flashgen.kernels import Variant
from flashgen.problem import Problem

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
FP32_ULP = 2.0**-23
FP8_SUM_ULP = 2.0**-13
LARGEST_EXPONENT = 60.0  # an error of e^60 already lets any result pass that is finite


class _Adder(NamedTuple):
    """A tensor core cuts `depth` products and the running sum to `term_ulp` of the largest, and then the new sum."""

    depth: int  # the least that any GPU has, since each step loses
    span: int  # the channels that one instruction may take in any order
    term_ulp: float
    sum_ulp: float


_ADDERS = {
    "fp16": _Adder(8, 16, FP32_ULP / 2, FP32_ULP),
    "bf16": _Adder(8, 16, FP32_ULP / 2, FP32_ULP),
    "tf32": _Adder(4, 16, FP32_ULP / 2, FP32_ULP),
    "fp8": _Adder(16, 32, FP8_SUM_ULP, FP8_SUM_ULP),
}


def largest(dtype: Any) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def rounded(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The nearest values that the precision holds, in the type that stores them."""
    limit = largest(NUMPY_TYPES[dtype])
    stored: NDArray[Any] = np.ascontiguousarray(np.clip(values, -limit, limit), np.float32).astype(NUMPY_TYPES[dtype])
    if dtype == "tf32":
        return ((stored.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return stored


class Arithmetic(NamedTuple):
    """Where a kernel rounds."""

    dtype: str  # of the factors of both matrix products
    out_dtype: str
    flush: int  # FP8: the keys whose P·V is summed coarsely, before it is added to true fp32

    @classmethod
    def of(cls, dtype: str, variant: Variant | None = None, fp8_out: str = "bf16") -> "Arithmetic":
        """That of this variant, or with none that of any kernel for these inputs."""
        if variant and variant.spec.backward and variant.family == "simt":
            return cls("fp32", "fp32" if dtype == "tf32" else dtype, 0)
        if dtype != "fp8":
            return cls(dtype, dtype, 0)
        if variant is None:
            return cls(dtype, fp8_out, 256)
        return cls("fp32" if variant.family == "simt" else dtype, fp8_out, variant.block_n)


class Head(NamedTuple):
    """Some query rows of one head of one sequence, and all that they attend to."""

    q: NDArray[Any]  # (rows, head_dim)
    k: NDArray[Any]  # (keys, head_dim)
    v: NDArray[Any]  # (keys, value_dim)
    rows: NDArray[Any]  # the index of each in the sequence
    seqlen_q: int
    scale: float  # times any descales of Q and K
    mask: NDArray[Any] | None = None  # bytes or a bias, which broadcast to (rows, keys)
    slope: float = 0.0
    sink: float = -math.inf
    value_scale: float = 1.0
    keys: NDArray[Any] | None = None  # if K and V hold only some keys, their indices; the problem then gives the length


class Logits(NamedTuple):
    values: Floats  # -inf where hidden; the sink is the last column
    slip: Floats  # a bound on each one's error in fp32
    tanh: Floats  # under a cap, each score's, with no sink
    tanh_slip: Floats


class Expected(NamedTuple):
    """The exact results for some query rows of one head, and the error allowed in each."""

    out: Floats
    out_tolerance: Floats
    lse: Floats
    lse_tolerance: Floats

    def error_ratios(self, out: NDArray[Any], lse: NDArray[Any]) -> Floats:
        """Each row's worst ratio of error to tolerance. Above 1 is wrong, and a NaN counts as infinite."""
        ratios = error_ratio(out, self.out, self.out_tolerance).max(axis=-1)
        return np.asarray(np.maximum(ratios, error_ratio(lse, self.lse, self.lse_tolerance)))


def error_ratio(actual: NDArray[Any], exact: Floats, tolerance: Floats) -> Floats:
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        actual = actual.astype(np.float64)
        ratio = np.where(actual == exact, 0, np.abs(actual - exact) / tolerance)
    return np.where(np.isnan(ratio), np.inf, ratio)


def diagonal(problem: Problem, seqlen_q: int, seqlen_k: int) -> int:
    """Query i of a sequence with these lengths stands at key i + diagonal."""
    return 0 if problem.causal == "top_left" else seqlen_k - seqlen_q


def hides(mask: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(mask == 0 if mask.itemsize == 1 else mask.astype(np.float32) == -np.inf)


def expected(problem: Problem, head: Head, arithmetic: Arithmetic) -> Expected:
    """The problem gives the causal mask, the window and the cap. The head gives the lengths."""
    logits, slip, *_ = logits_of(problem, head, arithmetic.dtype)
    visible = logits[:, :-1] > -np.inf
    v = np.concatenate([head.value_scale * head.v.astype(np.float64), np.zeros((1, head.v.shape[1]))])
    top, log_total = log_sum(logits)
    below = logits - top
    p = np.exp(below - log_total)
    out = p @ v
    counts = (logits > -np.inf).any(axis=1)
    lse = np.where(counts, (top + log_total)[:, 0], -np.inf)

    # Each logit is shifted by the maximum and exponentiated, which leaves an error `slip` in its exponent.
    slip += FP32_ULP * (4 - np.where(below > -np.inf, below, 0))
    least, most = (np.add(*log_sum(below + sign * slip)) for sign in (-1, 1))
    moved = np.exp(np.minimum(below + slip - least, LARGEST_EXPONENT)) * -np.expm1(-slip)
    from_scores = moved @ np.abs(v) + moved.sum(axis=1, keepdims=True) * np.abs(out)

    keys = visible.sum(axis=1, keepdims=True)
    drift = sum_error(keys, arithmetic.dtype)
    relative = UNIT[arithmetic.dtype] + np.zeros_like(p)
    if arithmetic.dtype == "fp8":
        # The largest weight is a power of two, and no weight near it rounds by more than its distance from it.
        distance = np.minimum(slip + np.where(p > 0, slip, 0).max(axis=1, keepdims=True) - below, 1)
        relative = np.minimum(relative, np.expm1(distance))
        relative += FP8_SUM_ULP * arithmetic.flush * (1 + 2 / _ADDERS["fp8"].depth)
    from_rounding = (p * (relative + UNIT[arithmetic.out_dtype] + drift)) @ np.abs(v)

    from_underflow = TINY[arithmetic.dtype] * (visible @ np.abs(v[:-1])) / np.exp(log_total)
    out_tolerance = from_scores + from_rounding + from_underflow + TINY[arithmetic.out_dtype]
    lse_tolerance = most - log_total + drift + 4 * FP32_ULP * (np.abs(top) + log_total + 2)
    return Expected(out, out_tolerance * (keys > 0), lse, lse_tolerance[:, 0] * counts)


def sum_error(terms: NDArray[Any], dtype: str) -> Floats:
    """Relative to the terms' magnitudes. Sums round at random, and tensor cores also lose up to an ulp at each step."""
    return np.asarray(FP32_ULP * (4 + 2 * np.sqrt(terms) + (0 if dtype == "fp32" else terms / 8)))


def dot_error(channels: int) -> float:
    """The same for a dot product and its scaling, without tensor cores."""
    return FP32_ULP * (2 + 1.5 * math.sqrt(channels))


def log_sum(exponents: Floats) -> tuple[Floats, Floats]:
    """Each row's maximum, and the log of its sum of exponentials relative to that. Both are 0 for a row of -inf."""
    top = exponents.max(axis=1, keepdims=True)
    top[top == -np.inf] = 0
    return top, np.log(np.maximum(np.exp(exponents - top).sum(axis=1, keepdims=True), 1))


def logits_of(problem: Problem, head: Head, dtype: str) -> Logits:
    q, k = head.q.astype(np.float64), head.k.astype(np.float64)
    logits, slip = head.scale * (q @ k.T), abs(head.scale) * product_error(q, k, dtype)
    tanh = tanh_slip = np.empty(0)
    if cap := problem.softcap:
        steepest = 1 - np.tanh(np.maximum(np.abs(logits) - slip, 0) / cap) ** 2
        logits = cap * np.tanh(logits / cap)
        slip = steepest * slip + 4 * FP32_ULP * np.abs(logits)
        tanh, tanh_slip = logits / cap, slip / cap

    keys, seqlen_k = (np.arange(len(k)), len(k)) if head.keys is None else (head.keys, problem.seqlen_k)
    ahead = keys - (head.rows + diagonal(problem, head.seqlen_q, seqlen_k))[:, None]
    left, right = problem.reach
    hidden = (ahead < -left) | (ahead > right)
    terms = [-head.slope * np.abs(ahead)] if problem.alibi else []
    if head.mask is not None:
        hidden |= hides(head.mask)
        if problem.mask == "bias":
            terms.append(np.where(hidden, 0, head.mask.astype(np.float64)))
    for term in terms:
        slip += 2 * FP32_ULP * (np.abs(logits) + np.abs(term))
        logits = logits + term
    if problem.kvcache:  # splits are weighed by their LSEs, which are rounded
        slip += 2 * FP32_ULP * (np.abs(logits) + math.log1p(len(k)))

    sink = np.full((len(q), 1), head.sink)
    sink_slip = 2 * FP32_ULP * np.abs(np.where(sink > -np.inf, sink, 0))
    logits, slip = np.where(hidden, -np.inf, logits), np.where(hidden, 0, slip)
    return Logits(np.hstack([logits, sink]), np.hstack([slip, sink_slip]), tanh, tanh_slip)


def product_error(q: Floats, k: Floats, dtype: str) -> Floats:
    """In Q·K and its scaling. Roundings cancel in part, but truncations of terms of one sign add up."""
    error = dot_error(q.shape[1]) * (np.abs(q) @ np.abs(k).T)
    if adder := _ADDERS.get(dtype):
        partial = np.zeros_like(error)
        for at in range(0, q.shape[1], adder.span):
            a, b = q[:, at : at + adder.span], k[:, at : at + adder.span].T
            of_one_sign = (a.shape[1] + np.abs(np.sign(a) @ np.sign(b))) / 2
            steps = math.ceil(a.shape[1] / adder.depth)
            loss = (of_one_sign + steps) * adder.term_ulp + steps * adder.sum_ulp
            error += loss * (np.abs(partial) + np.abs(a) @ np.abs(b))
            partial += a @ b
    return np.asarray(error)
