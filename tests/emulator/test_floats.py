"""Floating-point instructions against exact fractions and known cases."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16

from flashgen.emulator.instructions import approximate
from tests.emulator.harness import cuda, evaluate, launch

INF, NAN, TINY = math.inf, math.nan, 2.0**-130
FORMATS = {"f32": (np.float32, 24), "f16": (np.float16, 11), "bf16": (bfloat16, 8)}
MODES = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def f32(*values):
    return np.array(values, np.float32)


def rounded(exact, digits, mode):
    """For results in the normal range."""
    step = Fraction(2) ** (math.frexp(exact)[1] - digits)
    step /= 2 if abs(exact) < step * 2 ** (digits - 1) else 1  # frexp saw the float above a power of two
    return float(MODES[mode](exact / step) * step)


def draw(seed, spread):
    generator = np.random.default_rng(seed)
    sizes = generator.uniform(1, 2, 200) * 2.0 ** generator.integers(-spread, spread, 200)
    return (sizes * generator.choice([-1, 1], 200)).astype(np.float32)


def assert_same(actual, expected):
    """Equal, with NaN equal to NaN, and -0 unequal to +0."""
    assert list(map(repr, actual.astype(float).tolist())) == [repr(float(value)) for value in expected]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("opcode", "arity", "exact"),
    [
        ("add", 2, operator.add),
        ("sub", 2, operator.sub),
        ("mul", 2, operator.mul),
        ("div", 2, operator.truediv),
        ("rcp", 1, lambda a: 1 / a),
        ("fma", 3, lambda a, b, c: a * b + c),
    ],
)
def test_results_are_rounded_once(opcode, arity, exact, mode):
    columns = [draw(seed, 40) for seed in range(arity)]
    wanted = [rounded(exact(*map(Fraction, row)), 24, mode) for row in np.transpose(columns).tolist()]
    assert_same(evaluate(f"{opcode}.{mode}.f32 d, {', '.join('abc'[:arity])}", np.float32, *columns), wanted)


def test_fma_keeps_the_low_half_of_its_product():
    a = f32(1 + 2.0**-12)
    assert_same(evaluate("fma.rn.f32 d, a, a, b", np.float32, a, -(a * a)), [2.0**-24])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_narrowing(name, mode):
    (dtype, digits), values = FORMATS[name], draw(0, 12)
    values[:4] = [1 + 2.0**-digits, 1 + 3 * 2.0**-digits, -1 - 2.0**-digits, 2]  # ties, and an exact value
    wanted = [rounded(Fraction(value), digits, mode) for value in values.tolist()]
    narrow = evaluate(f"cvt.{mode}.{name}.f32 d, a", dtype, values)
    assert_same(narrow, wanted)
    assert_same(evaluate(f"cvt.f32.{name} d, a", np.float32, narrow), wanted)


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_a_pair_has_its_first_source_on_top(name):
    dtype = FORMATS[name][0]
    pair = evaluate(f"cvt.rn.{name}x2.f32 d, a, b", np.uint32, f32(1.5), f32(-3))
    assert_same(pair.view(dtype), [-3, 1.5])
    assert_same(evaluate(f"fma.rn.{name}x2 d, a, a, a", np.uint32, pair).view(dtype), [6, 3.75])


def test_float32_pairs():
    assert_same(evaluate("mul.rn.f32x2 d, a, a", np.uint64, f32(2, -3).view(np.uint64)).view(np.float32), [4, 9])


def test_a_pair_rounded_down_has_its_floors_in_its_low_bits():
    """A polynomial exp2 splits its argument in this way."""
    x, shift = f32(-127, -0.25, -1e-30, 0, 2.999, 3), f32(3 * 2**22).repeat(6)
    sums = evaluate("add.rm.ftz.f32x2 d, a, b", np.uint64, x.view(np.uint64), shift.view(np.uint64))
    assert_same(sums.view(np.float32) - shift, np.floor(x))


@pytest.mark.parametrize(
    ("instruction", "result", "columns", "wanted"),
    [
        ("max.f32 d, a, b", "f4", [(NAN, 1, NAN, -0.0, 0), (2, NAN, NAN, 0, -0.0)], [2, 1, NAN, 0, 0]),
        ("min.f32 d, a, b", "f4", [(NAN, 1, -0.0, 0), (2, -INF, 0, -0.0)], [2, -INF, -0.0, -0.0]),
        ("max.NaN.f32 d, a, b", "f4", [(NAN, 1), (2, 3)], [NAN, 3]),
        ("max.f32 d, a, b, c", "f4", [(1, 5), (2, NAN), (3, 4)], [3, 5]),
        ("abs.f32 d, a", "f4", [(-0.0, -INF, 2)], [0, INF, 2]),
        ("neg.f32 d, a", "f4", [(0, -2)], [-0.0, 2]),
        ("copysign.f32 d, a, b", "f4", [(-1, 0), (5, -7)], [-5, 7]),
        ("mul.f32 d, a, 0f3F000000", "f4", [(TINY,)], [TINY / 2]),
        ("mul.ftz.f32 d, a, b", "f4", [(-TINY, 2.0**-100), (2.0**20, 2.0**-30)], [-0.0, 0]),
        ("ex2.approx.f32 d, a", "f4", [(-INF, -130, -0.0, 0, 200, NAN)], [0, TINY, 1, 1, INF, NAN]),
        ("ex2.approx.ftz.f32 d, a", "f4", [(-130, TINY, INF, NAN)], [0, 1, INF, NAN]),
        ("lg2.approx.ftz.f32 d, a", "f4", [(0, TINY, INF, -1)], [-INF, -INF, INF, NAN]),
        ("rcp.approx.ftz.f32 d, a", "f4", [(-0.0, NAN, INF, 2.0**127)], [-INF, NAN, 0, 0]),
        ("rsqrt.approx.f32 d, a", "f4", [(INF, 0, -0.0, -1)], [0, INF, -INF, NAN]),
        ("sqrt.approx.f32 d, a", "f4", [(INF, 0, -0.0, -1)], [INF, 0, -0.0, NAN]),
        ("tanh.approx.f32 d, a", "f4", [(-INF, -0.0, TINY, INF, NAN)], [-1, -0.0, TINY, 1, NAN]),
        ("sin.approx.f32 d, a", "f4", [(-0.0, 0, INF)], [-0.0, 0, NAN]),
        ("cos.approx.f32 d, a", "f4", [(-0.0, 0, INF)], [1, 1, NAN]),
        ("div.approx.f32 d, a, b", "f4", [(0, 2.0**127, INF), (-2, 2.0**127, 2.0**127)], [-0.0, 0, NAN]),
        ("div.full.f32 d, a, b", "f4", [(INF, 1), (2.0**127, 0)], [INF, INF]),
        ("cvt.sat.f32.f32 d, a", "f4", [(-2, 0.25, 7, NAN)], [0, 0.25, 1, 0]),
        ("cvt.rni.f32.f32 d, a", "f4", [(0.5, 1.5, -2.5)], [0, 2, -2]),
        ("cvt.rn.f16.f32 d, a", "f2", [(65519, 65520, 2.0**-24, 2.0**-25, NAN)], [65504, INF, 2.0**-24, 0, NAN]),
        ("cvt.rz.f16.f32 d, a", "f2", [(1e6, -INF)], [65504, -INF]),
        ("cvt.rn.satfinite.f16.f32 d, a", "f2", [(1e6, -INF)], [65504, -65504]),
        ("cvt.rn.relu.f16.f32 d, a", "f2", [(-1, 2, NAN)], [0, 2, NAN]),
        ("cvt.rna.tf32.f32 d, a", "f4", [(-1 - 2.0**-11, 1 + 2.0**-12, INF, NAN)], [-1 - 2.0**-10, 1, INF, NAN]),
        ("cvt.rn.tf32.f32 d, a", "f4", [(1 + 2.0**-11, 1 + 3 * 2.0**-11)], [1, 1 + 2.0**-9]),
        ("cvt.rzi.s32.f32 d, a", "i4", [(-1.9, 1e20, -INF, NAN)], [-1, 2**31 - 1, -(2**31), 0]),
        ("cvt.rmi.u32.f32 d, a", "u4", [(-1.5, 2.9, INF)], [0, 2, 2**32 - 1]),
    ],
)
def test_special_values(instruction, result, columns, wanted):
    assert_same(evaluate(instruction, result, *(f32(*column) for column in columns)), wanted)


def assert_worst(errors):
    """In units of the bound: within it, close to it as a rule, and on either side about as often."""
    assert np.abs(errors).max() <= 1
    assert np.median(np.abs(errors)) > 0.5
    assert 0.35 < np.mean(errors > 0) < 0.65


@pytest.mark.parametrize(
    ("opcode", "exact", "ulps", "spreads"),
    [
        ("ex2.approx.ftz", np.exp2, 2, [6]),
        ("rcp.approx", np.reciprocal, 1, [100]),
        ("div.approx", np.divide, 2, [50, 50]),
        ("div.full", np.divide, 2, [5, 100]),
    ],
)
def test_errors_that_the_manual_gives_in_ulps(opcode, exact, ulps, spreads):
    columns = [draw(seed, spread) for seed, spread in enumerate(spreads)]
    found = evaluate(f"{opcode}.f32 d, {', '.join('ab'[: len(columns)])}", np.float32, *columns)
    nearest = exact(*(column.astype(float) for column in columns)).astype(np.float32)
    errors = (found.view(np.int32) - nearest.view(np.int32)) / ulps
    assert_worst(errors)
    assert np.abs(errors).min() == 1


@pytest.mark.parametrize(
    ("opcode", "exact", "low", "high", "relative", "power"),
    [
        ("lg2.approx.f32", np.log2, 0.5, 2, False, -22),
        ("lg2.approx.f32", np.log2, 2, 1e9, True, -22),
        ("sqrt.approx.f32", np.sqrt, 0, 1e9, True, -23),
        ("rsqrt.approx.f32", lambda a: a**-0.5, 0, 1e9, True, -22.9),
        ("sin.approx.f32", np.sin, -6, 6, False, -20.5),
        ("cos.approx.f32", np.cos, 7, 300, False, -14.7),
        ("tanh.approx.f32", np.tanh, -3, 3, True, -11),
        ("tanh.approx.f16", np.tanh, -1, 1, False, -10.987),
        ("tanh.approx.bf16", np.tanh, -1, 1, False, -8),
        ("ex2.approx.f16", np.exp2, -10, 10, True, -9.9),
        ("ex2.approx.ftz.bf16", np.exp2, -10, 10, True, -7),
    ],
)
def test_errors_that_the_manual_gives_as_powers_of_two(opcode, exact, low, high, relative, power):
    name = opcode.rpartition(".")[2]
    a = np.random.default_rng(0).uniform(low, high, 256).astype(FORMATS[name][0])
    found, wanted = evaluate(f"{opcode} d, a", a.dtype, a), exact(a.astype(float))
    assert_worst((found.astype(float) - wanted) / 2**power / (np.abs(wanted) if relative else 1))
    if name != "f32":
        assert_same(evaluate(f"{opcode}x2 d, a", np.uint32, a.view(np.uint32)).view(a.dtype), found)


def test_the_fast_float64_reciprocal_keeps_only_upper_words():
    assert_same(evaluate("rcp.approx.ftz.f64 d, a", np.float64, np.array([3 + 2.0**-30, 0])), [0x155555 / 2**22, INF])


@pytest.mark.parametrize("mode", MODES)
def test_integers_to_float(mode):
    values = [2**24 + 1, -(2**24) - 3, 2**60 + 2**36 + 1, -7]
    wanted = [rounded(Fraction(value), 24, mode) for value in values]
    assert_same(evaluate(f"cvt.{mode}.f32.s64 d, a", np.float32, np.array(values)), wanted)


@pytest.mark.parametrize(
    ("test", "wanted"),
    {
        **{"eq": "0100", "ne": "1010", "lt": "1000", "le": "1100", "gt": "0010", "ge": "0110", "num": "1110"},
        **{"equ": "0101", "neu": "1011", "ltu": "1001", "leu": "1101", "gtu": "0011", "geu": "0111", "nan": "0001"},
    }.items(),
)
def test_comparisons(test, wanted):
    code = f".reg .pred q; setp.{test}.f32 q, a, 0f40000000; selp.u32 d, 1, 0, q"
    assert "".join(map(str, evaluate(code, np.uint32, f32(1, 2, 3, NAN)))) == wanted


@pytest.mark.parametrize("gpu", ["t4", "rtx5090"])
def test_the_maths_library(gpu, monkeypatch):
    """NVRTC expands these into dozens of instructions, which meet the library's error bounds only if all are exact."""
    monkeypatch.setattr(approximate, "_side", np.zeros_like)  # expf's bound leaves no room for the worst ex2
    body = "float a = x[t]; y[t] = expf(a); y[256 + t] = logf(fabsf(a)); y[512 + t] = tanhf(a); y[768 + t] = 3 / a;"
    x, y = np.random.default_rng(0).normal(0, 15, 256).astype(np.float32), np.zeros((4, 256), np.float32)
    x[:3] = -INF, 1e-30, -80
    launch(cuda("const float* x, float* y", body, gpu=gpu), x, y, threads=256, gpu=gpu)
    wide = x.astype(float)
    np.testing.assert_allclose(y, [np.exp(wide), np.log(np.abs(wide)), np.tanh(wide), 3 / wide], rtol=2 * 2.0**-23)


def test_set_compares_each_half_of_a_pair():
    a, b = (np.float16(x).view(np.uint32) for x in ([1, 2, np.nan, 0, 3, 3], [1, 3, np.nan, -0.0, 3, 3]))
    assert evaluate("set.eq.u32.f16x2 d, a, b", np.uint32, a, b).tolist() == [0xFFFF, 0xFFFF0000, 0xFFFFFFFF]
