"""The CUDA of traced functions: against Python's integers, against the float64 bound, and over whole tiles."""

import math
import operator

import ml_dtypes
import numpy as np
import pytest

from flashgen.spec.expr.float64 import Approximation
from flashgen.spec.tracer import OPERATIONS
from flashgen.spec.tracer.operands import call
from tests.spec.function_kernels import EMPTY, FULL, UNSETTLED, Kernels
from tests.spec.user_functions import masks, score_mods

LENGTH, POINTS, TILE = 64, 512, 8


def random_points(seed, low=0, high=LENGTH):
    random = np.random.default_rng(seed)
    ranges = (0, 2), (0, 2), (low, high), (0, high), (1, TILE + 1), (1, TILE + 1)
    return np.stack([random.integers(*ends, POINTS) for ends in ranges], axis=1)


def check_mask(kernels, name, points):
    """Returns the share of tiles that are settled, of those that are wholly empty or full."""
    found, classes = kernels.run(name, points)
    b, h, q, kv, height, width = points.T[:, :, None, None]
    steps = np.arange(TILE)
    indices = b, h, q + np.minimum(steps[:, None], height - 1), kv + np.minimum(steps, width - 1)
    (exact, error), _ = kernels.in_float64(name, indices)
    exact = np.broadcast_to(exact, (POINTS, TILE, TILE))
    assert not np.any(error), name
    assert np.array_equal(found, exact[:, 0, 0]), name
    truth = np.where(exact.all(axis=(1, 2)), FULL, np.where(exact.any(axis=(1, 2)), UNSETTLED, EMPTY))
    assert np.all((classes == truth) | (classes == UNSETTLED)), name
    return (classes != UNSETTLED).sum() / max((truth != UNSETTLED).sum(), 1)


def check_score(kernels, name, points, scores, score_error=0.0):
    wrong = np.float32(scores + score_error * np.random.default_rng(2).choice([-1, 0.3, 1], POINTS))
    expected = kernels.in_float64(name, points.T, Approximation(scores, np.abs(wrong - scores)))
    for found, (exact, bound) in zip(kernels.run(name, points, wrong), expected, strict=True):
        with np.errstate(invalid="ignore"):
            assert np.all((found == exact) | (np.abs(found - exact) <= bound * (1 + 1e-9)) | (bound == np.inf)), name
    return expected[0]


def test_masks_match_float64_and_range_analysis_settles_their_tiles():
    kernels = Kernels(masks(length=LENGTH), "mask")
    settled = {name: check_mask(kernels, name, random_points(0)) for name in kernels.traces}
    assert [settled[name] for name in ("causal", "sliding_window", "prefix_lm")] == [1, 1, 1]
    assert {name for name, share in settled.items() if share < 0.6} == {"hashed", "cone"}, settled
    for name in "document_prefix", "top_tiles":  # The emulator stops a read outside an array.
        check_mask(kernels, name, random_points(1, -3 * LENGTH, 3 * LENGTH))


def test_score_functions_stay_within_a_close_bound():
    kernels, scores = Kernels(score_mods(length=LENGTH), "score"), np.random.default_rng(0).normal(0, 2, POINTS)
    for name in kernels.traces:
        exact, bound = check_score(kernels, name, random_points(0), scores)
        assert np.all(bound <= 4e-6 * (1 + np.abs(exact))), name
        check_score(kernels, name, random_points(1, -2 * LENGTH, 2 * LENGTH), scores, score_error=0.1)


def test_an_array_of_each_dtype_is_read():
    def reader(table):
        return lambda score, b, h, q, kv: table[q] * 1.0

    values = np.random.default_rng(0).normal(0, 50, LENGTH)
    dtypes = bool, np.int8, np.uint8, np.int16, np.int32, np.int64, np.float16, ml_dtypes.bfloat16, np.float32, float
    tables = {np.dtype(dtype).name: values.round().astype(int).astype(dtype) for dtype in dtypes}
    kernels, points = (
        Kernels({name: reader(table) for name, table in tables.items()}, "score"),
        random_points(0, -99, 99),
    )
    index = np.clip(points[:, 2] + LENGTH * (points[:, 2] < 0), 0, LENGTH - 1)
    for name, table in tables.items():
        assert np.array_equal(kernels.run(name, points, points[:, 0])[0], table[index].astype(float)), name


