"""The wgmma backward kernel's wide tiles, which make dK and dV transposed, and the launches around the main one."""

import dataclasses

import pytest

from flashgen.checking.correctness import check_cases
from flashgen.compiler import compile_source
from flashgen.errors import ArgumentError, KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import Strides, default_variant, variants
from tests.checking.backward_kernels import PINS, device_of, kernel
from tests.kernels.targets import build, large
from tests.kernels.test_backward import call_with

H100 = GPUS["h100"]
SCORES = {"window": (9, 9), "softcap": 30, "alibi": True, "sinks": True}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("dims", "causal", "tile"),
    [
        ((128, 128), False, (80, 128)),
        ((128, 128), True, (64, 128)),
        slow((192, 192), False, (64, 96)),
        slow((192, 128), True, (64, 96)),
        ((256, 256), True, (64, 80)),
    ],
    ids=str,
)
def test_the_default_has_flash_attention_3s_tile(dims, causal, tile):
    variant, binary = default_variant(large("bf16", dims[0], causal, value_dim=dims[1], backward=True), H100, build)
    assert (variant.family, variant.block_m, variant.block_n, binary.ptxas_warning) == ("wgmma", *tile, None)


# Between them: dK and dV shared out by parts and by keys, one and two subtiles of dQ, and one and two stages of dO.
@pytest.mark.parametrize(
    ("dims", "features", "pins"),
    [
        ((256, 256), {"causal": True}, {"block_n": 80, "stages": 2}),
        slow((192, 192), {}, {"block_n": 96, "stages": 2, "bulk_add": True, "l2_hints": True}),
        slow((192, 128), {"causal": True, "varlen": True}, {"block_n": 96, "stages": 2, "bulk_add": True}),
        slow((136, 8), SCORES, {"block_n": 80, "stages": 3, "bulk_add": False}),
        slow((200, 64), {"mask": "bias", "softcap": 30}, {"block_n": 80, "stages": 1, "bulk_add": True}),
        slow((24, 160), {"mask": "bool", "alibi": True, "causal": True}, {"block_n": 96, "overlap": True}),
    ],
    ids=lambda x: str(x).replace(" ", ""),
)
def test_a_transposed_kernel_passes_the_check(dims, features, pins):
    problem = large("bf16", dims[0], value_dim=dims[1], backward=True, **features)
    variant = variants(problem, H100, pins)[0]
    assert not variant.transposes_scores and "warning" not in build(variant).log
    assert 0.01 < check_cases(device_of(variant), variant, build(variant), "short") <= 1


@pytest.mark.parametrize(("head_dim", "block_m"), [(128, 64), (192, 128)])
def test_other_shapes_have_no_transposed_kernel(head_dim, block_m):
    with pytest.raises(ArgumentError, match="no wgmma kernel"):
        variants(large("bf16", head_dim, backward=True), H100, {"family": "wgmma", "block_m": block_m, "block_n": 80})


@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize("family", ["mma", "simt"])
def test_from_hopper_on_each_launch_after_the_first_is_a_dependent_and_none_needs_a_memset(family, gpu):
    problem = dataclasses.replace(large("bf16", 16, sinks=True, backward=True), batch=1, heads=1, kv_heads=1)
    variant = variants(problem, GPUS[gpu], {"family": family, **PINS[family]})[0]
    first, *later = launches = variant.schedule(problem, call_with(Strides(2**20, 16, 16))).launches
    assert not first.dependent and {launch.dependent for launch in later} == {gpu == "h100"}
    assert not any(launch.zeroed_bytes for launch in launches)
    assert ("griddepcontrol" in variant.source) == (gpu == "h100")


@pytest.mark.parametrize("family", ["wgmma", slow("tcgen05")])
def test_the_check_rejects_a_kernel_that_does_not_wait_for_the_one_before(family):
    variant = kernel(family, "causal")
    wait = "  grid_dependency_sync();\n  const TileCoord coord = take_tile"
    assert wait in variant.source
    binary = compile_source(variant.source.replace(wait, "  const TileCoord coord = take_tile"), variant.target)
    with pytest.raises(KernelError, match="dependency"):
        check_cases(device_of(variant), variant, binary, "short")
