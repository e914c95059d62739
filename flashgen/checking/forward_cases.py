"""The cases that a forward variant must pass. Their lengths sit at its tile edges, and wrap around its pipeline."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from flashgen.arithmetic import round_up
from flashgen.checking.captured.tiles import TileGoal
from flashgen.checking.functions import compiled_reach
from flashgen.checking.inputs import RAMP, Case, FeatureInputs, Recipe
from flashgen.kernels import Variant
from flashgen.kernels.block_sparse import FUSED_WARPS, sparsity_of
from flashgen.kernels.splitting import balancing
from flashgen.problem import AttentionSpec, Causal, Problem, Window
from flashgen.spec.expr import B, H

HUGE_SCALE = 1000.0  # takes scores to where one ulp of the scaled maximum overflows an exponential
WIDE_WINDOW = (2**24, -1)
LOOSE_CAP, TIGHT_CAP = 2.0**20, 2.5
CAP_SHARES = 0.55, 0.9  # a polynomial alone serves a warp whose scores are all below 0.6 of the cap
HAYSTACK_TILES = 12
MANY_SPLITS = 35  # more than the combining kernel loads at once
MANY_TILES = 35  # more than a warp lists at once
MAX_TALL_TILES = 128
MAX_HEADS = 64  # no case has many more heads or sequences than this for the sake of a function's divisor
DROPOUT = 0.3
FAINT_DROPOUT = 2.0**-20  # it drops nothing, for a recipe that rests on one key or on terms that cancel
MAX_PAGE_TILES = 32  # a sequence is not made longer than this just to cross a page


def problem_of(spec: AttentionSpec, **fields: Any) -> Problem:
    """Returns a problem of the class. By default it has one KV head, and a window and a cap with almost no effect."""
    defaults = {
        **spec.problem_fields(),
        "heads": spec.group if spec.ragged and not spec.backward else 1,  # a kernel that packs heads needs its group
        "kv_heads": 1,
        "window": WIDE_WINDOW if spec.window else None,
        "softcap": LOOSE_CAP if spec.softcap else 0,
    }
    return Problem(**defaults | fields)


def tile_tokens(variant: Variant) -> int:
    """Returns how many queries of one head a tile holds."""
    return max(variant.block_m // variant.packed_heads, 1)


class CaseGenerator:
    """Makes one variant's cases. A tile has `m` queries and `n` keys."""

    def __init__(self, variant: Variant) -> None:
        self.variant, self.spec = variant, variant.spec
        spec = self.spec
        self.m, self.n = tile_tokens(variant), variant.block_n
        self.few = min(self.m + 1, 3)
        self.default_scale = 1 / math.sqrt(spec.head_dim)
        # With this many keys, the tiles that need no mask wrap around the pipeline.
        self.wrapped = (variant.stages + 2) * self.n + (self.m if spec.causal else 0)
        self.has_features = bool(spec.window or spec.features or spec.ragged or variant.splits_kv)
        self.has_patterns = bool(spec.functions or spec.block_mask or spec.dense_mask or spec.dropout)

    def case(
        self,
        recipe: Recipe,
        seqlen_q: int,
        seqlen_k: int,
        *,
        sizes: tuple[int, int, int] = (1, 1, 1),
        scale: float | None = None,
        align: Causal = True,
        heads_first: bool = False,
        window: Window = WIDE_WINDOW,
        sequences: Sequence[tuple[int, int]] = (),
        sms: int = 2,
        cap: float = 0,
        dropout: float = DROPOUT,
        **forms: Any,
    ) -> Case:
        """`sizes` are the batch, heads and KV heads. A kernel that packs heads keeps its own group. Only a ragged
        class uses `sequences`, which lists the queries and keys of each. With few `sms` left to it, a persistent
        kernel has more tiles than blocks, and a balanced batch has long splits."""
        spec, (batch, heads, kv_heads), seqlen_q = self.spec, sizes, max(seqlen_q, 1)
        features = FeatureInputs(tile=self.n, tile_rows=self.m, block_size=(self.m, self.n))._replace(**forms)
        lengths = tuple((seqlen_q if spec.kvcache else q, k) for q, k in sequences if spec.ragged)
        if not spec.kvcache:
            features = features._replace(appended=0)
        elif lengths:
            features = features._replace(lengths_array=True)
        problem = problem_of(
            spec,
            batch=len(lengths) or batch,
            heads=kv_heads * spec.group if self.variant.packs_heads else heads,
            kv_heads=kv_heads,
            seqlen_q=seqlen_q,
            seqlen_k=seqlen_k,
            causal=spec.causal and align,
            window=window if spec.window else None,
            softcap=spec.softcap * (cap or (TIGHT_CAP if features.strength else LOOSE_CAP)),
            dropout=spec.dropout * (FAINT_DROPOUT if recipe in ("offset", "haystack") else dropout),
        )
        sm_margin = max(self.variant.gpu.sms - sms, 0)
        return Case(
            recipe, problem, self.default_scale if scale is None else scale, heads_first, sm_margin, features, lengths
        )

    def varied(self, seqlen_q: int, seqlen_k: int, strength: float = 1, **options: Any) -> Case:
        """Returns a case in which every feature of the class affects the result."""
        return self.case("varied", seqlen_q, seqlen_k, strength=strength, **options)

    def short_numerics(self) -> Iterator[Case]:
        yield self.case("falling", self.m + 1, self.wrapped + 1)
        yield self.case("far", self.m - 1, self.n + 1, sizes=(2, 2, 1), scale=0.07, heads_first=True)

    def more_numerics(self) -> Iterator[Case]:
        case, m, n, wrapped = self.case, self.m, self.n, self.wrapped
        # Where a token takes many rows, as many queries as a tile has keys would fill many tiles.
        beyond = n if self.variant.packed_heads == 1 else min(m, n)
        yield case("rising", m - 1, wrapped - 1, heads_first=True)
        yield case("huge", min(m, 8), 2 * n, scale=HUGE_SCALE)
        yield case("normal", 1, 2 * n + 1, scale=0.0)
        yield case("needle", m, wrapped, sizes=(1, 2, 2))
        yield case("shifted", m + max(m, beyond) + 1, n - 1)
        yield case("peaked", m + beyond + 1, 2 * max(m, n) + 3, scale=-self.default_scale, align="top_left")
        yield case("outlier", m + beyond + 1, n, align="top_left", heads_first=True)
        yield case("peaked", m + 1, m + 2 * n + 1, sizes=(1, 3, 1))
        yield case("normal", 3, n + 1, sizes=(2, 6, 2))
        yield case("normal", 1, 1)

    def short_features(self) -> Iterator[Case]:
        if not self.has_features:
            return
        spec, m, n, few = self.spec, self.m, self.n, self.few
        yield self.varied(
            few,
            n + 3,
            sizes=(2, 4, 2),
            window=(n // 2, 1),
            sequences=[(few, n + 3), (2, 5)],
            mask_axes="bhqk",
            fp8_out="fp16",
            appended=2,
        )
        if spec.window or spec.mask or spec.alibi:
            yield self._at_window_edges(m - 1, 0, 0, -1, mask_axes="qk", narrow_bias=True)
        if spec.window:
            yield self._at_window_edges(0, -2, m - 1, 1, mask_axes="kq", heads_first=True)
        if spec.mask:
            yield self.varied(3, 5 * n + 3, sizes=(2, 1, 1), mask_axes="bk")
        if spec.mask and self.variant.packed_heads > 1:  # the heads of one tile differ in their padding
            yield self.varied(2, 3 * n, sizes=(1, 1, 2), mask_axes="hk")
        if spec.ragged:
            # A sequence with no queries has keys that are all NaN, on both sides of one that has.
            sequences = [(0, 3), (m + 1, n + 1), (0, 2), (1, -1), (2, 2), (1, 2 * n)]
            queries = m + 1 if spec.varlen else 1
            yield self.varied(queries, 2 * n, sequences=sequences, lengths_array=True, appended=2, spare_rows=2)
        if spec.page_size or self.variant.splits > 1:
            yield self._long(max(2 * min(self.variant.splits, 4) - 1, 3))
        if self.variant.balances:
            yield self._mixed()
        elif self.variant.splits > 1:
            yield self.varied(2, n - 1)  # it is too short to split
        if spec.dtype == "fp8":
            yield self.case("haystack", 2, HAYSTACK_TILES * n)
        if spec.softcap and self.variant.tensor_cores:
            yield from (self.case("rising", 1, n, cap=RAMP / share) for share in CAP_SHARES)

    def short_sparsity(self) -> Iterator[Case]:
        """Yields the cases of functions, block lists, dense masks and dropout, which need several tiles each way."""
        spec, m, n = self.spec, self.m, self.n
        if not self.has_patterns:
            return
        # With as many queries as keys, a function that looks back from its query also wraps around the pipeline.
        keys = (self.variant.stages + 1) * n + 3
        queries = min(max(keys, 2 * m + 1), (2 if spec.ragged else MANY_TILES) * m + 1)
        yield self._tiled(queries, keys, mask_axes="qk", narrow_bias=True)
        blocks = m // 2 + 3, n + n // 2 + 1  # no tile divides them
        yield self._tiled(2 * m + 2, 2 * n + 5, sizes=(1, 2, 1), mask_axes="hqk", block_size=blocks, heads_first=True)
        if spec.block_mask:  # these are more rows of blocks than one launch both reads and classes
            yield self._tiled(max(m, FUSED_WARPS) + 1, n + 1, mask_axes="qk", block_size=(1, n))
        yield from self._hard_to_class(nearly_full=True)
        if spec.dense_mask and spec.mask == "bias":  # some rows hold the largest floats
            yield self.varied(9, n + 1, mask_axes="qk", aligned_mask=True)
        if spec.functions and spec.ragged:  # the first queries have negative indices
            yield self.varied(m + 9, 2 * n, sequences=[(m + 9, 5), (2, 2 * n)])
        if (reach := compiled_reach(spec)) >= min(queries, keys):
            yield self.varied(self.few, reach + n + 1)
            if not spec.ragged:
                yield self.varied(min(reach, MAX_TALL_TILES * m) + 2, n + 1, align="top_left")
        if reach := compiled_reach(spec, (B,), MAX_HEADS):
            yield self.varied(3, 9, sizes=(reach + 2, 1, 1))
        if reach := compiled_reach(spec, (H,), MAX_HEADS):
            kv_heads = (reach + 1) // spec.group + 1
            yield self.varied(3, 9, sizes=(1, kv_heads * spec.group, kv_heads))

    def more_sparsity(self) -> Iterator[Case]:
        spec, m, n = self.spec, self.m, self.n
        if not self.has_patterns:
            return
        blocks = 2 * m, 2 * n
        yield self._tiled(2 * m + 1, 4 * n, sizes=(2, 1, 1), mask_axes="bkq", block_size=blocks, dropout=0.9)
        yield self._tiled(3 * m, 2 * n, mask_axes="qk", block_size=(3, 5), aligned_mask=False, narrow_bias=True)
        if spec.mask_mod or spec.block_mask or spec.dense_mask:
            yield self._tiled(2, MANY_TILES * n + 1, mask_axes="qk", full_lists=False)
            yield self._tiled(MANY_TILES * m + 1, min(n, 8) + 1, mask_axes="qk", align="top_left")
        if spec.dropout:
            yield self.varied(self.few, n + 1, dropout=1.0)
        yield from self._hard_to_class(nearly_full=False)

    def _hard_to_class(self, nearly_full: bool) -> Iterator[Case]:
        """Yields a case for each edge of a tile, and one for irregular tables, if captured values can move the mask.
        Whole tiles lie on each side of the diagonal."""
        spec, mask = self.spec, self.spec.mask_mod
        if not mask or not (mask.arrays or mask.scalars):
            return
        sparsity = sparsity_of(self.variant)
        m, n = max(sparsity.tile_m // self.variant.packed_heads, 1), sparsity.tile_n
        lengths = m + (m if spec.ragged else min(round_up(n, m), MANY_TILES * m)), n + round_up(m, n)
        forms: dict[str, Any] = {"tile_rows": m, "tile": n, "mask_axes": "qk" if spec.dense_mask else "k"}
        goals = [TileGoal(nearly_full, axis, place) for axis in (0, 1) for place in (0, -1)]
        for goal in goals + [TileGoal(not nearly_full)] * bool(mask.arrays):
            yield self.case("varied", *lengths, dropout=FAINT_DROPOUT, full_lists=False, goal=goal, **forms)

    def _tiled(self, seqlen_q: int, seqlen_k: int, **options: Any) -> Case:
        return self.varied(seqlen_q, seqlen_k, **{"tiled_mask": self.spec.dense_mask, "aligned_mask": True} | options)

    def more_features(self) -> Iterator[Case]:
        if not self.has_features:
            return
        spec, m, n, few = self.spec, self.m, self.n, self.few
        # Feature values so large that their exponentials overflow, and rows with no key.
        yield self.varied(
            m + 2, 2, 30, sizes=(2, 2, 1), window=(0, 0), scale=-self.default_scale, mask_axes="bq", each_batch=False
        )
        if spec.ragged:
            sequences = [(2, 0), (0, 1), (few, 2 * n + 1), (0, 4), (1, n), (0, 0)]
            yield self.varied(few, 2 * n + 1, sequences=sequences, window=(n, 1), align="top_left", spare_rows=m + 4)
        if self.variant.splits > 4:
            yield self._long(min(self.variant.splits, MANY_SPLITS) if self.variant.balances else self.variant.splits)
        if spec.window:
            # Unless it is causal, the first has only a right side. In the second, late rows are past the last key.
            window = (1, 0) if spec.causal else (-1, n + 1)
            yield self.varied(m + 2, m + 2 * n, window=window, align="top_left", mask_axes="qk")
            yield self.varied(2 * m + 1, m + 1, window=(m // 2, -1), align="top_left", mask_axes="bk")
        if spec.mask:
            yield self.varied(m + 1, 3 * n, sizes=(1, 2, 1), window=(2 * n, n), mask_axes="hk", narrow_bias=True)
            yield self.varied(2, n - 1, sizes=(2, 1, 1), mask_axes="bk")  # the first batch is all padding
        yield self.varied(2, 2 * n + 1, 30, sizes=(1, 2, 2), mask_axes="hqk", narrow_bias=True, each_batch=False)
        if spec.ragged:
            yield self.varied(1, n + 2, sequences=[(1, n + 2), (1, 1)] * (1 if spec.kvcache else 3), window=(3, 0))

    def _at_window_edges(self, right_row: int, right_key: int, left_row: int, left_key: int, **options: Any) -> Case:
        """Returns a case where one row's right window edge, and another's left, lie at given offsets from a key tile.

        A kernel finds the tiles that it needs from its outermost edges, and those that need no mask from its
        innermost. An off-by-one error in either shows only where that edge is at a tile's edge.
        """
        m, n = self.m, self.n
        right = 0 if self.spec.causal else 1
        diagonal = (4 + math.ceil(m / n)) * n + right_key - right_row - right
        left = diagonal + left_row - ((2 + left_row // n) * n + left_key)
        return self.varied(m + 2, diagonal + m + 2, window=(left, right), **options)

    def _long(self, tiles: int) -> Case:
        """Returns a case with that many visible tiles, or enough to cross a page, and a sequence with empty splits.
        In a balanced batch, the count is one of the shortest splits."""
        n = self.n
        if self.variant.balances:
            tiles = (min(tiles, 2) if self.spec.batch_invariant else tiles - 1) * balancing(self.spec).fewest_steps + 1
        keys = max((tiles + self.spec.window) * n, min(self.spec.page_size or 0, MAX_PAGE_TILES * n) + n) - 3
        queries = min(self.m, 2)
        sms = self.variant.gpu.sms if self.variant.balances else 2
        return self.varied(queries, keys, sequences=[(queries, keys), (1, 2)], window=(keys - n - 5, 1), sms=sms)

    def _mixed(self) -> Case:
        """Returns a batch in which two decodes have different numbers of splits, around a prefill of two tiles."""
        split, queries = balancing(self.spec).fewest_steps * self.n, self.m + 1 if self.spec.varlen else 1
        sequences = [
            (1, split + 1),
            (queries, self.n + 2 if self.spec.batch_invariant else split + 2),
            (1, 2 * split + 1),
        ]
        return self.varied(queries, 2 * split + 1, sizes=(1, 2, 2), sequences=sequences, sms=self.variant.gpu.sms)
