"""Heads, layouts and head dims."""

import numpy as np
import pytest

import flashgen
from flashgen.gpus import GPUS, KIB
from tests.kernels.plain import assert_attends, assert_close, normal, plain_attention, problem_of
from tests.kernels.targets import ONE_FOR_EACH_FAMILY, TARGETS, every_family, every_target


@every_target
@pytest.mark.parametrize("kv_heads", [6, 2, 1])
def test_query_heads_share_keys_and_values(target, kv_heads):
    assert_attends(target, *normal(9, 70, batch=2, heads=6, kv_heads=kv_heads), causal=True)


@every_target
def test_both_layouts_give_the_same_bits(target):
    q, k, v = normal(9, 70, batch=2, heads=4, kv_heads=2)
    kernel = target.load(problem_of(q, k))
    out, lse = kernel(q, k, v, return_lse=True)
    other, other_lse = kernel(*(x.swapaxes(1, 2).copy() for x in (q, k, v)), layout="bhsd", return_lse=True)
    np.testing.assert_array_equal(other.swapaxes(1, 2), out)
    np.testing.assert_array_equal(other_lse, lse)
    np.testing.assert_array_equal(kernel(q, k, v), out)
    assert_close((out, lse), plain_attention(q, k, v))


@pytest.mark.parametrize("gpu", sorted({target.gpu for target in TARGETS}))
def test_the_default_kernel_matches_float64(gpu):
    q, k, v = normal(70, 130, heads=4, kv_heads=2)
    actual = flashgen.attention(q, k, v, causal=True, return_lse=True, device=f"emu:{gpu}")
    assert_close(actual, plain_attention(q, k, v, causal=True))


def assert_head_dim_works(target, head_dim):
    dtype = target.dtypes[head_dim % len(target.dtypes)]
    q, k, v = normal(19, 70, heads=2, head_dim=head_dim, dtype=dtype)
    assert_attends(target, q, k, v, dtype=dtype, causal=head_dim % 5 < 2, block_m=target.block_m(64))


@every_family
@pytest.mark.parametrize("head_dim", [1, 59, 160, 256])
def test_head_dims_from_1_to_256(target, head_dim):
    assert_head_dim_works(target, head_dim)


@pytest.mark.slow
@pytest.mark.parametrize("head_dim", range(1, 257))
@pytest.mark.parametrize("target", ONE_FOR_EACH_FAMILY, ids=str)
def test_every_head_dim(target, head_dim):
    assert_head_dim_works(target, head_dim)


@every_family
def test_a_kernel_may_take_more_than_48_kib_of_shared_memory(target):
    pins = {"block_m": 128, "block_n": 32 if target.family == "simt" else 64}
    assert 48 * KIB < target.variant(head_dim=128, **pins).shared_bytes <= GPUS[target.gpu].sm.shared_per_block
    assert_attends(target, *normal(32, 32, head_dim=128), **pins)


@every_family
@pytest.mark.parametrize(("keys", "values"), [(20, 1), (1, 20)])
def test_k_and_v_of_different_lengths_are_refused(target, keys, values):
    q, k, v = normal(1, 20)
    with pytest.raises(flashgen.FlashgenError, match="20"):
        target.load(problem_of(q, k))(q, k[:, :keys], v[:, :values])
