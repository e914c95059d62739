"""Wraps a search's Optuna study, and copies its trials to the user's storage."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from flashgen.cache import Trial
from flashgen.errors import ArgumentError, warn
from flashgen.kernels import Variant
from flashgen.problem import Problem
from flashgen.tuning.samplers import sampler_for
from flashgen.tuning.space import SearchSpace

# Samplers learn to avoid pruned trials, and ignore failed ones. A spill is ordinary, and any other failure is a bug.
_STATES = {"ok": TrialState.COMPLETE, "flawed": TrialState.PRUNED}

_logging = threading.Lock()


class Study:
    """Wraps an in-memory study, to ask for variants and tell their trials. `publish` receives each finished trial."""

    def __init__(
        self,
        space: SearchSpace,
        problem: Problem,
        sampler: str | BaseSampler,
        seed: int = 0,
        publish: Callable[[FrozenTrial], None] | None = None,
    ) -> None:
        self._space, self._publish = space, publish
        self._sampler = sampler_for(sampler, space, problem, seed)
        self._running: dict[Variant, optuna.Trial] = {}
        with _quiet():
            self._study = optuna.create_study(sampler=self._sampler, direction="minimize")

    def ask(self, fixed: Variant | None = None) -> Variant | None:
        """Begins a trial of the sampler's choice, or of a fixed variant. Returns None when no config is left."""
        if fixed is not None:
            self._study.enqueue_trial(fixed.config)
        elif self._sampler.is_exhausted(self._study):
            return None
        asked = self._study.ask({"family": self._space.distributions["family"]})
        for knob in self._space.families[asked.params["family"]].knobs:
            match self._space.distributions[knob]:
                case IntDistribution(low=low, high=high, step=step, log=log):
                    asked.suggest_int(knob, low, high, step=step, log=log)
                case CategoricalDistribution(choices=choices):
                    asked.suggest_categorical(knob, choices)
        variant = self._space.variant(asked.params)
        self._running[variant] = asked
        return variant

    def tell(self, variant: Variant, trial: Trial) -> None:
        """Finishes a variant's trial. A trial that was not asked for, such as one from the log, is added."""
        if variant not in self._space.families[variant.family]:
            return  # a winner of nearby sizes joins the finalists, and its knobs need not suit this problem
        state, value = _STATES.get(trial.outcome, TrialState.FAIL), trial.time_ms if trial.outcome == "ok" else None
        notes = {"outcome": trial.outcome, "reason": trial.reason}
        if asked := self._running.pop(variant, None):
            for name, note in notes.items():
                asked.set_user_attr(name, note)
            finished = self._study.tell(asked, value, state)
        else:
            distributions = {name: self._space.distributions[name] for name in variant.config}
            finished = optuna.create_trial(
                state=state, value=value, params=variant.config, distributions=distributions, user_attrs=notes
            )
            self._study.add_trial(finished)
        if self._publish:
            self._publish(finished)


class Storage:
    """Copies each trial once to an Optuna storage. Nothing resumes from it, so its failure stops no search."""

    def __init__(self, storage: object) -> None:
        if not isinstance(storage, str | optuna.storages.BaseStorage):
            raise ArgumentError(f"storage is a {type(storage).__name__}: give a database URL, or an Optuna storage")
        try:
            with _quiet():
                self._storage = optuna.storages.get_storage(storage)
        except Exception as error:  # each database driver raises its own types
            raise ArgumentError(
                f"the storage cannot be opened ({_cause(error)}): give a database URL, such as sqlite:///searches.db"
            ) from None
        self._studies: dict[str, tuple[optuna.Study, set[object]]] = {}
        self._writing = threading.Lock()
        self._warned = False

    def add(self, name: str, trial: FrozenTrial) -> None:
        """Copies a trial to the study of that name, unless an earlier run has."""
        with self._writing:
            try:
                if name not in self._studies:
                    with _quiet():
                        study = optuna.create_study(storage=self._storage, study_name=name, load_if_exists=True)
                    self._studies[name] = study, set(map(_identity, study.get_trials(deepcopy=False)))
                study, stored = self._studies[name]
                if _identity(trial) not in stored:
                    study.add_trial(trial)
                    stored.add(_identity(trial))
            except Exception as error:
                if not self._warned:
                    self._warned = True
                    warn(
                        f"the storage refused a trial ({_cause(error)}). The search goes on, and running it again "
                        "copies what is missing from the trial log"
                    )


def _identity(trial: FrozenTrial) -> object:
    return frozenset(trial.params.items()), trial.state, trial.value


def _cause(error: BaseException) -> str:
    """Returns the database driver's message, which Optuna wraps in a general error."""
    return str(error.__cause__ or error).partition("\n")[0]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences Optuna's logging, and restores the level afterwards because it applies to the whole process."""
    with _logging:
        level = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            yield
        finally:
            optuna.logging.set_verbosity(level)
