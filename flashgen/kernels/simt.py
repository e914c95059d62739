"""The `simt` family computes in true fp32 on the CUDA cores. It serves every precision on every GPU."""

import functools
from dataclasses import dataclass
from typing import ClassVar

from flashgen.arithmetic import ceil_div, round_up
from flashgen.kernels.estimator import Work
from flashgen.kernels.planning import ForwardVariant
from flashgen.kernels.variant import Space, StridedVariant
from flashgen.scalars import counted


@dataclass(frozen=True, kw_only=True)
class SimtVariant(StridedVariant):
    """This holds what the kernels of both passes share."""

    family: ClassVar[str] = "simt"
    tensor_cores = False
    lanes: ClassVar[int] = 8  # threads that share a query row

    @property
    def alignment(self) -> int:
        return self.itemsize

    def pitch_of(self, dim: int) -> int:
        """Returns the floats between rows in shared memory. An odd multiple of 4 starts 8 rows in different banks."""
        return round_up(dim, self.lanes) + 4

    @property
    def pitch(self) -> int:
        return self.pitch_of(self.spec.head_dim)


@dataclass(frozen=True, kw_only=True)
class Simt(ForwardVariant, SimtVariant):
    space: ClassVar[Space] = {
        "block_m": (8, 16, 32, 64, 128),
        "block_n": (8, 16, 32, 64, 128),
        "warps": (2, 4, 8),
    }
    split_kv = True

    @property
    def p_pitch(self) -> int:
        """Returns the floats between rows of P. An odd multiple of 8 suits the 4 rows that a warp writes at once."""
        return self.block_n | 8

    @functools.cached_property
    def shared_bytes(self) -> int:
        values = self.block_n * round_up(self.spec.value_dim, self.lanes)
        return 4 * ((self.block_m + self.block_n) * self.pitch + values + self.block_m * self.p_pitch)

    @property
    def _per_thread(self) -> tuple[int, int, int]:
        """Returns a thread's query rows, keys of a tile, and output columns."""
        rows = self.block_m * self.lanes // self.threads
        return rows, self.block_n // self.lanes, ceil_div(self.spec.value_dim, self.lanes)

    @property
    def registers(self) -> int:
        rows, keys, columns = self._per_thread
        return rows * (keys + columns + 8) + 4 * keys + 40 + self.feature_registers

    def infeasible_reason(self) -> str | None:
        if self._per_thread[0] < 1:
            return (
                f"{counted(self.warps, 'warp needs', 'warps need')} a block_m of at least {self.threads // self.lanes}"
            )
        return super().infeasible_reason()

    def work(self) -> Work:
        rows, keys, columns = self._per_thread
        products = rows * (keys * self.spec.head_dim + columns * self.block_n)
        reads = (rows + keys) * self.spec.head_dim / 4 + (rows / 4 + columns) * self.block_n
        copies = self.block_n * (self.pitch + self.spec.value_dim) / self.threads
        return Work(
            product_clocks=products * self.threads / self.gpu.sm.fma_lanes,
            instructions=self.warps
            * (products + reads + 12 * copies + rows * ((14 + self.feature_instructions) * keys + columns + 20)),
            shared_bytes=int(self.warps * (reads + copies) * 128),
            loaded_bytes=self.block_n * (self.width + self.value_width) * self.itemsize,
            barriers=2,
            lookahead=0,
        )
