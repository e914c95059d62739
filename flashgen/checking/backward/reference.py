"""Attention's gradients in float64, and how far from them a correct kernel can be.

The tolerance is a bound on rounding error with no fitted constant, as the forward one is. The package's README.md
derives it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.functions import Read, reads
from flashgen.checking.reference import (
    LARGEST_EXPONENT,
    NUMPY_TYPES,
    TINY,
    UNIT,
    Arithmetic,
    Bounded,
    Floats,
    Head,
    Logits,
    dot_error,
    dropout_factors,
    largest,
    logits_of,
    max_and_log_sum,
    product_error,
    sum_error,
)
from flashgen.problem import Problem
from flashgen.spec.expr.float64 import FP32_ULP

HUGE_LSE = (2.0**11, 2.0**12)  # a kernel starts to treat an LSE as huge somewhere between these
ABSORBING_BIAS = 2.0**100  # adding a score to it changes nothing, in fp32 or in float64


class Rows(NamedTuple):
    """The backward pass's inputs for each query of a Head, and their errors. All but `dout` are (rows, 1)."""

    dout: Floats
    row_max: Floats  # the LSE is row_max + log_row_sum, which even float64 cannot hold as one number
    log_row_sum: Floats
    lse_error: Floats
    delta: Floats
    delta_error: Floats


class Sum(NamedTuple):
    """A partial sum of a gradient's terms."""

    exact: Floats
    error: Floats  # in the terms themselves
    magnitude: Floats  # the sum of their absolute values
    terms: Floats  # how many there are


class Shares(NamedTuple):
    """What some queries of one head, and some of its keys, add to each gradient, before the softmax scale."""

    dq: Sum
    dk: Sum
    dv: Sum
    dsinks: Sum  # (1, 1)
    dlogits: Floats  # (3, rows, keys): the logits' gradients, their errors, and which of them count
    reads: list[Read]  # of the arrays whose gradients are added up from those


def attend(problem: Problem, head: Head) -> tuple[Floats, Floats]:
    """Returns the exact O and LSE."""
    out, row_max, log_row_sum = _forward(problem, head)
    return out, (row_max + log_row_sum)[:, 0]


def _forward(problem: Problem, head: Head) -> tuple[Floats, Floats, Floats]:
    logits = logits_of(problem, head, "fp32").values
    row_max, log_row_sum = max_and_log_sum(logits)
    out = np.exp(logits[:, :-1] - row_max - log_row_sum) * dropout_factors(problem, head) @ head.v.astype(np.float64)
    return out, np.where((logits > -np.inf).any(axis=1, keepdims=True), row_max, -np.inf), log_row_sum


def row_sums(dout: Floats, out: NDArray[Any], dlse: Floats | float = 0) -> tuple[Floats, Floats]:
    """Returns delta = rowsum(dO O) - dLSE for this O, and the error of computing it in fp32."""
    products = dout * out.astype(np.float64)
    magnitude = np.abs(products).sum(axis=-1, keepdims=True) + np.abs(dlse)
    return products.sum(axis=-1, keepdims=True) - dlse, dot_error(dout.shape[-1]) * magnitude


def exact_rows(
    problem: Problem, head: Head, dout: NDArray[Any], out: NDArray[Any], lse: NDArray[Any], dlse: NDArray[Any]
) -> Rows:
    """Returns the exact LSE and delta. Their errors are those of the `out` and `lse` that the kernel is given."""
    exact, row_max, log_row_sum = _forward(problem, head)
    dout, dlse = dout.astype(np.float64), dlse.astype(np.float64)[:, None]
    (delta, _), (given, rounding) = row_sums(dout, exact, dlse), row_sums(dout, out, dlse)
    lse_error = np.abs(finite(lse[:, None]) - finite(row_max) - log_row_sum)
    return Rows(dout, finite(row_max), log_row_sum, lse_error, delta, np.abs(given - delta) + rounding)


def finite(values: NDArray[Any]) -> Floats:
    """Returns the values in float64, with 0 in place of -inf."""
    return np.where(values > -np.inf, values.astype(np.float64), 0)


