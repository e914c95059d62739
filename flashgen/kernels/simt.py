"""The `simt` family: true fp32 on the ordinary cores. It serves every precision on every GPU."""

from dataclasses import dataclass
from typing import ClassVar

from flashgen.arithmetic import ceil_div, round_up
from flashgen.kernels.estimator import Work
from flashgen.kernels.variant import Space, StridedVariant


@dataclass(frozen=True, kw_only=True)
class SimtLayout(StridedVariant):
    """What the kernels of both passes share."""

    family: ClassVar[str] = "simt"
    lanes: ClassVar[int] = 8  # threads that share a query row

    @property
    def alignment(self) -> int:
        return self.itemsize

    @property
    def logits(self) -> bool:
        return True

    def pitch_of(self, dim: int) -> int:
        """Floats between rows in shared memory: an odd multiple of 4, so eight rows start in different banks."""
        return round_up(dim, self.lanes) + 4

    @property
    def pitch(self) -> int:
        return self.pitch_of(self.spec.head_dim)


@dataclass(frozen=True, kw_only=True)
class Simt(SimtLayout):
    space: ClassVar[Space] = {
        "block_m": (8, 16, 32, 64, 128),
        "block_n": (8, 16, 32, 64, 128),
        "warps": (2, 4, 8),
    }

    @property
    def weight_pitch(self) -> int:
        """Floats between rows of P: an odd multiple of 8, for the four rows that a warp writes at once."""
        return self.block_n | 8

    @property
    def shared_bytes(self) -> int:
        values = self.block_n * round_up(self.spec.value_dim, self.lanes)
        return 4 * ((self.block_m + self.block_n) * self.pitch + values + self.block_m * self.weight_pitch)

    @property
    def _share(self) -> tuple[int, int, int]:
        """A thread's query rows, keys of a tile, and output columns."""
        rows = self.block_m * self.lanes // self.threads
        return rows, self.block_n // self.lanes, ceil_div(self.spec.value_dim, self.lanes)

    @property
    def registers(self) -> int:
        rows, keys, columns = self._share
        return rows * (keys + columns + 8) + 4 * keys + 40 + self.feature_registers

    def broken_limit(self) -> str | None:
        if self._share[0] < 1:
            return f"{self.warps} warps need a block_m of at least {self.threads // self.lanes}"
        return super().broken_limit()

    def work(self) -> Work:
        rows, keys, columns = self._share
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
