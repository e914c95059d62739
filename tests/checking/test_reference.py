"""The float64 reference, and its tolerance: tight enough to catch faults, and wide enough for real tensor cores."""

import math

import numpy as np
import pytest

from flashgen.checking.cases import cases
from flashgen.checking.correctness import worst_error
from flashgen.checking.inputs import Inputs
from flashgen.checking.reference import UNIT, Arithmetic, Head, expected, rounded
from flashgen.problem import Problem
from tests.checking.hardware import F32, tensor_core_product
from tests.kernels.plain import normal, plain_attention, problem_of
from tests.kernels.targets import DTYPES, Target


def one_head(q, k, v, causal=False, scale=0.125, dtype="fp16"):
    head = Head(q[0, :, 0], k[0, :, 0], v[0, :, 0], np.arange(q.shape[1]), q.shape[1], scale)
    return expected(problem_of(q, k, causal=causal), head, Arithmetic.of(dtype))


@pytest.mark.parametrize("causal", [False, True, "top_left"])
@pytest.mark.parametrize("scale", [0.125, 0.0, -30.0])
@pytest.mark.parametrize("lengths", [(1, 1), (7, 20), (20, 7)])
def test_the_reference_is_plain_attention(causal, scale, lengths):
    inputs = normal(*lengths)
    exact, (out, lse) = one_head(*inputs, causal, scale), plain_attention(*inputs, causal, scale)
    np.testing.assert_allclose(exact.out, out[0, :, 0], atol=1e-11)
    np.testing.assert_allclose(exact.lse, lse[0, 0], atol=1e-11)


def test_the_gate_pairs_each_query_head_with_its_keys():
    q, k, v = normal(5, 9, batch=2, heads=6, kv_heads=2)
    inputs, (out, lse) = Inputs(problem_of(q, k), 0.125, q, k, v), plain_attention(q, k, v)
    assert worst_error(inputs, out, lse, Arithmetic.of("fp16")).ratio < 1e-6
    out[1, 3, 4] = out[1, 3, 1]
    assert worst_error(inputs, out, lse, Arithmetic.of("fp16"))[1:4] == (1, 4, 3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_tolerance_is_a_few_roundings_wide(dtype):
    exact = one_head(*normal(8, 100, dtype=dtype), dtype=dtype)
    assert exact.error_ratios(rounded(exact.out, dtype), exact.lse.astype(F32)).max() <= 0.5
    assert exact.error_ratios(exact.out + max(4 * UNIT[dtype], 1e-4), exact.lse).min() > 1
    assert exact.error_ratios(exact.out, exact.lse + 1e-4).min() > 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_result_that_is_not_finite_fails(bad):
    exact = one_head(*normal(2, 5))
    out, lse = exact.out.copy(), exact.lse.copy()
    out[0, 3] = lse[1] = bad
    assert (exact.error_ratios(out, lse) == np.inf).all()


def test_a_row_with_no_key_must_be_exact():
    exact = one_head(*normal(2, 1), causal=True)
    assert exact.error_ratios(exact.out, exact.lse)[0] == 0
    assert exact.error_ratios(exact.out + 1e-30, exact.lse)[0] > 1
    assert exact.error_ratios(exact.out, np.nan_to_num(exact.lse, neginf=-1e38))[0] > 1


def test_tf32_rounds_to_nearest_and_ties_away_from_zero():
    step = 2.0**-10
    values = np.array([1 + 0.49 * step, 1 + 0.5 * step, -1 - 0.5 * step])
    np.testing.assert_array_equal(rounded(values, "tf32"), [1, 1 + step, -1 - step])


def hardware_attention(q, k, v, ends, scale, dtype, block_n, lazy):
    """The tensor-core kernel with the errors of a GPU: sums that truncate, and exp2 and log2 two ulps off."""
    depth = 4 if dtype == "tf32" else 8
    size = F32(abs(scale) * math.log2(math.e) or 1)
    scores = tensor_core_product(np.sign(scale) * q.astype(F32), k.T, np.zeros((len(q), len(k))), depth)
    scores = np.where(np.arange(len(k)) < ends[:, None], scores, -np.inf).astype(np.float64)
    error = 1 + 2.0**-22 * (-1) ** np.arange(len(q))[:, None]

    def exp2(x):
        return np.where(x < -126, 0, np.exp2(x.astype(F32).astype(np.float64)) * error).astype(F32)

    def base(top):
        shift = (top * size).astype(F32).astype(np.float64)
        huge = np.abs(shift) > 4096
        return np.where(huge & (top > -np.inf), top, 0), np.where(huge, 0, shift)

    top, total, out = np.full((len(q), 1), -np.inf), np.zeros((len(q), 1), F32), np.zeros(q.shape, F32)
    for key in reversed(range(0, len(k), block_n)):
        tile = scores[:, key : key + block_n]
        higher = np.maximum(top, tile.max(axis=1, keepdims=True))
        moves = (np.abs(top * size) > 4096) | (higher * size > top * size + 8) | (not lazy)
        new = np.where(moves, higher, top)
        (old_origin, old_shift), (origin, shift) = base(top), base(new)
        drop = np.where(top > -np.inf, (old_origin - origin) * size + old_shift - shift, 0)
        shrink, weights = np.where(moves, exp2(drop), F32(1)), exp2((tile - origin) * size - shift)
        top, total = new, total * shrink + weights.sum(axis=1, keepdims=True)
        out = tensor_core_product(rounded(weights, dtype), v[key : key + block_n], out * shrink, depth)
    origin, shift = base(top)
    with np.errstate(divide="ignore", invalid="ignore"):
        lse = F32(math.log(2)) * (origin * size + (shift + np.log2(total) * error).astype(F32)).astype(F32)
        out = np.where(total > 0, out * (error / total).astype(F32), 0)
    return out if dtype == "tf32" else rounded(out, dtype), lse[:, 0]


@pytest.mark.parametrize(("head_dim", "lazy"), [(1, True), (8, False), (64, True), (176, False), (256, True)])
@pytest.mark.parametrize("dtype", ["fp16", "bf16", "tf32"])
def test_a_correct_kernel_on_real_tensor_cores_stays_within_the_tolerance(dtype, head_dim, lazy):
    variant = Target("a100", "mma").variant(dtype, head_dim, lazy, block_m=32, block_n=16, stages=1)
    for case in cases(variant, "full"):
        problem, head = case.problem, case.inputs().head(0, 0)
        ends = head.rows + problem.diagonal + problem.reach[1] + 1
        results = hardware_attention(*head[:3], ends, case.scale, dtype, variant.block_n, lazy)
        assert expected(problem, head, Arithmetic.of(dtype)).error_ratios(*results).max() <= 1, case


@pytest.mark.parametrize("scale", [0.04, 1e6])
@pytest.mark.parametrize("dtype", ["fp16", "tf32"])
def test_the_tolerance_covers_truncation_when_every_product_is_positive(dtype, scale):
    q, k, v = (rounded(1 + np.abs(x[0, :, 0]) / 4, dtype) for x in normal(64, 4, dtype="fp32", head_dim=576))
    head = Head(q, k, v, np.arange(64), 64, scale)
    exact = expected(Problem(heads=1, seqlen_q=64, head_dim=64), head, Arithmetic.of(dtype))
    assert 0.1 < exact.error_ratios(*hardware_attention(q, k, v, np.full(64, 4), scale, dtype, 16, False)).max() <= 1
