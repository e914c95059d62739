"""What only the wgmma family has: its pipeline and the faults of one, its scheduler, and its tiles."""

import dataclasses
import re

import numpy as np
import pytest

from flashgen.arithmetic import ceil_div
from flashgen.checking.cases import cases
from flashgen.checking.correctness import check_cases
from flashgen.compiler import compile_source
from flashgen.errors import KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import Strides, variants
from flashgen.launch import Launch
from tests.kernels.plain import assert_attends, normal
from tests.kernels.sparse import only_launch
from tests.kernels.targets import HOPPER, build, large

H100 = GPUS[HOPPER.gpu]
STRIDES = [Strides(64, 64, 64)] * 4
SMALL = {"block_m": 128, "block_n": 32, "stages": 2, "ping_pong": True, "overlap": True, "persistent": True}

# For each fault: the text to replace, what takes its place, and how the emulator's report starts.
FAULTS = {
    "no wgmma.fence": ("  wgmma_fence();\n", "", r"fence: .*wgmma\.fence"),
    "no wgmma.fence before P V": ("wgmma_fence();\n    #pragma", "\n    #pragma", r"fence: .*wgmma\.fence"),
    "no proxy fence after O": (
        "fence_proxy_async();\n  mbarrier_arrive(",
        "mbarrier_arrive(",
        r"fence: .*fence\.proxy",
    ),
    "no proxy fence after Q's sign": (
        "fence_proxy_async();\n    warpgroup_sync(",
        "warpgroup_sync(",
        r"fence: .*fence\.proxy",
    ),
    "a reader's phase bit is wrong": ("full(), parity)", "full(), parity ^ 1)", "race|in-flight|mbarrier"),
    "the writer's phase bit is wrong": ("empty(), parity ^ 1)", "empty(), parity)", "deadlock"),
    "the phase bit never flips": ("parity ^= stage == 0;", "", "race|in-flight|mbarrier|deadlock"),
    "too many bytes are expected": ("L::BYTES)", "L::BYTES + 16)", "deadlock"),
    "too few bytes are expected": ("L::BYTES)", "L::BYTES - 16)", "mbarrier: .*bytes"),
    "K is freed early": ("wgmma_wait<1>(s);\n    release(k);", "release(k); wgmma_wait<1>(s);", "race|in-flight"),
    "V is freed early": ("pv.wait();\n    release(v);", "release(v); pv.wait();", "race|in-flight"),
    "O's stage is freed early": ("    tma_store_wait();\n", "", "race|in-flight"),
    "S is read early": ("wgmma_wait<1>(s);", "wgmma_wait<2>(s);", r"in-flight: .*wait_group"),
    "no barrier after the mbarriers are made": ("__syncthreads();", "", "mbarrier"),
    "no barrier after Q's sign": ("warpgroup_sync(consumer);  // The wgmma", "// The wgmma", "race|fence"),
    "a block leaves its cluster early": ("cluster_sync();  // No block", "// No block", "cluster"),
}
STEP = re.compile(r"^  auto step = .*?^  };$", re.MULTILINE | re.DOTALL)
POLYNOMIAL = re.compile(r"^__device__[^\n]* polynomial_exp2\(.*?^}$", re.MULTILINE | re.DOTALL)


def small(cluster):
    return HOPPER.variant("fp16", 16, **SMALL, cluster=cluster)


@pytest.mark.parametrize("cluster", [1, 2])
def test_the_kernel_passes_before_a_fault_is_planted(cluster):
    assert check_cases(HOPPER.device(), small(cluster), build(small(cluster)), "full") <= 1


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_pipeline_is_reported(fault):
    old, new, report = FAULTS[fault]
    variant = small(2 if "cluster" in fault else 1)
    assert old in variant.source, "the fault was not planted: the template has changed"
    binary = compile_source(variant.source.replace(old, new), H100.target)
    with pytest.raises(KernelError, match=f"^(?:{report})"):
        check_cases(HOPPER.device(), variant, binary, "full")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_dim", [64, 256])
@pytest.mark.parametrize(
    ("gpu", "pins"),
    [("h100", {"family": "wgmma", "persistent": True, "l2_hints": False}), ("b200", {"family": "tcgen05"})],
)
def test_the_gate_wraps_every_ring_and_gives_more_tiles_than_blocks(gpu, pins, head_dim, causal):
    feasible = variants(large(head_dim=head_dim, causal=causal), GPUS[gpu], pins | {"polynomial_eighths": 0})
    for variant in {(v.block_m, v.block_n, v.stages, v.cluster): v for v in feasible}.values():
        for level, least in (("short", 2), ("full", 2 * variant.q_stages + 1)):
            rounds, key_tiles = [], []
            for case in cases(variant, level):
                problem = case.problem
                tiles = problem.batch * problem.heads * ceil_div(problem.seqlen_q, variant.cluster * variant.block_m)
                blocks = only_launch(variant, problem, STRIDES, sm_margin=case.sm_margin).blocks
                rounds.append(ceil_div(tiles * variant.cluster, blocks))
                key_tiles.append(ceil_div(problem.seqlen_k, variant.block_n))
            assert max(rounds) >= least, f"{level} {variant}"
            assert max(key_tiles) > variant.stages + 1, f"{level} {variant}"


