"""Rounding to e4m3, and the coarse sums of its products."""

import math
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from flashgen.emulator.instructions.fp8_accumulation import fp8_sums
from tests.emulator import triton_kernels
from tests.emulator.foreign import run
from tests.emulator.harness import evaluate
from tests.emulator.test_matrix import multiply
from tests.emulator.triton_kernels import compile_triton

# By code, from the format's definition.
MAGNITUDES = np.array([(code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)])


def convert(upper, lower):
    columns = (np.array(values, np.float32) for values in (upper, lower))
    return evaluate("cvt.rn.satfinite.e4m3x2.f32 d, a, b", np.uint16, *columns)


def test_conversion_rounds_to_the_nearest_even_code():
    ties, below = ((MAGNITUDES[:-1] + MAGNITUDES[1:]) / 2).astype(np.float32), np.arange(126)
    values = np.concatenate([MAGNITUDES, np.nextafter(ties, 0), ties, np.nextafter(ties, 999)])
    codes = np.concatenate([np.arange(127), below, below + below % 2, below + 1])
    np.testing.assert_array_equal(convert(-values, values), (codes | 0x80) << 8 | codes)


def test_conversion_saturates_and_keeps_nan():
    pairs = convert([465, math.inf, math.nan, 1e-40], [-3e38, -math.inf, -math.nan, 1])
    assert pairs.tolist() == [0x7EFE, 0x7EFE, 0x7F7F, 0x0038]


def test_every_code_widens_exactly_to_f16_and_rounds_back():
    codes = np.arange(127, dtype=np.uint16)
    pairs = (codes | 0x80) << 8 | codes[::-1]
    wide = evaluate("cvt.rn.f16x2.e4m3x2 d, a", np.uint32, pairs)
    np.testing.assert_array_equal(wide.view(np.float16).reshape(-1, 2).T, [MAGNITUDES[::-1], -MAGNITUDES])
    np.testing.assert_array_equal(evaluate("cvt.rn.satfinite.e4m3x2.f16x2 d, a", np.uint16, wide), pairs)
    assert np.isnan(evaluate("cvt.rn.f16x2.e4m3x2 d, a", np.uint32, np.uint16([0x7FFF])).view(np.float16)).all()


def test_conversion_from_f16_saturates_and_rounds_to_even():
    wide = np.float16([500, -math.inf, 17, 19, math.nan, 0]).view(np.uint32)
    assert evaluate("cvt.rn.satfinite.e4m3x2.f16x2 d, a", np.uint16, wide).tolist() == [0xFE7E, 0x5A58, 0x007F]


def exact_coarse_sum(row, column, addend):
    def exponent(x):
        return math.frexp(x)[1] - 1

    def cut(x, leading):
        unit = Fraction(2) ** (leading - 13)
        return math.trunc(Fraction(x) / unit) * unit

    pairs = [(x, y) for x, y in zip(row, column, strict=True) if x * y]
    exponents = [max(exponent(x), -6) + max(exponent(y), -6) for x, y in pairs] + [exponent(addend)] * (addend != 0)
    total = sum(cut(term, max(exponents, default=0)) for term in [addend, *(x * y for x, y in pairs)])
    return float(cut(total, exponent(total)))


@pytest.mark.parametrize(("codes", "density"), [(127, 1), (127, 0.2), (12, 0.3)])
def test_coarse_sums_against_fractions(codes, density):
    random = np.random.default_rng(0)
    a, b = random.choice(MAGNITUDES[:codes], (2, 2, 8, 32)) * random.choice([-1, 1], (2, 2, 8, 32))
    a *= random.random(a.shape) < density
    c = (random.normal(size=(2, 8, 8)) * 2.0 ** random.integers(-30, 22, (2, 8, 8))).astype(np.float32)
    c[:, :, 0] = a[:, 0] = 0
    wanted = [exact_coarse_sum(a[g, m], b[g, n], float(c[g, m, n])) for g, m, n in np.ndindex(c.shape)]
    assert fp8_sums(a, b.transpose(0, 2, 1), c).reshape(-1).tolist() == wanted


def test_32_largest_products_are_aligned_as_one_is():
    a, b = np.full((1, 1, 32), 448.0), np.full((1, 32, 1), 448.0)
    b[0, ::2] *= -1
    assert fp8_sums(a, b, np.full((1, 1, 1), 15.0)) == 8  # 2^16 leads, so the last place is 2^3


def test_nan_and_infinity_survive():
    b, c = np.zeros((32, 8)), np.zeros((16, 8))
    b[3, 5], c[:, 1], c[:, 2] = np.nan, -np.inf, np.nan
    wanted = np.tile([0, -np.inf, np.nan, 0, 0, np.nan, 0, 0], (16, 1))
    np.testing.assert_array_equal(multiply("e4m3", np.zeros((16, 32)), b, c, "rtx4090"), wanted)


@pytest.mark.parametrize(("gpu", "kept"), [("rtx4090", 16), ("h100", 31), ("b200", 31), ("rtx5090", 31)])
def test_mma_is_coarse_on_ada_alone_and_there_takes_16_products_at_a_time(gpu, kept):
    """The small products of the first half are summed before the great one comes."""
    a = np.full((16, 32), 1.0)
    a[:, -1] = 128
    np.testing.assert_array_equal(multiply("e4m3", a, a[:8].T, np.zeros((16, 8)), gpu), 2**14 + kept)


@pytest.mark.usefixtures("private_triton_cache")
@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize(("capability", "product"), [(89, "mma e4m3"), (90, "wgmma e4m3")])
def test_a_long_row_survives_only_if_it_is_flushed(capability, product, flush):
    """One product of 2^14, and from the second tile on, 960 products of 1."""
    types, constants = ["*fp8e4nv", "*fp8e4nv", "*fp32", "i32"], {"N": 64, "FLUSH": flush}
    kernel = compile_triton(triton_kernels.long_dot, types, constants, capability=capability)
    a, out = np.ones((64, 1024), float8_e4m3fn), np.zeros((64, 64), np.float32)
    a[:, :64] = [128] + [0] * 63
    run(kernel, a, a.copy(), out, 1024, uses=[product])
    np.testing.assert_array_equal(out, 2**14 + 960 * flush)
