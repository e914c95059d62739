"""What every backward kernel has: a block keeps `block_n` keys, and steps through the queries `block_m` at a time."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from flashgen.kernels.backward import planning
from flashgen.kernels.call import Call
from flashgen.kernels.estimator import Grid, backward_grid
from flashgen.kernels.variant import Space, Variant
from flashgen.launch import Schedule
from flashgen.problem import Problem, ProblemClass

SPLITS = (1, 2, 3, 4, 8, 16, 32)


@dataclass(frozen=True, kw_only=True)
class BackwardVariant(Variant):
    """Its `splits` are the most blocks that share the steps of one tile of keys."""

    row_threads: ClassVar[int] = 256  # in a block of the small kernels around the main one
    finished_keys: ClassVar[int] = 8  # for each block of finish_keys

    @classmethod
    def space_for(cls, kind: ProblemClass) -> Space:
        return {**cls.space, "splits": SPLITS}

    @property
    @abstractmethod
    def dq_floats(self) -> int:
        """The fp32 sums of one tile of dQ."""

    @property
    @abstractmethod
    def adders(self) -> int:
        """How many parts of a block add to a tile of dQ, each taking turns of its own."""

    @property
    def pack(self) -> int:
        return 1

    @property
    def stats_bytes(self) -> int:
        """Of the templates' RowStats."""
        return 4 * self.block_m * (3 if self.kind.mask == "bias" else 2) + (0 if self.logits else 16)

    def _grid(self, problem: Problem) -> Grid:
        return backward_grid(problem, self.block_m, self.block_n, planning.splits_used(self, problem))

    def schedule(self, problem: Problem, call: Call) -> Schedule:
        return planning.schedule(self, problem, call)
