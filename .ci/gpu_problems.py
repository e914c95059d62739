"""The problems of the stages of .ci/gpu, at full size or tiny."""

from dataclasses import replace

from flashgen.bench import Suite, suite_for, suites
from flashgen.problem import Problem

TINY = Problem(heads=1, seqlen_q=8, head_dim=16, causal=True)
TINY_BACKWARD = replace(TINY, backward=True)
TINY_SUITES = {
    "standard": [TINY],
    "backward": [TINY_BACKWARD],
    "decode": [replace(TINY, heads=2, seqlen_q=1, kvcache=True, page_size=4)],
    "models": [TINY, replace(TINY, mask="bool")],
    "video": [TINY, TINY_BACKWARD],
}
SCORE_FEATURES = {"window": (1023, 0), "softcap": 50.0, "alibi": True, "sinks": True}
# Between them, these few kernels have every feature of both passes. Each changes a causal problem with head dim 128.
FEATURES = (
    {"kv_heads": 4, "seqlen_q": 1, "kvcache": True, "page_size": 16, "sinks": True},
    {"backward": True, "kv_heads": 4, "varlen": True},
    SCORE_FEATURES,
    {"backward": True, **SCORE_FEATURES},
    {"dtype": "fp8"},
    {"mask": "bool", "head_dim": 192},
    {"varlen": True},
    {"kv_heads": 1, "seqlen_q": 1, "kvcache": True, "head_dim": 576, "value_dim": 512},
    {"mask": "bias", "causal": False},
    {"kv_heads": 4, "varlen": True, "page_size": 16},
    {"backward": True, "mask": "bool", "head_dim": 192},
    {"backward": True, "mask": "bias", "causal": False},
)
# A measured winner also serves the lengths either side of its own, so these two cover the standard suite.
FIRST_LENGTHS = 8192, 1024


class Problems:
    def __init__(self, gpu, tiny):
        self._gpu, self._tiny = gpu, tiny

    def suite(self, name):
        """The one named backward is the standard suite's backward pass."""
        if self._tiny:
            return Suite(dict.fromkeys(TINY_SUITES[name], ""), {})
        return suite_for("standard", self._gpu, backward=True) if name == "backward" else suite_for(name, self._gpu)

    def plain(self):
        """Those that every family is to run: both passes of a common shape, and then of an awkward one."""
        shapes = [suites.standard_problem(self._gpu, *shape) for shape in ((128, True), (72, False))]
        return [replace(shape, backward=way) for shape in ([TINY] if self._tiny else shapes) for way in (False, True)]

    def featured(self):
        if self._tiny:
            return [*TINY_SUITES["decode"], TINY_BACKWARD]
        problems = (replace(suites.standard_problem(self._gpu, 128, True), **fields) for fields in FEATURES)
        return [problem for problem in problems if not suites.obstacle(problem, self._gpu)]

    def to_tune(self):
        """The two passes take turns, so that a run which is cut short has winners for both."""
        standard, *others = (
            self.suite(name).problems for name in ("standard", "decode", "models", "video", "backward")
        )
        served = [problem for problem in standard if problem.seqlen_q in FIRST_LENGTHS]
        first = [replace(problem, backward=way) for problem in served for way in (False, True)]
        return list(dict.fromkeys([*first, *(problem for suite in others for problem in suite), *standard]))

    def to_tabulate(self):
        if self._tiny:
            return [TINY, replace(TINY, seqlen_q=4)]
        return [suites.standard_problem(self._gpu, 128, True), suites.standard_problem(self._gpu, 64, False, 1024)]
