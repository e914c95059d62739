"""The `simt` family's backward kernels compute in true fp32, for every precision on every GPU.

One keeps `block_n` queries for dQ, and then its mirror image keeps `block_n` keys for dK and dV. Both compute S and
dP. In return no two blocks add to the same number, so the source is short and the result is deterministic.
"""

import functools
from dataclasses import dataclass
from typing import ClassVar

from flashgen.arithmetic import ceil_div
from flashgen.kernels.backward.gradients import gradient_plan
from flashgen.kernels.backward.params import simt_params
from flashgen.kernels.backward.planning import ENTRY, BackwardVariant, tile_counts
from flashgen.kernels.block_sparse import block_plan, with_block_lists
from flashgen.kernels.call import Call
from flashgen.kernels.estimator import Work
from flashgen.kernels.params import Params
from flashgen.kernels.simt import SimtVariant
from flashgen.kernels.variant import Space
from flashgen.launch import Launch, Schedule
from flashgen.problem import AttentionSpec, Problem
from flashgen.scalars import counted

WIDE_DIM = 256


@dataclass(frozen=True, kw_only=True)
class SimtBackward(BackwardVariant, SimtVariant):
    space: ClassVar[Space] = {"block_m": (8, 16, 32, 64), "block_n": (8, 16, 32, 64), "warps": (2, 4, 8)}

    @classmethod
    def space_for(cls, spec: AttentionSpec) -> Space:
        """At the widest head dims, only one warp's outer rows fit in Turing's shared memory."""
        space = super().space_for(spec)
        if max(spec.head_dim, spec.value_dim) <= WIDE_DIM:
            return space
        return {**space, "block_n": (4, *space["block_n"]), "warps": (1, *space["warps"])}

    @property
    def value_pitch(self) -> int:
        return self.pitch_of(self.spec.value_dim)

    @property
    def p_pitch(self) -> int:
        return self.block_m | 8

    @property
    def shared_bytes(self) -> int:
        rows = (self.block_m + self.block_n) * (self.pitch + self.value_pitch)
        return 4 * (rows + 2 * self.block_n * self.p_pitch)

    @property
    def _per_thread(self) -> tuple[int, int, int]:
        """Returns a thread's outer rows, its inner rows in a step, and its columns of dK and dV together."""
        columns = sum(ceil_div(dim, self.lanes) for dim in (self.spec.head_dim, self.spec.value_dim))
        return self.block_n * self.lanes // self.threads, self.block_m // self.lanes, columns

    @property
    def registers(self) -> int:
        outer, inner, columns = self._per_thread
        return outer * (columns + 2 * inner + 12) + 8 * inner + 56 + self.feature_registers

    def infeasible_reason(self) -> str | None:
        if self._per_thread[0] < 1:
            return (
                f"{counted(self.warps, 'warp needs', 'warps need')} a block_n of at least {self.threads // self.lanes}"
            )
        return super().infeasible_reason()

    def work(self) -> Work:
        """Returns the work of one step of each kernel, added together."""
        outer, inner, columns = self._per_thread
        dims, sums = self.spec.head_dim + self.spec.value_dim, columns + ceil_div(self.spec.head_dim, self.lanes)
        products = outer * (2 * inner * dims + sums * self.block_m)
        reads = (outer + inner) * dims / 2 + (1.5 * outer + sums) * self.block_m
        copies = 2 * self.block_m * (self.pitch + self.value_pitch) / self.threads
        weights = 2 * (30 + self.feature_instructions) * outer * inner
        return Work(
            product_clocks=products * self.threads / self.gpu.sm.fma_lanes,
            instructions=self.warps * (products + reads + 12 * copies + weights),
            shared_bytes=int(self.warps * (reads + copies) * 128),
            loaded_bytes=2 * self.block_m * dims * self.itemsize,
            barriers=4,
            lookahead=0,
        )

    @functools.cached_property
    def params(self) -> Params:
        return with_block_lists(simt_params(self.spec), self)

    def schedule(self, problem: Problem, call: Call) -> Schedule:
        sequences, query_tiles, key_tiles = tile_counts(problem, call, self.block_n, self.block_n)
        rows, batch_heads = call.total_q if problem.varlen else problem.seqlen_q, sequences * problem.heads
        values = self._values(problem, call, batch_heads, rows) | {"query_tiles": query_tiles, "key_tiles": key_tiles}
        blocks, added = block_plan(self, problem, call), gradient_plan(self, problem, call, key_tiles, self.warps)
        buffers, scalars = self.params.buffers, self.params.scalars(values | blocks.values | added.values)
        grids = {"query_gradients": batch_heads * query_tiles, ENTRY: sequences * problem.kv_heads * key_tiles}
        launches = [Launch(name, n, self.threads, self.shared_bytes, buffers, scalars) for name, n in grids.items()]
        scratch: dict[str, int] = {name: 4 * batch_heads * rows for name in ("delta", "renorm") if name in buffers}
        for arg in self.spec.summed_gradients:
            launches.append(Launch(arg.grad_kernel, problem.heads, 32, 0, buffers, scalars))
            scratch[f"d{arg.name}_sums"] = 4 * batch_heads * rows
        return self._chained(launches, scratch, blocks, added)
