"""The gradients that a backward kernel adds up from those of the logits: a bias's, ALiBi's and captured arrays'.

The C export runs `gradient_plan`, so it branches on sizes only through `flashgen.arithmetic`.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flashgen.arithmetic import ceil_div, maximum, minimum, named, refuse, select
from flashgen.kernels.call import Call
from flashgen.kernels.params import Line
from flashgen.kernels.variant import Variant
from flashgen.problem import Problem
from flashgen.spec import expr
from flashgen.spec.args import TensorArg
from flashgen.spec.attention import AttentionSpec
from flashgen.spec.score_mods import score_mod_for

THREADS = 256  # in a block of clear_gradients and of finish_heads
CLEARING_BLOCKS = 8  # for each SM
TERM_INSTRUCTIONS = 6  # assumed, for each score


class GradientTerm(NamedTuple):
    """One read of an array whose gradient is wanted, and what the element that it reads depends on."""

    gradient: str
    roots: tuple[expr.Expr, ...]  # the logit's derivative by the element, and then a captured element's offset
    in_row: bool  # whether it is read inside a sum over a row
    elements: int  # the length of that row, or 1
    by_query: bool
    by_key: bool

    @property
    def by_head(self) -> bool:
        """Whether all the scores of a head read the same element."""
        return not (self.by_query or self.by_key or self.in_row)

    @property
    def cuda(self) -> expr.CudaCode:
        return expr.function_cuda(*self.roots)

    def by_row(self, transposed: bool) -> bool:
        """Whether the element depends on the row of a kernel's scores."""
        return self.by_key if transposed else self.by_query


@functools.cache
def terms_of(spec: AttentionSpec) -> tuple[GradientTerm, ...]:
    """Returns the terms of every added gradient but the bias's. Those by head come first."""
    terms = []
    for load, factor, count in expr.gradients(score_mod_for(spec).expr, [arg.name for arg in spec.added_gradients]):
        read = set(expr.nodes(*load.args))
        by_query, by_key = (bool(read & {expr.SCORE, index}) for index in (expr.Q_IDX, expr.KV_IDX))
        roots = (factor, expr.offset_of(load)) if load.op == "gather" else (factor,)
        in_row = load in expr.dependents(expr.nodes(load), expr.LANE)
        terms.append(GradientTerm(f"d{load.name}", roots, in_row, count, by_query, by_key))
    return tuple(sorted(terms, key=lambda term: not term.by_head))


@functools.cache
def reads_raw_scores(spec: AttentionSpec) -> bool:
    """Returns whether S is still needed once P is known."""
    roots = score_mod_for(spec).derivative, *(root for term in terms_of(spec) for root in term.roots)
    return bool(spec.added_gradients) and expr.SCORE in expr.nodes(*roots)


def _head_terms(spec: AttentionSpec) -> int:
    return sum(term.by_head for term in terms_of(spec))


def scratch_lines(spec: AttentionSpec) -> Iterator[Line]:
    if _head_terms(spec):
        yield Line("float*", "head_sums", "partial sums, for finish_heads")


def number_lines(spec: AttentionSpec) -> Iterator[Line]:
    cleared = [arg.gradient.name for arg in spec.added_gradients] + ["head_sums"] * bool(_head_terms(spec))
    yield from (Line("i64", f"{name}_cleared", "how many floats clear_gradients sets to 0") for name in cleared)
    if _head_terms(spec):
        yield Line("i64", "sequence_heads head_places", "batch x heads, and the partial sums of each head")
        yield Line("int", "warps_per_tile", "the warps that have one tile of keys, in all its splits")
    if spec.bias_grad:
        yield Line("int", "dmask_is_full", "whether each score has an element of its own")


class GradientPlan(NamedTuple):
    """What added gradients put into a schedule. Without any, it is empty."""

    values: dict[str, Any]  # for the fields of `number_lines`
    before: dict[str, int]  # the blocks of each entry point that runs before the family's
    after: dict[str, int]
    scratch: dict[str, int]


def gradient_plan(variant: Variant, problem: Problem, call: Call, key_tiles: int, warps_per_tile: int) -> GradientPlan:
    """Returns the plan for a kernel in which a head has this many tiles of keys. Refuses a deterministic call whose
    gradients have no fixed order."""
    spec, plan = variant.spec, GradientPlan({}, {}, {}, {})
    if not spec.added_gradients:
        return plan
    cleared = {arg.gradient.name: _elements(*_axes(arg, problem, call)) for arg in spec.added_gradients}
    if not all(term.by_head for term in terms_of(spec)):
        refuse(
            call.deterministic != 0,
            "the gradient of an array that score_mod indexes by more than b and h is summed in no fixed order: "
            "turn deterministic off, detach the array, or pass its values as a bias with an element for each score",
        )
    if spec.bias_grad:
        broadcasts: Any = False
        for size, stride in zip(*_axes(spec.args["mask"], problem, call), strict=True):
            broadcasts = broadcasts | ((size > 1) & (stride == 0))
        refuse(
            (call.deterministic != 0) & broadcasts,
            "the gradient of a bias that broadcasts is summed in no fixed order: turn deterministic off, or expand "
            "the bias to (batch, heads, seqlen_q, seqlen_k) and sum its gradient",
        )
        plan.values["dmask_is_full"] = select(broadcasts, 0, 1)
        if not variant.variable_tile_cost:  # no tile is skipped, so stores reach every element of a full one
            cleared["dmask"] = select(broadcasts, cleared["dmask"], 0)
    if terms := _head_terms(spec):
        places, heads = named("head_places", key_tiles * warps_per_tile), problem.batch * problem.heads
        plan.values.update(sequence_heads=heads, head_places=places, warps_per_tile=warps_per_tile)
        cleared["head_sums"] = named("head_sums", (problem.heads if spec.varlen else heads) * places * terms)
        plan.scratch["head_sums"] = 4 * cleared["head_sums"]
        plan.after["finish_heads"] = select(call.deterministic, 1, ceil_div(heads, THREADS // 32))
    plan.values.update({f"{name}_cleared": count for name, count in cleared.items()})
    blocks = ceil_div(functools.reduce(maximum, cleared.values()), 4 * THREADS)
    # It may be the first launch, which waits for the stream, so it is never left out.
    plan.before["clear_gradients"] = maximum(minimum(blocks, CLEARING_BLOCKS * variant.gpu.sms), 1)
    return plan


def _axes(arg: TensorArg, problem: Problem, call: Call) -> tuple[Sequence[int], Sequence[int]]:
    """Returns the sizes and the strides of an array's gradient."""
    sizes = call.shapes.get(arg.name, ()) if arg.sized else [getattr(problem, dim) for dim in arg.dims]
    return sizes, call.strides.get(arg.gradient.name) or (0,) * len(sizes)


def _elements(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """Returns the elements of a compact array, whose stride is 0 along an axis that broadcasts."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
