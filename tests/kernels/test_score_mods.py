"""What makes softcap and ALiBi cheap on tensor cores: its accuracy, its two paths, and its machine code."""

import re

import numpy as np
import pytest

from flashgen.checking.correctness import check_cases
from flashgen.checking.statistics import loop_instructions
from flashgen.compiler import compile_source, render, sass
from flashgen.errors import KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import default_variant
from flashgen.spec.expr import OPS
from flashgen.spec.expr.float64 import FP32_ULP
from tests.checking.backward_kernels import device_of, kernel
from tests.emulator.harness import cuda, launch
from tests.kernels.features import problem_with, small_kernel, small_variant
from tests.kernels.plain import TYPES
from tests.kernels.targets import BLACKWELL, HOPPER, Target, build, large, on

AMPERE = Target("a100", "mma")
TANH = "using u32 = unsigned;\n" + render("common/tanh.cuh.jinja")
TANH_IN, TANH_OUT = (float(np.float32(re.search(rf"{name} = (\S+)f", TANH)[1])) for name in ("TANH_IN", "TANH_OUT"))


def test_tanh_keeps_the_error_bound_of_the_expression_graph():
    edges = [np.nextafter(np.float32(2), 0), 2, 1e-30, 3e38, np.inf]
    y = np.float32([*edges, *np.geomspace(1e-6, 64, 2**13 - len(edges)), *np.linspace(0.01, 4, 3 * 2**13)])
    y[::2] *= -1
    small, general, flags = np.zeros_like(y), np.zeros_like(y), np.zeros(len(y), np.int32)
    body = """const int i = blockIdx.x * 1024 + t; u32 bits = 0; const CheckedSmallTanh checked = {bits};
        small[i] = checked(y[i]), general[i] = AnyTanh()(y[i]), flags[i] = checked.too_large();"""
    program = cuda("const float* y, float* small, float* general, int* flags", body, TANH)
    launch(program, y, small, general, flags, blocks=len(y) // 1024, threads=1024)

    exact = np.tanh(y.astype(float) / TANH_IN)
    assert np.abs(TANH_OUT * general.astype(float) / exact - 1).max() <= OPS["tanh"].ulps * FP32_ULP
    np.testing.assert_array_equal(flags, np.abs(y) >= 2)
    np.testing.assert_array_equal(small[flags == 0], general[flags == 0])
    assert 2 / TANH_IN > 0.6


def softcap_inputs(queries=8, keys=40):
    random = np.random.default_rng(0)
    return [random.standard_normal((1, rows, 1, 32)).astype(np.float16) for rows in (queries, keys, keys)]


@on(BLACKWELL, HOPPER, AMPERE)
@pytest.mark.parametrize("intruder", [np.nan, 300])
def test_a_row_that_takes_its_warp_off_the_short_path_changes_no_other(target, intruder):
    q, k, v = softcap_inputs()
    pins = {} if target == BLACKWELL else {"lazy_rescale": False}  # there, each row decides for itself when to rescale
    run = small_kernel(target, problem_with("softcap"), **pins)
    out, lse = run(q, k, v, softcap=8, return_lse=True)
    q[0, 0] = intruder
    other_out, other_lse = run(q, k, v, softcap=8, return_lse=True)
    np.testing.assert_array_equal(other_out[:, 1:], out[:, 1:])
    np.testing.assert_array_equal(other_lse[..., 1:], lse[..., 1:])


@pytest.mark.parametrize(("scale", "softcap"), [(2.0**-60, 2.0**100), (2.0**60, 2.0**-100), (-(2.0**-60), 3), (0, 3)])
def test_a_scale_and_a_cap_whose_ratio_is_no_float(scale, softcap):
    size = abs(scale or 1) ** -0.5 / 2
    q, k, v = (
        (x.astype(float) * by).astype(TYPES["bf16"]) for x, by in zip(softcap_inputs(), (size, size, 1), strict=True)
    )
    q[0, 0] = 0
    run = small_kernel(AMPERE, problem_with("softcap", dtype="bf16"))
    _, lse = run(q, k, v, scale=scale, softcap=softcap, return_lse=True)
    scores = scale * q[0, :, 0].astype(float) @ k[0, :, 0].astype(float).T
    np.testing.assert_allclose(lse[0, 0], np.log(np.exp(softcap * np.tanh(scores / softcap)).sum(axis=1)), rtol=1e-5)


def test_alibi_is_exact_near_the_diagonal_of_a_long_sequence():
    """With Q at zero, a logit is its bias. Counting from the sequence's start would lose about 2^-11 here."""
    keys, slope = 2**14 + 5, 0.7
    q, k = np.zeros((1, 3, 1, 32), np.float16), np.zeros((1, keys, 1, 32), np.float16)
    options = {"window": (40, 9), "alibi_slopes": [slope], "return_lse": True}
    _, lse = small_kernel(AMPERE, problem_with("alibi", window=(40, 9)))(q, k, k, **options)
    exact = [np.log(np.exp(-float(np.float32(slope)) * np.abs(np.arange(-40, 3 - row))).sum()) for row in range(3)]
    np.testing.assert_allclose(lse[0, 0], exact, rtol=0, atol=8 * FP32_ULP)


FAULTS = {
    "the short path": ("first_col, SmallTanh());", "first_col, [](float y) { return y / TANH_IN / TANH_OUT; });"),
    "the general path": ("copysignf(fmaf(r, -2 / TANH_OUT, 1 / TANH_OUT), y)", "fmaf(r, -2 / TANH_OUT, 1 / TANH_OUT)"),
    "a vote that lets twice as much pass": ("bits |= __float_as_uint(y);", "bits |= __float_as_uint(y / 2);"),
}


@pytest.mark.parametrize("backward", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_short_check_rejects_a_fault_in(fault, backward):
    variant = kernel("mma", "scores") if backward else small_variant(AMPERE, problem_with("softcap"))
    old, new = FAULTS[fault]
    assert variant.source.count(old) == 1
    with pytest.raises(KernelError, match="wrong result"):
        check_cases(device_of(variant), variant, compile_source(variant.source.replace(old, new), "sm_80"), "short")


@pytest.mark.parametrize(
    ("feature", "limit"),
    [
        ({"softcap": 30}, 13.5),
        pytest.param({"alibi": True}, 8.8, marks=pytest.mark.slow),
        pytest.param({"softcap": 30, "backward": True}, 23.5, marks=pytest.mark.slow),
        pytest.param({"alibi": True, "backward": True}, 15.5, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_hoppers_instructions_for_each_score(feature, limit):
    pins = {"block_m": 64 if "backward" in feature else 128, "block_n": 128}
    variant, binary = default_variant(large("bf16", 128, True, kv_heads=8, **feature), GPUS["h100"], build, pins)
    assert (variant.family, binary.ptxas_warning) == ("wgmma", None)
    assert loop_instructions(variant, binary)["per_score"] <= limit
    loop = sass.main_loop(sass.disassemble(binary.cubin))
    assert not any(opcode.startswith("LDG") for opcode in loop)
    assert sum(opcode.startswith("MUFU") for opcode in loop) == variant.scores_per_thread