def shares(problem: Problem, head: Head, rows: Rows, arithmetic: Arithmetic) -> Shares:
    """Returns what this head's queries and keys add to each gradient."""
    dtype = arithmetic.dtype
    q, k, v = (x.astype(np.float64) for x in (head.q, head.k, head.v))
    logits = logits_of(problem, head, dtype)
    visible = logits.values > -np.inf
    p, p_error = _probabilities(problem, logits, rows)

    # The sink is the last column: a key whose value is 0, and whose logit no score modifier changes.
    def with_sink(scores: Floats, value: float) -> Floats:
        return np.pad(np.broadcast_to(scores, (len(q), len(k))), ((0, 0), (0, 1)), constant_values=value)

    dp, dp_error, kept_p = with_sink(rows.dout @ v.T, 0), with_sink(product_error(rows.dout, v, dtype), 0), (p, p_error)
    if problem.dropout:
        kept = with_sink(dropout_factors(problem, head), 0)
        dp, dp_error = multiply(dp, dp_error, kept, FP32_ULP * kept)
        kept_p = multiply(p, p_error + TINY[dtype], kept, FP32_ULP * kept)  # P may be rounded before it is scaled
    dp_minus_delta = dp - rows.delta
    ds, ds_error = multiply(p, p_error, dp_minus_delta, dp_error + rows.delta_error + FP32_ULP * np.abs(dp_minus_delta))
    dlogits = np.stack([ds, ds_error, visible])[..., :-1]
    if logits.derivative is not None:
        derivative, derivative_error = logits.derivative
        ds, ds_error = multiply(ds, ds_error, with_sink(derivative, 1), with_sink(derivative_error, 0))

    def as_operand(values: Floats, error: Floats) -> Floats:
        error = error + UNIT[dtype] * (np.abs(values) + error) + TINY[dtype]
        return np.stack([values, error * visible, visible])[..., :-1]

    ds_operand = as_operand(ds, ds_error)
    sink = np.stack([ds, ds_error * visible, visible])[..., -1:]
    dq, dk, dv = _gemm(ds_operand, k), _gemm(ds_operand.mT, q), _gemm(as_operand(*kept_p).mT, rows.dout)
    dsinks = _gemm(sink.mT, np.ones((len(q), 1)))
    if problem.spec.functions or problem.dropout:
        # A row that has no defined result, or that may overflow, spoils its own dQ and every sum over the rows.
        most = np.maximum(
            (np.abs(ds_operand[0]) + ds_operand[1]).max(axis=1, keepdims=True, initial=0),
            _most(dq, head.scale).max(axis=1, keepdims=True),
        )
        most = np.maximum(most, problem.spec.group * _most(dk, head.scale).max(initial=0))
        fits = (most < largest(NUMPY_TYPES[problem.dtype])) | (not (problem.score_mod or problem.dropout))
        spoilt = ~(logits.judged & fits & np.isfinite(rows.delta))
        dq = dq._replace(error=np.where(spoilt, np.inf, dq.error))
        if spoilt.any():
            dk, dv, dsinks = (x._replace(error=np.full_like(x.error, np.inf)) for x in (dk, dv, dsinks))
            dlogits[1:] = np.inf
    return Shares(dq, dk, dv, dsinks, dlogits, reads(problem.spec, logits.leaves))


def _most(total: Sum, scale: float) -> Floats:
    return np.asarray(abs(scale) * (np.abs(total.exact) + total.error))


def _probabilities(problem: Problem, logits: Logits, rows: Rows) -> tuple[Floats, Floats]:
    """Returns P, and the error of exp(logit - LSE) in fp32."""
    shifted, lse = logits.values - rows.row_max, np.abs(rows.row_max + rows.log_row_sum)
    log_p = shifted - rows.log_row_sum
    exponent_error = logits.error + rows.lse_error + FP32_ULP * (4 - finite(log_p) + 2 * lse)
    absorbed = (problem.mask == "bias") & (lse > ABSORBING_BIAS) & (shifted == 0)
    exponent_error = np.where(absorbed, 4 * FP32_ULP, exponent_error)
    if problem.mask == "bias" or problem.score_mod:  # rows with a huge LSE are divided by their own sum
        terms = np.isfinite(log_p).sum(axis=1, keepdims=True)
        row_sum_error = np.add(*max_and_log_sum(log_p + exponent_error)) + sum_error(terms, "fp32")
        exponent_error += np.where(lse > HUGE_LSE[0], np.abs(row_sum_error), 0)
    # Absorbed keys share their row equally, and a kernel may show only those that `mask_mod` surely shows.
    sharing, fewest = (np.maximum(x.sum(axis=1, keepdims=True), 1) for x in (absorbed, absorbed & ~logits.doubtful))
    p, most_log_p = np.exp(log_p), log_p + exponent_error + absorbed * np.log(sharing / fewest)
    most_p = np.exp(np.minimum(most_log_p, np.where(lse > HUGE_LSE[1], 0, LARGEST_EXPONENT)))
    return p, np.maximum(most_p - p, p * np.where(logits.doubtful, 1, -np.expm1(-exponent_error))) + TINY["fp32"]


def multiply(a: Floats, a_error: Floats, b: Floats, b_error: Floats) -> tuple[Floats, Floats]:
    """Returns a product, and its error in fp32."""
    error = a_error * (np.abs(b) + b_error) + np.abs(a) * b_error
    return a * b, error + FP32_ULP * (np.abs(a * b) + error)


def _gemm(factors: Floats, values: Floats) -> Sum:
    """Returns a GEMM's sums. `factors` stacks its left operand, that operand's errors, and which elements count."""
    (weights, error, visible), magnitude = factors, np.abs(values)
    return Sum(weights @ values, error @ magnitude, np.abs(weights) @ magnitude, visible.sum(axis=1, keepdims=True))


def finished(name: str, sums: Sequence[Sum], scale: float, arithmetic: Arithmetic) -> Bounded:
    """Returns the gradient that these sums add up to, in any order. An element with no term must be exactly 0.
    One whose terms are undefined may be anything."""
    scale = scale if name in ("dq", "dk") else 1
    dtype, out_dtype, _ = Arithmetic.of("fp32") if name == "dsinks" else arithmetic
    exact, error, magnitude, terms = (np.sum(parts, axis=0) for parts in zip(*sums, strict=True))
    undefined = np.isinf(error)
    error = np.where(undefined, 0, error)
    error = abs(scale) * (error + sum_error(terms, dtype) * (magnitude + error) + terms * TINY["fp32"])
    error += UNIT[out_dtype] * (np.abs(scale * exact) + error) + TINY[out_dtype]
    return Bounded(scale * exact, np.where(undefined, np.inf, error * (terms > 0)))
