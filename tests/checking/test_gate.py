"""The correctness check against real kernels with faults planted in their source."""

import re

import pytest

from flashgen.checking.cases import cases
from flashgen.checking.correctness import check_cases
from flashgen.compiler import compile_source
from flashgen.devices.emulated import EmulatedDevice
from flashgen.errors import KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from tests.kernels.targets import HOPPER, Target, build, every_target, large

# Small kernels compile fastest.
_SMALL = {"block_m": 32, "block_n": 16, "warps": 2}
_MMA = Target("a100", "mma")
KERNELS = {
    "wgmma": HOPPER.variant("bf16", 16, block_m=64, block_n=32, stages=2, lazy_rescale=True, cluster=1),
    "mma": _MMA.variant("bf16", 16, **_SMALL, stages=2, q_in_registers=False, lazy_rescale=True),
    "simt": Target("a100", "simt").variant("bf16", 16, **_SMALL | {"block_m": 16}),
}
CAUSAL_KERNELS = {
    "one stage": _MMA.variant("fp16", 16, True, **_SMALL | {"block_n": 48}, stages=1, q_in_registers=True),
    "three stages": _MMA.variant("fp16", 16, True, **_SMALL, stages=3, q_in_registers=False),
    "simt": Target("a100", "simt").variant("fp16", 16, True, **_SMALL | {"block_m": 16}),
}

NEW_MAX = "const Correction correction = softmax.update_row_max(s"
EACH_SCORE = "for (int r = 0; r < ROWS; ++r) for (int i = 0; i < s.COUNT; ++i)"
QUAD_MAX = "fmaxf(row_max[r], Fragment::row_max(new_max[r]))"
SCALED = "score_mod(p, tile, s[i][j], row, n)"
STORE_CORNER = "out, c * OUT_CHUNK, {tile.row + 64 * i,"
WRITE_ROW = "first_row + row < p.seqlen_q"
SKIP_LSE = "lane % ROW_LANES || row >= p.seqlen_q"
ALL_KEYS = "return p.seqlen_k;"

# For each fault and family: the text to replace, and what takes its place.
WRONG_RESULTS = {
    "returns the mean of V": {
        "mma": (
            "gemm_pv(o, s,",
            f"{EACH_SCORE} s(r, i) = s(r, i) > 0 ? 1.f / p.seqlen_k : 0; gemm_pv(o, s,",
        ),
        "simt": (SCALED, "0.f"),
    },
    "drops the last key": dict.fromkeys(KERNELS, (ALL_KEYS, "return p.seqlen_k - (p.seqlen_k > 1);")),
    "leaves a padding key unmasked": dict.fromkeys(
        KERNELS, (ALL_KEYS, "return p.seqlen_k + (p.seqlen_k > 16 && p.seqlen_k % 16);")
    ),
    "scales 2% too much": {
        "mma": ("softmax(scale.size)", "softmax(1.02f * scale.size)"),
        "simt": (SCALED, f"1.02f * {SCALED}"),
    },
    "does not rescale O on a new maximum": {
        "mma": ("o(r, i) *= row_scale[r];", ";"),
        "simt": ("o[i][c] *= row_scale;", ";"),
    },
    "freezes the maximum after the first tile": {
        "mma": (QUAD_MAX, f"{QUAD_MAX}; if (row_max[r] > -infinity()) new_max[r] = row_max[r]"),
        "simt": ("const float shift = new_max", "if (key) new_max = row_max[i]; const float shift = new_max"),
    },
    "starts the maximum at 0": {
        "mma": ("row_max[r] = -infinity();", "row_max[r] = 0;"),
        "simt": ("row_max[i] = -infinity();", "row_max[i] = 0;"),
    },
    "starts the maximum at -50000": {
        "mma": ("row_max[r] = -infinity();", "row_max[r] = -5e4f;"),
        "simt": ("row_max[i] = -infinity();", "row_max[i] = -5e4f * fabsf(p.scale);"),
    },
    "holds scores in 16 bits": {
        "mma": (NEW_MAX, f"{EACH_SCORE} s(r, i) = __uint_as_float(pack(0, s(r, i))); {NEW_MAX}"),
        "simt": (SCALED, f"upcast(downcast({SCALED}))"),
    },
    "gives the LSE in base 2": {
        "mma": ("LN2 = 0.693147181f", "LN2 = 1.f"),
        "simt": ("logf(row_sum[i])", "log2f(row_sum[i])"),
    },
    "leaves a row of O unwritten": {
        "mma": (WRITE_ROW, f"row != 9 && {WRITE_ROW}"),
        "simt": ("c * LANES < VALUE_WIDTH)", "c * LANES < VALUE_WIDTH && row != 9)"),
    },
    "lacks the exact form for huge scores": {"mma": ("fabsf(shift) > 4096.f", "fabsf(shift) == infinity()")},
}
# The tensor-core families share their softmax, and so its faults.
for _fault in WRONG_RESULTS.values():
    _fault["wgmma"] = _fault["mma"]
