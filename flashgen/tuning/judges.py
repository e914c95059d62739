"""How candidates are ranked: by the clock on a GPU, and by the estimator on a device that has none."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from flashgen.checking import CHECK_VERSION, Hang, Worker, deadline, run_check, sampling_seconds
from flashgen.compiler import Binary
from flashgen.devices import Device
from flashgen.errors import DeviceError, KernelError
from flashgen.kernels import Variant
from flashgen.problem import Problem
from flashgen.tuning import timer

Built = tuple[Variant, Binary]

# Once a search has seen how long the short gate takes, a candidate that hangs in it costs only this long.
HANG_SECONDS, HANG_FACTOR = 10.0, 5


class Ranking(NamedTuple):
    times_ms: list[float]  # in the order given
    noise: float  # the share by which the first must be beaten
    method: dict[str, Any]


class Estimates:
    """Nothing runs until the gate, and the first in rank order to pass it wins."""

    origin: ClassVar[Literal["measured", "estimated"]] = "estimated"
    finalists: ClassVar[int] = 1

    def __init__(self, problem: Problem, device: Device, worker: Worker) -> None:
        self.problem, self.device, self.worker = problem, device, worker

    def stamp(self, variant: Variant) -> str:
        """What a logged trial depends on, besides its binary."""
        return f"{variant.estimate(self.problem).ms:.6g}"

    def trial(self, variant: Variant, binary: Binary, best_ms: float = math.inf) -> float:
        return variant.estimate(self.problem, binary.registers).ms

    def require_healthy(self, passed: Built) -> None:
        """Raises DeviceError if a kernel that was right is no longer, because the fault is then the GPU's."""

    def final(self, entrants: Sequence[Built]) -> Ranking:
        return Ranking([self.trial(*built) for built in entrants], 0, {"method": "estimator"})


class Measurements(Estimates):
    """Each trial is checked and timed in the worker, and the best few race at the end."""

    origin = "measured"
    finalists = 8
    _last_good: Built | None = None
    _slowest_check_seconds = 0.0

    def stamp(self, variant: Variant) -> str:
        return f"gate{CHECK_VERSION}-timer{timer.METHOD['version']}"

    def trial(self, variant: Variant, binary: Binary, best_ms: float = math.inf) -> float:
        """Raises KernelError, which costs this one trial."""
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

    def final(self, entrants: Sequence[Built]) -> Ranking:
        round_ms = 2 * sum(variant.estimate(self.problem).ms for variant, _ in entrants)
        race = self.worker.run_retrying(deadline(self.device, 10 * round_ms), timer.race, entrants, self.problem)
        details = {"rounds": race.rounds, "noise": round(race.noise, 4), "clock_mhz": race.clock_mhz}
        return Ranking(race.times_ms, race.noise, {**timer.METHOD, **details})

    def _short_check(self, variant: Variant, binary: Binary) -> None:
        seconds = deadline(self.device)
        if self._slowest_check_seconds:
            seconds = min(seconds, HANG_SECONDS + HANG_FACTOR * self._slowest_check_seconds)
        self.worker.run_retrying(seconds, run_check, variant, binary, "short", None)
        self._slowest_check_seconds = max(self._slowest_check_seconds, self.worker.job_seconds)

    def require_healthy(self, passed: Built) -> None:
        try:
            self.worker.run_retrying(deadline(self.device), run_check, *passed, "short", None)
        except KernelError as error:
            raise DeviceError(
                f"{self.device.name} now fails a kernel that it passed before ({error}): "
                "check the GPU with `flashgen doctor`, then run the same command to resume"
            ) from None


def judge_for(problem: Problem, device: Device, worker: Worker) -> Estimates:
    return (Measurements if device.has_clock else Estimates)(problem, device, worker)
