"""Drives a benchmark. Candidates run in a worker process, so a crash or a hang loses only their own entry."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import replace

from flashgen.bench import jobs
from flashgen.bench.mixed import Mix, parts
from flashgen.bench.results import FLASHGEN, Cell, Entry, Report
from flashgen.cache import Cache
from flashgen.checking import Worker, deadline, sampling_seconds
from flashgen.checking.compact import BenchmarkInputs
from flashgen.devices import Device
from flashgen.errors import DeviceError, DeviceMemoryError, KernelError
from flashgen.kernels import variants
from flashgen.problem import Problem
from flashgen.runtime.selection import first_to_pass
from flashgen.tuning import timer

PEER_SECONDS = 300.0  # allows for importing PyTorch from a network disk, or for compiling
MAX_CRASHES = 3  # each crash costs a new process, and each hang costs the whole timeout
_CRASH = KernelError, DeviceError  # a peer can also end the process, or leave the driver with an error


class Session:
    """Measures problems one at a time, and adds a cell to `report` for each.

    The peers' versions are added to `versions` as they load. The session starts its own worker, unless it is given one
    that has already warmed up the GPU.
    """

    def __init__(
        self,
        device: Device,
        cache: Cache,
        peers: Sequence[str],
        versions: Mapping[str, str],
        deterministic: bool = False,
        worker: Worker | None = None,
    ) -> None:
        self._device, self._cache, self._peers = device, cache, peers
        self._worker = worker or Worker(device.name)
        self._loaded: dict[str, Entry] = {}
        self._crashes: collections.Counter[str] = collections.Counter()
        gpu = device.gpu
        self.report = Report(f"{gpu.name}, {gpu.sms} SMs", gpu.dram_gb_per_s, dict(versions), dict(timer.METHOD))
        self.report.deterministic = deterministic

    def close(self) -> None:
        self._worker.close()

    def measure(self, problem: Problem, model: str = "", mix: Mix = ()) -> Cell:
        entries, choice = {}, None
        try:
            choice = first_to_pass(problem, self._device, self._cache, self._worker)
        except KernelError as error:
            entries[FLASHGEN] = Entry("wrong", str(error))
        variant = choice.variant if choice else variants(problem, self._device.gpu)[0]
        deterministic = self.report.deterministic and problem.backward
        estimated_ms = sum(variant.estimate(part).ms for part in parts(problem, mix))
        benchmark = jobs.BenchmarkRun(problem, choice, self._cache, estimated_ms, deterministic, mix)
        names = [FLASHGEN, *self._peers]
        try:
            self._worker.run_retrying(self._seconds(benchmark), jobs.set_up, benchmark)
        except DeviceMemoryError as error:
            entries = dict.fromkeys(names, Entry("skipped", str(error)))
        entries = {name: entries.get(name) or self._run_once(benchmark, name) for name in names}
        comparison = self._time_together(benchmark, entries)
        timing = (round(comparison.noise, 4), comparison.rounds, comparison.clock_mhz) if comparison else ()
        origin, config = (choice.origin, variant.config) if choice else (None, None)
        cell = Cell(problem, origin, config, entries, model, mix, *timing)
        if problem.sparse:
            cell = replace(cell, density=round(BenchmarkInputs(problem).flops / max(problem.flops, 1), 4))
        self.report.cells.append(cell)
        return cell

    def _seconds(self, benchmark: jobs.BenchmarkRun, peers: int = 0) -> float:
        on_host = 2 * sampling_seconds(benchmark.problem) + peers * PEER_SECONDS  # the peers have samples of their own
        return deadline(self._device, 20 * (1 + peers) * benchmark.estimated_ms) + on_host

    def _load(self, name: str) -> Entry:
        if name not in self._loaded:
            try:
                self._loaded[name] = self._worker.run(PEER_SECONDS, jobs.load, name)
            except _CRASH as error:
                self._loaded[name] = Entry("crashed", f"on import: {error}")
            if self._loaded[name].status == "ok":
                self.report.versions[name] = self._loaded[name].reason
        return self._loaded[name]

    def _run_once(self, benchmark: jobs.BenchmarkRun, name: str) -> Entry:
        if name != FLASHGEN:
            if self._load(name).status != "ok":
                return self._load(name)
            if self._crashes[name] >= MAX_CRASHES:
                return Entry("skipped", f"it has crashed {MAX_CRASHES} times")
        try:
            return self._worker.run(self._seconds(benchmark, name != FLASHGEN), jobs.run_once, benchmark, name)
        except DeviceMemoryError as error:
            return Entry("refused", str(error))
        except _CRASH as error:
            return self._crashed(name, error)

    def _crashed(self, name: str, error: Exception) -> Entry:
        self._crashes[name] += 1
        return Entry("crashed", str(error))

    def _time_together(self, benchmark: jobs.BenchmarkRun, entries: dict[str, Entry]) -> timer.Comparison | None:
        """Adds times to the entries. If timing them together crashes, each runs alone to find the cause."""

        def run(names: list[str]) -> tuple[dict[str, Entry], timer.Comparison]:
            seconds = self._seconds(benchmark, len(set(names) - {FLASHGEN}))
            return self._worker.run(seconds, jobs.time_together, benchmark, names)

        while names := [name for name, entry in entries.items() if entry.status == "ok"]:
            try:
                timed, comparison = run(names)
            except _CRASH as together:
                for name in names:
                    try:
                        run([name])
                    except _CRASH as error:
                        entries[name] = self._crashed(name, error)
                if all(entries[name].status == "ok" for name in names):
                    entries.update(dict.fromkeys(names, Entry("crashed", f"only beside the others: {together}")))
            else:
                entries.update(timed)
                return comparison
        return None
