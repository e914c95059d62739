"""The short check against real kernels with a fault planted in one of their features."""

import dataclasses
import functools

import pytest

from flashgen.checking import run_check
from flashgen.checking.statistics import loop_bank_conflicts
from flashgen.errors import KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from flashgen.problem import Problem
from tests.checking.backward_kernels import device_of
from tests.checking.faults import assert_passes, assert_rejected, with_fault

GPU = GPUS["rtx4090"]  # where the FP8 sums of mma.sync are coarse
WINDOW = {"window": (9, 9)}
CLASSES = {
    "scores": {**WINDOW, "softcap": 30, "alibi": True, "sinks": True},
    "bias": {"mask": "bias", "dtype": "bf16"},
    "varlen": {**WINDOW, "varlen": True, "causal": True, "page_size": 5},
    "kvcache": {"kvcache": True, "sinks": True},
    "balanced": {"varlen": True, "causal": True, "sinks": True},
    "few queries": {"mask": "bool"},
    "fp8": {**WINDOW, "dtype": "fp8", "head_dim": 32},
}
KNOBS = {
    "kvcache": {"splits": 4},
    "balanced": {"splits": 128},
    "few queries": {"splits": 4, "pack_gqa": True},
}

SINK = "__ldg(p.sinks + tile.head)"
BIAS = "__ldg((const float*)p.mask + index)"
UNFLUSHED = "for (int r = 0; r < ROWS; ++r) for (int i = 0; i < 4; ++i) {"
UNFLUSHED += " part(r, i) = o(r, 4 * d + i) * correction.row_scale[r]; o(r, 4 * d + i) = 0; }"

# The class, the text to replace, and what takes its place.
FAULTS = {
    "a window one key short on the left": ("fp8", "row) - p.window_left", "row) - p.window_left + 1"),
    "a window one key long on the right": ("fp8", "+ p.window_right + 1", "+ p.window_right + 2"),
    "no tile for the leftmost key": ("scores", "key_begin(p, tile, tile.row),", "key_begin(p, tile, tile.row) + 1,"),
    "no tile for the rightmost key": (
        "scores",
        "- 1) + BLOCK_N - 1) / BLOCK_N - 1",
        "- 1) + BLOCK_N - 2) / BLOCK_N - 1",
    ),
    "no mask for one key on the left": ("scores", "- 1) + BLOCK_N - 1) / BLOCK_N;", "- 1) + BLOCK_N - 2) / BLOCK_N;"),
    "no mask for one key on the right": (
        "scores",
        "key_end(p, tile, tile.row) /",
        "(key_end(p, tile, tile.row) + 1) /",
    ),
    "the first head's slope": ("scores", "* p.alibi_slopes_stride.head", "* 0"),
    "the first batch's slopes": ("scores", "* p.alibi_slopes_stride.batch", "* 0"),
    "a capped sink": ("scores", SINK, f"p.softcap * tanhf({SINK} / p.softcap)"),
    "a scaled sink": ("scores", SINK, f"p.scale * {SINK}"),
    "a sink in every split": ("kvcache", "tile.split ? -infinity() : ", ""),
    "the first head's mask": ("bias", "tile.head * s.head + min(", "min("),
    "the first batch's padding": ("bias", "* p.mask_summary_stride.batch", "* 0"),
    "a 16-bit bias read in whole words": ("bias", "(const elem*)p.mask + index", "(const elem*)p.mask + (index & ~1)"),
    "an fp32 bias rounded to 16 bits": ("bias", BIAS, f"upcast(__float_as_uint({BIAS}) + 0x8000 >> 16)"),
    "a low finite bias that hides": ("bias", "bias == -infinity() ? bias", "bias < -1e38f ? -infinity()"),
    "padding read from V": ("bias", "return !p.mask_summary ||", "return true ||"),
    "the next page": ("varlen", "+ key / PAGE", "+ (key + 1) / PAGE"),
    "the first sequence's pages": ("varlen", "tile.batch * p.block_table_stride", "0"),
    "pages read left of the window": ("varlen", "key >= key_begin(p, tile, 0)", "true"),
    "splits that overlap": ("kvcache", "first + per_split - 1", "first + per_split"),
    "splits that leave the last tile": ("kvcache", "first + p.splits) / p.splits", "first + 1) / p.splits"),
    "a split that the merge leaves out": ("kvcache", "split + lane < splits ?", "split + lane + 1 < splits ?"),
    "balanced splits one step apart": ("balanced", "tile.split * per_split", "tile.split * (per_split + 1)"),
    "a short last split lost": ("balanced", "(steps + tile.per_split - 1) /", "(steps + tile.per_split - 2) /"),
    "the list's last tile lost": ("balanced", "{(u32)length,", "{(u32)length - 1,"),
    "the last split row lost": ("balanced", "(u32)total[SPLIT_ROWS]}", "(u32)max(total[SPLIT_ROWS] - 1, 0)}"),
    "tiles whose partial results overlap": (
        "balanced",
        "tile.partial = next[PARTIALS]",
        "tile.partial = max(next[PARTIALS] - 1, 0)",
    ),
    "heads whose partial results overlap": ("balanced", "head * p.partials", "head"),
    "a sink in every balanced split": ("balanced", "tile.split ? -infinity() : ", ""),
    "a packed tile's first mask": ("few queries", "tile.head + (u32)row % PACK,", "tile.head,"),
    "a packed tile's first padding": ("few queries", "p.mask_stride.head ? PACK - 1 : 0", "0"),
    "an idle slot that takes the new rows": ("kvcache", "used < 0 ? 0", "used < -1 ? 0"),
    "a slot's unused rows read": ("kvcache", "seqlen_k(tile.seqlen_k)", "seqlen_k(p.capacity)"),
    "the first head's descales": ("fp8", "tile.head / p.group * s.head", "0"),
    "a descale's sign lost": ("fp8", "size < 0.f ? -p.scale_sign : p.scale_sign", "p.scale_sign"),
    "only bf16 outputs": ("fp8", ", p.out_is_fp16)", ", false)"),
    "unscaled FP8 weights": ("fp8", "HEADROOM = 8.f", "HEADROOM = 0.f"),
    "no flush of FP8 sums": ("fp8", "Accumulator<16> part;", f"Accumulator<16> part; {UNFLUSHED}"),
}


