"""The reference with every feature, against attention worked out one score at a time."""

import math
import subprocess
import sys

import numpy as np
import pytest

from flashgen.checking.correctness import worst_error
from flashgen.checking.inputs import Case, FeatureInputs
from flashgen.checking.reference import Arithmetic, Head, expected
from flashgen.problem import Problem


def entry(inputs, name, absent, *index):
    if name not in inputs.arrays:
        return absent
    array = inputs.arrays[name]
    return float(array[tuple(0 if size == 1 else at for at, size in zip(index, array.shape, strict=True))])


def one_row(inputs, b, h, i):
    problem = inputs.problem
    kv = h * problem.kv_heads // problem.heads
    q, k, v = (x.astype(np.float64) for x in (inputs.q[b][i, h], inputs.k[b][:, kv], inputs.v[b][:, kv]))
    place = i if problem.causal == "top_left" else i + len(k) - len(inputs.q[b])
    left, right = problem.window or (-1, -1)
    scale = inputs.scale * entry(inputs, "q_descale", 1, b, kv) * entry(inputs, "k_descale", 1, b, kv)
    terms = [(entry(inputs, "sinks", 0, 0, h), 0)] if problem.sinks else []
    for j in range(len(k)):
        mask = entry(inputs, "mask", None, b, h, i, j)
        if 0 <= left < place - j or 0 <= right < j - place or (problem.causal and j > place):
            continue
        if mask == {"bool": 0, "bias": -math.inf, None: "never"}[problem.mask]:
            continue
        logit = scale * (q @ k[j])
        if problem.softcap:
            logit = problem.softcap * math.tanh(logit / problem.softcap)
        logit -= entry(inputs, "alibi_slopes", 0, b, h) * abs(place - j)
        terms.append((logit + (mask if problem.mask == "bias" else 0), v[j]))
    if not terms:
        return 0, -math.inf
    top = max(logit for logit, _ in terms)
    total = sum(math.exp(logit - top) for logit, _ in terms)
    out = sum(math.exp(logit - top) / total * value for logit, value in terms)
    return out * inputs.value_scale * entry(inputs, "v_descale", 1, b, kv), top + math.log(total)


def score_by_score(inputs):
    problem = inputs.problem
    out = [np.empty((len(q), problem.heads, problem.value_dim)) for q in inputs.q]
    lse = [np.empty((problem.heads, len(q))) for q in inputs.q]
    for b, q in enumerate(inputs.q):
        for i, h in np.ndindex(q.shape[:2]):
            out[b][i, h], lse[b][h, i] = one_row(inputs, b, h, i)
    return out, lse


EVERYTHING = {"window": (4, 2), "softcap": 1.5, "alibi": True, "sinks": True}


@pytest.mark.parametrize("causal", [False, True, "top_left"])
@pytest.mark.parametrize(
    ("fields", "forms"),
    [
        *(({name: value}, {}) for name, value in EVERYTHING.items()),
        ({"window": (-1, 1), "mask": "bool"}, {"mask_axes": "bk", "tile": 2}),
        ({"mask": "bias"}, {"mask_axes": "hqk", "narrow_bias": True}),
        ({**EVERYTHING, "mask": "bias", "dtype": "fp8"}, {"mask_axes": "bhqk"}),
        ({**EVERYTHING, "kvcache": True, "dtype": "fp8"}, {"each_batch": False}),
        ({**EVERYTHING, "varlen": True}, {"spare_rows": 2}),
        ({"varlen": True}, {"spare_rows": 2}),
    ],
    ids=str,
)
def test_the_reference_agrees_score_by_score(fields, forms, causal):
    sizes = {"batch": 3, "heads": 4, "kv_heads": 2, "seqlen_q": 9, "seqlen_k": 13, "head_dim": 6, "value_dim": 3}
    problem = Problem(**sizes, causal=causal, **fields)
    uneven = ((9, 4), (2, 13), (3, -1)) if problem.spec.ragged else ()
    inputs = Case("varied", problem, 0.4, features=FeatureInputs(1, **forms), uneven=uneven).inputs()
    assert worst_error(inputs, *score_by_score(inputs), Arithmetic.of("fp32")).ratio < 1e-6


def test_the_lowest_finite_bias_hides_nothing_and_loosens_no_other_row():
    lowest = np.finfo(np.float32).min
    bias = np.array([[lowest, lowest], [lowest, 0]], np.float32)
    head = Head(np.ones((2, 1)), np.ones((2, 1)), np.array([[1.0], [3.0]]), np.arange(2), 2, 1.0, bias)
    exact = expected(Problem(heads=1, seqlen_q=2, head_dim=1, mask="bias"), head, Arithmetic.of("fp32"))
    assert exact.out.tolist() == [[2], [3]] and exact.lse.tolist() == [lowest, 1]
    assert (exact.error_ratios(np.array([[0], [3.0001]]), np.array([-np.inf, 1])) > 1).all()


def test_a_row_with_only_its_sink_is_exactly_zero():
    head = Head(np.ones((1, 1)), np.ones((0, 1)), np.ones((0, 1)), np.arange(1), 1, 1.0, sink=2.0)
    exact = expected(Problem(heads=1, seqlen_q=1, head_dim=1, sinks=True), head, Arithmetic.of("fp16"))
    ratios = [
        exact.error_ratios(np.array([[out]]), np.array([lse]))[0] for out, lse in [(0, 2), (1e-30, 2), (0, 2.001)]
    ]
    assert ratios[0] == 0 and min(ratios[1:]) > 1


def test_reading_verdicts_loads_no_reference():
    code = "import sys, flashgen.checking; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "flashgen.checking.verdicts" in loaded
    assert not {"ml_dtypes", "flashgen.checking.reference"} & set(loaded)
