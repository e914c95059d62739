"""Each feature alone, and the edges of windows, sinks, masks and FP8."""

import numpy as np
import pytest

from tests.kernels.features import (
    BLOCK_N,
    EVERY_TARGET,
    FEATURES,
    RAGGED,
    problem_with,
    small_kernel,
    small_variant,
    with_features,
)
from tests.kernels.scenes import Scene
from tests.kernels.targets import BLACKWELL, Target

# simt is the same source on every GPU.
OTHER_TENSOR_CORES = [target for target in EVERY_TARGET if target.family in ("mma", "tcgen05")]


def check(target, scene, **options):
    return scene.check(small_kernel(target, scene.problem), **options)


@with_features(*FEATURES, slow=OTHER_TENSOR_CORES)
def test_a_feature_alone_matches_float64(target, feature):
    tall = small_variant(target, problem_with(feature)).block_m + 3
    rows, keys = 12 if "kvcache" in feature else tall, 4 * BLOCK_N + 5
    problem = problem_with(
        feature, rows, keys, batch=2, **({"heads": 6} if feature in RAGGED else {"heads": 2}), kv_heads=2
    )
    lengths = [(rows if problem.kvcache else 2, BLOCK_N + 1), (rows, keys)] if feature in RAGGED else None
    check(target, Scene(problem, lengths))


@with_features("window")
@pytest.mark.parametrize("window", [(0, 0), (BLOCK_N, -1), (None, 1), (2**30 - 2, 2**30 - 2)], ids=str)
@pytest.mark.parametrize(("rows", "keys"), [(5, 3 * BLOCK_N), (140, 7)])
def test_a_window_may_be_one_key_one_sided_or_vast(target, feature, window, rows, keys):
    check(target, Scene(problem_with(feature, rows, keys, window=window)))


@with_features("sinks")
def test_a_sink_of_any_size_is_neither_scaled_nor_lost(target, feature):
    scene = Scene(problem_with(feature, 2, 9, heads=3, kv_heads=3), scale=-0.5)
    scene.options["sinks"][:] = 1e4, -1e4, -np.inf
    [(out, lse)] = check(target, scene)
    assert not out[:, 0].any()
    assert (lse[0] == 1e4).all()


@with_features("bool", "bias")
@pytest.mark.parametrize("axes", ["", "bk", "hk", "qk", "bq", "h"])
def test_a_mask_broadcasts(target, feature, axes):
    problem = problem_with(feature, 3, 2 * BLOCK_N + 3, batch=2, heads=2, kv_heads=2)
    check(target, Scene(problem, mask_axes=axes, bias_type=np.float16 if "k" in axes else np.float32))


@with_features("bool")
def test_rows_that_a_mask_leaves_empty_are_exactly_zero(target, feature):
    scene = Scene(problem_with(feature, 8, 8))
    scene.options["mask"][:] = False
    scene.options["mask"][..., :4, :4] = True
    [(out, lse)] = check(target, scene)
    assert out[:4].all() and not out[4:].any()
    assert (lse[:, 4:] == -np.inf).all()


@with_features("bool", "bias")
@pytest.mark.parametrize("axes", ["k", "qk"])
@pytest.mark.parametrize("visible", [0, 256])
def test_wholly_masked_tiles_before_the_only_key_leave_no_nan(target, feature, axes, visible):
    scene = Scene(problem_with(feature, len(axes), 257), mask_axes=axes)
    kept = np.arange(257) == visible
    scene.options["mask"][:] = kept if feature == "bool" else np.where(kept, 0, -np.inf)
    [(out, _)] = check(target, scene)
    np.testing.assert_array_equal(out[0], scene.v[0][visible])


@with_features("bool", "bias")
def test_padding_of_nan_may_lie_anywhere_or_everywhere(target, feature):
    """With two SMs, a persistent block meets several of these in turn, and its rings must stay in step."""
    tiles = np.array([[0, 0, 0, 0], [1, 0, 0, 1], [0, 0, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1], [1, 1, 1, 1]], bool)
    kept = np.repeat(tiles, BLOCK_N, axis=1)[:, None, None, 3:-2]
    scene = Scene(problem_with(feature, 2, kept.shape[3], batch=len(kept)), mask_axes="bk")
    scene.options["mask"][:] = kept if feature == "bool" else np.where(kept, 0, -np.inf)
    results = check(target, scene, sm_margin=small_variant(target, scene.problem).gpu.sms - 2)
    assert not results[0][0].any()


@with_features("bias")
@pytest.mark.parametrize("axes", ["k", "qk"])
def test_the_lowest_finite_bias_is_a_number(target, feature, axes):
    """It swallows the scores, so the keys that have it weigh the same, and only -inf takes one away."""
    scene = Scene(problem_with(feature, 2, 2 * BLOCK_N + 1), mask_axes=axes)
    scene.options["mask"][:] = -3.4e38
    scene.options["mask"][..., :5] = -np.inf
    [(out, lse)] = check(target, scene)
    np.testing.assert_allclose(out[0], scene.v[0][5:].astype(np.float64).mean(axis=0), atol=1e-3)
    assert (lse == np.float32(-3.4e38)).all()


@with_features("bias")
def test_a_row_may_hold_the_lowest_the_highest_and_an_ordinary_bias(target, feature):
    scene = Scene(problem_with(feature, 4, 2 * BLOCK_N + 1))
    bias = scene.options["mask"][0, 0]
    bias[:] = -3.4e38
    bias[0, 0], bias[1, -1], bias[2, 0], bias[3, -1] = 0, 0, 3.4e38, 3.4e38
    [(out, _)] = check(target, scene)
    np.testing.assert_array_equal(out, scene.v[0][[0, -1, 0, -1]])


def assert_a_long_row_sums_exactly(target, keys, **pins):
    scene = Scene(problem_with("fp8", 1, keys))
    scene.descales.clear()
    scene.q[0][:], scene.v[0][:] = 0, 1
    scene.v[0][..., 1::2] = 1.875  # with all of its bits in use, a coarse sum drops some sooner
    [(out, _)] = scene.check(small_kernel(target, scene.problem, **pins))
    np.testing.assert_array_equal(out[0], scene.v[0][0].astype(np.float64))


@with_features("fp8")
def test_a_long_fp8_row_sums_exactly(target, feature):
    assert_a_long_row_sums_exactly(target, 3000)


@pytest.mark.slow
@pytest.mark.parametrize("target", [BLACKWELL, Target("h100", "wgmma"), Target("rtx4090", "mma")], ids=str)
def test_a_row_of_128k_fp8_keys_sums_exactly(target):
    assert_a_long_row_sums_exactly(target, 2**17, block_n=128)


@with_features("fp8")
def test_small_fp8_weights_survive(target, feature):
    """Each is 2^-12 of the largest, and e4m3 ends at 2^-9."""
    scene = Scene(problem_with(feature, 1, BLOCK_N), scale=12 * np.log(2))
    scene.descales.clear()
    scene.q[0][:], scene.k[0][:], scene.v[0][:] = 0, 0, 128
    scene.q[0][..., 0], scene.k[0][0], scene.v[0][0] = 1, 1, 0
    [(out, _)] = check(target, scene)
    assert out.min() > 0.9
