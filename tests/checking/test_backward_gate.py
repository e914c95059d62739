"""The correctness check against real backward kernels, as they are and with faults planted in their source."""

from dataclasses import replace

import pytest

from flashgen.checking.cases import cases
from flashgen.checking.correctness import check_cases
from flashgen.checking.statistics import loop_bank_conflicts
from flashgen.compiler import compile_source
from flashgen.errors import KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import variants
from tests.checking.backward_kernels import CLASSES, PINS, device_of, every_family, kernel, marks
from tests.checking.faults import with_fault
from tests.kernels.targets import TARGETS, build, large

TENSOR_CORES = ("tcgen05", "wgmma", "mma")
LAST_TILE = "(end - 1) / BLOCK_M"
FIRST_QUERY = "max(0, key - p.diagonal"
NO_KEY = "return key >= p.seqlen_k ?"
UNMASKED_BEGIN = "keys.key + BLOCK_N - 1) + BLOCK_M - 1)"
DELTA = "stats.delta[r] = delta;"


def everywhere(old, new):
    return dict.fromkeys(PINS, (old, new))


def on_tensor_cores(old, new, simt=None):
    return dict.fromkeys(TENSOR_CORES, (old, new)) | ({"simt": simt} if simt else {})


def row_sum_times(factor):
    return on_tensor_cores("? dot(o, dout,", f"? {factor} * dot(o, dout,", ("delta += ", f"delta += {factor} * "))


def scale_on_dq(scale):
    simt = "p.scale * dqk[", f"(KEYS ? p.scale : {scale}) * dqk["
    return on_tensor_cores("x, p.scale);", f"x, {scale});", simt)


def no_tail(inner_keys):
    """In the simt kernel whose inner rows are keys, or are not."""
    return "start < end;", f"start < end && ({inner_keys} == KEYS || start == begin || start + INNER <= end);"


# The class, and for each family the text to replace and what takes its place.
CHIEF_FAULTS = {
    "no row sum": ("causal", row_sum_times("0.f")),
    "no scale on dQ": ("causal", scale_on_dq("1.f")),
    "no scale on dK": (
        "causal",
        on_tensor_cores(
            "p.dk_stride, 0, p.scale", "p.dk_stride, 0, 1.f", ("p.scale * dqk[", "(KEYS ? 1.f : p.scale) * dqk[")
        ),
    ),
    "a lost head of a group": (
        "causal",
        on_tensor_cores(
            "h += p.group) --m;", "h += max(p.group - 1, 1)) --m;", ("0; h < heads;", "0; h < max(heads - 1, 1);")
        ),
    ),
    "no tail tile of queries": ("causal", on_tensor_cores(LAST_TILE, "max(end / BLOCK_M - 1, 0)", no_tail("false"))),
    "no tail tile of keys": (
        "causal",
        on_tensor_cores(
            "last = begin < end",
            "last = begin < end && (!tile.key || tile.key + BLOCK_N <= p.seqlen_k)",
            no_tail("true"),
        ),
    ),
}
OTHER_FAULTS = {
    "a row sum 2% too large": ("causal", row_sum_times("1.02f")),
    "a scale 2% too large on dQ": ("causal", scale_on_dq("1.02f * p.scale")),
    "the LSE's gradient ignored": ("causal", everywhere("p.dlse[", "0.f * p.dlse[")),
    "dO read with O's strides": ("causal", everywhere("query_offset(p.dout_stride", "query_offset(p.out_stride")),
    "the diagonal hidden": ("causal", everywhere(FIRST_QUERY, f"{FIRST_QUERY} + 1")),
    "a key past the diagonal seen": ("causal", everywhere(FIRST_QUERY, f"{FIRST_QUERY} - 1")),
    "a padding key unmasked": ("causal", on_tensor_cores(NO_KEY, "return key > p.seqlen_k ?")),
    "a head lost in the first step": ("causal", on_tensor_cores("h = p.group - 1;", "h = max(p.group - 2, 0);")),
    "a lost split": ("causal", on_tensor_cores("split = 0; split < p.splits", "split = 1; split < p.splits")),
    "sums of dQ not cleared": (
        "causal",
        on_tensor_cores("threadIdx.x; i < DQ_FLOATS", "threadIdx.x + 1; i < DQ_FLOATS"),
    ),
    "no tile for a key's first query": (
        "scores",
        on_tensor_cores("first = begin /", "first = (begin + 1) /", ("KEYS ? query_begin", "KEYS ? 1 + query_begin")),
    ),
    "no tile for a key's last query": (
        "scores",
        on_tensor_cores(LAST_TILE, "(end - 1 - (end < p.seqlen_q)) / BLOCK_M - (end == 1)"),
    ),
    "no mask for one score on the right": ("scores", on_tensor_cores(UNMASKED_BEGIN, UNMASKED_BEGIN[:-2] + "2)")),
    "no mask for one score on the left": (
        "scores",
        on_tensor_cores("query_end(p, keys, keys.key) /", "(query_end(p, keys, keys.key) + 1) /"),
    ),
    "a window one key short": ("scores", everywhere("+ p.window_left + 1", "+ p.window_left")),
    "no derivative of the cap": ("scores", everywhere("\n  derivative = ", "\n  derivative = true ? 1.f : ")),
    "the first head's slope": ("scores", everywhere("* p.alibi_slopes_stride.head", "* 0")),
    "the wrong sign of dsinks": ("scores", on_tensor_cores("dsink -= ", "dsink += ", (": -sink *", ": sink *"))),
    "the first batch's dsinks": ("scores", everywhere("batch_head += p.heads", "batch_head += 1 << 30")),
    "a row of the lowest bias not renormalised": (
        "bias",
        on_tensor_cores(
            "stats.renorm[r] = renorm", "stats.renorm[r] = 1", ("p.renorm[at] = renorm", "p.renorm[at] = 1")
        ),
    ),
    "padding read from K and V": (
        "bias",
        on_tensor_cores("if (p.mask_stride.row) return true;", "return true;", ("p.mask_stride.row == 0", "false")),
    ),
    "seqused ignored": ("varlen", everywhere("p.seqused_k ? clamp", "false ? clamp")),
    "unused packed rows left unwritten": (
        "varlen",
        on_tensor_cores(
            "k.start(b), k.length(b)", "k.start(b), seqlen_k", ("first >= length)", "first >= length || b == p.batch)")
        ),
    ),
}
FAULTS = CHIEF_FAULTS | OTHER_FAULTS


