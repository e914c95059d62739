"""Corners in which a trace could differ from eager code in silence: each gives the eager result, or is refused."""

import numpy as np
import pytest

from flashgen.errors import ArgumentError
from flashgen.spec import expr
from flashgen.spec.expr.float64 import evaluate
from flashgen.spec.tracer import trace
from tests.spec.function_kernels import Kernels
from tests.spec.test_function_cuda import POINTS, check_mask, check_score, random_points
from tests.spec.test_tracer import SCORES, SHAPE, leaves_of, traced
from tests.spec.test_tracer import xp as xp
from tests.spec.user_functions import on_grid

RANDOM = np.random.default_rng(0)
LARGE = RANDOM.choice([2**31 - 1, -(2**31), 2**30, 5, 0], 64).astype(np.int32)
BITS = RANDOM.integers(-(2**63), 2**63, 64)
TIMES, TAGS = 1.7e9 + np.arange(64.0), RANDOM.integers(0, 9, (64, 3))
TICKS, COLUMNS, BYTES = TIMES.astype(np.int64), TAGS[:, :, None], TAGS.astype(np.uint8)


def test_integers_match_numpy_at_the_ends_of_their_types():
    functions = {
        "sentinel": lambda b, h, q, kv: kv < LARGE[kv] + q,
        "scaled": lambda b, h, q, kv: (LARGE[q] >> 24) * (kv << 22) > 0,
        "bit": lambda b, h, q, kv: BITS[q] >> (kv - 20) & 1 == 1,
        "flag": lambda b, h, q, kv: BITS[q] & (1 << (2 * kv - 20)) != 0,
        "shifted_out": lambda b, h, q, kv: ((kv + 9) >> (q % 8 - 3)) % 5 < (7 << (q % 4 - 1)) // 4,
    }
    kernels, points = Kernels(functions, "mask"), random_points(0)
    for name, function in functions.items():
        check_mask(kernels, name, points)
        assert np.array_equal(kernels.run(name, points)[0], function(*points.T[:4])), name


