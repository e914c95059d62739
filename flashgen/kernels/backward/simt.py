"""The `simt` family's backward kernel: true fp32, for every precision on every GPU."""

from dataclasses import dataclass
from typing import ClassVar

from flashgen.arithmetic import ceil_div
from flashgen.kernels.backward.variant import BackwardVariant
from flashgen.kernels.estimator import Work
from flashgen.kernels.simt import SimtLayout
from flashgen.kernels.variant import Space


@dataclass(frozen=True, kw_only=True)
class SimtBackward(BackwardVariant, SimtLayout):
    space: ClassVar[Space] = {"block_m": (8, 16, 32, 64), "block_n": (8, 16, 32, 64), "warps": (2, 4, 8)}

    @property
    def dq_floats(self) -> int:
        return self.block_m * self.pitch

    @property
    def adders(self) -> int:
        return self.warps

    @property
    def value_pitch(self) -> int:
        return self.pitch_of(self.kind.value_dim)

    @property
    def weight_pitch(self) -> int:
        return self.block_m | 8

    @property
    def shared_bytes(self) -> int:
        rows = (self.block_m + self.block_n) * (self.pitch + self.value_pitch)
        return 4 * (rows + 2 * self.block_n * self.weight_pitch) + 16

    @property
    def _share(self) -> tuple[int, int, int, int]:
        """A thread's keys, queries of a step, and columns of dK and of dV."""
        columns = (ceil_div(dim, self.lanes) for dim in (self.kind.head_dim, self.kind.value_dim))
        return self.block_n * self.lanes // self.threads, self.block_m // self.lanes, next(columns), next(columns)

    @property
    def registers(self) -> int:
        keys, queries, columns, value_columns = self._share
        passing = max(2 * keys * queries + 4 * (keys + queries), 2 * columns)
        return keys * (columns + value_columns + 4) + passing + 56 + self.feature_registers

    def broken_limit(self) -> str | None:
        if self._share[0] < 1:
            return f"{self.warps} warps need a block_n of at least {self.threads // self.lanes}"
        return super().broken_limit()

    def work(self) -> Work:
        keys, queries, columns, value_columns = self._share
        dims, rows = self.kind.head_dim + self.kind.value_dim, ceil_div(self.block_m * self.lanes, self.threads)
        to_queries = rows * columns * self.block_n
        products = keys * (queries * dims + (columns + value_columns) * self.block_m) + to_queries
        reads = (keys + queries) * dims / 4 + (keys / 2 + columns + value_columns) * self.block_m + to_queries
        copies = self.block_m * (self.pitch + self.value_pitch) / self.threads
        softmax = (20 + self.feature_instructions) * keys * queries
        return Work(
            product_clocks=products * self.threads / self.gpu.sm.fma_lanes,
            instructions=self.warps * (products + reads + 12 * copies + softmax + rows * columns),
            shared_bytes=int(self.warps * (reads + copies) * 128),
            loaded_bytes=self.block_m * (dims * self.itemsize + 8 * self.width),
            barriers=3,
            lookahead=0,
        )
