"""Sizes and strides at which a 16-bit or 32-bit number would wrap."""

import numpy as np
import pytest

from flashgen.errors import ArgumentError
from flashgen.kernels import FAMILIES, Strides
from flashgen.problem import MAX_SIZE, Problem
from flashgen.spec.args import MaskStrides
from tests.kernels.features import DIM, problem_with, small_variant, with_features
from tests.kernels.plain import assert_close, normal, plain_attention, problem_of
from tests.kernels.scenes import Scene
from tests.kernels.sparse import SparseLaunch, block_for_each_tile, only_launch
from tests.kernels.targets import TARGETS, case, every_target

ANY_STRIDES = [Strides(64, 64, 64)] * 4


def huge_strides(target):
    """A tensor map has no negative strides, so such a view is copied before the kernel sees it."""
    return [2**30, -(2**32) - 64 if FAMILIES[target.family].kv_loader == "pointers" else 2**32 + 64]


@pytest.mark.parametrize(
    ("target", "stride"), [case(t, stride) for t in TARGETS for stride in huge_strides(t)], ids=str
)
@pytest.mark.parametrize("axis", Strides._fields)
def test_a_huge_stride_gives_the_bits_of_a_compact_copy(target, axis, stride):
    q, k, v = normal(5, 5, batch=5 if axis == "batch" else 1, heads=5 if axis == "head" else 1)
    results = []
    for strides in (None, Strides(64, 64, 64)._replace(**{axis: stride})):
        sparse = SparseLaunch(target.variant(), problem_of(q, k), strides)
        sparse.fill(q, k, v)
        sparse.run()
        results.append(sparse.results(q.shape[:3]))
    np.testing.assert_array_equal(results[1][0], results[0][0])
    assert_close(results[1], plain_attention(q, k, v))


@every_target
def test_steps_from_tile_to_tile_may_pass_32_bits(target):
    variant = target.variant()
    q, k, v = normal(variant.block_m + 1, (variant.stages + 1) * variant.block_n + 1)
    sparse = SparseLaunch(variant, problem_of(q, k), Strides(64, 2**28, 64))
    sparse.fill(q, k, v)
    sparse.run()
    assert_close(sparse.results(q.shape[:3]), plain_attention(q, k, v))


@every_target
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("batch", "heads"), [(1, 65536), (65536, 1), (65537, 3)])
def test_batch_and_heads_may_pass_the_limit_of_a_grid_axis(target, causal, batch, heads):
    q, k, v = normal(10, 10)
    problem = Problem(batch=batch, heads=heads, seqlen_q=10, head_dim=64, causal=causal)
    sparse, last = SparseLaunch(target.variant(causal=causal), problem), (batch - 1, 0, heads - 1)
    for name, values in zip("qkv", (q, k, v), strict=True):
        sparse.write(name, values, last)
    sparse.run([sparse.launch.blocks - 1])
    assert_close(sparse.results((1, 10, 1), last), plain_attention(q, k, v, causal))


@every_target
@pytest.mark.parametrize("seqlen_q", [33728, 65537, MAX_SIZE])
def test_the_last_rows_of_a_very_long_query(target, seqlen_q):
    q, k, v = normal(1, 7)
    sparse = SparseLaunch(
        target.variant(causal=True), Problem(heads=1, seqlen_q=seqlen_q, seqlen_k=7, head_dim=64, causal=True)
    )
    sparse.write("q", q, (0, seqlen_q - 1, 0))
    sparse.write("k", k)
    sparse.write("v", v)
    sparse.run([0])
    assert_close(sparse.results((1, 1, 1), (0, seqlen_q - 1, 0)), plain_attention(q, k, v))


@every_target
def test_the_lse_may_have_more_than_2_to_the_32_rows(target):
    q, k, v = normal(1, 7)
    problem = Problem(heads=5, seqlen_q=MAX_SIZE, seqlen_k=7, head_dim=64)
    sparse = SparseLaunch(target.variant(), problem)
    for name, values in zip("qkv", (q, k, v), strict=True):
        sparse.write(name, values, (0, 0, 4))
    sparse.run([sparse.launch.blocks - 1])
    assert_close(sparse.results((1, 1, 1), (0, 0, 4)), plain_attention(q, k, v))


