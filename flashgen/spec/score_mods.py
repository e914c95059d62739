"""The score modifiers of a class, composed into the one function that its kernels and its reference compute."""

import functools
import itertools
from dataclasses import dataclass

from flashgen.spec import expr
from flashgen.spec.attention import AttentionSpec
from flashgen.spec.expr import SCORE, CudaCode, Expr
from flashgen.spec.features import BIAS, ScoreMod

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
        exprs = (mod.expr for mod in self.mods if mod != BIAS.score_mod)
        *earlier, logit = itertools.accumulate(exprs, expr.compose, initial=SCORE)
        if not with_derivative:
            return expr.to_cuda(logit, named=earlier)
        return expr.to_cuda(self.derivative, logit, named=(*earlier, self.derivative), repeatable=True)

    @property
    def bias_cuda(self) -> str:
        """The code that takes `score` and `bias` to the logit."""
        return expr.to_cuda(next((mod.expr for mod in self.mods if mod == BIAS.score_mod), SCORE)).results[0]


@functools.cache
def score_mod_for(spec: AttentionSpec) -> ComposedScoreMod:
    """Returns the modifiers of the features that a class has, in the order in which they apply."""
    return ComposedScoreMod(tuple(feature.score_mod for feature in spec.features if feature.score_mod))
