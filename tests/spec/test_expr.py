"""The expression graph, on the score modifiers and on random expressions."""

import pickle
import re
from types import SimpleNamespace

import numpy as np
import pytest

from flashgen.spec import expr, features, lowering
from flashgen.spec.expr import KV_IDX, Q_POS, SCORE, derivative, inverse, load, scalar, to_cuda
from flashgen.spec.expr.float64 import FP32_ULP, Approximation, evaluate
from flashgen.spec.expr.graph import apply
from flashgen.spec.score_mods import ComposedScoreMod

F32 = np.float32
POINTS = 500
MODS = features.SOFTCAP.score_mod, features.ALIBI.score_mod, features.BIAS.score_mod


def random_expr(random, depth):
    if depth == 0:
        leaves = [SCORE, SCORE, SCORE, scalar("a"), inverse("a"), load("b"), 0.1 * (Q_POS - KV_IDX), SCORE * -0.3]
        return leaves[random.integers(len(leaves))]
    a, b = random_expr(random, depth - 1), random_expr(random, random.integers(depth))
    forms = [a + b, a - b, a * b, a - a * b, 1.7 - a, -a, abs(a), expr.tanh(a), apply("exp", expr.tanh(a) * 3)]
    return forms[random.integers(len(forms))]


EXPRS = [
    *(mod.expr for mod in MODS),
    ComposedScoreMod(MODS).expr,
    *(random_expr(np.random.default_rng(seed), 4) for seed in range(100)),
]


def random_leaves(root):
    """Returns exact values. Those that a kernel reads from memory fit fp32, and the scalars do not."""
    random = np.random.default_rng(0)
    floats = {"score", *expr.leaf_names(root, "input", "load")}
    return {
        **{name: random.normal(0, 2, POINTS).astype(F32).astype(float) for name in sorted(floats)},
        **{name: random.integers(40, size=POINTS) for name in expr.leaf_names(root, "index")},
        **{name: random.uniform(0.5, 3) for name in expr.leaf_names(root, "scalar", "inverse")},
    }


def in_float64(root, leaves, score_error=0.0):
    known = {name: Approximation(value, score_error * (name == "score")) for name, value in leaves.items()}
    return evaluate(root, leaves=known)[0]


def in_fp32(code, leaves):
    """Runs the CUDA text, which is nearly Python, with every operation rounded to fp32."""

    def rounded(function):
        return lambda *args: F32(function(*map(np.float64, args)))

    scalars = {name: value for name, value in leaves.items() if np.ndim(value) == 0}
    scalars |= {f"inverse_{name}": 1 / value for name, value in scalars.items()}
    scope = {
        **{name: F32(value) for name, value in leaves.items()},
        "p": SimpleNamespace(**{name: F32(value) for name, value in scalars.items()}),
        "fmaf": rounded(lambda a, b, c: a * b + c),
        "__fmul_rn": rounded(np.multiply),
        "tanhf": rounded(np.tanh),
        "expf": rounded(np.exp),
        "fabsf": np.abs,
        "copysignf": np.copysign,
        "to_float": F32,
        "where": np.where,
        "scaled_tanh": rounded(lambda y: 8 * np.tanh(y / 4)),
        "TANH_IN": F32(4),
        "TANH_OUT": F32(1 / 8),
    }

    def run(text):
        return eval(re.sub(r"(\d\.\d*)f\b", r"to_float(\1)", text), scope)

    for _, name, value in code.variables:
        if value:
            scope[name] = run(value)
    return [run(text) for text in code.results]


def test_the_derivative_matches_finite_differences():
    step = 1e-6
    for root in EXPRS:
        leaves = random_leaves(root)
        low, high = (in_float64(root, leaves | {"score": leaves["score"] + by}).value for by in (-step, step))
        slope = in_float64(derivative(root), leaves).value
        assert np.allclose((high - low) / (2 * step), slope, rtol=1e-5, atol=1e-6 * (1 + np.abs(high))), root


@pytest.mark.parametrize("score_error", [0, 1e-5, 0.5])
@pytest.mark.parametrize("repeatable", [False, True])
def test_the_cuda_in_fp32_stays_within_the_bound(score_error, repeatable):
    for root in EXPRS:
        leaves, roots = random_leaves(root), (root, derivative(root))
        wrong = F32(leaves["score"] + score_error * np.random.default_rng(1).choice([-1, 1, 0.3], POINTS))
        found = in_fp32(to_cuda(*roots, repeatable=repeatable), leaves | {"score": wrong})
        for each, actual in zip(roots, found, strict=True):
            exact, bound = in_float64(each, leaves, np.abs(wrong - leaves["score"]))
            assert actual.dtype == F32
            assert np.all(np.abs(actual - exact) <= bound * (1 + 1e-9)), each


def test_a_lowered_expression_stays_within_the_bound():
    """Its `score` is the one before the scale, whose multiplication the score's own error covers."""
    for root in (*EXPRS, *map(derivative, EXPRS)):
        leaves = random_leaves(root)
        rest, factor = lowering.split_factor(lowering.lower(root), ["a", "softcap"])
        actual, times = in_fp32(to_cuda(rest, factor, repeatable=True), leaves | {"scale": np.full(POINTS, -0.375)})
        scores = -0.375 * leaves["score"]
        exact, bound = in_float64(root, leaves | {"score": scores}, FP32_ULP * np.abs(scores))
        assert times > 0
        assert np.all(np.abs(np.float64(actual) * times - exact) <= bound * (1 + 1e-9)), root


def test_softmax_takes_the_cap_only_if_nothing_is_added_after_it():
    assert [ComposedScoreMod(mods).has_factor for mods in (MODS[:1], MODS[:2], MODS[::2])] == [True, False, False]


@pytest.mark.parametrize("mod", MODS, ids=["softcap", "alibi", "bias"])
def test_fp32_comes_close_to_a_modifiers_bound(mod):
    leaves = random_leaves(mod.expr)
    (actual,), (exact, bound) = in_fp32(to_cuda(mod.expr), leaves), in_float64(mod.expr, leaves)
    assert np.max(np.abs(actual - exact) / bound) > 0.25


def test_the_softcaps_derivative_reuses_its_tanh_and_drops_the_cap():
    code = ComposedScoreMod(MODS).cuda(with_derivative=True)
    assert [value for *_, value in code.variables[:2]] == [
        "tanhf(__fmul_rn(score, p.inverse_softcap))",
        "fmaf(-x0, x0, 1.0f)",
    ]
    assert code.results[0] == "x1"


def test_a_modifier_that_only_adds_has_no_derivative_to_apply():
    assert [ComposedScoreMod((mod,)).has_derivative for mod in MODS] == [True, False, False]


def test_every_variable_is_used():
    """NVRTC warns of one that is not."""
    for root in EXPRS:
        code = to_cuda(root, derivative(root))
        text = " ".join((*(value for *_, value in code.variables), *code.results))
        assert all(re.search(rf"\b{name}\b", text) for _, name, _ in code.variables), root


def test_an_expression_is_plain_data():
    assert pickle.loads(pickle.dumps(EXPRS)) == EXPRS


def test_what_cannot_be_compiled_is_refused():
    with pytest.raises(TypeError, match="no truth value"):
        bool(SCORE)
    with pytest.raises(ValueError, match="does not fit fp32"):
        SCORE * float("nan")
