"""The gradients' reference, and its tolerance: tight enough to catch faults, and wide enough for real tensor cores."""

import math

import numpy as np
import pytest

from flashgen.checking.backward.inputs import expected_gradients, given_for
from flashgen.checking.cases import cases
from flashgen.checking.correctness import worst_gradient_error
from flashgen.checking.inputs import Backward, Case, FeatureInputs
from flashgen.checking.reference import UNIT, Arithmetic, rounded
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.problem import Problem
from tests.checking import autograd
from tests.checking.hardware import F32, tensor_core_product
from tests.kernels.targets import large

SCORES = {"window": (4, 2), "softcap": 1.5, "alibi": True, "sinks": True}
UNEVEN = ((11, 14), (0, 3), (4, 0), (2, -1), (9, 5))


def case_of(recipe="varied", uneven=(), features=None, scale=0.3, **fields):
    sizes = {"batch": len(uneven) or 2, "heads": 6, "kv_heads": 2, "seqlen_q": 11, "seqlen_k": 14, "head_dim": 5}
    problem = Problem(**sizes | fields, varlen=bool(uneven), backward=True)
    return Case(recipe, problem, scale, False, 0, FeatureInputs(1, **features or {}), uneven, Backward(4, dlse=True))


def expectations(case):
    """By name, for the first sequence and head."""
    inputs = case.inputs()
    every = expected_gradients(inputs, given_for(case, inputs), Arithmetic.of(case.problem.dtype))
    return {name: expectation for name, batch, head, expectation in every if batch == head == 0}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "seqlen_k": 7, "value_dim": 3, "scale": -0.4},
        {"causal": "top_left", "kv_heads": 6},
        SCORES,
        SCORES | {"causal": "top_left", "uneven": UNEVEN, "features": {"spare_rows": 2}},
        {"causal": True, "alibi": True, "uneven": UNEVEN},
        {"mask": "bool", "features": {"mask_axes": "bk", "tile": 2}},
        {"mask": "bias", "dtype": "bf16", "features": {"mask_axes": "hqk", "narrow_bias": True}},
        SCORES | {"mask": "bias", "features": {"mask_axes": "bhqk"}},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_the_reference_is_what_autograd_gives(options):
    case = case_of(**options)
    inputs = case.inputs()
    given = given_for(case, inputs)
    found = autograd.gradients(inputs, [x.dout for x in given], [x.dlse for x in given])
    names = set()
    for name, batch, head, expectation in expected_gradients(inputs, given, Arithmetic.of(case.problem.dtype)):
        np.testing.assert_allclose(expectation.exact, found[name][batch][:, head], atol=1e-10, err_msg=name)
        names.add(name)
    assert len(names) == 3 + case.problem.sinks


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_the_tolerance_is_a_few_roundings_wide(dtype):
    case = case_of("normal", scale=0.125, seqlen_q=32, seqlen_k=48, head_dim=64, dtype=dtype, sinks=True)
    for name, expectation in expectations(case).items():
        assert expectation.error_ratios(rounded(expectation.exact, "fp32" if name == "dsinks" else dtype)).max() <= 1
        if name != "dsinks":
            assert expectation.error_ratios(expectation.exact * (1 + max(8 * UNIT[dtype], 1e-4))).min() > 1, name


def test_a_query_that_sees_nothing_and_a_key_that_nobody_sees_must_be_exactly_zero():
    blind = expectations(case_of(causal=True, seqlen_k=10))["dq"]
    unseen = expectations(case_of(causal="top_left", seqlen_k=12))
    for expectation, row in (blind, 0), (unseen["dk"], 11), (unseen["dv"], 11):
        assert not expectation.exact[row].any() and expectation.error_ratios(expectation.exact)[row] == 0
        assert expectation.error_ratios(expectation.exact + 1e-40)[row] > 1


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_huge_scores_allow_any_weight_up_to_1_but_nothing_that_is_not_finite(bad):
    every = expectations(case_of("huge", scale=4, seqlen_q=1, heads=1, kv_heads=1, head_dim=64))
    assert (
        every["dv"].error_ratios(0 * every["dv"].exact).max()
        <= 1
        < every["dv"].error_ratios(3 * every["dv"].exact).max()
    )
    for expectation in every.values():
        assert np.isfinite(expectation.tolerance).all()
        assert (expectation.error_ratios(np.full_like(expectation.exact, bad)) == np.inf).all()


def hardware_gradients(head, dout, out, lse, dlse, ends, dtype, block_n):
    """The tensor-core kernel with the errors of a GPU: sums that truncate, and exp2 two ulps off."""

    def product(a, b):
        return tensor_core_product(a, b, np.zeros((len(a), b.shape[1])), 8)

    q, k, v, scale, log2e = head.q, head.k, head.v, F32(head.scale), F32(math.log2(math.e))
    seen, lse = np.arange(len(k)) < ends[:, None], np.where(lse > -np.inf, lse, np.inf)[:, None]
    scores = product(q, k.T)
    if (np.abs(lse[np.isfinite(lse)]) > 2800).any():
        exponents = np.minimum(scores * scale - lse, 0) * log2e
    else:
        exponents = (scores.astype(np.float64) * F32(head.scale * math.log2(math.e)) - lse * log2e).astype(F32)
    p = np.exp2(np.where(seen & (exponents >= -126), exponents, -np.inf).astype(np.float64))
    p = (p * (1 + 2.0**-22 * (-1) ** np.arange(len(q))[:, None])).astype(F32)
    delta = np.cumsum(dout.astype(F32) * out.astype(F32), axis=1)[:, -1:] - dlse[:, None]
    ds = rounded(p * (product(dout, v.T) - delta), dtype)
    dq = sum(product(ds[:, at : at + block_n], k[at : at + block_n]) for at in range(0, len(k), block_n))
    found = {"dq": scale * dq, "dk": scale * product(ds.T, q), "dv": product(rounded(p, dtype).T, dout)}
    return {name: [values.astype(q.dtype)[:, None]] for name, values in found.items()}


@pytest.mark.parametrize(("head_dim", "causal"), [(1, True), (8, False), (64, True), (256, False)])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_correct_kernel_on_real_tensor_cores_stays_within_the_tolerance(dtype, head_dim, causal):
    pins = {"family": "mma", "block_m": 32, "block_n": 32}
    variant = variants(large(dtype, head_dim, causal, backward=True), GPUS["a100"], pins)[0]
    for case in cases(variant, "full"):
        problem = Problem(**vars(case.problem) | {"batch": 1, "heads": 1, "kv_heads": 1})
        case = Case(case.recipe, problem, case.scale, backward=case.backward)
        inputs = case.inputs()
        (given,), head = given_for(case, inputs), inputs.head(0, 0)
        ends = head.rows + problem.diagonal + problem.reach[1] + 1
        rows = given.dout[:, 0], given.out[:, 0], given.lse[0], given.dlse[0]
        found = hardware_gradients(head, *rows, ends, dtype, variant.block_n)
        assert worst_gradient_error(inputs, [given], found, Arithmetic.of(dtype)).ratio <= 1, case
