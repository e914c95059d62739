"""Masks, ragged tiles and rows that see nothing."""

import numpy as np
import pytest

from tests.kernels.plain import assert_attends, attend, normal
from tests.kernels.targets import every_family, every_target


def counting(seqlen_q, seqlen_k):
    """Equal scores and V[j] = j, so that a row's output is the mean index of the keys that it sees."""
    q, k, v = normal(seqlen_q, seqlen_k)
    q[...] = 0
    v[...] = np.arange(seqlen_k)[:, None, None]
    return q, k, v


@every_target
def test_a_row_with_no_key_gives_zero_and_minus_infinity(target):
    q, k, v = normal(2, 1)
    out, lse = attend(target, q, k, v, causal=True)
    assert not out[0, 0].any()
    assert lse[0, 0, 0] == -np.inf
    np.testing.assert_array_equal(out[0, 1], v[0, 0])


@every_family
def test_half_of_a_short_sequence_may_see_nothing(target):
    dtype = "fp32" if "fp32" in target.dtypes else target.prefer("tf32")
    q, k, v = normal(8, 4, dtype=dtype, head_dim=8)
    assert not attend(target, q, k, v, dtype=dtype, causal=True)[0][0, :4].any()
    assert_attends(target, q, k, v, dtype=dtype, causal=True)


@every_target
def test_whole_blocks_may_see_nothing(target):
    rows = 2 * target.variant(causal=True).block_m + 5
    out, lse = attend(target, *normal(rows, 3), causal=True)
    assert not out[0, :-3].any()
    assert (lse[0, 0, :-3] == -np.inf).all()
    assert np.isfinite(lse[0, 0, -3:]).all()


@every_target
@pytest.mark.parametrize("visible", [0, 256])
def test_tiles_of_minus_infinity_before_the_only_key_leave_no_nan(target, visible):
    q, k, v = normal(1, 257)
    q[..., 0] = 1
    k[0, np.arange(257) != visible, :, 0] = -np.inf
    out, lse = attend(target, q, k, v)
    np.testing.assert_array_equal(out[0, 0], v[0, visible])
    assert np.isfinite(lse).all()


@every_target
def test_a_tile_hidden_from_some_rows_leaves_no_nan_in_them(target):
    n = target.variant(causal=True).block_n
    assert_attends(target, *normal(8, n + 1), causal=True)


@every_target
@pytest.mark.parametrize("length", [1, 3])
def test_nan_past_the_end_of_a_view_is_not_read(target, length):
    q, k, v = normal(1, 4, batch=2)
    q[...] = 0.5
    clean = attend(target, q, k[:, :length].copy(), v[:, :length].copy())
    k[:, length:] = v[:, length:] = np.nan
    out, lse = attend(target, q, k[:, :length], v[:, :length])
    np.testing.assert_array_equal(out, clean[0])
    np.testing.assert_array_equal(lse, clean[1])
    assert length > 1 or (out == v[:, :1]).all()


@every_target
def test_nan_in_the_next_sequence_does_not_leak_through_a_ragged_tile(target):
    q, k, v = normal(1, 1, batch=2)
    q[1] = k[1] = v[1] = np.nan
    np.testing.assert_array_equal(attend(target, q, k, v)[0][0], v[0])


@every_target
@pytest.mark.parametrize(("causal", "means"), [("top_left", [0, 0.5]), (True, [1.5, 2])])
def test_the_two_causal_alignments_differ(target, causal, means):
    out, _ = attend(target, *counting(2, 5), causal=causal)
    np.testing.assert_array_equal(out[0, :, 0].T, np.tile(means, (64, 1)))


@every_target
def test_a_key_tile_wider_than_the_query_tile_stops_at_the_diagonal(target):
    out, _ = attend(target, *counting(128, 128), causal=True, block_m=target.block_m(64), block_n=128)
    np.testing.assert_array_equal(out[0, :, 0].T, np.tile(np.arange(128) / 2, (64, 1)))


@every_target
@pytest.mark.parametrize("keys", [1, 31, 65, 192])
def test_the_padding_of_the_last_tile_gets_no_weight(target, keys):
    q, k, v = normal(3, keys)
    out, lse = attend(target, 0 * q, k, np.ones_like(v))
    assert (out == 1).all()
    np.testing.assert_allclose(lse, np.log(keys), atol=1e-5)


@every_target
@pytest.mark.parametrize("scale", [0.0, -1.0, 1e-42, 1e-60])
def test_the_mask_holds_at_any_scale(target, scale):
    q, k, v = normal(2, 2)
    v[0, 0], v[0, 1] = 1, 3
    out, _ = attend(target, 0 * q, 0 * k, v, causal=True, scale=scale)
    np.testing.assert_array_equal(out[0, :, 0].T, np.tile([1, 2], (64, 1)))


@every_target
@pytest.mark.parametrize("causal", [False, True, "top_left"])
@pytest.mark.parametrize(("seqlen_q", "seqlen_k"), [(113, 203), (203, 113)])
def test_lengths_need_not_fit_the_tiles(target, causal, seqlen_q, seqlen_k):
    assert_attends(target, *normal(seqlen_q, seqlen_k), causal=causal)
