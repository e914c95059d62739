"""`merge_states`, against float64 attention over all the keys."""

import numpy as np
import pytest

import flashgen
from tests.runtime.cases import EMULATED
from tests.runtime.exact import BF16, assert_close, batched, normal
from tests.standin import on_standin
from tests.standin.arrays import capturing, install_doubles, new_stream, read, upload, using
from tests.standin.machine import contexts

Q, K, V = normal(2, 3, 4, 16), normal(2, 24, 2, 16), normal(2, 24, 2, 21)
EXPECTED = batched(Q, K, V)


def parts(count, dtype=np.float32):
    """Returns the outputs and the LSEs over that many slices of the keys. Beyond 24, some slices are empty."""
    states = [batched(Q, k, v) for k, v in zip(np.array_split(K, count, 1), np.array_split(V, count, 1), strict=True)]
    return [out.astype(dtype) for out, _ in states], [lse.astype(np.float32) for _, lse in states]


@pytest.mark.parametrize("count", [1, 2, 8, 9, 26])
def test_any_number_of_fp32_results_merge_unrounded(count):
    assert_close(flashgen.merge_states(*parts(count), device=EMULATED), EXPECTED, 1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2**-10), (BF16, 2**-7)])
def test_each_layout_keeps_its_dtype(dtype, tolerance):
    outs, lses = parts(9, dtype)
    out, lse = flashgen.merge_states([x.swapaxes(1, 2) for x in outs], lses, layout="bhsd", device=EMULATED)
    assert (out.dtype, lse.dtype) == (dtype, np.float32)
    assert_close((out.swapaxes(1, 2), lse), EXPECTED, tolerance)
    merged = flashgen.merge_states([x[1] for x in outs], tuple(x[1] for x in lses), device=EMULATED)
    assert_close(merged, [x[1] for x in EXPECTED], tolerance)


def test_rows_that_saw_no_key_and_extreme_lses():
    lses = np.float32([[-np.inf, -np.inf, 5, 3e38, np.nan], [-np.inf, -2e4, np.inf, -3e38, -np.inf]])[:, None]
    outs = np.float32([[np.nan, np.nan, 1, 2, 1], [np.nan, 3, np.nan, 4, 1]])[..., None, None]
    out, lse = flashgen.merge_states([*outs], [*lses], device=EMULATED)
    np.testing.assert_array_equal(out.ravel(), [0, 3, 1, 2, np.nan])
    np.testing.assert_array_equal(lse[0], np.float32([-np.inf, -2e4, 5, 3e38, np.nan]))


def test_no_rows():
    out, lse = flashgen.merge_states([Q[:, :0]] * 2, [np.zeros((2, 4, 0), np.float32)] * 2, device=EMULATED)
    assert (out.shape, lse.shape) == ((2, 0, 4, 16), (2, 4, 0))


@pytest.mark.parametrize("library", ["torch", "cupy"])
@on_standin()
def test_a_graph_of_strided_arrays_replays(library):
    kind, (outs, lses) = install_doubles()[library], parts(10)
    with using(new_stream()) as stream:
        given = [*upload(kind, outs)], [*upload(kind, lses)]
        given[0][9] = kind.allocate((outs[9].size,), np.float32).view(outs[9].shape, (1, 2, 6, 24))
        given[1][0] = kind.allocate((24,), np.float32).view((2, 4, 3), (1, 2, 8)).assign(lses[0])
        with capturing(stream) as replay:
            merged = flashgen.merge_states(*given)
        assert contexts()[0].launched == ["merge_states"] * 2
        given[0][9].assign(outs[9])
        replay()
        assert_close([*map(read, merged)], EXPECTED, 1e-6)
