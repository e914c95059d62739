"""How the wgmma family's producer loads pages, packed heads and FP8 caches, and how O leaves through V's stages."""

import dataclasses
import re

import numpy as np
import pytest

from flashgen.checking.correctness import check_cases
from flashgen.checking.statistics import loop_instructions
from flashgen.compiler import compile_source
from flashgen.errors import ArgumentError, KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import Call, Strides, default_variant, variants
from flashgen.kernels.wgmma import Wgmma
from flashgen.problem import Problem
from tests.kernels.features import BLOCK_N, problem_with, small_kernel
from tests.kernels.plain import assert_close
from tests.kernels.scenes import Scene
from tests.kernels.sparse import only_launch
from tests.kernels.targets import HOPPER, build, large

H100 = GPUS[HOPPER.gpu]
SMALL = {
    **Wgmma.default_knobs,
    **dict.fromkeys(("ping_pong", "overlap", "late_wait", "persistent"), True),
    "block_m": 128,
    "block_n": 64,
}
PACKED, BY_TMA = {"pack_gqa": True, "splits": 4}, {"paged_tma": True}
WINDOW = {"causal": True, "window": (40, 0)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class OneQStage(Wgmma):
    """It stages O in V at a small tile, as the family itself does only where shared memory is short."""

    q_stages = 1


def small(knobs, **fields):
    problem = Problem(**{"heads": 3, "kv_heads": 1, "seqlen_q": 1, "head_dim": 16} | fields)
    knobs = SMALL | {"lazy_rescale": problem.dtype != "fp8"} | knobs
    variant = OneQStage(gpu=H100, spec=problem.spec, **knobs)
    assert variant.infeasible_reason() is None
    return variant


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


KERNELS = {
    "gathered": ({"pack_gqa": True}, {"varlen": True, "page_size": 5, "causal": True}),
    "boxes": (BY_TMA | {"block_n": 80}, {"kvcache": True, "page_size": 24}),
    "cluster": ({"cluster": 2, "l2_hints": True}, {}),
    "counted": ({}, {"causal": True}),
    "widened": (PACKED | BY_TMA, {"varlen": True, "page_size": 16, "kv_dtype": "fp8", **WINDOW}),
    "pages of one": (PACKED | {"block_n": 144}, {"varlen": True, "page_size": 1, "head_dim": 40, **WINDOW}),
    "pages of many tiles": (PACKED | BY_TMA | {"l2_hints": True}, {"varlen": True, "page_size": 192, **WINDOW}),
    "three consumers": (PACKED | {"block_m": 192, "block_n": 96}, {"varlen": True, "page_size": 16, "causal": True}),
    "fp8 gathered": ({"pack_gqa": True}, {"kvcache": True, "page_size": 3, "dtype": "fp8"}),
    "fp8 boxes": (BY_TMA, {"varlen": True, "page_size": 8, "dtype": "fp8", **WINDOW}),
    "widened and gathered": ({"pack_gqa": True, "block_n": 48}, {"kvcache": True, "page_size": 3, "kv_dtype": "fp8"}),
    "widened with a mask": ({}, {"mask": "bool", "kv_dtype": "fp8", "dtype": "bf16"}),
    "fp32 output": ({"block_n": 128}, {"out_dtype": "fp32"}),
    "a packed window": ({"pack_gqa": True}, {"heads": 7, **WINDOW}),
}
QUICK = "gathered", "boxes", "cluster", "widened"


def kernel(name):
    knobs, fields = KERNELS[name]
    return small(knobs, **fields)


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in KERNELS])
def test_each_way_of_loading_passes_the_check(name):
    variant = kernel(name)
    assert variant.stages_o_in_v
    assert "warning" not in build(variant).log
    assert check_cases(HOPPER.device(), variant, build(variant), "short") <= 1


NEXT_PAGE = "key / PAGE)", "(key + 1) / PAGE)"
# For each fault: the kernel, the text to replace, what takes its place, and how the report starts.
FAULTS = {
    "a row comes from the next page": ("gathered", *NEXT_PAGE, "wrong result"),
    "a box starts a row late": ("boxes", "first_row) % PAGE", "first_row) % PAGE + 1", "wrong result"),
    "no proxy fence after cp.async": ("gathered", "fence_proxy_async();  // One", "// One", "fence"),
    "V's padding stays": ("boxes", "if (!has_missing_keys(p, tile, blocks, n)) return;", "return;", "wrong result"),
    "V loads over O": ("cluster", "mbarrier_wait(shared.o_stored(), last_tile);", ";", "race|in-flight"),
    "O is written over V": ("cluster", "consumers_sync();  // No", "// No", "race|in-flight"),
    "the counter does not wrap": ("counted", "tile_count(p) - 1)", "tile_count(p))", ".*tile_counter"),
}