# Random functions

TABLE = np.random.default_rng(0).integers(-20, 20, 2 * LENGTH).astype(np.int32)


def random_integer(random, depth):
    """Returns a function of (h, q, kv, read), which takes traced values and Python's integers alike."""
    if depth == 0:
        at = random.integers(5)
        return lambda h, q, kv, read: (q, kv, q - kv, h, read(q) - kv)[at]
    a, b = random_integer(random, depth - 1), random_integer(random, random.integers(depth))
    n, at = int(random.choice([-1000, -7, -4, -1, 1, 2, 3, 8, 12, 600, 70_001])), random.integers(16)
    forms = [operator.add, operator.sub, operator.and_, operator.or_, operator.xor, lambda x, y: x * (y % 9 - 4)]
    forms += lambda x, y: x * n, lambda x, y: x // n, lambda x, y: x % n, lambda x, y: abs(x) - n, lambda x, y: ~x
    forms += lambda x, y: x // (y | 1), lambda x, y: x % (y | 1), lambda x, y: x >> y % 5, lambda x, y: x << y % 5
    forms += [lambda x, y: (x > y) * x + (y & n)]
    return lambda *args: forms[at](a(*args), b(*args))


def random_mask(seed):
    random = np.random.default_rng(seed)
    a, b = random_integer(random, 3), random_integer(random, 1)
    compare = (operator.lt, operator.ge, operator.ne, operator.le)[seed % 4]
    return lambda _, h, q, kv, read=lambda i: TABLE[i]: compare(a(h, q, kv, read), b(h, q, kv, read))


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 150), marks=pytest.mark.slow)], ids=str)
def test_integers_have_pythons_meaning(seeds):
    functions = {f"f{seed}": random_mask(seed) for seed in seeds}
    kernels, points = Kernels(functions, "mask"), random_points(0, -LENGTH)
    for name, function in functions.items():
        check_mask(kernels, name, points)
        python = [function(*point[:4], lambda i: int(TABLE[i])) for point in points.tolist()]
        assert np.array_equal(kernels.run(name, points)[0], python), name


def test_nothing_overflows_at_the_largest_index():
    functions = {
        "product": lambda b, h, q, kv: (q * kv) % 1009 < 500,
        "flat": lambda b, h, q, kv: (q * 4099 + kv) // 3 % 2 == 0,
        "shifted": lambda b, h, q, kv: ((q << 20) | kv) > 2**43,
        "sentinel": lambda b, h, q, kv: q + (2**31 - 1) > 2 * kv + 2**31,
        "powers": lambda b, h, q, kv: (q - kv) ** 2 % 3 ** (h + 1) < 2**h,
    }
    kernels, points = Kernels(functions, "mask"), random_points(0, 0, 2**24 - TILE)
    for name, function in functions.items():
        check_mask(kernels, name, points)
        assert np.array_equal(kernels.run(name, points)[0], [function(*at[:4]) for at in points.tolist()]), name


UNARY = """tanh sigmoid exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf sin cos floor ceil round trunc sign abs
    relu gelu silu softplus logsigmoid reciprocal leaky_relu""".split()  # noqa: SIM905


@pytest.mark.parametrize("names", [UNARY[:2] + UNARY[5:6], pytest.param(UNARY, marks=pytest.mark.slow)], ids=len)
def test_each_float_operation_keeps_its_bound(names):
    assert set(names) <= set(OPERATIONS)
    functions = {name: lambda s, b, h, q, kv, name=name: call(name, s) for name in names}
    functions["power"] = lambda s, b, h, q, kv: s ** (q / 16 - 2.01) + 1.5**s
    functions["quotient"] = lambda s, b, h, q, kv: (q - 30.5) / s + s % 1.5
    functions["step"] = lambda s, b, h, q, kv: np.where(s * 3 > 1, TABLE[s.long()], -math.inf) + (s == 0.5)
    kernels, random = Kernels(functions, "score"), np.random.default_rng(0)
    for name in functions:
        for spread, score_error in (0.01, 0), (1, 0), (40, 0), (1, 1e-3), (3, 0.7):
            scores = np.float32(random.normal(0, spread, POINTS)).astype(float)
            _, bound = check_score(kernels, name, random_points(0), scores, score_error)
            assert np.isfinite(bound).mean() > 0.2, name
