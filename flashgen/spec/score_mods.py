"""The score modifiers. The kernels, their derivatives and the correctness check all come from these declarations."""

import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from flashgen.spec import expr
from flashgen.spec.expr import KV_IDX, Q_POS, SCORE, CudaCode, Expr, inverse, load, scalar, tanh


class ScoreMod(NamedTuple):
    """A function of the scaled score, and what it costs a kernel."""

    enabled_by: tuple[str, object]  # the field of AttentionSpec, and the value of it, that turn the modifier on
    expr: Expr
    instructions: int  # for each score
    registers: float = 0  # for each score that a thread holds


SOFTCAP = ScoreMod(("softcap", True), scalar("softcap") * tanh(SCORE * inverse("softcap")), instructions=14)
ALIBI = ScoreMod(("alibi", True), SCORE - load("alibi_slopes") * abs(Q_POS - KV_IDX), instructions=2)
# The costs are those of a dense bias, half of whose loads are in flight at a time.
BIAS = ScoreMod(("mask", "bias"), SCORE + expr.BIAS, instructions=17, registers=0.5)

# They apply in this order. The bias is last, because a kernel adds it when it applies the mask.
SCORE_MODS = (SOFTCAP, ALIBI, BIAS)

SCORE_MOD_REGISTERS = 12  # what a thread needs to have any modifier at all


@dataclass(frozen=True)
class ComposedScoreMod:
    """Some modifiers, applied one after another. It is false if there are none."""

    mods: tuple[ScoreMod, ...]

    def __bool__(self) -> bool:
        return bool(self.mods)

    @functools.cached_property
    def expr(self) -> Expr:
        """The logit, as a function of the scaled score."""
        return functools.reduce(expr.compose, (mod.expr for mod in self.mods), SCORE)

    @functools.cached_property
    def derivative(self) -> Expr:
        return expr.derivative(self.expr)

    @property
    def has_derivative(self) -> bool:
        """Whether the derivative is anything but 1, so that the backward pass must multiply dS by it."""
        return self.derivative != expr.ONE

    @property
    def reads_indices(self) -> bool:
        return bool(expr.leaf_names(self.expr, "index"))

    @property
    def scalars(self) -> tuple[str, ...]:
        """The names of the run-time numbers that it reads, themselves or as their inverses."""
        return expr.leaf_names(self.expr, "scalar", "inverse")

    @property
    def arrays(self) -> tuple[str, ...]:
        """The names of the (batch, heads) arrays that it loads from."""
        return expr.leaf_names(self.expr, "load")

    @functools.cached_property
    def instructions(self) -> int:
        """The instructions for each score, with the multiplication by the scale."""
        return bool(self) + sum(mod.instructions for mod in self.mods)

    def registers(self, scores_per_thread: int) -> int:
        return SCORE_MOD_REGISTERS * bool(self) + sum(int(mod.registers * scores_per_thread) for mod in self.mods)

    def cuda(self, with_derivative: bool = False) -> CudaCode:
        """Returns code for the logit without the bias, which is its last result, after the derivative if asked.

        The backward pass recomputes a logit in several kernels, so its code is repeatable.
        """
        exprs = (mod.expr for mod in self.mods if mod != BIAS)
        *earlier, logit = itertools.accumulate(exprs, expr.compose, initial=SCORE)
        if not with_derivative:
            return expr.to_cuda(logit, named=earlier)
        return expr.to_cuda(self.derivative, logit, named=(*earlier, self.derivative), repeatable=True)

    @property
    def bias_cuda(self) -> str:
        """The code that takes `score` and `bias` to the logit."""
        return expr.to_cuda(BIAS.expr if BIAS in self.mods else SCORE).results[0]


@functools.cache
def score_mod_for(spec: Hashable) -> ComposedScoreMod:
    """Returns the modifiers that an AttentionSpec turns on."""
    return ComposedScoreMod(tuple(mod for mod in SCORE_MODS if getattr(spec, mod.enabled_by[0]) == mod.enabled_by[1]))


LOADED = ComposedScoreMod(SCORE_MODS).arrays  # every array that some modifier loads from