# Each takes an element of a small integer type, a row of them, the key's index, and the library.
WRAPS = [
    lambda x, row, kv, xp: x + 100,
    lambda x, row, kv, xp: x - row[0],
    lambda x, row, kv, xp: x * x,
    lambda x, row, kv, xp: -x,
    lambda x, row, kv, xp: x << 3,
    lambda x, row, kv, xp: 2**x,
    lambda x, row, kv, xp: x < 40_000,
    lambda x, row, kv, xp: row @ row,
    lambda x, row, kv, xp: (row + kv).sum(),
    lambda x, row, kv, xp: xp.where(kv > 5, x, 1) + 1,
    lambda x, row, kv, xp: (xp.ones_like(row) + row)[1] + (row // 1)[1],
    lambda x, row, kv, xp: xp.full_like(x, 100) * 100 * 100,
]
FITS = [
    lambda x, row, kv, xp: (x >> 4 & 7) * 18 + x % 2,
    lambda x, row, kv, xp: x // 2 + 60 + (x > 3),
    lambda x, row, kv, xp: (x + kv) * 300,
    lambda x, row, kv, xp: x / 300 + x * 0.5,
    lambda x, row, kv, xp: xp.clip(x, 1, 9) - 1,
    lambda x, row, kv, xp: (row == x).sum(-1) * 300 + row.sum(-1) + row.any(-1),
    lambda x, row, kv, xp: (x.int() if hasattr(xp, "Tensor") else x.astype(np.int32)) * 300 - x,
]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_small_integers_match_eager_or_are_refused(xp, dtype):
    limits = np.iinfo(dtype)
    table = xp.asarray(np.array([[limits.min, limits.max], [limits.max, 3], [7, limits.max]], dtype))

    def as_score(formula):
        return lambda s, b, h, q, kv: 1.0 * formula(table[q, 0], table[q], kv, xp)

    for formula in WRAPS:
        with pytest.raises(ArgumentError, match=rf"line {formula.__code__.co_firstlineno}: it computes in {dtype},"):
            trace(as_score(formula), "score")
    for formula in FITS:
        eager = [float(formula(row[0], row, xp.asarray(9), xp)) for row in table]
        np.testing.assert_allclose(traced(as_score(formula), "score")[0, 0, :3, 9], eager, rtol=1e-6)


def test_nans_ties_and_rounding_match_pytorch():
    torch = pytest.importorskip("torch")
    functions = {
        "maximum": lambda s, b, h, q, kv: torch.maximum(s, 2 * s - 1) + torch.min(s, q % 3 * 0.5),
        "clamp": lambda s, b, h, q, kv: s.clamp(-0.5, 1) + torch.clamp(2 * s, min=s + 1),
        "relu": lambda s, b, h, q, kv: torch.relu(s),
        "fmax": lambda s, b, h, q, kv: torch.fmax(s, q % 2 * 1.0) + torch.fmin(kv % 2 * 1.0, s),
        "divmod": lambda s, b, h, q, kv: (q - kv) // 0.1 + (q - kv) % -0.3 + 0 * s,
        "exp2": lambda s, b, h, q, kv: kv // 2.0 ** (q % 5 - 2) + 0 * s,
        "half": lambda s, b, h, q, kv: (s * 1024).half().float(),
        "bfloat16": lambda s, b, h, q, kv: s.to(torch.bfloat16).float(),
    }
    scores, points = np.float32(RANDOM.normal(size=POINTS)), random_points(0)
    scores[:200] = np.resize([0, 0.5, -0.5, 1, np.nan, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 70], 200)
    kernels, is_number = Kernels(functions, "score"), ~np.isnan(scores)
    for name, function in functions.items():
        given = torch.tensor(scores, requires_grad=True)
        eager = function(given, *torch.tensor(points.T[:4]))
        (gradient,) = torch.autograd.grad(eager.sum(), given)
        value, derivative = kernels.run(name, points, scores)
        np.testing.assert_array_equal(value, eager.detach(), err_msg=name)
        np.testing.assert_array_equal(derivative[is_number], gradient[is_number], err_msg=name)
        check_score(kernels, name, points, np.where(is_number, scores, 0).astype(float), score_error=1e-4)


def test_no_grad_inside_a_function_stops_the_gradient():
    torch = pytest.importorskip("torch")
    gain = torch.ones(2, requires_grad=True)

    def function(score, b, h, q_idx, kv_idx):
        with torch.no_grad():
            size, fixed = score.abs(), gain[h]
        return score * size * fixed

    form, values = trace(function, "score")
    assert np.array_equal(evaluate(expr.derivative(form.expr), leaves=leaves_of(values))[0].value, abs(SCORES))
    assert not expr.gradients(form.expr, values)


def test_masked_fill_keeps_the_type():
    torch = pytest.importorskip("torch")

    def function(b, h, q, kv):
        return ~(q > kv).masked_fill(kv < 3, 0) & ((q - kv).masked_fill(kv > 30, 0.5) == 0)

    assert np.array_equal(traced(function, "mask"), on_grid(function, SHAPE, xp=torch))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, b, h, q, kv: s * (TIMES[q] > TIMES[kv]), "float64"),
        (lambda s, b, h, q, kv: s + TIMES[q] - TIMES[kv], "float64"),
        (lambda s, b, h, q, kv: s + (-TIMES[q] + TIMES[kv]), "float64"),
        (lambda s, b, h, q, kv: s + (TIMES[kv] - 1.7e9), "float64"),
        (lambda s, b, h, q, kv: s + TIMES[kv] % 60, "float64"),
        (lambda s, b, h, q, kv: s + (TICKS[q].astype(float) - TICKS[kv]), "float64"),
        (lambda s, b, h, q, kv: s * (TAGS[q][:, None] == TAGS[kv][None, :]).any(), "second axis"),
        (lambda s, b, h, q, kv: s * ((TAGS[q] + 1)[..., None] == TAGS[kv]).any(), "second axis"),
        (lambda s, b, h, q, kv: s * (np.expand_dims(TAGS[q], 1) == TAGS[kv]).any(), "second axis"),
        (lambda s, b, h, q, kv: s * (COLUMNS[q] == TAGS[kv]).any(), "second axis"),
        (lambda s, b, h, q, kv: s * np.isin(TAGS[q], TAGS[kv]).any(), "second axis"),
        (lambda s, b, h, q, kv: np.max(s, 0), "over an axis"),
        (lambda s, b, h, q, kv: s * TAGS[TAGS[q]][0].sum(), "in one bracket"),
        (lambda s, b, h, q, kv: s + ~BYTES[q, 0], "in uint8"),
        (lambda s, b, h, q, kv: s + ((q > kv).astype(np.uint8) - 1), "in uint8"),
        (lambda s, b, h, q, kv: s + (BYTES[q].sum() - 9), "in uint64"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_would_differ_from_eager_is_refused(function, message):
    with pytest.raises(ArgumentError, match=message):
        trace(function, "score")


def test_the_remedies_for_those_work():
    slopes = np.array([0.5, 0.25])
    for function in (
        lambda s, b, h, q, kv: np.maximum(s - slopes[h] * abs(q - kv), 0),
        lambda s, b, h, q, kv: s + (TICKS[q] - TICKS[kv]).astype(float),
        lambda s, b, h, q, kv: s + (slopes[h].astype(np.float32) > 0.3),
        lambda s, b, h, q, kv: s + sum((TAGS[q, at][..., None] == TAGS[kv]).any(-1) for at in range(3)),
    ):
        np.testing.assert_allclose(traced(function, "score"), on_grid(function, SHAPE, SCORES), rtol=1e-6)
