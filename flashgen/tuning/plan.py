"""Validates the options of a search: its limits, its sampler and its Optuna storage."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flashgen.errors import ArgumentError
from flashgen.scalars import real, shown, whole

if TYPE_CHECKING:  # the worker imports this package too, and has no use for Optuna
    from optuna.samplers import BaseSampler
    from optuna.trial import FrozenTrial

DEFAULT_TRIALS = 40
SAMPLERS = "guided", "tpe", "random"


@dataclass(frozen=True)
class SearchPlan:
    trials: int | None = None  # the total, including those of earlier runs
    seconds: float | None = None  # the budget for the trials that follow the defaults
    sampler: "str | BaseSampler" = SAMPLERS[0]
    publish: "Callable[[str, FrozenTrial], None] | None" = None  # gets each finished trial, with its study's name


def checked_plan(trials: object, budget: object, sampler: Any = None, storage: object = None) -> SearchPlan:
    """Returns the plan for a user's arguments. The storage is opened last, so a mistake leaves no database behind."""
    from optuna.samplers import BaseSampler

    from flashgen.tuning.study import Storage

    count = None if trials is None else whole("trials", trials)
    seconds = None if budget is None else real("budget (in seconds)", budget)
    if count is not None and count < 1:
        raise ArgumentError(f"trials is {shown(count)}: it must be a whole number, 1 or more")
    if seconds is not None and not 0 < seconds < math.inf:
        raise ArgumentError(f"budget is {seconds}: it must be a positive number of seconds")
    if isinstance(sampler, str):
        sampler = sampler.strip().lower()
        if sampler not in SAMPLERS:
            raise ArgumentError(f"there is no sampler {shown(sampler)}: use one of {', '.join(SAMPLERS)}")
    elif not isinstance(sampler, BaseSampler | None):
        raise ArgumentError(
            f"sampler is a {type(sampler).__name__}: give an instance of an Optuna sampler, such as "
            f"optuna.samplers.TPESampler(), or one of {', '.join(SAMPLERS)}"
        )
    return SearchPlan(
        DEFAULT_TRIALS if count is None and seconds is None else count,
        seconds,
        SAMPLERS[0] if sampler is None else sampler,
        None if storage is None else Storage(storage).add,
    )