@pytest.mark.parametrize("fault", [fault if i < 2 else slow(fault) for i, fault in enumerate(FAULTS)])
def test_a_fault_in_loading_is_reported(fault):
    name, old, new, report = FAULTS[fault]
    variant = kernel(name)
    assert old in variant.source, "the fault was not planted: the template has changed"
    binary = compile_source(variant.source.replace(old, new), H100.target)
    with pytest.raises(KernelError, match=f"^(?:{report})"):
        check_cases(HOPPER.device(), variant, binary, "short")


@pytest.mark.parametrize("page_size", [None, slow(5), slow(16)])
def test_a_cache_may_hold_nan_in_every_row_behind_the_window(page_size):
    keys, left = 3 * BLOCK_N + 7, BLOCK_N + 2
    scene = Scene(problem_with("kvcache", 2, keys, page_size=page_size, causal=True, window=(left, 0)))
    exact = scene.exact(0)
    scene.k[0][: keys - 2 - left] = scene.v[0][: keys - 2 - left] = np.nan
    assert_close(scene.run(small_kernel(HOPPER, scene.problem))[0], exact)


def paged_prefill(page_size, **fields):
    return large("bf16", 128, causal=True, kv_heads=8, varlen=True, page_size=page_size, **fields)


@pytest.mark.parametrize(("page_size", "producer_limit"), [(1, 250), slow(16, 180), slow(256, 120)])
def test_paged_prefill_is_no_longer_than_flash_attention_4s(page_size, producer_limit):
    variant, binary = default_variant(paged_prefill(page_size), H100, build)
    assert (variant.family, variant.block_m, variant.block_n, binary.ptxas_warning) == ("wgmma", 128, 128, None)
    loop = loop_instructions(variant, binary)
    assert loop["per_score"] <= 7.34
    assert loop["producer_instructions"] <= producer_limit


@pytest.mark.parametrize(("page_size", "box_rows"), [(1, None), (8, None), (20, None), (16, 16), (48, 16), (256, 128)])
def test_the_default_loads_pages_by_tma_where_its_boxes_are_not_small(page_size, box_rows):
    default = variants(paged_prefill(page_size), H100, {**Wgmma.default_knobs, "block_m": 128, "block_n": 128})[0]
    assert (None if default.gathers_kv else default.box_rows) == box_rows


def test_l2_hints_reach_every_load_and_need_tma():
    loads = re.findall(r"cp\.async\.bulk\.tensor\S*complete_tx\S*", build(kernel("cluster")).ptx)
    assert loads and all(load.endswith("L2::cache_hint") for load in loads)
    assert "cache_hint" not in kernel("counted").source
    with pytest.raises(ArgumentError, match="l2_hints are for TMA"):
        variants(paged_prefill(1), H100, {**SMALL, "family": "wgmma", "l2_hints": True})


@pytest.mark.parametrize(("head_dim", "causal"), [(128, False), (192, False), (192, True), (256, False), (256, True)])
def test_a_default_with_one_stage_of_q_frees_it_before_o_is_stored(head_dim, causal):
    default = variants(large("bf16", head_dim, causal), H100, Wgmma.default_knobs)[0]
    assert (default.q_stages, default.stages_o_in_v) == (1, True)


def test_the_tile_counter_needs_no_memset():
    launch = only_launch(kernel("counted"), large(head_dim=16, causal=True), [Strides(64, 64, 64)] * 4)
    assert (launch.counters, launch.zeroed_bytes) == ({"tile_counter": 4}, 0)


@pytest.mark.parametrize(("sm_margin", "starts_early"), [(0, True), (8, False)])
def test_the_combine_does_not_wait_on_the_sms_of_a_margin(sm_margin, starts_early):
    problem = Problem(heads=3, kv_heads=1, seqlen_q=1, seqlen_k=4096, head_dim=16)
    call = Call(dict.fromkeys(("q", "k", "v", "out"), Strides(64, 64, 64)), sm_margin=sm_margin)
    combine = small(PACKED).schedule(problem, call).launches[-1]
    assert (combine.entry, combine.dependent) == ("combine_splits", starts_early)
