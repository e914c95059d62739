"""FP8 configs that version 0.1 accepted on GPUs where `mma` now widens Q."""

import pytest

from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS
from flashgen.kernels import stored_variant, variants
from flashgen.problem import Problem

KNOBS = "block_m", "block_n", "warps", "stages", "q_in_registers"


def pinned(gpu, dims, values):
    problem = Problem(heads=1, seqlen_q=64, head_dim=dims[0], value_dim=dims[1], dtype="fp8")
    pins = {"family": "mma", **dict(zip(KNOBS, values, strict=True))}
    variant = variants(problem, GPUS[gpu], pins)[0]
    assert stored_variant(problem, GPUS[gpu], pins) == variant
    assert variant.infeasible_reason() is None
    return {knob for knob, value in pins.items() if variant.config[knob] != value}


@pytest.mark.parametrize("gpu", ["h100", "b200"])
@pytest.mark.parametrize(
    ("dims", "values", "moved"),
    [
        ((128, 128), (64, 64, 4, 2, True), set()),
        ((80, 80), (64, 32, 2, 4, True), {"q_in_registers"}),
        ((256, 256), (128, 96, 8, 4, False), {"stages"}),
        ((576, 512), (32, 96, 4, 2, False), {"stages"}),
    ],
)
def test_a_released_pin_moves_only_the_knob_that_no_longer_fits(gpu, dims, values, moved):
    assert pinned(gpu, dims, values) == moved


def test_a_pin_that_never_fitted_is_refused():
    with pytest.raises(ArgumentError, match="shared memory"):
        pinned("h100", (256, 256), (32, 128, 2, 4, False))
