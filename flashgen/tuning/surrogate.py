"""What the trials so far say of the configs not yet tried: a Gaussian process over the estimator's error."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# What is assumed before any trial, as spreads of the log of time. Only their ratios matter: the trials set the scale.
KNOB = 0.035  # of each knob's own effect
JOINT = 0.04  # of what knobs do only together
REACH = 3.0  # how many whole knobs apart two configs still share that
SLOPE = 0.2  # of the share by which the estimator overstates or understates its differences
NOISE = 0.015  # of a timing, and of a binary's luck
ASSUMED_TRIALS = 4  # the weight of those figures against the trials

OPTIMISM = 2.0  # standard deviations
FAILURE = 0.05  # what a sure failure adds to the log of time
FAILURE_NOISE = 0.08  # one failure says little of its neighbours, but many that share a knob's value do


class Surrogate:
    """Configs are numbers here. Rows of `places` are knobs, and hold each config's value on a scale from 0 to 1."""

    def __init__(self, places: Floats, estimates_ms: Sequence[float]) -> None:
        self._places = places
        self._estimates: Floats = np.log(estimates_ms) - math.log(min(estimates_ms))
        self._variances = self._covariance(np.zeros(len(estimates_ms)), self._estimates)
        self._rows: dict[int, Floats] = {}

    def hopes(self, times_ms: Mapping[int, float], pending: Sequence[int]) -> Floats:
        """The log of how fast each config could plausibly be. A failure's time is infinite.

        A pending trial has no time yet, but it will answer for its neighbours, so less is hoped of them.
        """
        timed = [config for config, time_ms in times_ms.items() if time_ms < math.inf]
        failed = [config for config, time_ms in times_ms.items() if time_ms == math.inf]
        # A Cholesky factor's leading block is the factor of the leading configs, so one serves all three sets.
        seen, count, finished = [*timed, *failed, *pending], len(timed), len(times_ms)
        rows = np.array([self._row(config) for config in seen])
        noises = np.repeat([NOISE, FAILURE_NOISE, NOISE], [count, len(failed), len(pending)])
        whiten = np.linalg.inv(np.linalg.cholesky(rows[:, seen] + np.diag(noises**2)))
        weights = whiten @ rows

        errors = np.log([times_ms[config] for config in timed]) - self._estimates[timed]
        surprises = whiten[:count, :count] @ (errors - errors[:1])
        scale = (ASSUMED_TRIALS + surprises @ surprises) / (ASSUMED_TRIALS + max(count - 1, 0))
        spreads = np.sqrt(scale * np.maximum(self._variances - np.einsum("ij,ij->j", weights, weights), 0))
        risks = whiten[:finished, count:finished].sum(axis=1) @ weights[:finished]
        means = self._estimates + surprises @ weights[:count]
        hopes: Floats = means - OPTIMISM * spreads + FAILURE * np.clip(risks, 0, 1)
        return hopes

    def _row(self, config: int) -> Floats:
        if config not in self._rows:
            distances = np.abs(self._places - self._places[:, [config]]).sum(axis=0)
            self._rows[config] = self._covariance(distances, self._estimates[config])
        return self._rows[config]

    def _covariance(self, distances: Floats, estimate: Floats | float) -> Floats:
        """The 1 is for the error that all configs share."""
        alike = KNOB**2 * (len(self._places) - distances) + JOINT**2 * np.exp(-distances / REACH)
        return 1 + alike + SLOPE**2 * self._estimates * estimate
