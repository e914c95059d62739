"""Triton's and Gluon's sm_90a output must give the right answers with no hazard, and fail under a wrong layout."""

import re

import numpy as np
import pytest

from flashgen.emulator import Hazard
from tests.emulator import hopper_kernels, triton_kernels
from tests.emulator.foreign import described, passes, run, swap_offsets, whole_numbers
from tests.emulator.hopper_kernels import compile_gluon, gluon_descriptor
from tests.emulator.triton_kernels import compile_triton

pytestmark = pytest.mark.usefixtures("private_triton_cache")

RING = ["mbarrier init", "mbarrier arrive expect_tx", "mbarrier try_wait parity", "mbarrier inval", "elect sync"]
TMA_STORE = ["cp bulk tensor bulk_group", "cp bulk commit_group", "cp bulk wait_group", "fence proxy async"]


def descriptor(*box, dtype="fp16"):
    return f"tensordesc<{dtype}[{','.join(map(str, box))}]>"


def pointer_dot_is_right(dtype, n, k, b_transposed):
    """Ordinary stores fill shared memory here, so a wrong swizzle in wgmma has none in TMA to cancel it."""
    constants = {"M": 64, "N": n, "K": k, "B_TRANSPOSED": b_transposed}
    kernel = compile_triton(triton_kernels.dot, [f"*{dtype}", f"*{dtype}", "*fp32"], constants, capability=90)
    (a, b), c = whole_numbers(dtype, (64, k), (k, n)), np.zeros((64, n), np.float32)
    uses = [f"wgmma m64n{n}k16 {dtype.replace('fp', 'f')}", "wgmma fence", "fence proxy async"]
    run(kernel, a, b.T.copy() if b_transposed else b, c, uses=uses)
    return np.array_equal(c, a.astype(float) @ b.astype(float))


POINTER_DOTS = {
    "32-byte, K-major": ("fp16", 16, 16, True),
    "32-byte, N-major": ("bf16", 16, 16, False),
    "64-byte, K-major": ("bf16", 32, 32, True),
    "64-byte, N-major": ("fp16", 32, 32, False),
    "128-byte, K-major, two panels": ("fp16", 64, 128, True),
    "128-byte, N-major, four panels": ("bf16", 256, 64, False),
}


@pytest.mark.parametrize("name", POINTER_DOTS)
def test_pointer_dot(name):
    assert pointer_dot_is_right(*POINTER_DOTS[name])


def described_dot(n, k, b_transposed=False, edit=str):
    """Two blocks. The ring wraps, and every edge of the tensors cuts a box."""
    types = [descriptor(64, k), descriptor(n, k) if b_transposed else descriptor(k, n), descriptor(64, n), "i32"]
    constants = {"M": 64, "K": k, "B_TRANSPOSED": b_transposed, "N": n}
    kernel = compile_triton(hopper_kernels.described_dot, types, constants, [1] * 4, capability=90)
    rows, columns, depth = 100, n - 8, 7 * k + 8
    a, b = whole_numbers("fp16", (rows, depth), (depth, columns), limit=2)
    c = np.zeros((rows, columns), np.float16)
    values = described(kernel, a, b.T.copy() if b_transposed else b, c)
    run(
        kernel, *values, depth, uses=[*RING, *TMA_STORE, "cp tensor 2d shared::cta", "stmatrix x4"], blocks=2, edit=edit
    )
    return c, a.astype(float) @ b.astype(float)


@pytest.mark.parametrize("shape", [(16, 16), (32, 32), (128, 64), (64, 64, True)], ids=str)
def test_described_dot(shape):
    np.testing.assert_array_equal(*described_dot(*shape))


@pytest.mark.parametrize(
    ("pattern", "replacement", "kind"),
    [
        (r"(wgmma.wait_group\S*)\s+1", r"\1 2", "in-flight"),
        (r"(wgmma.wait_group\S*)\s+0", r"\1 1", "in-flight"),
        (r"wgmma\.fence[^;]*;", "", "fence"),
        (r"fence\.proxy[^;]*;", "", "fence"),
        (r"cp\.async\.bulk\.wait_group[^;]*;", "", "in-flight"),
        (r"(expect_tx[^;]*), 6144", r"\1, 6160", "deadlock"),
        (r"(expect_tx[^;]*), 6144", r"\1, 4096", "mbarrier"),
    ],
)
def test_the_ring_has_no_slack(pattern, replacement, kind):
    """Triton emits each of these because hardware needs it."""
    with pytest.raises(Hazard) as caught:
        described_dot(32, 32, edit=lambda ptx: re.sub(pattern, replacement, ptx))
    assert caught.value.kind == kind


def test_transposed_a_and_transposed_store():
    types = ["*fp16", "*fp16", descriptor(64, 64)]
    kernel = compile_triton(hopper_kernels.transposed_dot, types, {"N": 64}, [16, 16], capability=90)
    a, b, c = whole_numbers("fp16", *[(64, 64)] * 3, limit=4)
    assert re.search(r"wgmma\.mma_async[^;]*, 1, 1, 1, 1;", kernel.asm["ptx"])
    run(kernel, a, b, *described(kernel, c), uses=["stmatrix x4 trans"])
    np.testing.assert_array_equal(c, (a.astype(float).T @ b.astype(float)).T)