def planted(fault, family):
    name, edits = FAULTS[fault]
    variant = kernel(family, name)
    return variant, with_fault(variant, *edits[family])


@pytest.mark.parametrize(
    ("fault", "family"),
    [
        pytest.param(fault, family, marks=marks(family, fault in CHIEF_FAULTS))
        for fault, (_, edits) in FAULTS.items()
        for family in edits
    ],
)
def test_the_short_check_rejects(fault, family):
    variant, binary = planted(fault, family)
    with pytest.raises(KernelError, match="wrong result"):
        check_cases(device_of(variant), variant, binary, "short")


@every_family
def test_a_correct_kernel_passes_the_full_check(family):
    variant = kernel(family, "causal")
    assert 0.1 < check_cases(device_of(variant), variant, build(variant), "full") <= 1


@pytest.mark.parametrize(
    ("gpu", "family", "name"),
    [
        ("b300", "tcgen05", "varlen"),
        ("h100", "wgmma", "varlen"),
        ("rtx4090", "mma", "scores"),
        ("t4", "mma", "bias"),
        ("t4", "simt", "varlen"),
    ],
)
def test_a_correct_kernel_with_features_passes_the_short_check(gpu, family, name):
    pins = {"family": family, **PINS[family]} | ({"stages": 1} if (gpu, family) == ("t4", "mma") else {})
    variant = variants(large("fp16", 16, backward=True, **CLASSES[name]), GPUS[gpu], pins)[0]
    assert 0.1 < check_cases(device_of(variant), variant, build(variant), "short") <= 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tile.row + r < p.seqlen_q; r +=", "tile.row + r <= p.seqlen_q; r +=", "wrote outside its output"),
        (DELTA, f"{DELTA} ((float*)p.lse)[0] = 0;", "changed its inputs"),
    ],
)
def test_a_misplaced_write_is_rejected(old, new, message):
    variant = kernel("mma", "causal")
    with pytest.raises(KernelError, match=message):
        check_cases(device_of(variant), variant, compile_source(variant.source.replace(old, new), "sm_80"), "short")


def test_bank_conflicts_are_counted_in_the_main_kernel():
    variant = kernel("mma", "causal")
    assert loop_bank_conflicts(variant, build(variant)) == 0
    unswizzled = variant.source.replace("L::matrices_down(lane)", "(lane % 4 * 128)")
    assert loop_bank_conflicts(variant, compile_source(unswizzled, variant.target)) > 0


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_cases_sit_at_the_edges_of_any_variant_and_ignore_its_splits(target, varlen):
    feasible = variants(large(causal=True, varlen=varlen, backward=True), GPUS[target.gpu], {"family": target.family})
    for variant in {(v.block_m, v.block_n, v.stages): v for v in feasible}.values():
        m, n, every = variant.block_m, variant.block_n, cases(variant, "full")
        problems = [case.problem for case in every]
        assert {1, m - 1, m, m + 1} <= {problem.seqlen_q for problem in problems}
        assert {1, n - 1, n, n + 1} <= {problem.seqlen_k for problem in problems}
        assert any(problem.seqlen_q + problem.diagonal - n > (variant.stages + 1) * m for problem in problems)
        assert any(problem.diagonal <= -m for problem in problems), "no tile of queries is left without a key"
        assert {1, 2, 3} <= {problem.spec.group for problem in problems}
        shared = [case.backward for case in cases(variant, "short") if case.problem.seqlen_k > n]
        for both in ([f.deterministic for f in shared], [f.dlse for f in shared], [f.splits > 1 for f in shared]):
            assert set(both) == {False, True}
        assert every == cases(replace(variant, splits=1), "full") == cases(replace(variant, splits=8), "full")