@functools.cache
def kernel(name):
    """Small, so that it compiles fast."""
    problem = Problem(**{"heads": 2, "kv_heads": 1, "seqlen_q": 1, "seqlen_k": 4096, "head_dim": 16} | CLASSES[name])
    pins = {"family": "mma", "block_m": 32, "block_n": 32 if name == "fp8" else 16, "warps": 2, "stages": 2}
    return variants(
        problem, GPU, pins | KNOBS.get(name, {"splits": 1} if problem.varlen else {"splits": 1, "pack_gqa": False})
    )[0]


@pytest.mark.parametrize("name", CLASSES)
def test_a_correct_kernel_passes_the_check_and_the_sampled_check(name):
    variant = kernel(name)
    binary = assert_passes(variant, batch=2, heads=4, kv_heads=2, seqlen_q=3, seqlen_k=41)
    assert loop_bank_conflicts(variant, binary) == 0


SLOW_FAULTS = (
    "a short last split lost",
    "the last split row lost",
    "heads whose partial results overlap",
    "a sink in every balanced split",
    "a packed tile's first mask",
)


@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_FAULTS)) for name in FAULTS]
)
def test_the_short_check_rejects(fault):
    name, old, new = FAULTS[fault]
    assert_rejected(kernel(name), old, new)


def test_the_check_splits_the_keys_if_the_binary_can_although_the_variant_does_not():
    variant = dataclasses.replace(kernel("kvcache"), splits=1)
    binary = with_fault(variant, *FAULTS["a split that the merge leaves out"][1:])
    with pytest.raises(KernelError, match="wrong result"):
        run_check(device_of(variant), variant, binary, "short", None)


def test_the_short_check_rejects_a_softcap_by_the_hardwares_tanh():
    """Its relative error of 2^-11 is a large error in a logit that a loose cap leaves large."""
    fast = '[](float y) { y /= TANH_IN; asm("tanh.approx.f32 %0, %0;" : "+f"(y)); return y / TANH_OUT; }('
    assert "tanh.approx" in assert_rejected(kernel("scores"), "scaled_tanh(", fast).ptx
