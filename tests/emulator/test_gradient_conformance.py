"""The forms of the backward kernels, as Triton and Gluon emit them, and a whole backward pass of Triton's."""

import re

import numpy as np
import pytest

from benchmarks.triton_backward import key_loop
from tests.emulator import gradient_kernels
from tests.emulator.foreign import passes, run, swap_offsets, whole_numbers
from tests.emulator.hopper_kernels import compile_gluon
from tests.emulator.triton_kernels import compile_triton

pytestmark = pytest.mark.usefixtures("private_triton_cache")

MATRICES = ["*fp16", "*fp16", "*fp32"]
ADDENDS = np.random.default_rng(0).normal(size=(6, 256)).astype(np.float32)


def test_ldmatrix_transposes_a():
    kernel = compile_triton(gradient_kernels.dot_of_transposes, MATRICES, {"N": 32}, num_warps=2)
    (a, b), c = whole_numbers("fp16", (32, 32), (32, 32)), np.zeros((32, 32), np.float32)
    first_of_a = re.search(r"mma\.sync[^}]*\}, \{ (%r\d+),", kernel.asm["ptx"])[1]
    assert re.search(rf"ldmatrix\S*\.x4\.trans\S* \{{{first_of_a},", kernel.asm["ptx"])
    run(kernel, a, b, c, uses=["mma m16n8k16"])
    np.testing.assert_array_equal(c, a.astype(float).T @ b.astype(float).T)


def swizzled_dot_is_right(swizzle, a_transposed):
    kernel = compile_gluon(gradient_kernels.swizzled_dot, MATRICES, {"SWIZZLE": swizzle, "A_TRANSPOSED": a_transposed})
    (a, b), c = whole_numbers("fp16", (64, 64), (64, 64)), np.zeros((64, 64), np.float32)
    assert re.search(rf"wgmma\.mma_async[^;]*, 1, 1, {a_transposed:d}, 1;", kernel.asm["ptx"])
    run(kernel, a, b, c, uses=["wgmma m64n64k16"])
    return np.array_equal(c, (a.T if a_transposed else a).astype(float) @ b.astype(float))


@pytest.mark.parametrize("a_transposed", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("swizzle", [32, 64, 128])
def test_wgmma_with_a_in_shared_memory_and_b_transposed(swizzle, a_transposed):
    assert swizzled_dot_is_right(swizzle, a_transposed)


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize(
    "mistake",
    [("read_descriptor", swap_offsets), ("swizzled", lambda right: lambda at, swizzle: at)],
    ids=lambda m: m[0],
)
def test_a_wrong_transposed_layout_is_noticed(plant, swizzle, mistake):
    plant(*mistake)
    assert not passes(lambda: swizzled_dot_is_right(swizzle, True))


def summed(kernel, addends, uses, seed, capability=80, warps=2):
    counters = [np.zeros(2, np.int32)][: len(kernel.arg_names) - 3]
    types = ["*fp32", "*fp32", *["*i32"] * len(counters)]
    compiled = compile_triton(kernel, types, {"N": 256}, capability=capability, num_warps=warps)
    sums = np.zeros(256, np.float32)
    run(compiled, addends, sums, *counters, uses=uses, blocks=len(addends), seed=seed)
    return sums


@pytest.mark.parametrize(("capability", "warps", "form"), [(80, 2, "f32"), (90, 4, "v2 f32"), (90, 2, "v4 f32")])
def test_float_atomics(capability, warps, form):
    (addends,) = whole_numbers("fp32", ADDENDS.shape)
    sums = summed(gradient_kernels.atomic_sum, addends, [f"global add {form}"], None, capability, warps)
    np.testing.assert_array_equal(sums, addends.sum(axis=0))


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_a_lock_keeps_other_blocks_out(seed):
    (addends,) = whole_numbers("fp32", ADDENDS.shape)
    sums = summed(gradient_kernels.locked_sum, addends, ["atom acquire cas", "atom release exch"], seed)
    np.testing.assert_array_equal(sums, addends.sum(axis=0))


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_turns_put_adds_in_order(seed):
    sums = summed(gradient_kernels.ordered_sum, ADDENDS, ["ld acquire gpu", "release gpu max s32"], seed)
    np.testing.assert_array_equal(sums, ADDENDS.cumsum(axis=0)[-1])


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dim"), [(80, 32), (90, 16), (90, 32), (90, 64)])
def test_attention_backward(capability, dim):
    types = [*["*fp16"] * 4, *["*fp32"] * 3, "*fp16", "*fp16", "i32", "fp32"]
    constants = {"M": 64, "N": 64, "D": dim, "ADD_DQ": True, "INDEXED": False}
    kernel = compile_triton(key_loop, types, constants, [16] * 10, capability, num_stages=2)
    inputs, scale = np.random.default_rng(0).normal(size=(4, 192, dim)).astype(np.float16), 0.25
    q, k, v, dout = inputs.astype(float)
    weights = np.exp(scale * q @ k.T)
    mass = weights.sum(axis=1, keepdims=True)
    p, dp = weights / mass, dout @ v.T
    delta = (p * dp).sum(axis=1, keepdims=True)
    ds = p * (dp - delta)

    dq, (dk, dv) = np.zeros(q.shape, np.float32), np.zeros((2, *k.shape), np.float16)
    rows = np.float32([np.log2(mass), delta])
    uses = ["global add f32", "wgmma mma_async" if capability == 90 else "ldmatrix x4 trans"]
    run(kernel, *inputs, dq, *rows, dk, dv, len(q), np.float32(scale).tobytes(), uses=uses, blocks=3)
    # P and dS are each rounded to fp16, perhaps to a subnormal, and so are dK and dV.
    for found, left, right, roundings in ((dq, ds, k, 1), (dk, ds.T, scale * q, 2), (dv, p.T, dout, 2)):
        bound = roundings * (2.0**-11 * np.abs(left) + 2.0**-25) @ np.abs(right)
        assert (np.abs(found - left @ right) <= bound).all()
