"""The search for the fastest correct variant. Only this package imports Optuna."""

import math
import os

from flashgen.cache import Cache, Winner
from flashgen.devices import default_device_name, open_device
from flashgen.errors import ArgumentError
from flashgen.problem import Problem
from flashgen.scalars import real, whole
from flashgen.tuning.fleet import Fleet, Job
from flashgen.tuning.search import Progress, Search, require_tunable
from flashgen.tuning.stations import LocalStation, Station

__all__ = [
    "DEFAULT_TRIALS",
    "Fleet",
    "Job",
    "LocalStation",
    "Progress",
    "Search",
    "Station",
    "limits",
    "require_tunable",
    "standing_winner",
    "tune",
]

DEFAULT_TRIALS = 40


def tune(
    problem: Problem,
    *,
    device: object = None,
    trials: int | None = None,
    budget: float | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> Winner:
    """Search for a problem's fastest correct kernel, store it, and return the stored winner.

    `trials` counts distinct configs, those of earlier runs included. `budget` ends the search after that many seconds;
    the finalists are checked and ranked after it. With neither, there are 40 trials.
    """
    if not isinstance(problem, Problem):
        raise ArgumentError(f"tune takes a flashgen.Problem, not a {type(problem).__name__}")
    trials, budget = limits(trials, budget)
    store = Cache(cache, strict=False)
    opened = open_device(default_device_name() if device is None else device)
    return standing_winner(Search(problem, opened, store, lambda progress: None).run(trials, budget), store)


def limits(trials: object, budget: object) -> tuple[int | None, float | None]:
    """The checked limits of a search."""
    count = None if trials is None else whole("trials", trials)
    seconds = None if budget is None else real("budget (in seconds)", budget)
    if count is not None and count < 1:
        raise ArgumentError(f"trials is {count}: it must be a whole number, 1 or more")
    if seconds is not None and not 0 < seconds < math.inf:
        raise ArgumentError(f"budget is {seconds}: it must be a positive number of seconds")
    return DEFAULT_TRIALS if count is None and seconds is None else count, seconds


def standing_winner(found: Winner, cache: Cache) -> Winner:
    """The search's result, unless it is an estimate and the cache holds a measurement of the same bucket."""
    if found.origin == "estimated":
        for stored in cache.winners_for(found.problem, found.gpu):
            if stored.origin == "measured" and stored.problem.bucket == found.problem.bucket:
                return stored
    return found
