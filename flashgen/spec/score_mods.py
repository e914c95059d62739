"""The score modifiers of a class, composed into the one function that its kernels and its reference compute."""

import functools
import itertools
from dataclasses import dataclass

from flashgen.spec import expr, lowering
from flashgen.spec.attention import AttentionSpec
from flashgen.spec.expr import SCORE, CudaCode, Expr
from flashgen.spec.features import BIAS, OPTIONS, ScoreMod
from flashgen.spec.functions import UserFunction

SCORE_MOD_REGISTERS = 12  # what a thread needs to have any modifier at all


@dataclass(frozen=True)
class ComposedScoreMod:
    """Some modifiers, applied one after another. It is false if there are none.

    Its expression and its costs cover them all. Its CUDA, and what that reads, leave out the user's function, which a
    kernel calls on their result.
    """

    mods: tuple[ScoreMod, ...]
    function: UserFunction | None = None  # the user's, which is also one of `mods`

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
        return bool(expr.leaf_names(self._stages[-1], "index"))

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

    @property
    def has_tanh(self) -> bool:
        return any(node.op == "tanh" for node in expr.nodes(self._stages[-1]))

    def cuda(self, with_derivative: bool = False, lowered: bool = False) -> CudaCode:
        """Returns code for the logit without the bias, which is its last result, after the derivative if asked.

        The backward pass recomputes a logit in several kernels, so its code is repeatable. So is lowered code, which
        is inlined once for each form of tanh. That leaves out the logit's factor, which `exponent_scale_cuda` has.
        """
        *earlier, logit = self._stages
        derivative = expr.derivative(logit)
        if lowered:
            roots = *[lowering.lower(derivative)] * with_derivative, self._lowered[0]
            calls = (x for node in expr.nodes(*roots) if node.op == "call" for x in (node, *node.args))
            return expr.to_cuda(*roots, named=calls, repeatable=True)
        if not with_derivative:
            return expr.to_cuda(logit, named=earlier)
        return expr.to_cuda(derivative, logit, named=(*earlier, derivative), repeatable=True)

    @property
    def has_factor(self) -> bool:
        return self._lowered[1] != expr.ONE

    @property
    def exponent_scale_cuda(self) -> str:
        """The code for log2 e times the factor that lowered code leaves out."""
        log2_e = expr.constant(1.44269504)
        return expr.to_cuda(self._lowered[1] * log2_e if self.has_factor else log2_e).results[0]

    @functools.cached_property
    def _stages(self) -> list[Expr]:
        """The score, and what each modifier before the user's function and the bias makes of it."""
        later = self.function.expr if self.function else None
        exprs = (mod.expr for mod in self.mods if mod != BIAS.score_mod and mod.expr != later)
        return list(itertools.accumulate(exprs, expr.compose, initial=SCORE))

    @functools.cached_property
    def _lowered(self) -> tuple[Expr, Expr]:
        """The lowered logit as a product, whose second factor is left to softmax. A later step needs all of it."""
        logit = lowering.lower(self._stages[-1])
        if self.function or BIAS.score_mod in self.mods:
            return logit, expr.ONE
        return lowering.split_factor(logit, [arg.name for arg in OPTIONS.values() if arg.low > 0])

    @property
    def bias_cuda(self) -> str:
        """The code that takes `score` and `bias` to the logit."""
        return expr.to_cuda(next((mod.expr for mod in self.mods if mod == BIAS.score_mod), SCORE)).results[0]


@functools.cache
def score_mod_for(spec: AttentionSpec) -> ComposedScoreMod:
    """Returns the modifiers of the features that a class has, in the order in which they apply."""
    return ComposedScoreMod(tuple(feature.score_mod for feature in spec.features if feature.score_mod), spec.score_mod)
