"""Predicts untried configs' times with a Gaussian process over the estimator's error."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# These priors are standard deviations of log time. Only their ratios matter, because the trials set the scale.
KNOB_STD = 0.035  # each knob's own effect
INTERACTION_STD = 0.04  # the interactions between knobs
LENGTH_SCALE = 3.0  # the distance, in whole knob ranges, over which interactions are correlated
SLOPE_STD = 0.2  # the fraction by which the estimator overstates or understates differences
NOISE_STD = 0.015  # timing noise, and chance differences between binaries
PRIOR_TRIALS = 4  # the weight of the priors, in trials

LCB_BETA = 2.0  # how many standard deviations the lower confidence bound lies below the mean
FAILURE_PENALTY = 0.05  # what a certain failure adds to log time
FAILURE_NOISE_STD = 0.08  # one failure says little about its neighbours, but many that share a knob's value do


class Surrogate:
    """Models configs by number. Each row of `coordinates` is a knob, with each config's value scaled from 0 to 1."""

    def __init__(self, coordinates: Floats, estimates_ms: Sequence[float]) -> None:
        self._coordinates = coordinates
        self._estimates: Floats = np.log(estimates_ms) - math.log(min(estimates_ms))
        self._variances = self._covariance(np.zeros(len(estimates_ms)), self._estimates)
        self._rows: dict[int, Floats] = {}

    def lower_confidence_bound(self, times_ms: Mapping[int, float], pending: Sequence[int]) -> Floats:
        """Returns the lower confidence bound on each config's log time. A failed trial's time is infinite.

        A pending trial has no time yet, but it already reduces the variance of its neighbours.
        """
        timed = [config for config, time_ms in times_ms.items() if time_ms < math.inf]
        failed = [config for config, time_ms in times_ms.items() if time_ms == math.inf]
        # A Cholesky factor's leading block is the factor of the leading configs, so one serves all three sets.
        seen, count, finished = [*timed, *failed, *pending], len(timed), len(times_ms)
        rows = np.array([self._row(config) for config in seen])
        noises = np.repeat([NOISE_STD, FAILURE_NOISE_STD, NOISE_STD], [count, len(failed), len(pending)])
        whiten = np.linalg.inv(np.linalg.cholesky(rows[:, seen] + np.diag(noises**2)))
        weights = whiten @ rows

        errors = np.log([times_ms[config] for config in timed]) - self._estimates[timed]
        residuals = whiten[:count, :count] @ (errors - errors[:1])
        scale = (PRIOR_TRIALS + residuals @ residuals) / (PRIOR_TRIALS + max(count - 1, 0))
        deviations = np.sqrt(scale * np.maximum(self._variances - np.einsum("ij,ij->j", weights, weights), 0))
        risks = whiten[:finished, count:finished].sum(axis=1) @ weights[:finished]
        means = self._estimates + residuals @ weights[:count]
        lower_confidence_bound: Floats = means - LCB_BETA * deviations + FAILURE_PENALTY * np.clip(risks, 0, 1)
        return lower_confidence_bound

    def _row(self, config: int) -> Floats:
        if config not in self._rows:
            distances = np.abs(self._coordinates - self._coordinates[:, [config]]).sum(axis=0)
            self._rows[config] = self._covariance(distances, self._estimates[config])
        return self._rows[config]

    def _covariance(self, distances: Floats, estimate: Floats | float) -> Floats:
        """Returns the prior covariance. The 1 is for the error that all configs share."""
        knobs = KNOB_STD**2 * (len(self._coordinates) - distances)
        interactions = INTERACTION_STD**2 * np.exp(-distances / LENGTH_SCALE)
        return 1 + (knobs + interactions) + SLOPE_STD**2 * self._estimates * estimate
