"""What ptxas makes of the templates: instructions in the main loop, spills and bank conflicts."""

import pytest

from flashgen.checking.statistics import loop_bank_conflicts, loop_instructions
from flashgen.compiler import compile_source, sass
from flashgen.gpus import GPUS
from flashgen.kernels import default_variant, families, variants
from flashgen.problem import Problem
from tests.kernels.targets import DTYPES, build, every_target, large


@pytest.mark.parametrize(("head_dim", "tritons"), [(64, 9.83), (128, 15.44)])
def test_the_sm_80_loop_is_no_longer_than_tritons(head_dim, tritons):
    variant, binary = default_variant(large("bf16", head_dim), GPUS["a100"], build, {"block_m": 128, "block_n": 64})
    loop = loop_instructions(variant, binary)
    assert loop["per_score"] <= tritons
    # The counted path holds all of an iteration's work: its copies, its products and its exponentials.
    assert loop["mix"]["LDGSTS"] == 2 * 64 * head_dim * 2 // 16 // variant.threads
    assert loop["mix"]["HMMA"] == 2 * 128 * 64 * head_dim // (16 * 8 * 16) // variant.warps
    assert loop["mix"]["MUFU"] >= variant.scores_per_thread


@pytest.mark.parametrize(
    ("head_dim", "causal"),
    [(64, False), (128, True), *(pytest.param(*case, marks=pytest.mark.slow) for case in ((64, True), (128, False)))],
)
def test_the_a100_default_gives_a_warp_32_rows_without_spills_or_conflicts(head_dim, causal):
    variant, binary = default_variant(large("bf16", head_dim, causal), GPUS["a100"], build)
    assert variant.block_m == 32 * variant.warps
    assert binary.spill_bytes == 0
    assert loop_bank_conflicts(variant, binary) == 0


def assert_default_is_clean(problem, gpu, family):
    variant, binary = default_variant(problem, gpu, build, {"family": family})
    assert binary.spill_bytes == 0, variant
    assert loop_bank_conflicts(variant, binary) == 0, variant


@every_target
def test_the_default_neither_spills_nor_conflicts(target):
    assert_default_is_clean(large(), GPUS[target.gpu], target.family)


@pytest.mark.slow
@pytest.mark.parametrize("head_dim", [32, 64, 80, 96, 128, 192, 256])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gpu", GPUS)
def test_no_default_spills_or_conflicts(gpu, dtype, head_dim):
    problem = large(dtype, head_dim, causal=(head_dim // 16 + DTYPES.index(dtype)) % 2 == 0)
    assert_default_is_clean(problem, GPUS[gpu], families(problem.spec, GPUS[gpu])[0])


PREFILL = {"batch": 4, "heads": 32, "kv_heads": 8, "seqlen_q": 4096, "head_dim": 128, "dtype": "bf16", "causal": True}
DECODING = {"seqlen_q": 1, "seqlen_k": 8192, "kvcache": True, "page_size": 16}
COMMON_CLASSES = [
    {"window": (1023, 0), "softcap": 50, "head_dim": 256},
    {"window": (127, 0), "sinks": True, "head_dim": 64},
    {"alibi": True},
    {"mask": "bool"},
    {"mask": "bias", "causal": False, "head_dim": 64},
    {"varlen": True},
    {"varlen": True, "page_size": 16},
    {"head_dim": 192, "value_dim": 128},
    {"dtype": "fp8"},
    DECODING,
    DECODING | {"heads": 128, "kv_heads": 1, "head_dim": 576, "value_dim": 512},
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "problem", [Problem(**PREFILL | fields) for fields in COMMON_CLASSES], ids=lambda p: str(p.spec)
)
def test_no_h100_default_of_a_common_class_has_a_flaw_or_a_warning(problem):
    variant, binary = default_variant(problem, GPUS["h100"], build)
    assert binary.ptxas_warning is None, variant
    assert "warning" not in binary.log.lower()


def test_conflicts_are_counted_once_the_swizzle_is_gone():
    variant, _ = default_variant(large(), GPUS["a100"], build, {"family": "mma"})
    source = variant.source.replace("(chunk ^ (row * PANEL / 128 % PANEL_CHUNKS))", "chunk")
    assert source != variant.source
    assert loop_bank_conflicts(variant, compile_source(source, "sm_80")) > 0


def test_the_model_of_a_paged_decoding_step_agrees_with_its_machine_code():
    problem = Problem(**PREFILL | DECODING)
    pins = {"family": "mma", "block_m": 16, "block_n": 64, "warps": 4, "stages": 2}
    variant = variants(problem, GPUS["h100"], pins)[0]
    loop = loop_instructions(variant, build(variant))
    assert loop["mix"]["LDG"] == 64 // 16  # one for each page
    work = variant.work()
    assert work.instructions / variant.warps == pytest.approx(loop["instructions"], rel=0.15)
    assert work.stall_clocks == pytest.approx(loop["stall_cycles"], rel=0.15)


@pytest.mark.parametrize("mask", ["bool", "bias"])
def test_a_step_with_a_mask_counts_a_load_for_each_score(mask):
    variant = variants(large("bf16", 16, mask=mask), GPUS["h100"], {"block_m": 64, "block_n": 64})[0]
    loop = loop_instructions(variant, build(variant))
    assert variant.scores_per_thread <= loop["mix"]["LDG"] < 1.25 * variant.scores_per_thread


def test_the_main_loop_takes_the_branch_that_loads_and_sums_its_stalls():
    listing = """
.L_step:
        /*0000*/   @P0 BRA `(.L_found) ;                /* 0x0000000000000947 */
                                                        /* 0x000fea0003800000 */
        /*0010*/       IMAD.WIDE R2, R4, R5, R2 ;       /* 0x0000000504027225 */
                                                        /* 0x000fc800078e0202 */
.L_found:
        /*0020*/       HMMA.16816.F32 R0, R4, R8, R0 ;  /* 0x000000080400723c */
                                                        /* 0x000fe20000001800 */
        /*0030*/   @P1 BRA `(.L_step) ;                 /* 0xffffffc000001947 */
                                                        /* 0x000fea000383ffff */
"""
    path = [(instruction.opcode, instruction.stall) for instruction in sass.main_path(listing)]
    assert path == [("BRA", 5), ("IMAD.WIDE", 4), ("HMMA.16816.F32", 1), ("BRA", 5)]


def test_the_main_loop_is_the_shortest_cycle_with_a_product():
    listing = """
.L_masked:
        /*0000*/       HMMA.16816.F32 R0, R4, R8, R0 ;
        /*0010*/       FSEL R0, R0, -INF, P0 ;
        /*0020*/       FSEL R1, R1, -INF, P0 ;
        /*0030*/       FSEL R2, R2, -INF, P0 ;
        /*0040*/   @P1 BRA `(.L_masked) ;
.L_clear:
        /*0050*/       HMMA.16816.F32 R0, R4, R8, R0 ;
        /*0060*/   @P0 BRA `(.L_rescaled) ;
        /*0070*/       FMUL R0, R0, R3 ;
.L_rescaled:
        /*0080*/       MUFU.EX2 R0, R0 ;
        /*0090*/   @P1 BRA `(.L_clear) ;
        /*00a0*/       EXIT ;
"""
    assert sass.main_loop(listing) == ["HMMA.16816.F32", "BRA", "MUFU.EX2", "BRA"]
    assert sass.main_loop(listing.replace("HMMA.16816.F32", "FFMA")) == []
