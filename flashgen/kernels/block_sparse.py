"""The launches that find which tiles of a block-sparse call are empty, partial or full, and their scratch.

templates/common/block_tiles.cuh.jinja describes the lists that they write. The C export runs this code, so it branches
on sizes only through `flashgen.arithmetic`.
"""

import functools
from typing import Any, NamedTuple

from flashgen.arithmetic import ceil_div, maximum, maybe_nonzero, minimum, named, select
from flashgen.kernels.call import Call
from flashgen.kernels.params import Line, Params
from flashgen.kernels.variant import Variant
from flashgen.launch import MAX_BLOCKS, Launch, Scalar
from flashgen.problem import MAX_SIZE, Problem
from flashgen.spec.args import HeadStrides, MaskStrides
from flashgen.spec.attention import AttentionSpec
from flashgen.spec.features import BLOCK_MASK

WARPS = 8  # in a block of each of these kernels
FUSED_WARPS = 16  # in a block of classify_tiles that can read a user's lists; each warp then has 128 registers
UNROLLED_INSTRUCTIONS = 12  # a longer mask_mod, or one that reads arrays, is applied in a loop that needs few registers


class Sparsity(NamedTuple):
    """What one kernel's block sparsity is made of. The templates read it as `cfg.sparsity`."""

    tile_m: int  # the query rows of a tile that is classed
    tile_n: int
    has_function: bool
    has_bits: bool  # whether a dense boolean mask is packed into bits
    has_user_lists: bool
    reads_batch: bool  # whether mask_mod does
    reads_head: bool
    unrolls_function: bool
    lists_tiles: bool  # otherwise the main loop looks up the class of every tile
    fits_stated_lengths: bool  # whether a list has room only for those, and any tile past it counts as partial
    fuses_lists: bool
    warps: int = WARPS

    @property
    def visits_scores(self) -> bool:
        """Whether a tile's class may take a look at its scores. A user's lists have settled what mask_mod hides."""
        return self.has_bits or (self.has_function and not self.has_user_lists)

    @property
    def classify_warps(self) -> int:
        return self.warps if self.visits_scores else FUSED_WARPS if self.fuses_lists else 1


def sparsity_of(variant: Variant) -> Sparsity:
    spec, function = variant.spec, variant.spec.mask_mod
    is_short = function is not None and function.instructions <= UNROLLED_INSTRUCTIONS and not function.arrays
    lists_tiles = variant.tensor_cores or not spec.backward
    side = max(variant.block_m, variant.block_n)  # two mirrored kernels share one table of square tiles
    return Sparsity(
        *((variant.block_m, variant.block_n) if lists_tiles else (side, side)),
        has_function=function is not None,
        has_bits=spec.dense_mask and spec.mask == "bool",
        has_user_lists=spec.block_mask,
        reads_batch=function is not None and function.reads("b"),
        reads_head=function is not None and function.reads("h"),
        unrolls_function=is_short and not spec.block_mask,
        lists_tiles=lists_tiles,
        fits_stated_lengths=spec.varlen and not (spec.page_size or spec.batch_invariant),
        fuses_lists=variant.fuses_lists,
    )


def with_block_lists(params: Params, variant: Variant) -> Params:
    """Returns a kernel's parameter struct with the fields that its block sparsity needs, if it has any."""
    if not variant.block_sparse:
        return params
    sparsity, backward = sparsity_of(variant), variant.spec.backward
    buffers = [Line("uint2*", "tile_classes", "two bits for each tile, from classify_tiles")]
    numbers = [
        Line("int", "mask_batches mask_heads", "1 where all have the same tiles"),
        Line("int", "outer_tiles inner_tiles classify_blocks", "see outer_tile; the last is for each outer tile"),
    ]
    if sparsity.lists_tiles:
        buffers += (
            Line("int2*" if backward else "int*", "block_lists", "the inner tiles that each outer tile visits"),
            Line("int2*", "block_counts", "how many those are, and how many of them are full"),
            Line("int*", "tile_order", "the outer tiles, longest first"),
        )
    if sparsity.fuses_lists:
        numbers.append(Line("int", "fused_lists", "see classify_tiles"))
    if sparsity.has_bits:
        buffers.append(Line("u32*", "mask_bits", "from pack_mask"))
        numbers.append(Line("HeadStrides", "mask_bits_stride"))
    if sparsity.has_user_lists:
        buffers.append(Line("unsigned char*", "user_classes", "from read_user_lists"))
        numbers.append(Line("int", "user_batches user_heads user_rows user_columns", "the shape of user_classes"))
    end = sum(line.type.endswith("*") for line in params.lines)
    return Params((*params.lines[:end], *buffers, *params.lines[end:], *numbers))


class BlockPlan(NamedTuple):
    """The part of a schedule that comes before a block-sparse kernel. For any other kernel it is empty."""

    values: dict[str, Any]  # for the fields that `with_block_lists` adds
    grids: dict[str, tuple[int, int]]  # the blocks and threads of each entry point, in order
    scratch: dict[str, int]

    def launches(self, buffers: tuple[str, ...], scalars: tuple[Scalar, ...]) -> list[Launch]:
        return [Launch(entry, *grid, 0, buffers, scalars) for entry, grid in self.grids.items()]


