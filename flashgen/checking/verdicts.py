"""Putting a binary through the gate in a worker, and remembering what the gate said."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from flashgen.cache import Cache
from flashgen.checking.worker import NoResult, Worker
from flashgen.compiler import Binary
from flashgen.devices import Device
from flashgen.errors import KernelError
from flashgen.kernels import Variant
from flashgen.problem import Problem

Level = Literal["short", "full"]

GATE_VERSION = 2  # raise it when the gate learns to catch more, and every stored verdict lapses
REPEATS = 4
GPU_SECONDS = 60.0
EMULATOR_SECONDS = 900.0
HASHED_BYTES_PER_SECOND = 1e8  # on a slow host, the download included
SAMPLED_ELEMENTS_PER_SECOND = 2e6  # of Q and dO, in float64 on such a host


@dataclass(frozen=True)
class Verdict:
    passed: bool
    level: Level
    on: str  # "hardware" or "emulator"
    error_ratio: float | None = None  # the worst ratio of error to tolerance, if it passed
    reason: str = ""
    gate: int = GATE_VERSION


def deadline(device: Device, kernel_ms: float = 0) -> float:
    """Seconds after which a job that should keep the GPU busy for `kernel_ms` is taken to hang."""
    return GPU_SECONDS + 20 * kernel_ms / 1000 if device.has_clock else EMULATOR_SECONDS


def sampling_seconds(problem: Problem) -> float:
    """For the reference of a few rows of each gradient, which visits every query of two groups of heads."""
    if not problem.backward:
        return 0
    rows = problem.seqlen_q * (2 * problem.kind.group + problem.batch * problem.sinks)
    elements = rows * (problem.head_dim + problem.value_dim)
    return elements / SAMPLED_ELEMENTS_PER_SECOND + problem.nbytes / HASHED_BYTES_PER_SECOND


def run_gate(device: Device, variant: Variant, binary: Binary, level: Level, problem: Problem | None) -> float:
    """The worst ratio of error to tolerance, in this process. Raises KernelError."""
    # A process that only runs kernels reads verdicts, and should not pay for the reference and ml_dtypes.
    from flashgen.checking.gate import check_cases
    from flashgen.checking.workload import check_at_size, crowd

    worst = check_cases(device, variant, binary, level)
    if level == "full" and device.has_clock:
        for sized in (crowd(variant), problem) if problem else (crowd(variant),):
            worst = max(worst, check_at_size(device, variant, binary, sized, REPEATS))
    return worst


def stored_verdict(cache: Cache, device: Device, binary: Binary) -> Verdict | None:
    try:
        verdict = Verdict(**(cache.check(binary, device.gpu, device.executor) or {}))
    except TypeError:
        return None
    return verdict if verdict.gate == GATE_VERSION and isinstance(verdict.passed, bool) else None


def verify(
    worker: Worker,
    cache: Cache,
    device: Device,
    variant: Variant,
    binary: Binary,
    level: Level,
    problem: Problem | None = None,
) -> Verdict:
    """Run the gate and store its verdict. Raises DeviceError if the kernel could not be tried."""
    seconds = deadline(device)
    if problem and device.has_clock:
        runs = (REPEATS + 1) * (2 if problem.backward else 1)
        seconds = deadline(device, runs * variant.estimate(problem).ms) + sampling_seconds(problem)
        seconds += runs * problem.nbytes / HASHED_BYTES_PER_SECOND
    try:
        ratio = worker.run(seconds, run_gate, variant, binary, level, problem)
        verdict = Verdict(True, level, device.executor, error_ratio=round(ratio, 3))
    except KernelError as error:
        verdict = Verdict(False, level, device.executor, reason=str(error))
        if isinstance(error, NoResult):  # it may be the machine's fault, so it is not held against the kernel for good
            return verdict
    cache.store_check(binary, device.gpu, device.executor, dataclasses.asdict(verdict))
    return verdict
