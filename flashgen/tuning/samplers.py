"""The Optuna samplers that choose the next config. Each gives only feasible configs, and none of them twice."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler, RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from flashgen.errors import ArgumentError
from flashgen.kernels import Variant
from flashgen.problem import Problem
from flashgen.tuning.space import FamilySpace, SearchSpace
from flashgen.tuning.surrogate import FAILURE_PENALTY, Floats, Surrogate

# The surrogate model learns from few trials, but relies on the estimator, and its cost is quadratic in the trials. TPE
# has neither limit, so the two alternate between these counts of trials.
TPE_FROM, SURROGATE_UNTIL = 32, 128
SPILL_MARGIN = 8  # the risk of a spill falls by a factor of e for each this many spare registers

Tried = Mapping[int, FrozenTrial]  # one family's trials, running ones included, keyed by config number


class FeasibleSampler(BaseSampler):
    """Wraps any Optuna sampler, which would otherwise spend most trials on repeated or infeasible configs.

    Each point that it asks for is replaced by the nearest untried feasible config, and it is told about that config.
    """

    def __init__(self, space: SearchSpace, base: BaseSampler) -> None:
        self._space, self._base = space, base
        self._stopped = False

    def is_exhausted(self, study: Study) -> bool:
        return self._stopped or not self._open(self._tried(study))

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._space.distributions

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return self._choose(study, trial, self._tried(study, trial.number)).config

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise ValueError(f"{param_name} is not a knob of this trial's family")

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        with self._asking_base():
            self._base.before_trial(study, trial)

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        with self._asking_base():
            try:
                self._base.after_trial(study, trial, state, values)
            except RuntimeError as error:
                if "Study.stop" not in str(error):  # GridSampler calls it when done, but it works only in `optimize`
                    raise
                self._stopped = True

    def _choose(self, study: Study, trial: FrozenTrial, tried: Mapping[str, Tried]) -> Variant:
        latest = study.get_trials(deepcopy=False)[trial.number]  # includes what `before_trial` has set on it
        wanted, names = copy.deepcopy(latest), self._open(tried)
        with self._asking_base():
            joint = self._base.sample_relative(study, wanted, self._base.infer_relative_search_space(study, wanted))

            def sample(param: str, values: Sequence[Any]) -> None:
                distribution = self._space.distributions[param]
                if distribution.single():
                    value = values[0]
                elif (value := joint.get(param)) is None:
                    value = self._base.sample_independent(study, wanted, param, distribution)
                wanted.params[param], wanted.distributions[param] = value, distribution

            sample("family", names)
            if wanted.params["family"] not in names:
                wanted.params["family"] = names[0]
            family = self._space.families[wanted.params["family"]]
            for knob, values in family.values.items():
                sample(knob, values)
            distances = family.distances(wanted.params)
        return _cheapest(family, distances, tried[wanted.params["family"]])[1]

    def _tried(self, study: Study, leave_out: int | None = None) -> dict[str, Tried]:
        tried: dict[str, dict[int, FrozenTrial]] = {name: {} for name in self._space.families}
        for trial in study.get_trials(deepcopy=False):
            if trial.number != leave_out:
                name = trial.params["family"]
                tried[name][self._space.families[name].number(trial.params)] = trial
        return dict(tried)

    def _open(self, tried: Mapping[str, Tried]) -> list[str]:
        """Returns the families that have an untried config."""
        left = (name for name, family in self._space.families.items() if len(tried[name]) < len(family.variants))
        return [name for name in left if name not in self._space.dropped]

    @contextlib.contextmanager
    def _asking_base(self) -> Iterator[None]:
        try:
            yield
        except (ImportError, TypeError, ValueError) as error:
            names = ", ".join(self._space.distributions)
            raise ArgumentError(f"{self._base} cannot sample this search ({error}): its params are {names}") from error


class GuidedSampler(FeasibleSampler):
    """Tries the estimator's best, then the configs that a model of the estimator's error rates highest, then TPE."""

    def __init__(self, space: SearchSpace, problem: Problem, seed: int) -> None:
        super().__init__(space, TPESampler(seed=seed, n_startup_trials=0))
        self._models = {name: _FamilyModel(family, problem) for name, family in space.families.items()}

    def _choose(self, study: Study, trial: FrozenTrial, tried: Mapping[str, Tried]) -> Variant:
        names, count = self._open(tried), sum(map(len, tried.values()))
        for name in names:
            if not tried[name] or (name == names[0] and 0 not in tried[name]):
                return self._space.families[name].variants[0]
        if count >= SURROGATE_UNTIL or (count >= TPE_FROM and count % 2):
            return super()._choose(study, trial, tried)
        errors = {name: error for name in tried if (error := self._models[name].error(tried[name])) is not None}
        assumed = next(iter(errors.values()), 0.0)  # for a family that has no time yet
        bests = []
        for name in names:
            cost, variant = _cheapest(self._space.families[name], self._models[name].costs(tried[name]), tried[name])
            bests.append((cost + errors.get(name, assumed), variant))
        return min(bests, key=lambda best: best[0])[1]


class _FamilyModel:
    """Predicts a family's untried configs from its trials. Families share no model, as a knob's effect differs."""

    def __init__(self, family: FamilySpace, problem: Problem) -> None:
        self._estimates_ms = [variant.estimate(problem).ms for variant in family.variants]
        self._surrogate = Surrogate(family.coordinates, self._estimates_ms)
        self._tiles = np.array([variant.tile_shape for variant in family.variants])
        self._spare = np.array([variant.register_limit - variant.registers for variant in family.variants])

    def error(self, tried: Tried) -> float | None:
        """Returns the log of the first timed config's time over its estimate."""
        ratios = (trial.value / self._estimates_ms[number] for number, trial in tried.items() if trial.value)
        return next(map(math.log, ratios), None)

    def costs(self, tried: Tried) -> Floats:
        """Returns each config's lower confidence bound on log time, less `error`, plus a penalty where it may spill."""
        times_ms = {number: trial.value or math.inf for number, trial in tried.items() if trial.state.is_finished()}
        spill_risks = np.exp(-self._spare / SPILL_MARGIN)
        # Most failures are spills, and then the same tile is unlikely to fit in fewer spare registers.
        for number in (number for number, time_ms in times_ms.items() if time_ms == math.inf):
            spill_risks += (self._tiles == self._tiles[number]).all(axis=1) & (self._spare <= self._spare[number])
        pending = [number for number in tried if number not in times_ms]
        lower_confidence_bound = self._surrogate.lower_confidence_bound(times_ms, pending)
        costs: Floats = lower_confidence_bound + math.log(min(self._estimates_ms)) + FAILURE_PENALTY * spill_risks
        return costs


def _cheapest(family: FamilySpace, costs: Floats, tried: Tried) -> tuple[float, Variant]:
    """Returns the lowest cost among the untried configs, and its variant. A tie goes to the better estimate."""
    costs[list(tried)] = math.inf
    return float(costs.min()), family.variants[int(costs.argmin())]


def sampler_for(choice: str | BaseSampler, space: SearchSpace, problem: Problem, seed: int) -> FeasibleSampler:
    if not isinstance(choice, str):
        return FeasibleSampler(space, choice)
    if choice == "guided":
        return GuidedSampler(space, problem, seed)
    return FeasibleSampler(space, {"tpe": TPESampler, "random": RandomSampler}[choice](seed=seed))
