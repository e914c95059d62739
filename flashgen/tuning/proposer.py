"""Which config to try next: the estimator's best, then those that the surrogate hopes most of, then Optuna's TPE."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import optuna

from flashgen.kernels import Variant
from flashgen.problem import Problem
from flashgen.tuning.surrogate import FAILURE, Floats, Surrogate

# The surrogate learns from few trials, but leans on the estimator, and its cost grows with their square. TPE does
# neither. So they take turns between these two counts of trials.
TPE_JOINS, SURROGATE_LEAVES = 32, 128
PENALTY = 2.0  # to TPE, a failed config counts as this many times the worst, so that it learns from it
SPILL_MARGIN = 8  # the risk of a spill falls by a factor of e with each so many registers to spare


class Proposer:
    """Offers each candidate once. It may be asked again before it is told of the last."""

    def __init__(self, ranked: Sequence[Variant], problem: Problem, seed: int = 0) -> None:
        """`ranked` holds the feasible variants of one family, best estimate first."""
        self._ranked = ranked
        self._numbers = {variant: number for number, variant in enumerate(ranked)}
        knobs = list(ranked[0].knobs)
        settings = ([getattr(variant, knob) for variant in ranked] for knob in knobs)
        self._points = np.array([np.unique(values, return_inverse=True)[1] for values in settings])
        self._lasts = self._points.max(axis=1, keepdims=True)
        self._axes: dict[str, optuna.distributions.BaseDistribution] = {
            knob: optuna.distributions.IntDistribution(0, int(last))
            for knob, last in zip(knobs, self._lasts.flat, strict=True)
        }
        estimates = [variant.estimate(problem).ms for variant in ranked]
        self._surrogate = Surrogate(self._points / np.maximum(self._lasts, 1), estimates)
        self._tiles = np.array([variant.tile for variant in ranked])
        self._spare = np.array([variant.register_limit - variant.registers for variant in ranked])
        self._spill_risks = np.exp(-self._spare / SPILL_MARGIN)
        self._times_ms: dict[int, float] = {}
        self._pending: list[int] = []
        self._worst_ms = 0.0
        with _quiet():
            self._study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=0))

    def propose(self) -> Variant | None:
        """The next variant, or None when all have been offered."""
        offered = [*self._times_ms, *self._pending]
        if len(offered) == len(self._ranked):
            return None
        if 0 not in offered:
            costs = np.zeros(len(self._ranked))
        elif len(offered) >= SURROGATE_LEAVES or (len(offered) >= TPE_JOINS and len(offered) % 2):
            costs = self._distances_from_tpe()
        else:
            costs = self._surrogate.hopes(self._times_ms, self._pending) + FAILURE * self._spill_risks
        costs[offered] = math.inf
        self._pending.append(int(costs.argmin()))  # a tie goes to the better estimate
        return self._ranked[self._pending[-1]]

    def tell(self, variant: Variant, time_ms: float) -> None:
        """Report a result, proposed or not. A failure's time is infinite."""
        number = self._numbers[variant]
        if number in self._pending:
            self._pending.remove(number)
        self._times_ms[number] = time_ms
        if math.isfinite(time_ms):
            self._worst_ms = max(self._worst_ms, time_ms)
        else:  # most failures are spills, and then the same tile is unlikely to fit in fewer spare registers
            self._spill_risks += (self._tiles == self._tiles[number]).all(axis=1) & (self._spare <= self._spare[number])
        value = time_ms if math.isfinite(time_ms) else PENALTY * self._worst_ms or math.inf
        point = dict(zip(self._axes, self._points[:, number].tolist(), strict=True))
        self._study.add_trial(optuna.create_trial(params=point, distributions=self._axes, value=value))

    def _distances_from_tpe(self) -> Floats:
        """Left to itself, TPE spends most trials on repeats and on infeasible points. So the nearest candidate not
        yet tried takes the place of each point that it asks for, and that is what it is told about."""
        with _quiet():
            asked = self._study.ask(self._axes)
            self._study.tell(asked, state=optuna.trial.TrialState.FAIL)  # TPE ignores failed trials
        wanted = np.array([[asked.params[knob]] for knob in self._axes])
        distances: Floats = (np.abs(self._points - wanted) / (self._lasts + 1)).sum(axis=0)
        return distances


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Optuna's log level is the whole process's, so it is put back."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
