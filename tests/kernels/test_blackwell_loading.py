"""How the tcgen05 family loads pages, packed heads and FP8 caches, and which family decodes on its GPUs."""

import pytest

from flashgen.checking.correctness import check_cases
from flashgen.compiler import compile_source
from flashgen.errors import KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import default_variant, variants
from flashgen.kernels.space import searched_families
from flashgen.problem import Problem
from tests.kernels.targets import BLACKWELL, build, large

B200 = GPUS[BLACKWELL.gpu]
SMALL = {"family": "tcgen05", "block_m": 128, "block_n": 32, "stages": 2, "pack_gqa": False, "splits": 1}
PACKED, BY_TMA = {"pack_gqa": True, "splits": 4}, {"paged_tma": True}
WINDOW = {"causal": True, "window": (40, 0)}
KERNELS = {
    "gathered": ({}, {"varlen": True, "page_size": 5, "causal": True}),
    "boxes": (BY_TMA | {"block_n": 96}, {"kvcache": True, "page_size": 24}),
    "widened": (PACKED | BY_TMA | {"block_m": 256}, {"varlen": True, "page_size": 16, "kv_dtype": "fp8", **WINDOW}),
    "pages of many tiles": (PACKED | BY_TMA, {"varlen": True, "page_size": 192, **WINDOW}),
    "fp8 gathered": ({"pack_gqa": True, "block_n": 64}, {"kvcache": True, "page_size": 3, "dtype": "fp8"}),
    "widened with a mask": ({}, {"mask": "bool", "kv_dtype": "fp8", "dtype": "bf16"}),
}
# For each fault: the kernel, the text to replace, what takes its place, and how the report starts.
FAULTS = {
    "no proxy fence after cp.async": ("gathered", "fence_proxy_async();  // The products read", "//", "fence"),
    "V's padding stays": ("boxes", "if (!has_missing_keys(p, tile, blocks, n)) return;", "return;", "wrong result"),
    "every loader waits for Q's stage": ("gathered", "if (threadIdx.x < 32) shared.q.", "shared.q.", "mbarrier"),
}


def kernel(name):
    knobs, fields = KERNELS[name]
    return variants(Problem(heads=3, kv_heads=1, seqlen_q=1, head_dim=16, **fields), B200, SMALL | knobs)[0]


def first_is_quick(names):
    return [pytest.param(name, marks=pytest.mark.slow if i else ()) for i, name in enumerate(names)]


@pytest.mark.parametrize("name", first_is_quick(KERNELS))
def test_each_way_of_loading_passes_the_check(name):
    variant = kernel(name)
    binary = build(variant)
    assert "warning" not in binary.log
    assert check_cases(BLACKWELL.device(), variant, binary, "short") <= 1


@pytest.mark.parametrize("fault", first_is_quick(FAULTS))
def test_a_fault_in_loading_is_reported(fault):
    name, old, new, report = FAULTS[fault]
    variant = kernel(name)
    assert old in variant.source, "the fault was not planted: the template has changed"
    binary = compile_source(variant.source.replace(old, new), variant.target)
    with pytest.raises(KernelError, match=f"^(?:{report})"):
        check_cases(BLACKWELL.device(), variant, binary, "short")


def test_a_search_for_one_token_has_both_families_with_packed_heads_and_split_keys():
    problem = Problem(heads=32, kv_heads=8, seqlen_q=1, seqlen_k=8192, head_dim=128, kvcache=True, page_size=16)
    assert searched_families(problem.spec, B200) == ["tcgen05", "mma"]
    for family in "tcgen05", "mma":
        best = variants(problem, B200, {"family": family})[0]
        assert best.packed_heads == 4
        assert best.splits > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "fields"),
    [
        ("b200", {"varlen": True, "page_size": 16}),
        ("b300", {"varlen": True}),
        ("b200", {"mask": "bias"}),
        ("b200", {"dropout": 0.1}),
        ("b300", {"window": (1023, 0), "sinks": True}),
    ],
    ids=str,
)
def test_a_default_with_a_feature_keeps_the_whole_tile_and_does_not_spill(gpu, fields):
    variant, binary = default_variant(large("bf16", 128, True, kv_heads=8, **fields), GPUS[gpu], build)
    assert (variant.family, variant.block_m, variant.block_n, binary.ptxas_warning) == ("tcgen05", 256, 128, None)
