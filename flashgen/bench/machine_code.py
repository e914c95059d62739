"""Counts the main loop's instructions per score. This needs no GPU, and it does not measure speed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from flashgen.bench.suites import standard_problem
from flashgen.cache import Cache
from flashgen.checking.statistics import loop_instructions
from flashgen.compiler import Binary, sass
from flashgen.gpus import GPUS, Gpu
from flashgen.kernels import Config, default_variant
from flashgen.kernels.backward import WgmmaBackward
from flashgen.problem import Problem

QUOTED = "flash-attn-4 4.0.0b43", "Triton 3.9"
# Each row has the GPU, head dim, causal flag, tile size and the count for each library in QUOTED. The counts were taken
# once, from 16-bit forward kernels.
_TILES = (
    ("h100", 64, False, (192, 128), (6.53, 7.30)),
    ("h100", 128, False, (128, 128), (7.06, 8.08)),
    ("h100", 128, True, (128, 128), (7.34, None)),
    ("h100", 256, False, (128, 80), (10.62, None)),
    ("a100", 64, False, (128, 64), (None, 9.83)),
    ("a100", 128, False, (128, 64), (None, 15.44)),
)
QUOTED_BACKWARD = "Triton 3.9, one loop", "Triton 3.9, two loops"
# These are Triton's counts by GPU and head dim, each for its best config that does not spill.
# benchmarks/triton_backward.py produces them.
BACKWARD_FIGURES = {
    ("h100", 64): (9.34, 14.20),
    ("h100", 128): (13.31, 17.92),
    ("a100", 64): (17.84, 21.24),
    ("a100", 128): (28.88, 37.41),
}
# These are flash-attn-4's counts in its softmax warps, by GPU, head dim, causal flag and backward flag.
_TCGEN05_FIGURES = {
    ("b200", 64, False, False): 3.93,
    ("b200", 128, False, False): 4.16,
    ("b200", 128, True, False): 3.90,
    ("b300", 128, False, False): 2.92,
    ("b200", 128, False, True): 7.16,
}


class Count(NamedTuple):
    target: str
    head_dim: int
    causal: bool
    backward: bool
    config: Config
    spill_bytes: int
    per_score: float | None
    producers_per_score: float | None  # the additional count in a backward kernel's producer warps
    quoted: dict[str, float | None]
    case: str = ""  # of the flex suite

    @property
    def figure(self) -> str:
        return " + ".join(f"{part:.2f}" for part in (self.per_score, self.producers_per_score) if part) or "-"


def _count(cache: Cache, problem: Problem, gpu: Gpu, pins: Mapping[str, int], quoted: dict[str, float | None]) -> Count:
    variant, binary = default_variant(problem, gpu, cache.build_kernel, pins)
    loop = loop_instructions(variant, binary)
    about = variant.target, problem.head_dim, bool(problem.causal), problem.backward, variant.config
    producers = _producers_per_score(variant, binary) if isinstance(variant, WgmmaBackward) else None
    return Count(*about, binary.spill_bytes, loop["per_score"] if loop else None, producers, quoted)


def _producers_per_score(variant: WgmmaBackward, binary: Binary) -> float:
    """Returns the instructions per score of the load warp and the dQ writer warps.

    Only one thread of each is active, but it takes the issue slots of a whole warp.
    """
    listing = sass.disassemble(binary.cubin)
    loading, adding = (len(sass.loop_through(listing, mnemonic)) for mnemonic in ("UTMALDG", "UBLKRED"))
    return round(32 * (loading + variant.dq_writers * adding) / (variant.block_m * variant.block_n), 2)


def forward_counts(cache: Cache) -> list[Count]:
    """Compiles flashgen's default bf16 forward kernels with only the tile size fixed, and returns their counts."""
    counts = []
    for name, head_dim, causal, (block_m, block_n), figures in _TILES:
        problem, tile = standard_problem(GPUS[name], head_dim, causal), {"block_m": block_m, "block_n": block_n}
        counts.append(_count(cache, problem, GPUS[name], tile, dict(zip(QUOTED, figures, strict=True))))
    return counts


def case_counts(cache: Cache, problems: Mapping[Problem, str], gpu: Gpu, backward: bool) -> list[Count]:
    """Returns the count of each case's default kernel in one pass, for a tile that its mask leaves whole."""
    firsts = {name: problem for problem, name in reversed([*problems.items()]) if problem.backward == backward}
    return [_count(cache, problem, gpu, {}, {})._replace(case=name) for name, problem in reversed(firsts.items())]


def backward_counts(cache: Cache) -> list[Count]:
    """Returns the counts of the default backward kernels. The tile is free, since Triton's is its best."""
    counts = []
    for (name, head_dim), figures in BACKWARD_FIGURES.items():
        problem = replace(standard_problem(GPUS[name], head_dim, False), backward=True)
        counts.append(_count(cache, problem, GPUS[name], {}, dict(zip(QUOTED_BACKWARD, figures, strict=True))))
    return counts


def tcgen05_counts(cache: Cache, backward: bool) -> list[Count]:
    """Returns the counts of the default kernels for a B200 and a B300, in one pass."""
    counts = []
    for (name, head_dim, causal, is_backward), figure in _TCGEN05_FIGURES.items():
        if is_backward == backward:
            problem = replace(standard_problem(GPUS[name], head_dim, causal), backward=backward)
            counts.append(_count(cache, problem, GPUS[name], {}, {QUOTED[0]: figure}))
    return counts