def assert_attention(out, q, k, v, roundings):
    """Each rounding to fp16, of a weight or of the output, costs half a unit in the last place."""
    q, k, v = (x.astype(float) for x in (q, k, v))
    weights = np.tril(np.exp(q @ k.swapaxes(-1, -2)))
    weights /= weights.sum(axis=-1, keepdims=True)
    assert (np.abs(out - weights @ v) <= roundings * 2.0**-11 * (weights @ np.abs(v))).all()


def takes_a_from_registers(kernel):
    return re.search(r"wgmma\.mma_async[^;]*\}, \{", kernel.asm["ptx"])


@pytest.mark.parametrize("head_dim", [16, 32, 64])
def test_pointer_attention(head_dim):
    types, constants = ["*fp16", "*fp16", "*fp16", "*fp32", "i32"], {"M": 64, "N": 32, "D": head_dim}
    kernel = compile_triton(triton_kernels.causal_attention, types, constants, [16, 16, 16, 16, 1], capability=90)
    q, k, v = np.random.default_rng(0).normal(0, 0.6, (3, 150, head_dim)).astype(np.float16)
    out = np.zeros(q.shape, np.float32)
    assert takes_a_from_registers(kernel)
    run(kernel, q, k, v, out, 150, uses=["wgmma mma_async", "cp async"], blocks=3)
    assert_attention(out, q, k, v, 1)


@pytest.mark.parametrize(("rows", "head_dim"), [(64, 16), (64, 32), (128, 128)])
def test_described_attention(rows, head_dim):
    queries, keys = descriptor(1, 1, rows, head_dim), descriptor(1, 1, 32, head_dim)
    types, constants = [queries, keys, keys, queries, "i32"], {"M": rows, "N": 32, "D": head_dim}
    options = {"capability": 90, "num_warps": rows // 16}
    kernel = compile_triton(hopper_kernels.described_attention, types, constants, [1] * 5, **options)
    q, k, v, out = np.random.default_rng(0).normal(0, 0.5, (4, 1, 2, 150, head_dim)).astype(np.float16)
    assert takes_a_from_registers(kernel)
    uses = [*RING, *TMA_STORE, "cp tensor 4d mbarrier::complete_tx::bytes", "cp tensor 4d bulk_group"]
    run(kernel, *described(kernel, q, k, v, out), 150, uses=uses, blocks=(-(-150 // rows), 2, 1))
    assert_attention(out, q, k, v, 2)


def needs_new_gluon(test):
    """PyTorch's CUDA builds bring an older Triton, and there these join the tests that need more than the extra."""
    return test if hasattr(hopper_kernels.tma, "async_load") else pytest.mark.slow(test)


@needs_new_gluon
def test_warp_specialisation():
    types = [gluon_descriptor(64), gluon_descriptor(64), "*fp32", "i32"]
    kernel = compile_gluon(hopper_kernels.specialised_dot, types, maxnreg=128)
    (a, b), c = whole_numbers("fp16", (64, 320), (320, 64)), np.zeros((64, 64), np.float32)
    assert re.search(r"bar\.sync\s+\d+, 128", kernel.asm["ptx"])
    run(kernel, *described(kernel, a, b), c, 5, uses=["setmaxnreg inc", "setmaxnreg dec", "barrier sync"])
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))


@needs_new_gluon
def test_multicast_and_remote_arrival():
    types = [gluon_descriptor(64, cga_layout=[[0, 0]]), "*fp32", "i32"]
    kernel = compile_gluon(hopper_kernels.multicast_sum, types, num_ctas=2)
    (a,), out = whole_numbers("fp16", (192, 64)), np.zeros((64, 64), np.float32)
    uses = ["cp multicast::cluster", "mbarrier arrive shared::cluster", "barrier cluster wait", "fence mbarrier_init"]
    run(kernel, *described(kernel, a), out, 3, uses=uses, blocks=2)
    np.testing.assert_array_equal(out, a.astype(float).reshape(3, 64, 64).sum(axis=0))


@pytest.mark.parametrize("name", [name for name in POINTER_DOTS if "K-major" in name or "panels" in name])
def test_swapped_offsets_are_noticed(plant, name):
    plant("read_descriptor", swap_offsets)
    assert not passes(lambda: pointer_dot_is_right(*POINTER_DOTS[name]))


@pytest.mark.parametrize("name", POINTER_DOTS)
def test_a_dropped_swizzle_is_noticed(plant, name):
    plant("swizzled", lambda right: lambda addresses, swizzle: addresses)
    assert not pointer_dot_is_right(*POINTER_DOTS[name])


@pytest.mark.parametrize("shape", [(16, 16), (32, 32), (128, 64)], ids=str)
def test_a_swizzle_dropped_by_tma_alone_is_noticed(plant, shape):
    plant("box_chunks", lambda right: lambda nbytes, swizzle: right(nbytes, 0))
    assert not np.array_equal(*described_dot(*shape))