@pytest.mark.parametrize(("head_dim", "width"), [(72, 80), (80, 80), (96, 96), (160, 160)])
def test_a_head_dim_runs_at_its_own_width(head_dim, width):
    pins = {"block_m": 64, "block_n": 32}
    ptx = build(HOPPER.variant(head_dim=head_dim, **pins)).ptx
    products = [int(columns) for columns in re.findall(r"wgmma\.mma_async\S*m64n(\d+)k16", ptx)]
    assert set(products) == {32, width}
    assert products.count(32) * 32 == products.count(width) * width  # Q K^T is as deep as P V is wide
    assert_attends(HOPPER, *normal(19, 70, head_dim=head_dim), **pins)


@pytest.mark.parametrize(
    ("head_dim", "causal", "tile", "ping_pong"),
    [
        (64, False, (192, 128), True),
        (64, True, (192, 128), True),
        (128, False, (128, 176), True),
        (128, True, (128, 128), True),
        (192, False, (128, 112), False),
        (192, True, (128, 112), False),
        (256, False, (128, 80), False),
        (256, True, (128, 80), False),
    ],
)
def test_the_default_follows_flash_attentions_table(head_dim, causal, tile, ping_pong):
    default = variants(large("bf16", head_dim, causal), H100, {"l2_hints": False})[0]
    assert (default.family, (default.block_m, default.block_n), default.ping_pong) == ("wgmma", tile, ping_pong)
    assert (default.stages, default.overlap, default.polynomial_eighths) == (2, True, 0)
    assert default.cluster == (2 if head_dim >= 128 and not causal else 1)


@pytest.mark.parametrize("persistent", [True, False])
@pytest.mark.parametrize(("block_m", "cluster"), [(64, 1), (128, 1), (128, 2)])
def test_sm_margin_shrinks_the_grid(persistent, block_m, cluster):
    variant = HOPPER.variant(block_m=block_m, block_n=64, stages=2, cluster=cluster, persistent=persistent)
    whole, *shrunk = (only_launch(variant, large(), STRIDES, sm_margin=margin).blocks for margin in (0, 8, 9, 1000))
    assert whole == (H100.sms * variant.blocks_per_sm if persistent else 4 * 32 * 4096 // block_m)
    assert shrunk == [H100.sms - 8, H100.sms - 8 - cluster, cluster]


@pytest.mark.parametrize("stride", [-64, 0, 2**39])
@pytest.mark.parametrize("axis", Strides._fields)
def test_a_stride_that_tma_lacks_is_refused_unless_its_axis_is_never_stepped(axis, stride):
    strides, sizes = Strides(64, 64, 64)._replace(**{axis: stride}), Strides(2, 2, 2)._replace(**{axis: 1})
    assert not HOPPER.variant().can_address(strides, 2, 2, 2)
    assert HOPPER.variant().can_address(strides, sizes.row, sizes.head, sizes.batch)


def test_a_reversed_or_broadcast_view_gives_the_right_result():
    q, k, v = normal(9, 70, heads=2)
    assert_attends(HOPPER, q[:, ::-1], np.broadcast_to(k[:, :, :1], k.shape), v[:, :, ::-1])


def polynomial_exp2(x):
    source = f"""using u32 = unsigned;
{POLYNOMIAL.search(HOPPER.variant(polynomial_eighths=1).source)[0]}
extern "C" __global__ void apply(float* x) {{ x += blockIdx.x * 256 + threadIdx.x; *x = polynomial_exp2(*x); }}
"""
    device, values = HOPPER.device(), np.resize(x, ceil_div(len(x), 256) * 256)
    address = device.allocate(values.nbytes)
    device.upload(address, values)
    device.bind(compile_source(source, H100.target), Launch("apply", len(values) // 256, 256, 0, ("x",), ()))(
        0, address
    )
    device.download(address, values)
    return values[: len(x)]


def test_the_polynomial_is_as_close_as_the_instruction():
    x = np.concatenate([np.linspace(-1, 1, 2**16), np.linspace(-125, 9, 2**16)]).astype(np.float32)
    assert np.abs(polynomial_exp2(x) / np.exp2(x.astype(np.float64)) - 1).max() <= 2**-22  # the bound of ex2.approx


def test_the_polynomial_is_exact_at_whole_numbers_and_at_its_ends():
    x = np.array([0, 8, -126, -127, -1e30, -np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(polynomial_exp2(x), [1, 256, 2.0**-126, 0, 0, 0, np.nan])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("knobs", [{}, {"late_wait": False}, {"late_wait": False, "overlap": False}], ids=str)
def test_the_main_loop_fits_one_screen(causal, knobs):
    step = STEP.search(dataclasses.replace(HOPPER.variant(causal=causal), **knobs).source)[0]
    assert 10 < len(step.splitlines()) <= 40
    assert "asm" not in step and "for (" not in step  # only whole-tile steps
