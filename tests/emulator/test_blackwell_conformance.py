"""Triton's and Gluon's sm_100a output must give the right answers with no hazard, and fail under a wrong layout."""

import re

import numpy as np
import pytest

from flashgen.emulator import Hazard
from flashgen.emulator.instructions import tensor_product
from tests.emulator import blackwell_kernels, hopper_kernels, triton_kernels
from tests.emulator.foreign import described, passes, run, swap_offsets, whole_numbers
from tests.emulator.hopper_kernels import compile_gluon, gl
from tests.emulator.test_hopper_conformance import assert_attention, descriptor, needs_new_gluon
from tests.emulator.triton_kernels import compile_triton

pytestmark = pytest.mark.usefixtures("private_triton_cache")

LIFETIME = ["tcgen05 alloc", "tcgen05 relinquish_alloc_permit", "tcgen05 dealloc"]
PRODUCT = [*LIFETIME, "tcgen05 mma", "tcgen05 commit", "tcgen05 wait::ld"]

# Each has the type, M, N and K, the contiguous axes of A and B, the swizzle, and the shapes that store and load D.
PRODUCTS = {
    "K-major": ("bf16", 128, 32, 128, "K", "K", 128, "32x32b", "32x32b"),
    "MN-major": ("fp16", 128, 128, 64, "M", "N", 128, "32x32b", "32x32b"),
    "A in tensor memory": ("bf16", 128, 64, 32, "tmem", "N", 64, "16x64b", "16x256b"),
    "32-byte swizzle": ("fp16", 128, 32, 32, "M", "K", 32, "16x256b", "16x128b"),
    "narrow K-major": ("fp16", 128, 16, 32, "K", "K", 64, "16x128b", "16x64b"),
    "narrow MN-major": ("bf16", 128, 16, 32, "K", "N", 32, "16x128b", "16x256b"),
    "64-byte swizzle": ("bf16", 128, 32, 64, "M", "N", 64, "16x128b", "16x256b"),
    "64 rows": ("fp16", 64, 32, 32, "K", "N", 32, "32x32b", "16x256b"),
    "64 rows, A in tensor memory": ("bf16", 64, 32, 32, "tmem", "K", 64, "16x256b", "32x32b"),
    "FP8, K-major": ("fp8e4nv", 128, 32, 128, "K", "K", 128, "32x32b", "32x32b"),
    "FP8, MN-major": ("fp8e4nv", 128, 128, 64, "M", "N", 64, "32x32b", "32x32b"),
    "FP8, 32-byte swizzle": ("fp8e4nv", 128, 64, 64, "K", "N", 32, "32x32b", "32x32b"),
    "FP8, A in tensor memory": ("fp8e4nv", 128, 128, 64, "tmem", "N", 128, "32x32b", "32x32b"),
}


def product_is_right(name, **options):
    """Ordinary stores fill shared memory here, so a wrong swizzle in the MMA has none in TMA to cancel it."""
    dtype, m, n, k, *_, store, load = PRODUCTS[name]
    constants = dict(zip(blackwell_kernels.product.arg_names[3:], PRODUCTS[name][1:], strict=True))
    types = [f"*{dtype}", f"*{dtype}", "*fp32"]
    kernel = compile_gluon(blackwell_kernels.product, types, constants, aligned=(0, 1, 2), capability=100)
    (a, b), (c,) = whole_numbers(dtype, (m, k), (k, n), limit=8), whole_numbers("fp32", (m, n))
    expected = a.astype(float) @ b.astype(float) + c
    store, load = ("16x32bx2" if (m, shape) == (64, "32x32b") else shape for shape in (store, load))
    run(kernel, a, b, c, uses=[*PRODUCT, f"tcgen05 st {store}", f"tcgen05 ld {load}"], **options)
    return np.array_equal(c, expected)


@needs_new_gluon
@pytest.mark.parametrize("name", PRODUCTS)
def test_product(name):
    assert product_is_right(name)


