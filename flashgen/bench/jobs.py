"""The benchmark's jobs, which run in the worker process. It holds the buffers of one problem at a time."""

import contextlib
import dataclasses
import gc
import math
from collections.abc import Sequence
from typing import NamedTuple

from flashgen.bench import candidates
from flashgen.bench.mixed import Mix, MixedInputs
from flashgen.bench.peers import PEERS, Unsupported
from flashgen.bench.results import FLASHGEN, Entry
from flashgen.bench.samples import Samples
from flashgen.cache import Cache
from flashgen.checking.compact import BenchmarkInputs
from flashgen.devices import Device
from flashgen.errors import KernelError
from flashgen.problem import Problem
from flashgen.runtime.selection import Choice
from flashgen.tuning import timer

# The tolerance bounds flashgen's own roundings. A peer may round once more without being wrong, so it gets twice that.
PEER_SLACK = 2


class BenchmarkRun(NamedTuple):
    problem: Problem
    choice: Choice | None
    cache: Cache
    estimated_ms: float
    deterministic: bool
    mix: Mix


class _BenchmarkState:
    def __init__(self, device: Device, benchmark: BenchmarkRun) -> None:
        self.benchmark, self._device, self._held = benchmark, device, contextlib.ExitStack()
        self.timed: dict[str, candidates.TimedCandidate] = {}
        problem, mix = benchmark.problem, benchmark.mix
        self._compact = MixedInputs(problem, mix) if mix else BenchmarkInputs(problem)
        workload = self._held.enter_context(timer.rotating_workload(device, self._compact))
        self._calls = timer.span_calls(workload, benchmark.estimated_ms)
        self._samples = Samples(workload, mix)

    def run_once(self, name: str) -> Entry:
        _, choice, cache, _, deterministic, _ = self.benchmark
        if name not in self.timed:
            shared = self._device, self._compact, self._calls
            if name == FLASHGEN and choice:
                candidate = candidates.prepare_flashgen(*shared, choice, cache, self._allocate, deterministic)
            else:
                try:
                    candidate = candidates.prepare_peer(*shared, PEERS[name], deterministic)
                except Unsupported as refusal:
                    return Entry("refused", str(refusal))
            self.timed[name] = candidate
            candidate.stopwatch()
        return self.check(name)

    def check(self, name: str) -> Entry:
        variant = self.benchmark.choice.variant if self.benchmark.choice and name == FLASHGEN else None
        ratio = self._samples.error_ratio(self.timed[name].outputs(), variant)
        if ratio <= (1 if name == FLASHGEN else PEER_SLACK):
            return Entry("ok", self.timed[name].note, error_ratio=round(ratio, 3))
        size = "not finite" if math.isinf(ratio) else f"{ratio:.3g} times the tolerance"
        return Entry("wrong", f"a sampled row's error is {size}")

    def close(self) -> None:
        self.timed.clear()
        gc.collect()  # destroying a CUDA graph during a later capture would invalidate that capture
        self._held.close()
        self._device.synchronize()  # the driver's memory pool now releases its memory, so PyTorch can use it

    def _allocate(self, nbytes: int) -> int:
        address = self._device.allocate(nbytes)
        self._held.callback(self._device.free, address)
        return address


_states: list[_BenchmarkState] = []  # holds at most one item


def _state_for(device: Device, benchmark: BenchmarkRun) -> _BenchmarkState:
    if _states and (_states[0].benchmark.problem, _states[0].benchmark.mix) != (benchmark.problem, benchmark.mix):
        _states.pop().close()
    if not _states:
        _states.append(_BenchmarkState(device, benchmark))
    return _states[0]


def load(device: Device, name: str) -> Entry:
    """Imports a peer. The `reason` of the returned entry is its version, or says why it is absent."""
    try:
        candidates.start_pytorch(device)
        return Entry("ok", PEERS[name].load())
    except Exception as error:  # a build for another PyTorch version can raise almost anything
        return Entry("absent", candidates.reason(error))


def set_up(device: Device, benchmark: BenchmarkRun) -> None:
    """Allocates the buffers. This is a separate job, so that no candidate is blamed if they do not fit."""
    _state_for(device, benchmark)


def run_once(device: Device, benchmark: BenchmarkRun, name: str) -> Entry:
    """Runs a candidate once and checks its output."""
    return _state_for(device, benchmark).run_once(name)


def time_together(
    device: Device, benchmark: BenchmarkRun, names: Sequence[str]
) -> tuple[dict[str, Entry], timer.Comparison]:
    """Times the candidates that have passed, and checks the outputs of their timed launches."""
    state = _state_for(device, benchmark)
    for name in names:  # after a crash, this is a new process in which they have not run yet
        if (entry := state.run_once(name)).status != "ok":
            raise KernelError(f"it passed at first, and then: {entry.reason}")
    stopwatches = [state.timed[name].stopwatch for name in names]
    timer.warm_up(device, stopwatches[0])
    result = timer.interleave(stopwatches)
    entries = {name: state.check(name) for name in names}
    for name, time_ms in zip(names, result.times_ms, strict=True):
        if entries[name].status == "ok":
            entries[name] = dataclasses.replace(entries[name], time_ms=time_ms)
    return entries, result
