"""What can be compared with no GPU: the instructions that a main loop spends on each score. It is no speed."""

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
# GPU, head dim, causal, the tile, and the figure of each of QUOTED. They were counted once, in 16-bit forward kernels.
_TILES = (
    ("h100", 64, False, (192, 128), (6.53, 7.30)),
    ("h100", 128, False, (128, 128), (7.06, 8.08)),
    ("h100", 128, True, (128, 128), (7.34, None)),
    ("h100", 256, False, (128, 80), (10.62, None)),
    ("a100", 64, False, (128, 64), (None, 9.83)),
    ("a100", 128, False, (128, 64), (None, 15.44)),
)
QUOTED_BACKWARD = "Triton 3.9, one loop", "Triton 3.9, two loops"
# By GPU and head dim, each in its best config without a spill. benchmarks/triton_backward.py counts them.
BACKWARD_FIGURES = {
    ("h100", 64): (9.34, 14.20),
    ("h100", 128): (13.31, 17.92),
    ("a100", 64): (17.84, 21.24),
    ("a100", 128): (28.88, 37.41),
}


class Count(NamedTuple):
    target: str
    head_dim: int
    causal: bool
    backward: bool
    config: Config
    spill_bytes: int
    per_score: float | None
    producers_per_score: float | None  # more, in the warps of a backward kernel that only move data
    quoted: dict[str, float | None]

    @property
    def figure(self) -> str:
        return " + ".join(f"{part:.2f}" for part in (self.per_score, self.producers_per_score) if part) or "-"


def _count(cache: Cache, problem: Problem, gpu: Gpu, pins: Mapping[str, int], quoted: dict[str, float | None]) -> Count:
    variant, binary = default_variant(problem, gpu, cache.build_kernel, pins)
    loop = loop_instructions(variant, binary)
    about = gpu.target, problem.head_dim, bool(problem.causal), problem.backward, variant.config
    producers = _producers_per_score(variant, binary) if isinstance(variant, WgmmaBackward) else None
    return Count(*about, binary.spill_bytes, loop["per_score"] if loop else None, producers, quoted)


def _producers_per_score(variant: WgmmaBackward, binary: Binary) -> float:
    """One warp loads each step's tiles, and others may add its dQ. One thread of each works, and costs a whole warp."""
    listing = sass.disassemble(binary.cubin)
    loading, adding = (len(sass.loop_through(listing, mnemonic)) for mnemonic in ("UTMALDG", "UBLKRED"))
    return round(32 * (loading + variant.adders * adding) / (variant.block_m * variant.block_n), 2)


def forward_counts(cache: Cache) -> list[Count]:
    """flashgen's default bf16 kernels with only the tile pinned, compiled and counted now."""
    counts = []
    for name, head_dim, causal, (block_m, block_n), figures in _TILES:
        problem, tile = standard_problem(GPUS[name], head_dim, causal), {"block_m": block_m, "block_n": block_n}
        counts.append(_count(cache, problem, GPUS[name], tile, dict(zip(QUOTED, figures, strict=True))))
    return counts


def backward_counts(cache: Cache) -> list[Count]:
    """The same with nothing pinned, because Triton's figures are at its own best tiles."""
    counts = []
    for (name, head_dim), figures in BACKWARD_FIGURES.items():
        problem = replace(standard_problem(GPUS[name], head_dim, False), backward=True)
        counts.append(_count(cache, problem, GPUS[name], {}, dict(zip(QUOTED_BACKWARD, figures, strict=True))))
    return counts