def block_plan(variant: Variant, problem: Problem, call: Call, main_blocks: int = MAX_BLOCKS) -> BlockPlan:
    """`main_blocks` counts the main kernel's tiles. If each has an SM to itself, their order does not matter."""
    plan = BlockPlan({}, {}, {})
    if not variant.block_sparse:
        return plan
    spec, sparsity = variant.spec, sparsity_of(variant)
    by_batch: Any = (sparsity.reads_batch or spec.kvcache) and not spec.varlen  # packed sequences count as one
    by_head: Any = sparsity.reads_head
    if sparsity.has_bits or (variant.summarises_mask and not spec.backward):
        strides = call.strides.get("mask") or MaskStrides()
        by_batch, by_head = by_batch | (strides.batch != 0), by_head | (strides.head != 0)
        if sparsity.has_bits:
            _plan_bits(plan, variant, problem, strides)
    user_rows = 0
    if sparsity.has_user_lists:
        user_rows = _plan_user_lists(plan, problem, call)
        by_batch, by_head = by_batch | (plan.values["user_batches"] > 1), by_head | (plan.values["user_heads"] > 1)

    batches = named("mask_batches", select(by_batch, problem.batch, 1))
    heads = named("mask_heads", select(by_head, problem.heads // variant.packed_heads, 1))
    outer, inner, stated_inner = _tile_counts(spec, problem, call, sparsity, variant.packed_heads)
    lists = named("block_lists", batches * heads * outer)
    blocks = named("classify_blocks", ceil_div(stated_inner, 32))
    # Launches are fused only where no block needs another's results, and no warp gets more to do in any stage.
    if sparsity.visits_scores:
        at_once = (main_blocks <= variant.gpu.sms - call.sm_margin) & (call.deterministic == 0)
        independent, classifying = variant.balances | (outer == 1) | at_once, lists * blocks
    else:
        independent = maximum(lists, user_rows) <= sparsity.classify_warps
        classifying = ceil_div(lists * blocks, sparsity.classify_warps)
    fused: Any = named("fused_lists", sparsity.fuses_lists and (blocks == 1) & independent)
    plan.values.update(mask_batches=batches, mask_heads=heads, outer_tiles=outer, inner_tiles=inner)
    plan.values.update(classify_blocks=blocks, fused_lists=fused)

    def unless_fused(entry: str, warps: int) -> None:
        if maybe_nonzero(count := select(fused, 0, ceil_div(warps, WARPS))):
            plan.grids[entry] = count, 32 * WARPS

    if sparsity.has_user_lists:
        unless_fused("read_user_lists", user_rows)
    plan.grids["classify_tiles"] = classifying, 32 * sparsity.classify_warps
    plan.scratch["tile_classes"] = 8 * lists * ceil_div(inner, 32)
    if sparsity.lists_tiles:
        unless_fused("list_blocks", lists)
        entry_bytes = 8 if spec.backward else 4
        plan.scratch.update(block_lists=entry_bytes * lists * inner, block_counts=8 * lists, tile_order=4 * lists)
    return plan


def _tile_counts(
    spec: AttentionSpec, problem: Problem, call: Call, sparsity: Sparsity, pack: int
) -> tuple[int, int, int]:
    """Returns a head's outer tiles, the inner tiles that one has room for, and those of the stated lengths.

    A stated maximum may be wrong, so the room in a cache follows from the buffers. For packed keys that room would grow
    with the square of all the batch's tokens.
    """
    rows = call.total_q if spec.varlen else problem.seqlen_q, problem.seqlen_q
    keys = minimum(call.capacity, MAX_SIZE) if spec.ragged else problem.seqlen_k, problem.seqlen_k
    if spec.backward:
        outer, (most, stated), side = ceil_div(keys[0], sparsity.tile_n), rows, sparsity.tile_m
    else:
        outer, (most, stated), side = ceil_div(rows[0] * pack, sparsity.tile_m), keys, sparsity.tile_n
    outer = named("outer_tiles", outer + (problem.batch if spec.varlen else 0))
    stated = minimum(stated, most) if spec.ragged else most
    inner = named("inner_tiles", maximum(ceil_div(stated if sparsity.fits_stated_lengths else most, side), 1))
    return outer, inner, maximum(ceil_div(stated, side), 1)


def _plan_bits(plan: BlockPlan, variant: Variant, problem: Problem, strides: MaskStrides) -> None:
    """A word holds 32 columns of one row of the kernel's scores, and a warp packs 32 rows of words."""
    rows, columns = problem.seqlen_q, problem.seqlen_k
    if variant.transposes_scores:
        rows, columns = columns, rows
    by_batch, by_head = strides.batch != 0, strides.head != 0
    batches, heads = select(by_batch, problem.batch, 1), select(by_head, problem.heads, 1)
    words = named("mask_words", rows * ceil_div(columns, 32))
    plan.values["mask_bits_stride"] = HeadStrides(select(by_batch, heads * words, 0), select(by_head, words, 0))
    each = ceil_div(problem.seqlen_q, 32) * ceil_div(problem.seqlen_k, 32 * WARPS)
    plan.grids["pack_mask"] = batches * heads * each, 32 * WARPS
    plan.scratch["mask_bits"] = 4 * batches * heads * words


def _plan_user_lists(plan: BlockPlan, problem: Problem, call: Call) -> int:
    """Returns the rows of blocks, over all batches and heads."""
    given = [arg.name for arg in BLOCK_MASK.tensors if arg.name in call.shapes and arg.name in call.strides]

    def distinct(axis: int) -> int:
        """An axis that was expanded from length 1 still counts as that."""
        sizes = (select(call.strides[name][axis] != 0, call.shapes[name][axis], 1) for name in given)
        return functools.reduce(maximum, sizes, 1)

    rows = named("user_rows", ceil_div(problem.seqlen_q, call.scalars["block_size_q"]))
    columns = named("user_columns", ceil_div(problem.seqlen_k, call.scalars["block_size_kv"]))
    batches, heads = named("user_batches", distinct(0)), named("user_heads", distinct(1))
    plan.values.update(user_batches=batches, user_heads=heads, user_rows=rows, user_columns=columns)
    plan.scratch["user_classes"] = batches * heads * rows * columns
    return batches * heads * rows
