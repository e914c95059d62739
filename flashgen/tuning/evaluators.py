"""Evaluates candidates, by timing them on a GPU or by the estimator on a device that has no clock."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from flashgen.cache.winners import Origin
from flashgen.checking import CHECK_VERSION, Hang, Worker, deadline, function_seconds, run_check, sampling_seconds
from flashgen.compiler import Binary
from flashgen.devices import Device
from flashgen.errors import DeviceError, KernelError
from flashgen.kernels import Variant
from flashgen.problem import Problem
from flashgen.tuning import timer

Built = tuple[Variant, Binary]

# Once a search has seen how long the short check takes, a candidate that hangs in it costs only this long.
HANG_SECONDS, HANG_FACTOR = 10.0, 5


class Ranking(NamedTuple):
    times_ms: list[float]  # in the order given
    noise: float  # the fraction by which the first must be beaten
    method: dict[str, Any]


class Evaluator(ABC):
    origin: ClassVar[Origin]
    finalists: ClassVar[int]  # how many of the best trials are ranked again at the end

    def __init__(self, problem: Problem, device: Device, worker: Worker) -> None:
        self.problem, self.device, self.worker = problem, device, worker

    @abstractmethod
    def stamp(self, variant: Variant) -> str:
        """Returns what a logged trial depends on, besides its binary."""

    @abstractmethod
    def trial(self, variant: Variant, binary: Binary, best_ms: float = math.inf) -> float:
        """Returns a candidate's time in ms. A KernelError fails only this trial."""

    @abstractmethod
    def final(self, candidates: Sequence[Built]) -> Ranking:
        """Ranks the finalists against each other."""

    @abstractmethod
    def require_healthy(self, passed: Built) -> None:
        """Raises DeviceError if a kernel that passed earlier now fails, because the fault is then the GPU's."""


class EstimateEvaluator(Evaluator):
    """Ranks by the estimator. Nothing runs until the correctness check, and the best candidate that passes it wins."""

    origin = "estimated"
    finalists = 1

    def stamp(self, variant: Variant) -> str:
        return f"{variant.estimate(self.problem).ms:.6g}"

    def trial(self, variant: Variant, binary: Binary, best_ms: float = math.inf) -> float:
        return variant.estimate(self.problem, binary.registers).ms

    def final(self, candidates: Sequence[Built]) -> Ranking:
        return Ranking([self.trial(*built) for built in candidates], 0, {"method": "estimator"})

    def require_healthy(self, passed: Built) -> None:
        """Does nothing, because an emulated GPU cannot become faulty."""


class TimingEvaluator(Evaluator):
    """Checks and times each trial in the worker, and times the best few against each other at the end."""

    origin = "measured"
    finalists = 8
    _last_good: Built | None = None
    _slowest_check_seconds = 0.0

    def stamp(self, variant: Variant) -> str:
        values = self.problem.values_digest
        return f"gate{CHECK_VERSION}-timer{timer.METHOD['version']}" + (f"-values{values}" if values else "")

    def trial(self, variant: Variant, binary: Binary, best_ms: float = math.inf) -> float:
        inherited = self.worker.running
        if not inherited and self._last_good:
            self.require_healthy(self._last_good)
        seconds = deadline(self.device, 20 * variant.estimate(self.problem).ms) + sampling_seconds(self.problem)
        try:
            self._short_check(variant, binary)
            time_ms = self.worker.run_retrying(seconds, timer.time_trial, variant, binary, self.problem, best_ms)
        except KernelError as error:
            if isinstance(error, Hang) or not inherited:
                raise
            return self.trial(variant, binary, best_ms)  # an earlier candidate may have done the damage
        self._last_good = variant, binary
        return time_ms

    def final(self, candidates: Sequence[Built]) -> Ranking:
        round_ms = 2 * sum(variant.estimate(self.problem).ms for variant, _ in candidates)
        seconds = deadline(self.device, 10 * round_ms)
        comparison = self.worker.run_retrying(seconds, timer.time_finalists, candidates, self.problem)
        details = {"rounds": comparison.rounds, "noise": round(comparison.noise, 4), "clock_mhz": comparison.clock_mhz}
        return Ranking(comparison.times_ms, comparison.noise, {**timer.METHOD, **details})

    def _short_check(self, variant: Variant, binary: Binary) -> None:
        seconds = deadline(self.device) + function_seconds(variant.spec)
        if self._slowest_check_seconds:
            seconds = min(seconds, HANG_SECONDS + HANG_FACTOR * self._slowest_check_seconds)
        self.worker.run_retrying(seconds, run_check, variant, binary, "short", None)
        self._slowest_check_seconds = max(self._slowest_check_seconds, self.worker.job_seconds)

    def require_healthy(self, passed: Built) -> None:
        seconds = deadline(self.device) + function_seconds(passed[0].spec)
        try:
            self.worker.run_retrying(seconds, run_check, *passed, "short", None)
        except KernelError as error:
            raise DeviceError(
                f"{self.device.name} now fails a kernel that it passed before ({error}): "
                "check the GPU with `flashgen doctor`, then run the same command to resume"
            ) from None


def evaluator_for(problem: Problem, device: Device, worker: Worker) -> Evaluator:
    return (TimingEvaluator if device.has_clock else EstimateEvaluator)(problem, device, worker)
