"""The `simt` family's backward kernels: true fp32, for every precision on every GPU.

One keeps `block_n` queries for dQ, and then its mirror image keeps `block_n` keys for dK and dV. Both work out S and
dP. In return no two blocks add to the same number, so the source is short and the result always repeats.
"""

import functools
from dataclasses import dataclass
from typing import ClassVar

from flashgen.arithmetic import ceil_div
from flashgen.kernels.backward import planning
from flashgen.kernels.backward.params import simt_params
from flashgen.kernels.backward.variant import BackwardVariant
from flashgen.kernels.call import Call
from flashgen.kernels.estimator import Work
from flashgen.kernels.params import Params
from flashgen.kernels.simt import SimtLayout
from flashgen.kernels.variant import Space
from flashgen.launch import Schedule
from flashgen.problem import Problem


@dataclass(frozen=True, kw_only=True)
class SimtBackward(BackwardVariant, SimtLayout):
    space: ClassVar[Space] = {"block_m": (8, 16, 32, 64), "block_n": (8, 16, 32, 64), "warps": (2, 4, 8)}

    @property
    def value_pitch(self) -> int:
        return self.pitch_of(self.spec.value_dim)

    @property
    def weight_pitch(self) -> int:
        return self.block_m | 8

    @property
    def shared_bytes(self) -> int:
        rows = (self.block_m + self.block_n) * (self.pitch + self.value_pitch)
        return 4 * (rows + 2 * self.block_n * self.weight_pitch)

    @property
    def _share(self) -> tuple[int, int, int]:
        """A thread's kept rows, the rows that it meets in a step, and its columns of dK and dV together."""
        columns = sum(ceil_div(dim, self.lanes) for dim in (self.spec.head_dim, self.spec.value_dim))
        return self.block_n * self.lanes // self.threads, self.block_m // self.lanes, columns

    @property
    def registers(self) -> int:
        kept, met, columns = self._share
        return kept * (columns + 2 * met + 12) + 8 * met + 56 + self.feature_registers

    def broken_limit(self) -> str | None:
        if self._share[0] < 1:
            return f"{self.warps} warps need a block_n of at least {self.threads // self.lanes}"
        return super().broken_limit()

    def work(self) -> Work:
        """A step of each kernel."""
        kept, met, columns = self._share
        dims, sums = self.spec.head_dim + self.spec.value_dim, columns + ceil_div(self.spec.head_dim, self.lanes)
        products = kept * (2 * met * dims + sums * self.block_m)
        reads = (kept + met) * dims / 2 + (1.5 * kept + sums) * self.block_m
        copies = 2 * self.block_m * (self.pitch + self.value_pitch) / self.threads
        weights = 2 * (30 + self.feature_instructions) * kept * met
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
        return simt_params(self.spec)

    def schedule(self, problem: Problem, call: Call) -> Schedule:
        return planning.simt_schedule(self, problem, call)
