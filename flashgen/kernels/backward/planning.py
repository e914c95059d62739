"""The host's arithmetic that the backward families share.

The C export runs this code and each family's `schedule`, so they branch on sizes only through `flashgen.arithmetic`.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from flashgen.arithmetic import ceil_div, maximum, minimum, named, refuse, select
from flashgen.kernels.backward import gradients
from flashgen.kernels.backward.params import renormalises
from flashgen.kernels.block_sparse import BlockPlan, Sparsity, sparsity_of
from flashgen.kernels.call import Call, common_values
from flashgen.kernels.estimator import Grid, backward_grid
from flashgen.kernels.planning import scale_of, splits_for
from flashgen.kernels.variant import Variant
from flashgen.launch import Launch, Schedule
from flashgen.problem import MAX_SIZE, Problem
from flashgen.spec.expr import CudaCode, function_cuda

ENTRY = "attention_backward"
SETUP_STEPS = 4  # assumed: loading K and V, and storing dK and dV, take as long as this many steps
DROPOUT_INSTRUCTIONS = 3  # for each score, beyond the forward pass's: both P and dP are dropped


@dataclass(frozen=True, kw_only=True)
class BackwardVariant(Variant):
    """In every backward kernel a block keeps `block_n` keys, and steps through the queries `block_m` at a time."""

    huge_lse: ClassVar[float] = 2800.0  # about where the forward kernels take their exact form: 4096 in base 2
    swamped_lse: ClassVar[float] = 2.0**20  # from here on, an LSE holds little or nothing of the log of its row's sum
    gradient_threads: ClassVar[int] = gradients.THREADS

    @property
    def renormalises(self) -> bool:
        """Returns whether a row of P is divided by its own sum where its LSE is huge."""
        return renormalises(self.spec)

    @functools.cached_property
    def sparsity(self) -> Sparsity:
        return sparsity_of(self)

    @property
    def gradient_terms(self) -> tuple[gradients.GradientTerm, ...]:
        return gradients.terms_of(self.spec)

    @property
    def derivative_cuda(self) -> CudaCode:
        """Returns code for the logit's derivative alone, which is applied after any added gradients."""
        return function_cuda(self.score_mod.derivative)

    @property
    def feature_instructions(self) -> float:
        added = gradients.TERM_INSTRUCTIONS * (sum(term.elements for term in self.gradient_terms) + self.spec.bias_grad)
        return super().feature_instructions + added + DROPOUT_INSTRUCTIONS * self.spec.dropout

    def _grid(self, problem: Problem) -> Grid:
        return backward_grid(problem, self.block_m, self.block_n, splits_used(self, problem))

    def _values(self, problem: Problem, call: Call, batch_heads: int, terms: int) -> dict[str, Any]:
        """Returns the values that all families take. A feature's gradient has (batch_heads, terms) partial sums."""
        scale = scale_of(problem, call)
        values = common_values(self.spec, problem, call) | {"scale": scale, "exponent_scale": scale * math.log2(math.e)}
        for arg in self.spec.summed_gradients:
            values |= {f"d{arg.name}_batch_heads": batch_heads, f"d{arg.name}_terms": terms}
        return values

    def _chained(
        self, launches: Sequence[Launch], scratch: Mapping[str, int], blocks: BlockPlan, added: gradients.GradientPlan
    ) -> Schedule:
        """Returns a family's launches, between those for block sparsity and added gradients. Each after the first may
        start while the one before it ends."""
        buffers, scalars = self.params.buffers, launches[0].scalars

        def of(grids: Mapping[str, int]) -> list[Launch]:
            return [Launch(entry, count, gradients.THREADS, 0, buffers, scalars) for entry, count in grids.items()]

        first, *later = *blocks.launches(buffers, scalars), *of(added.before), *launches, *of(added.after)
        scratch = {**scratch, **blocks.scratch, **added.scratch}
        return Schedule((first, *(replace(launch, dependent=self.chains_launches) for launch in later)), scratch)


def splits_used(variant: Variant, problem: Problem) -> int:
    """Returns the number of splits: at most the knob, a block's main-loop steps, and what the GPU has room for."""
    if variant.splits == 1:
        return 1
    queries = named("queries", minimum(problem.seqlen_q, sum(problem.reach) + variant.block_n))
    steps = ceil_div(queries, variant.block_m) * (problem.heads // problem.kv_heads)
    blocks = problem.batch * problem.kv_heads * ceil_div(problem.seqlen_k, variant.block_n)
    most = splits_for(variant, blocks, steps)
    if variant.variable_tile_cost:
        return most

    # Equal blocks run in waves, and a size bucket is too coarse to say which number leaves the last wave fullest.
    def duration(splits: int) -> int:
        waves = ceil_div(blocks * splits, variant.gpu.sms * variant.blocks_per_sm)
        return waves * (ceil_div(steps, splits) + SETUP_STEPS)

    best = most
    for fewer in (4, 3, 2, 1):
        splits = minimum(fewer, most)
        best = named("best_splits", select(duration(splits) <= duration(best), splits, best))
    return best


def tile_counts(problem: Problem, call: Call, queries: int, keys: int) -> tuple[int, int, int]:
    """Returns the sequences, where a packed batch counts as one, and each one's tiles of queries and of keys."""
    if not problem.varlen:
        return problem.batch, ceil_div(problem.seqlen_q, queries), ceil_div(problem.seqlen_k, keys)
    rows = maximum(call.total_q, call.capacity)
    refuse(rows > MAX_SIZE, "the packed rows are more than a kernel counts: split the batch")
    return 1, ceil_div(call.total_q, queries) + problem.batch, ceil_div(call.capacity, keys) + problem.batch