@every_target
@pytest.mark.parametrize("seqlen_k", [65537, 2**22, MAX_SIZE])
def test_the_first_rows_against_very_many_keys(target, seqlen_k):
    """Aligned top left, a block is short however many keys there are."""
    variant = target.variant(causal=True)
    q, k, v = normal(9, variant.block_n, heads=2)
    sparse = SparseLaunch(variant, Problem(heads=2, seqlen_q=9, seqlen_k=seqlen_k, head_dim=64, causal="top_left"))
    sparse.fill(q, k, v)
    sparse.run()
    assert_close(sparse.results(q.shape[:3]), plain_attention(q, k, v, "top_left"))


@every_target
@pytest.mark.parametrize(("seqlen_q", "seqlen_k"), [(2048, 2**22), (65537, 65537), (MAX_SIZE, 1), (1, MAX_SIZE)])
def test_the_plan_for_very_long_rows_narrows_no_number(target, seqlen_q, seqlen_k):
    variant = target.variant(head_dim=128, causal=True)
    problem = Problem(heads=8, seqlen_q=seqlen_q, seqlen_k=seqlen_k, head_dim=128, causal=True)
    launch = only_launch(block_for_each_tile(variant), problem, ANY_STRIDES)
    sizes = {scalar.name: scalar.value for scalar in launch.scalars}
    assert (sizes["seqlen_q"], sizes["seqlen_k"], sizes["diagonal"]) == (seqlen_q, seqlen_k, seqlen_k - seqlen_q)
    assert 1 <= sizes["heads_per_l2_group"] <= 8
    assert launch.blocks == 8 * -(-seqlen_q // variant.block_m)
    assert np.int32(seqlen_k).tobytes() in launch.pack_scalars()


@every_target
def test_the_largest_batch_fits_the_grid_and_a_larger_is_a_clear_error(target):
    problem = Problem(batch=2**30, heads=1, seqlen_q=32, seqlen_k=1, head_dim=64)
    variant = target.variant()
    assert only_launch(block_for_each_tile(variant), problem, ANY_STRIDES).blocks == 2**30 * -(-32 // variant.block_m)
    with pytest.raises(ArgumentError, match="no GPU can hold"):
        Problem(batch=2**30, heads=2, seqlen_q=1, head_dim=64)


def place_mask(sparse, mask, strides, corner=0):
    steps = np.array(strides) * mask.itemsize
    start = sparse.addresses["mask"] = sparse.memory.allocate(int(np.dot(mask.shape, steps)) + corner * mask.itemsize)
    for index in np.ndindex(mask.shape):
        sparse.memory.write(start + corner * mask.itemsize + int(np.dot(index, steps)), mask[index].reshape(1))


@with_features("bool", "bias")
@pytest.mark.parametrize("axis", MaskStrides._fields)
def test_a_masks_offsets_may_pass_32_bits(target, feature, axis):
    scene = Scene(problem_with(feature, 3, 11, batch=3, heads=3, kv_heads=3))
    strides = MaskStrides(99, 33, 11, 1)._replace(**{axis: 2**31 - 1})
    q, k, v, mask = np.stack(scene.q), np.stack(scene.k), np.stack(scene.v), scene.options["mask"]
    sparse = SparseLaunch(small_variant(target, scene.problem), scene.problem, mask_strides=strides)
    sparse.fill(q, k, v)
    place_mask(sparse, mask, strides)
    sparse.run()
    assert_close(sparse.results(q.shape[:3]), plain_attention(q, k, v, mask=mask))


@with_features("bool")
def test_the_last_row_of_a_mask_whose_rows_are_65537_apart(target, feature):
    q, k, v = normal(1, 7, head_dim=DIM)
    mask, last = np.arange(7).reshape(1, 1, 1, 7) % 3 == 0, (0, 65536, 0)
    problem, strides = problem_with(feature, 65537, 7), MaskStrides(row=65537, key=1)
    sparse = SparseLaunch(small_variant(target, problem), problem, mask_strides=strides)
    sparse.write("q", q, last)
    sparse.write("k", k)
    sparse.write("v", v)
    place_mask(sparse, mask, strides, 65536 * 65537)
    sparse.run([0])
    assert_close(sparse.results((1, 1, 1), last), plain_attention(q, k, v, mask=mask))


@with_features("window")
def test_a_window_at_the_end_of_the_longest_row(target, feature):
    q, k, v = normal(3, 64, head_dim=DIM)
    problem = problem_with(feature, 3, MAX_SIZE, window=(40, -1))
    sparse = SparseLaunch(small_variant(target, problem), problem)
    sparse.write("q", q)
    sparse.write("k", k, (0, MAX_SIZE - 64, 0))
    sparse.write("v", v, (0, MAX_SIZE - 64, 0))
    sparse.run()
    assert_close(sparse.results((1, 3, 1)), plain_attention(q, k, v, window=(40, -1)))
