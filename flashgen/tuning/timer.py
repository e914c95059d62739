"""Times kernels on a GPU. These functions run in the worker process.

Every candidate gets the same conditions: random inputs, enough rotating buffers to overflow the L2 cache, and a CUDA
graph replay between two events, so that no Python runs inside a timed span.
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flashgen.checking.compact import BenchmarkInputs, Widths
from flashgen.checking.workload import DeviceArrays
from flashgen.compiler import Binary
from flashgen.devices import Device, Timing
from flashgen.errors import KernelError
from flashgen.kernels import Variant
from flashgen.problem import Problem

WARM_UP_SECONDS = 3.0  # clocks swing for about this long
MAX_COPIES = 256
MIN_SPAN_MS = 0.05
TRIAL_SECONDS = 0.04
LONG_MS = 50.0  # launches this long vary little
EARLY_STOP_RATIO = 1.5  # timing stops early for a trial that takes this many times the best
SAMPLED_SHARE = 0.25  # a sparse problem's work is counted from a few rows, and may be only this share of that
BOOST = 1.3  # how far a clock can be above its published figure
COMPARISON_SECONDS = 10.0
COMPARISON_PRECISION = 0.005
MIN_ROUNDS, MAX_ROUNDS = 7, 200

METHOD = {
    "method": "median of graph replays",
    "l2": f"up to {MAX_COPIES} sets of buffers rotate past twice its size",
    "version": 1,  # raise it when times stop being comparable, so that every logged trial lapses
}

Stopwatch = Callable[[], Timing]


class ImpossibleTime(KernelError):
    """The measured time would need more than the GPU's peak throughput."""


@dataclass(frozen=True)
class Comparison:
    """Holds the finalists' times, in the order given. Times that differ by less than the fraction `noise` are a tie."""

    times_ms: list[float]
    noise: float
    rounds: int
    clock_mhz: int | None


def rotating_workload(device: Device, compact: BenchmarkInputs) -> DeviceArrays:
    """Allocates enough copies of the buffers that no launch finds its inputs in L2."""
    size, l2 = compact.nbytes, device.gpu.l2_bytes
    return DeviceArrays(device, compact, 1 if size > 4 * l2 else min(math.ceil(2 * l2 / size) + 1, MAX_COPIES))


_workloads: dict[tuple[Device, Problem, str, Widths], DeviceArrays] = {}


def _workload(device: Device, problem: Problem, widths: Widths) -> DeviceArrays:
    """Returns a problem's buffers, which all of its trials share until the final ranking or the next problem."""
    key = device, problem, problem.values_digest, widths
    if any(held[:3] != key[:3] for held in _workloads):
        _free_workloads()
    if key not in _workloads:
        _workloads[key] = rotating_workload(device, BenchmarkInputs(problem, widths))
    return _workloads[key]


def _free_workloads() -> None:
    while _workloads:
        _workloads.popitem()[1].close()


def span_calls(workload: DeviceArrays, estimated_ms: float) -> list[list[int]]:
    """Returns the calls of one timed span: whole rotations through the copies, long enough for events to resolve."""
    return workload.calls * math.ceil(MIN_SPAN_MS / (estimated_ms * len(workload.calls)))


_warm: set[Device] = set()


def warm_up(device: Device, stopwatch: Stopwatch) -> None:
    """Warms up the GPU, once for each device in a process."""
    if device not in _warm:
        _warm.add(device)
        end = time.monotonic() + WARM_UP_SECONDS
        while time.monotonic() < end:
            stopwatch()


def _stopwatch(device: Device, variant: Variant, binary: Binary, problem: Problem) -> Stopwatch:
    workload = _workload(device, problem, (variant.width, variant.value_width))
    launcher = workload.bind(variant, binary)
    workload.run_fresh(launcher)
    stopwatch = device.stopwatch(launcher, span_calls(workload, variant.estimate(problem).ms))
    warm_up(device, stopwatch)
    return stopwatch


def _require_possible(ms: float, device: Device, inputs: BenchmarkInputs) -> float:
    gpu, problem = device.gpu, inputs.problem
    flops = inputs.flops * (SAMPLED_SHARE if problem.sparse else 1)
    fastest_ms = flops / (gpu.peak_flops(problem.dtype) * gpu.sms * gpu.clock_ghz * 1e6 * BOOST)
    if ms <= fastest_ms:
        raise ImpossibleTime(f"its time of {ms:.4g} ms is beyond the GPU's peak, so it cannot have done the work")
    return ms


def time_trial(device: Device, variant: Variant, binary: Binary, problem: Problem, best_ms: float) -> float:
    """Returns the median time in ms, after checking what the timed launches wrote."""
    stopwatch = _stopwatch(device, variant, binary, problem)
    end = time.monotonic() + TRIAL_SECONDS
    samples = [stopwatch().ms for _ in range(3)]
    wanted = 10 if samples[-1] < LONG_MS else 3
    while min(samples) < EARLY_STOP_RATIO * best_ms and (len(samples) < wanted or time.monotonic() < end):
        samples.append(stopwatch().ms)
    workload = _workload(device, problem, (variant.width, variant.value_width))
    workload.check_samples(variant)
    return _require_possible(statistics.median(samples), device, workload.compact)


def time_finalists(device: Device, candidates: Sequence[tuple[Variant, Binary]], problem: Problem) -> Comparison:
    """Times the finalists against each other, because the best of many single timings is partly luck."""
    result = interleave([_stopwatch(device, variant, binary, problem) for variant, binary in candidates])
    inputs = next(iter(_workloads.values())).compact
    _free_workloads()  # the correctness check needs the memory
    _require_possible(min(result.times_ms), device, inputs)
    return result


def interleave(stopwatches: Sequence[Stopwatch]) -> Comparison:
    """Times in shuffled rounds until each ratio to the first has converged. The first runs twice, as a control."""
    timed = [*stopwatches, stopwatches[0]]
    order, shuffler = list(range(len(timed))), random.Random(0)
    every: list[list[Timing]] = []
    end = time.monotonic() + COMPARISON_SECONDS
    while True:
        shuffler.shuffle(order)
        timings = {index: timed[index]() for index in order}
        every.append([timings[index] for index in range(len(timed))])
        steady = [timings for timings in every if not any(timing.throttled for timing in timings)]
        settled = len(steady) >= MIN_ROUNDS and _uncertainty(steady) < COMPARISON_PRECISION
        if settled or len(every) == MAX_ROUNDS or (len(every) >= 3 and time.monotonic() > end):
            break
    rounds = steady if len(steady) >= MIN_ROUNDS else every  # a GPU that always throttles is timed as it is
    *ratios, control = (math.exp(statistics.median(index)) for index in _log_ratios(rounds))
    first_ms = statistics.median(timings[0].ms for timings in rounds)
    noise = max(abs(control - 1), 2 * _uncertainty(rounds))
    return Comparison([first_ms * ratio for ratio in (1, *ratios)], noise, len(rounds), rounds[-1][0].clock_mhz)


def _log_ratios(rounds: list[list[Timing]]) -> list[list[float]]:
    """Returns each candidate's log ratio to the first within each round, so that clock drift cancels."""
    return [[math.log(timings[index].ms / timings[0].ms) for timings in rounds] for index in range(1, len(rounds[0]))]


def _uncertainty(rounds: list[list[Timing]]) -> float:
    """Returns the largest standard error of a median ratio. A median's is sqrt(pi / 2) times a mean's."""
    spread: float = max(statistics.stdev(index) for index in _log_ratios(rounds))
    return spread * math.sqrt(math.pi / 2 / len(rounds))