def pair_product_is_right(rows, a_in_tensor_memory, dtype="fp16", **options):
    bits = 16 if dtype == "fp16" else 8

    def tiles(*box, split):
        return f"tensordesc<{dtype}[{box[0]},{box[1]}],{gl.NVMMASharedLayout(8 * bits, bits, cga_layout=[split])!r}>"

    types = [tiles(rows, 64, split=[1, 0]), tiles(64, 128, split=[0, 1]), "*fp32", "i32"]
    constants = {"A_IN_TMEM": a_in_tensor_memory}
    kernel = compile_gluon(blackwell_kernels.pair_product, types, constants, aligned=(2,), capability=100, num_ctas=2)
    (a, b), c = whole_numbers(dtype, (rows, 192), (192, 128), limit=8), np.zeros((rows, 128), np.float32)
    uses = [f"{form} cta_group::2" for form in (*LIFETIME, "tcgen05 mma", "commit multicast::cluster", "cp tensor")]
    run(kernel, *described(kernel, a, b), c, 3, uses=uses, blocks=2, **options)
    return np.array_equal(c, a.astype(float) @ b.astype(float))


@needs_new_gluon
@pytest.mark.parametrize("form", [(256, False), (256, True), (128, False), (256, True, "fp8e4nv")], ids=str)
def test_pair_product(form):
    assert pair_product_is_right(*form)


@needs_new_gluon
def test_a_load_returns_the_row_maximum_on_sm_103_alone():
    kernel = compile_gluon(blackwell_kernels.row_maxima, ["*fp32"] * 3, aligned=(0, 1, 2), capability=103)
    a, out = np.random.default_rng(0).normal(-2, 1, (2, 128, 64)).astype(np.float32)
    maxima = np.zeros(128, np.float32)
    run(kernel, a, out, maxima, uses=["tcgen05 ld red max f32"])
    np.testing.assert_array_equal(out, a)
    np.testing.assert_array_equal(maxima, a.max(axis=1))
    with pytest.raises(Hazard, match="sm_100a lacks this instruction"):
        run(kernel, a, out, maxima, uses=[], edit=lambda ptx: ptx.replace("sm_103a", "sm_100a"))


@needs_new_gluon
def test_packed_arithmetic():
    kernel = compile_gluon(blackwell_kernels.packed_arithmetic, ["*fp32"] * 4, aligned=range(4), capability=100)
    a, b, c, out = whole_numbers("fp32", *[256] * 4)
    run(kernel, a, b, c, out, uses=[f"{name} f32x2" for name in ("add", "sub", "mul", "fma")])
    np.testing.assert_array_equal(out, (a + b) * (a - c) + b * c)


def described_attention(head_dim, **options):
    queries, keys = descriptor(1, 1, 128, head_dim), descriptor(1, 1, 64, head_dim)
    types, constants = [queries, keys, keys, queries, "i32"], {"M": 128, "N": 64, "D": head_dim}
    kernel = compile_triton(hopper_kernels.described_attention, types, constants, [1] * 5, capability=100)
    q, k, v, out = np.random.default_rng(0).normal(0, 0.5, (4, 1, 2, 300, head_dim)).astype(np.float16)
    assert re.search(r"tcgen05\.mma\S* \[[^\]]*\], \[", kernel.asm["ptx"]), "P stays in tensor memory"
    assert re.search(r"max\.f32[^;]*(,[^;,]*){3};", kernel.asm["ptx"]), "the maximum takes three inputs"
    run(kernel, *described(kernel, q, k, v, out), 300, uses=[*PRODUCT, "tcgen05 st"], blocks=(3, 2, 1), **options)
    return out, q, k, v


@pytest.mark.parametrize("head_dim", [64, pytest.param(128, marks=pytest.mark.slow)])
def test_described_attention(head_dim):
    assert_attention(*described_attention(head_dim), 2)


