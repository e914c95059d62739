"""Attention's gradients in float64, and how far from them a correct kernel can be.

The tolerance is a bound on rounding error with no fitted constant, as the forward one is. docs/checking.md derives it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.reference import (
    FP32_ULP,
    LARGEST_EXPONENT,
    TINY,
    UNIT,
    Arithmetic,
    Floats,
    Head,
    Logits,
    dot_error,
    error_ratio,
    log_sum,
    logits_of,
    product_error,
    sum_error,
)
from flashgen.problem import Problem

HUGE_LSE = (2.0**11, 2.0**12)  # a kernel's exact form begins somewhere between these
ABSORBING_BIAS = 2.0**100  # adding a score to it changes nothing, in fp32 or in float64


class Rows(NamedTuple):
    """What the backward pass knows of each query of a Head, and how wrong that can be. Most are (rows, 1)."""

    dout: Floats
    top: Floats  # the LSE is top + log_total, which even float64 cannot hold as one number
    log_total: Floats
    lse_error: Floats
    delta: Floats
    delta_error: Floats


class Bounded(NamedTuple):
    exact: Floats
    tolerance: Floats

    def error_ratios(self, actual: NDArray[Any]) -> Floats:
        """Each row's worst ratio of error to tolerance. Above 1 is wrong, and a NaN counts as infinite."""
        return np.asarray(error_ratio(actual, self.exact, self.tolerance).max(axis=-1))


class Sum(NamedTuple):
    """Some of a gradient's terms, added up."""

    exact: Floats
    error: Floats  # in the terms themselves
    size: Floats  # the sum of their magnitudes
    terms: Floats


class Shares(NamedTuple):
    """What some queries of one head, and some of its keys, add to each gradient. The scale is still to come."""

    dq: Sum
    dk: Sum
    dv: Sum
    dsinks: Sum  # (1, 1)


def attend(problem: Problem, head: Head) -> tuple[Floats, Floats]:
    """The exact O and LSE."""
    out, top, log_total = _forward(problem, head)
    return out, (top + log_total)[:, 0]


def _forward(problem: Problem, head: Head) -> tuple[Floats, Floats, Floats]:
    logits = logits_of(problem, head, "fp32").values
    top, log_total = log_sum(logits)
    out = np.exp(logits[:, :-1] - top - log_total) @ head.v.astype(np.float64)
    return out, np.where((logits > -np.inf).any(axis=1, keepdims=True), top, -np.inf), log_total


def row_sums(dout: Floats, out: NDArray[Any], dlse: Floats | float = 0) -> tuple[Floats, Floats]:
    """Delta as this O gives it, and the error of working it out in fp32."""
    products = dout * out.astype(np.float64)
    size = np.abs(products).sum(axis=-1, keepdims=True) + np.abs(dlse)
    return products.sum(axis=-1, keepdims=True) - dlse, dot_error(dout.shape[-1]) * size


def exact_rows(
    problem: Problem, head: Head, dout: NDArray[Any], out: NDArray[Any], lse: NDArray[Any], dlse: NDArray[Any]
) -> Rows:
    """The true values. Their errors are those of the O and the LSE that the kernel is given."""
    exact, top, log_total = _forward(problem, head)
    dout, dlse = dout.astype(np.float64), dlse.astype(np.float64)[:, None]
    (delta, _), (given, rounding) = row_sums(dout, exact, dlse), row_sums(dout, out, dlse)
    lse_error = np.abs(finite(lse[:, None]) - finite(top) - log_total)
    return Rows(dout, finite(top), log_total, lse_error, delta, np.abs(given - delta) + rounding)


def finite(values: NDArray[Any]) -> Floats:
    """With 0 for -inf."""
    return np.where(values > -np.inf, values.astype(np.float64), 0)


