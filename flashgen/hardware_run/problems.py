"""The problems that the stages of .ci/gpu run, at full size or tiny."""

from dataclasses import replace
from typing import Any

from flashgen.bench import Suite, functions, suite_for, suites
from flashgen.bench.mixed import Sequences, bounds
from flashgen.gpus import Gpu
from flashgen.problem import Problem

TINY = Problem(heads=1, seqlen_q=8, head_dim=16, causal=True)
TINY_BACKWARD = replace(TINY, backward=True)
TINY_MIX = Sequences(1, 6, 8), Sequences(2, 1, 5)
TINY_MIXED = replace(TINY, varlen=True, page_size=4, **bounds(TINY_MIX))
TINY_FUNCTIONS = {"causal": False, "block_mask": True, **functions.cases(TINY.heads, TINY.seqlen_q)["ALiBi"]}
TINY_SUITES = {
    "standard": [TINY],
    "backward": [TINY_BACKWARD],
    "decode": [replace(TINY, heads=2, seqlen_q=1, kvcache=True, page_size=4)],
    "serving": [TINY_MIXED],
    "models": [TINY, replace(TINY, mask="bool")],
    "video": [TINY, TINY_BACKWARD],
    "flex": [replace(problem, **TINY_FUNCTIONS) for problem in (TINY, TINY_BACKWARD)],
}
SCORE_FEATURES = {"window": (1023, 0), "softcap": 50.0, "alibi": True, "sinks": True}
DECODING = {"kv_heads": 4, "seqlen_q": 1}
PAGED = {"kv_heads": 4, "varlen": True, "page_size": 16}
# The reference's time grows with the heads. At 128 it would take most of the time that counts as a hang.
LATENT = {"heads": 16, "kv_heads": 1, "seqlen_q": 1, "head_dim": 576, "value_dim": 512, "shared_kv": True}
CASES = functions.cases(16, suites.MIDDLE_LENGTH)
FUNCTIONS = {"causal": False, "block_mask": True, "dropout": 0.1, **CASES["ALiBi"], **CASES["document"]}
# Between them, these kernels have every feature of both passes, and every way to load, split and balance. Each changes
# a causal problem whose head dim and value dim are 128.
FEATURES: tuple[dict[str, Any], ...] = (
    {**DECODING, "kvcache": True, "page_size": 16, "sinks": True},
    {"backward": True, "kv_heads": 4, "varlen": True},
    SCORE_FEATURES,
    {"backward": True, **SCORE_FEATURES},
    {"dtype": "fp8"},
    {"mask": "bool", "head_dim": 192},
    {"varlen": True},
    {**LATENT, "kvcache": True, "page_size": 64},
    {"mask": "bias", "causal": False},
    PAGED,
    {**PAGED, "page_size": 1, "window": (127, 0)},
    {**PAGED, "page_size": 256, "dtype": "fp8", "head_dim": 256, "value_dim": 256},
    {**PAGED, "kv_dtype": "fp8", "out_dtype": "fp32"},
    {**PAGED, **DECODING, "kv_dtype": "fp8"},
    {**DECODING, "kvcache": True, "batch_invariant": True},
    {**DECODING, "seqlen_q": 4, "mask": "bool"},
    {"backward": True, "head_dim": 256, "value_dim": 256, "causal": False},
    {"backward": True, "mask": "bool", "head_dim": 192},
    {"backward": True, "mask": "bias", "causal": False},
    FUNCTIONS,
    {"backward": True, **FUNCTIONS},
    {"mask": "bool", "dense_mask": True},
    {"mask": "bias", "dense_mask": True, "causal": False},
    {"backward": True, "mask": "bias", "dense_mask": True, "bias_grad": True, "alibi": True, "alibi_grad": True},
    {"backward": True, "head_dim": 512, "value_dim": 512},
)
# Each row has the head dim, causal flag and length of a standard problem. A measured winner also serves the lengths
# either side of its own, so 8k and 1k cover them all.
HEADLINE = (128, True, 8192), (128, False, 8192), (128, True, 1024), (64, False, 8192), (72, False, 4096)
FIRST_TO_TUNE = [
    *((dim, causal, length) for dim in (64, 128) for length in (1024, 8192) for causal in (True, False)),
    *((dim, causal, suites.MIDDLE_LENGTH) for causal in (True, False) for dim in suites.ODD_HEAD_DIMS),
    *((256, causal, length) for length in (1024, 8192) for causal in (True, False)),
]


class Problems:
    def __init__(self, gpu: Gpu, tiny: bool) -> None:
        self._gpu, self._tiny = gpu, tiny

    def suite(self, name: str) -> Suite:
        """Returns a suite by name, where "backward" is the standard suite's backward pass."""
        if self._tiny:
            return Suite(dict.fromkeys(TINY_SUITES[name], ""), {}, {TINY_MIXED: TINY_MIX})
        return suite_for("standard", self._gpu, backward=True) if name == "backward" else suite_for(name, self._gpu)

    def headline(self) -> Suite:
        """Returns a shape for each speed goal, and one backward pass."""
        shapes = [TINY] if self._tiny else [suites.standard_problem(self._gpu, *shape) for shape in HEADLINE]
        return Suite(dict.fromkeys([*shapes, replace(shapes[0], backward=True)], ""), {})

    def plain(self) -> list[Problem]:
        """Returns the problems that every family must run: both passes at a common head dim, and then at an odd one."""
        shapes = [suites.standard_problem(self._gpu, *shape) for shape in ((128, True), (72, False))]
        return [replace(shape, backward=way) for shape in ([TINY] if self._tiny else shapes) for way in (False, True)]

    def featured(self) -> list[Problem]:
        if self._tiny:
            return [*TINY_SUITES["decode"], TINY_BACKWARD]
        problems = (replace(suites.standard_problem(self._gpu, 128, True), **fields) for fields in FEATURES)
        return [problem for problem in problems if not suites.skip_reason(problem, self._gpu)]

    def to_tune(self) -> list[Problem]:
        """Returns the problems to tune. Those with speed goals come first, because a usual run reaches only a few."""
        first = [] if self._tiny else [suites.standard_problem(self._gpu, *shape) for shape in FIRST_TO_TUNE]
        later_suites = map(self.suite, ("flex", "decode", "serving", "models", "video", "standard", "backward"))
        # A search would time a mixed batch with every sequence at its bound, which is another workload.
        later = (problem for suite in later_suites for problem in suite.problems if problem not in suite.mixes)
        return list(dict.fromkeys([*first, *(replace(problem, backward=True) for problem in first), *later]))

    def to_tabulate(self) -> list[Problem]:
        if self._tiny:
            return [TINY, replace(TINY, seqlen_q=4)]
        return [suites.standard_problem(self._gpu, 128, True), suites.standard_problem(self._gpu, 64, False, 1024)]