@pytest.mark.slow
def test_pointer_attention():
    types, constants = ["*fp16", "*fp16", "*fp16", "*fp32", "i32"], {"M": 128, "N": 32, "D": 32}
    kernel = compile_triton(triton_kernels.causal_attention, types, constants, [16, 16, 16, 16, 1], capability=100)
    q, k, v = np.random.default_rng(0).normal(0, 0.6, (3, 150, 32)).astype(np.float16)
    out = np.zeros(q.shape, np.float32)
    run(kernel, q, k, v, out, 150, uses=[*PRODUCT, "cp async"], blocks=2)
    assert_attention(out, q, k, v, 1)


def drop(instruction):
    return lambda ptx: re.sub(rf"(@%p\d+ )?{instruction}[^;]*;", "", ptx)


@pytest.mark.parametrize(
    ("instruction", "kind"),
    [
        ("tcgen05.commit", "deadlock"),
        ("tcgen05.wait::st", "in-flight"),
        ("tcgen05.wait::ld", "in-flight"),
        ("tcgen05.dealloc", "tensor-memory"),
    ],
)
def test_attention_needs_each_instruction(instruction, kind):
    with pytest.raises(Hazard) as caught:
        described_attention(64, edit=drop(instruction))
    assert caught.value.kind == kind


def test_triton_leaves_out_the_fences_that_are_required_by_default():
    with pytest.raises(Hazard, match=r"fence: .* no tcgen05\.fence::"):
        described_attention(64, tcgen05_fences=True)


@needs_new_gluon
@pytest.mark.parametrize("name", ["K-major", "MN-major", "narrow K-major", "FP8, MN-major"])
def test_swapped_offsets_are_noticed(plant, name):
    plant("read_descriptor", swap_offsets)
    assert not passes(lambda: product_is_right(name))


@needs_new_gluon
@pytest.mark.parametrize("name", ["K-major", "MN-major", "32-byte swizzle", "FP8, A in tensor memory"])
def test_a_dropped_swizzle_is_noticed(plant, name):
    plant("swizzled", lambda right: lambda addresses, swizzle: addresses)
    assert not product_is_right(name)


@needs_new_gluon
@pytest.mark.parametrize(
    "field",
    [
        {"a_transposed": False},
        {"b_transposed": False},
        {"kind": "bf16"},
        {"columns": 64},
        {"rows": 64},
        {"negated": True},
    ],
    ids=str,
)
def test_a_misread_instruction_descriptor_is_noticed(monkeypatch, field):
    right = tensor_product.read_product
    monkeypatch.setattr(tensor_product, "read_product", lambda *arguments: right(*arguments)._replace(**field))
    assert not passes(lambda: product_is_right("MN-major"))


@needs_new_gluon
@pytest.mark.parametrize("axis", ["lanes", "columns"])
@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ("32x32b", "K-major"),
        ("16x64b", "narrow K-major"),
        ("16x128b", "32-byte swizzle"),
        ("16x256b", "A in tensor memory"),
        ("16x32bx2", "64 rows"),
    ],
)
def test_a_wrong_fragment_is_noticed(plant, shape, name, axis):
    def mistake(right):
        def fragment(asked, *arguments):
            lanes, columns = right(asked, *arguments)
            if asked != shape:
                return lanes, columns
            return (lanes ^ 8, columns) if axis == "lanes" else (lanes, columns ^ 1)

        return fragment

    plant("tensor_fragment", mistake)
    assert not product_is_right(name)


@needs_new_gluon
def test_wrong_accumulator_lanes_are_noticed(plant):
    plant("accumulator_lanes", lambda right: lambda rows, blocks, first: (2**64 - 1, [slice(0, 64)]))
    assert not product_is_right("64 rows")


@needs_new_gluon
def test_swapped_halves_of_a_pair_are_noticed(plant):
    plant("accumulator_lanes", lambda right: lambda *shape: (right(*shape)[0], right(*shape)[1][::-1]))
    assert not pair_product_is_right(128, False)