WRONG_RESULTS["returns the mean of V"]["wgmma"] = (
    "probs.convert(s);",
    f"{EACH_SCORE} s(r, i) = s(r, i) > 0 ? 1.f / p.seqlen_k : 0; probs.convert(s);",
)
WRONG_RESULTS["leaves a row of O unwritten"]["wgmma"] = (
    STORE_CORNER,
    STORE_CORNER.replace("tile.row", "max(tile.row, 1)"),
)

MISPLACED_WRITES = {
    "a row past Hopper's LSE": (
        "wgmma",
        SKIP_LSE,
        SKIP_LSE.replace(">=", ">"),
        "wrote outside its output",
    ),
    "O through the map of Q": ("wgmma", "store_tiles(shared, out)", "store_tiles(shared, q)", "changed its inputs"),
    "a row past O": ("mma", WRITE_ROW, WRITE_ROW.replace("<", "<="), "wrote outside its output"),
    "a row past the LSE": (
        "mma",
        SKIP_LSE,
        SKIP_LSE.replace(">=", ">"),
        "wrote outside its output",
    ),
    "a column past O": (
        "simt",
        "if (p.lse && lane == 0)",
        "if (!lane) p.out[query_offset(p.out_stride, tile, row) + WIDTH] = 0; if (p.lse && lane == 0)",
        "wrote outside its output",
    ),
    "over Q": (
        "simt",
        "if (p.lse && lane == 0)",
        "if (!row && !lane) *(elem*)p.q = 0; if (p.lse && lane == 0)",
        "changed its inputs",
    ),
}


def device_of(variant):
    return EmulatedDevice("emu", variant.gpu)


def check(variant, source):
    planted = source != variant.source
    assert planted, "the fault was not planted: the template has changed"
    return check_cases(device_of(variant), variant, compile_source(source, variant.target), "full")


@every_target
def test_a_correct_kernel_passes(target):
    variant = target.variant(causal=True)
    assert 0.01 < check_cases(target.device(), variant, build(variant), "full") <= 1


@pytest.mark.parametrize("variant", [*KERNELS.values(), *CAUSAL_KERNELS.values()], ids=str)
def test_the_kernels_pass_before_a_fault_is_planted(variant):
    assert check_cases(device_of(variant), variant, build(variant), "full") <= 1


@pytest.mark.parametrize(
    ("fault", "family"), [(fault, family) for fault in WRONG_RESULTS for family in WRONG_RESULTS[fault]]
)
def test_a_wrong_kernel_is_rejected(fault, family):
    variant = KERNELS[family]
    with pytest.raises(KernelError, match=r"wrong result: .* row \d+, .*expected .*, got .* seed \d+"):
        check(variant, variant.source.replace(*WRONG_RESULTS[fault][family]))


@pytest.mark.parametrize("write", MISPLACED_WRITES)
def test_a_misplaced_write_is_rejected(write):
    family, old, new, message = MISPLACED_WRITES[write]
    with pytest.raises(KernelError, match=message):
        check(KERNELS[family], KERNELS[family].source.replace(old, new))


def statements(pattern):
    """Each kernel with each place in its source that matches, leaving out places that an earlier kernel has."""
    seen = set()
    for name, variant in CAUSAL_KERNELS.items():
        for found in re.finditer(rf"^ *({pattern}).*\n(?=(.*))", variant.source, re.MULTILINE):
            place = found[0] + found[2]
            if place not in seen:
                seen.add(place)
                yield pytest.param(
                    variant, found.span(1), id=f"{name}, line {variant.source.count(chr(10), 0, found.start()) + 1}"
                )


def assert_reported_without(variant, span):
    source = variant.source[: span[0]] + variant.source[span[1] :]
    with pytest.raises(KernelError, match=r"^(race|in-flight)") as caught:
        check(variant, source)
    line, text = re.search(r"at line (\d+) `(.*?)`", str(caught.value)).groups()
    assert source.split("\n")[int(line) - 1].strip() == text


@pytest.mark.parametrize(("variant", "span"), list(statements(r"__sync(?:threads|warp)\(\);")))
def test_each_dropped_barrier_is_reported_with_a_source_line(variant, span):
    assert_reported_without(variant, span)


@pytest.mark.parametrize(("variant", "span"), list(statements(r"cp_async_wait<[^>]+>\(\);")))
def test_each_dropped_wait_for_a_copy_is_reported_with_a_source_line(variant, span):
    assert_reported_without(variant, span)


@every_target
def test_the_cases_sit_at_the_edges_of_any_variant(target):
    feasible = variants(large(causal=True), GPUS[target.gpu], {"family": target.family})
    for variant in {(v.block_m, v.block_n, v.stages): v for v in feasible}.values():
        m, n = variant.block_m, variant.block_n
        problems = [case.problem for case in cases(variant, "full")]
        assert {1, m - 1, m, m + 1} <= {problem.seqlen_q for problem in problems}
        assert {1, n - 1, n, n + 1} <= {problem.seqlen_k for problem in problems}
        assert any(problem.diagonal > (variant.stages + 1) * n for problem in problems)
        assert any(problem.diagonal <= -m for problem in problems), "no block is left without a key"
        assert any(problem.batch > 1 and problem.heads > problem.kv_heads > 1 for problem in problems)