def shares(problem: Problem, head: Head, rows: Rows, arithmetic: Arithmetic) -> Shares:
    dtype = arithmetic.dtype
    q, k, v = (x.astype(np.float64) for x in (head.q, head.k, head.v))
    logits = logits_of(problem, head, dtype)
    counts = logits.values > -np.inf
    p, p_error = _weights(problem, logits, rows)

    # The sink is the last column: a key whose value is 0, and which no cap bends.
    def with_sink(scores: Floats, value: float) -> Floats:
        return np.pad(scores, ((0, 0), (0, 1)), constant_values=value)

    gap = with_sink(rows.dout @ v.T, 0) - rows.delta
    gap_error = with_sink(product_error(rows.dout, v, dtype), 0) + rows.delta_error
    ds, ds_error = _times(p, p_error, gap, gap_error + FP32_ULP * np.abs(gap))
    if problem.softcap:
        bent, slip = with_sink(logits.tanh, 0), with_sink(logits.tanh_slip, 0)
        ds, ds_error = _times(ds, ds_error, 1 - bent**2, slip * (2 * np.abs(bent) + slip) + FP32_ULP)

    def narrowed(values: Floats, error: Floats) -> Floats:
        error = error + UNIT[dtype] * (np.abs(values) + error) + TINY[dtype]
        return np.stack([values, error * counts, counts])[..., :-1]

    scores = narrowed(ds, ds_error)
    sink = np.stack([ds, ds_error * counts, counts])[..., -1:]
    return Shares(
        _summed(scores, k),
        _summed(scores.mT, q),
        _summed(narrowed(p, p_error).mT, rows.dout),
        _summed(sink.mT, np.ones((len(q), 1))),
    )


def _weights(problem: Problem, logits: Logits, rows: Rows) -> tuple[Floats, Floats]:
    """P, and the error of exp(logit - LSE) in fp32."""
    below, lse = logits.values - rows.top, np.abs(rows.top + rows.log_total)
    log_p = below - rows.log_total
    slip = logits.slip + rows.lse_error + FP32_ULP * (4 - finite(log_p) + 2 * lse)
    if problem.mask == "bias":  # rows with a huge LSE are divided by their own sum
        slip = np.where((lse > ABSORBING_BIAS) & (below == 0), 4 * FP32_ULP, slip)
        in_sum = np.add(*log_sum(log_p + slip)) + sum_error(np.isfinite(log_p).sum(axis=1, keepdims=True), "fp32")
        slip += np.where(lse > HUGE_LSE[0], np.abs(in_sum), 0)
    p = np.exp(log_p)
    most = np.exp(np.minimum(log_p + slip, np.where(lse > HUGE_LSE[1], 0, LARGEST_EXPONENT)))
    return p, np.maximum(most - p, p * -np.expm1(-slip)) + TINY["fp32"]


def _times(a: Floats, a_error: Floats, b: Floats, b_error: Floats) -> tuple[Floats, Floats]:
    """A product in fp32, and its error."""
    error = a_error * (np.abs(b) + b_error) + np.abs(a) * b_error
    return a * b, error + FP32_ULP * (np.abs(a * b) + error)


def _summed(factors: Floats, values: Floats) -> Sum:
    """`factors` stacks the weights, their errors, and whether each counts."""
    (weights, error, counts), size = factors, np.abs(values)
    return Sum(weights @ values, error @ size, np.abs(weights) @ size, counts.sum(axis=1, keepdims=True))


def finished(name: str, sums: Sequence[Sum], scale: float, arithmetic: Arithmetic) -> Bounded:
    """The gradient that these add up to, in any order. One with no term must be exactly 0."""
    scale = scale if name in ("dq", "dk") else 1
    dtype, out_dtype, _ = Arithmetic.of("fp32") if name == "dsinks" else arithmetic
    exact, error, size, terms = (np.sum(parts, axis=0) for parts in zip(*sums, strict=True))
    error = abs(scale) * (error + sum_error(terms, dtype) * (size + error) + terms * TINY["fp32"])
    error += UNIT[out_dtype] * (np.abs(scale * exact) + error) + TINY[out_dtype]
    return Bounded(scale * exact, error * (terms > 0))
