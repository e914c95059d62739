"""FP8 on Hopper, where O is summed in slices of columns."""

import numpy as np
import pytest

import flashgen
from flashgen.gpus import GPUS
from flashgen.kernels import default_variant, variants
from flashgen.problem import Problem
from tests.kernels.scenes import Scene
from tests.kernels.targets import HOPPER, build, large

slow = pytest.mark.slow
H100 = GPUS[HOPPER.gpu]


def sliced(problem, slices, **pins):
    variant = variants(large("fp8", problem.head_dim, problem.causal), H100, {"block_m": 128, **pins})[0]
    assert variant.slices == slices
    return flashgen.load(problem, device="emu:h100", config=variant.config)


@pytest.mark.parametrize(
    ("head_dim", "block_n", "overlap", "slices"),
    [(256, 128, False, 2), (192, 96, True, 3), pytest.param(128, 160, True, 2, marks=slow)],
)
def test_every_slice_is_rescaled_and_summed_in_fp32(head_dim, block_n, overlap, slices):
    problem = Problem(heads=1, seqlen_q=3, seqlen_k=3 * block_n + 5, head_dim=head_dim, dtype="fp8")
    kernel = sliced(problem, slices, block_n=block_n, overlap=overlap)
    Scene(problem).check(kernel)

    scene = Scene(Problem(heads=1, seqlen_q=1, seqlen_k=3000, head_dim=head_dim, dtype="fp8"))
    scene.descales.clear()
    scene.q[0][:], scene.v[0][:] = 0, 1.875  # With all of its bits in use, a coarse sum soon drops some.
    [(out, _)] = scene.check(kernel)
    np.testing.assert_array_equal(out, 1.875)


@pytest.mark.parametrize(("head_dim", "least"), [(128, 128), (192, 96), (256, 128)])
@pytest.mark.parametrize("causal", [False, True])
def test_the_default_tile_is_wide(head_dim, causal, least):
    default = variants(large("fp8", head_dim, causal), H100)[0]
    assert (default.family, default.block_m) == ("wgmma", 128)
    assert default.block_n >= least


@slow
@pytest.mark.parametrize(
    ("head_dim", "fields"),
    [(128, {}), (192, {"value_dim": 128}), (256, {}), (256, {"varlen": True}), (256, {"window": (1023, 0)})],
    ids=str,
)
def test_the_first_default_that_is_tried_compiles_cleanly(head_dim, fields):
    tried, problem = [], large("fp8", head_dim, causal=True, **fields)
    variant, binary = default_variant(problem, H100, lambda variant: tried.append(variant) or build(variant))
    assert (variant.family, len(tried), binary.ptxas_warning) == ("wgmma", 1, None)
