"""In every backward kernel a block keeps `block_n` keys, and steps through the queries `block_m` at a time."""

from dataclasses import dataclass
from typing import ClassVar

from flashgen.kernels.backward import planning
from flashgen.kernels.estimator import Grid, backward_grid
from flashgen.kernels.variant import Variant
from flashgen.problem import Problem


@dataclass(frozen=True, kw_only=True)
class BackwardVariant(Variant):
    huge_lse: ClassVar[float] = 2800.0  # about where the forward kernels take their exact form: 4096 in base 2

    def _grid(self, problem: Problem) -> Grid:
        return backward_grid(problem, self.block_m, self.block_n, planning.splits_used(self, problem))
