"""How the two tensor-core families cut a backward step among their teams: warps for `mma`, warpgroups for `wgmma`.

Teams share a tile's keys. With several `slices`, those that have the same keys share the queries for S and dP, and the
columns for dK and dV. The step's dQ is cut into pieces, which the teams deal out among themselves.
"""

import functools
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from flashgen.arithmetic import ceil_div, round_up
from flashgen.kernels.backward import planning
from flashgen.kernels.backward.params import tensor_core_params
from flashgen.kernels.backward.variant import BackwardVariant
from flashgen.kernels.call import Call
from flashgen.kernels.params import Params
from flashgen.kernels.variant import Space, Tile
from flashgen.launch import Schedule
from flashgen.problem import AttentionSpec, Problem

SPLITS = (32, 16, 8, 4, 3, 2, 1)  # a tie goes to the first, which leaves the bucket's other sizes the most choice


class Piece(NamedTuple):
    """A part of a step's dQ. The last in a row of them moves left to end with the row, so it may repeat columns."""

    queries: int
    columns: int

    def total(self, block_m: int, depth: int) -> int:
        return block_m // self.queries * ceil_div(depth, self.columns)


@dataclass(frozen=True, kw_only=True)
class TensorCoreBackward(BackwardVariant):
    """Its `splits` are the most blocks that share the steps of one tile of keys."""

    row_threads: ClassVar[int] = 256  # in a block of the small kernels around the main one
    polynomial_eighths: ClassVar[int] = 0
    ping_pong: ClassVar[bool] = False
    job_bytes: ClassVar[int] = 96  # room for the templates' Job

    stages: int

    @classmethod
    def space_for(cls, spec: AttentionSpec) -> Space:
        return {**cls.space, "splits": SPLITS}

    @property
    @abstractmethod
    def adders(self) -> int:
        """How many parts of a block add to a tile of dQ, each taking turns of its own."""

    @property
    @abstractmethod
    def slice_count(self) -> int: ...

    @property
    @abstractmethod
    def piece(self) -> Piece: ...

    @property
    def alignment(self) -> int:
        return 16

    @property
    def tiles_in_flight(self) -> int:
        return self.stages

    @property
    def depth(self) -> int:
        """The head dim, in whole matrix instructions for each slice."""
        return round_up(self.spec.head_dim, 16 * self.slice_count)

    @property
    def value_depth(self) -> int:
        return round_up(self.spec.value_dim, 16 * self.slice_count)

    @property
    def queries(self) -> int:
        """A team's, in S and dP. Where there are too few to go round, teams repeat each other's work."""
        return max(self.block_m // self.slice_count, 16)

    @property
    def pieces(self) -> int:
        return self.piece.total(self.block_m, self.depth)

    @property
    def stats_bytes(self) -> int:
        """Of the templates' RowStats."""
        return 4 * self.block_m * (3 if self.spec.mask == "bias" else 2) + (0 if self.logits else 16)

    @property
    def dq_floats(self) -> int:
        """The fp32 sums of one tile of dQ."""
        return self.pieces * self.piece.queries * self.piece.columns

    @functools.cached_property
    def tiles(self) -> dict[str, Tile]:
        """`S` is the shape of P and dS, whose rows are keys."""
        row, value_row, slices, piece = 2 * self.depth, 2 * self.value_depth, self.slice_count, self.piece
        return {
            "Q": Tile(self.block_m, row, row // slices),
            "O": Tile(self.block_m, value_row, value_row // slices),
            "K": Tile(self.block_n, row, math.gcd(row // slices, 2 * piece.columns)),
            "V": Tile(self.block_n, value_row, value_row // slices),
            "S": Tile(self.block_n, 2 * self.block_m, 2 * math.gcd(self.queries, piece.queries)),
        }

    @property
    def key_bytes(self) -> int:
        return self.tiles["K"].nbytes + self.tiles["V"].nbytes

    @property
    def query_bytes(self) -> int:
        """Of one stage's Q and dO."""
        return self.tiles["Q"].nbytes + self.tiles["O"].nbytes

    @property
    def exchange_bytes(self) -> int:
        """dS passes through shared memory for dQ. With slices, P does too."""
        return self.tiles["S"].nbytes * (1 if self.slice_count == 1 else 2)

    def _tile_registers(self, threads: int) -> tuple[int, int]:
        """Of each of so many threads: for dK and dV, and for S and dP."""
        return self.block_n * (
            self.depth + self.value_depth
        ) // threads, 2 * self.queries * self.slice_count * self.block_n // threads

    @property
    def multiply_adds(self) -> int:
        """In a step's five products."""
        rows = self.queries * self.slice_count + self.block_m
        return self.block_n * (rows * (self.depth + self.value_depth) + self.dq_floats)

    def broken_limit(self) -> str | None:
        if self.queries % 16:
            return f"each of {self.slice_count} slices takes a multiple of 16 queries, and block_m is {self.block_m}"
        return super().broken_limit()

    @functools.cached_property
    def params(self) -> Params:
        return tensor_core_params(self.spec, strided=self.strided, logits=self.logits)

    def schedule(self, problem: Problem, call: Call) -> Schedule:
        return planning.tensor_core_schedule(self, problem, call)
