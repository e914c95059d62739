"""The search for the fastest correct variant. Only this package imports Optuna."""

import os
from typing import TYPE_CHECKING

from flashgen.cache import Cache, Winner
from flashgen.devices import default_device_name, open_device
from flashgen.errors import ArgumentError
from flashgen.forks import fork_guard
from flashgen.problem import Problem
from flashgen.tuning.job_scheduler import Job, JobScheduler
from flashgen.tuning.plan import SearchPlan, checked_plan
from flashgen.tuning.runners import LocalRunner, SearchRunner
from flashgen.tuning.search import Progress, Search, require_tunable

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler
    from optuna.storages import BaseStorage

__all__ = [
    "Job",
    "JobScheduler",
    "LocalRunner",
    "Progress",
    "Search",
    "SearchPlan",
    "SearchRunner",
    "checked_plan",
    "effective_winner",
    "require_tunable",
    "tune",
]


@fork_guard()
def tune(
    problem: Problem,
    *,
    device: object = None,
    trials: int | None = None,
    budget: float | None = None,
    cache: str | os.PathLike[str] | None = None,
    sampler: "str | BaseSampler | None" = None,
    storage: "str | BaseStorage | None" = None,
) -> Winner:
    """Search for a problem's fastest correct kernel, store it, and return the stored winner.

    `trials` counts distinct configs, those of earlier runs included. `budget` is in seconds. It starts once each
    family's default has been tried, and the finalists are ranked and checked after it. With neither, there are 40
    trials. `sampler` is any Optuna sampler, or "guided" (the default), "tpe" or "random". `storage` is an Optuna
    storage or its URL, which also gets every trial.
    """
    if not isinstance(problem, Problem):
        raise ArgumentError(f"tune takes a flashgen.Problem, not a {type(problem).__name__}")
    plan, store = checked_plan(trials, budget, sampler, storage), Cache(cache, strict=False)
    with LocalRunner(open_device(default_device_name() if device is None else device)) as runner:
        return effective_winner(runner.search(problem, store, plan, lambda progress: None), store)


def effective_winner(found: Winner, cache: Cache) -> Winner:
    """Returns the search's result or, if that is an estimate, the cache's measurement for the same bucket."""
    if found.origin == "estimated":
        for stored in cache.winners_for(found.problem, found.gpu):
            if stored.origin == "measured" and stored.problem.bucket == found.problem.bucket:
                return stored
    return found
