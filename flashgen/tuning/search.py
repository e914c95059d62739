"""One search, from the first trial to the stored winner."""

import collections
import contextlib
import dataclasses
import itertools
import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from flashgen.cache import Cache, Trial, Winner
from flashgen.checking import Verdict, Worker, stored_verdict, verify
from flashgen.compiler import Binary, binary_key, nvrtc_version
from flashgen.devices import Device, device_serial
from flashgen.errors import ArgumentError, CompileError, DeviceMemoryError, FlashgenWarning, KernelError
from flashgen.gpus import GIB, Gpu
from flashgen.kernels import Variant, default_variant, describe, stored_variant, variants
from flashgen.kernels.copy import COPY_NAME, copy_source
from flashgen.problem import Problem
from flashgen.tuning.compiling import Compilation, compile_threads, sharing_cores
from flashgen.tuning.judges import Built, Ranking, judge_for
from flashgen.version import __version__

MAX_REJECTED_FINALISTS = 8


@dataclass(frozen=True)
class Progress:
    """Where a search stands. `resumed` of the finished trials came from the log."""

    finished: int
    planned: int
    resumed: int
    best_ms: float
    stage: str


class Stopped(Exception):
    """The search was told to stop."""


class Search:
    def __init__(self, problem: Problem, device: Device, cache: Cache, report: Callable[[Progress], None]) -> None:
        from flashgen.tuning.proposer import Proposer  # the worker imports this package too, and has no use for Optuna

        require_tunable(problem, device.gpu)
        self._problem, self._device, self._cache, self._report = problem, device, cache, report
        self._worker = Worker(device.name)
        self._judge = judge_for(problem, device, self._worker)
        self._ranked = variants(problem, device.gpu)
        self._proposer = Proposer(self._ranked, problem)
        self._log = cache.trial_log(problem, device.gpu, device.executor)
        self._serial = device_serial(device)
        self._stopped = False
        self._trials = self._resume()
        self._resumed = self._planned = len(self._trials)
        self._tolerates_flaws = False

    def run(self, trials: int | None, seconds: float | None) -> Winner:
        """Search until there are that many trials in all, or the time is up, and store the winner."""
        end = time.monotonic() + (math.inf if seconds is None else seconds)
        self._planned = max(min(trials or len(self._ranked), len(self._ranked)), len(self._trials))
        with self._worker, sharing_cores():
            self._progress("compiling the default")
            default = default_variant(self._problem, self._device.gpu, self._cache.build_kernel)
            self._tolerates_flaws = default[1].flaw is not None  # there must still be a winner
            if default[0] not in self._trials:
                self._try(default[0], lambda: default[1])
            self._explore(end)
            self._worker.close()  # the gate needs the timer's memory, and a context that no candidate has touched
            winner = self._decide(default)
        self._cache.build(copy_source(), self._device.gpu.target, COPY_NAME)  # a strict process cannot
        self._cache.store_winner(winner)
        return winner

    def stop(self) -> None:
        """From another thread: kill the kernel that is running, and make `run` raise. Finished trials stay logged."""
        self._stopped = True
        self._worker.close()

    def _resume(self) -> dict[Variant, Trial]:
        by_config = {describe(variant.config): variant for variant in self._ranked}
        found = {}
        for trial in self._log.read():
            variant = by_config.get(describe({"family": "", **trial.config}))
            # Two GPUs of a model can differ by more than good configs do, so another's times are taken again.
            if variant and trial.key == self._key(variant) and trial.serial in ("", self._serial):
                found[variant] = trial
        for variant, trial in found.items():
            self._proposer.tell(variant, trial.time_ms)
        return found

    def _explore(self, end: float) -> None:
        pending: collections.deque[Compilation] = collections.deque()
        try:
            while time.monotonic() < end:
                room = max(min(compile_threads(), self._planned - len(self._trials)) - len(pending), 0)
                pending.extend(map(Compilation, itertools.islice(iter(self._proposer.propose, None), room)))
                if not pending:
                    break
                self._try(pending[0].variant, pending[0].result)
                pending.popleft()
        finally:
            for compilation in pending:  # the interpreter must not shut down under NVRTC
                compilation.wait()

    def _try(self, variant: Variant, compiled: Callable[[], Binary]) -> None:
        self._progress(str(variant))
        trial = Trial(variant.config, self._key(variant), "ok")
        try:
            binary = compiled()
            if binary.flaw and not self._tolerates_flaws:
                trial = dataclasses.replace(trial, outcome="flawed", reason=binary.flaw)
            else:
                time_ms = self._judge.trial(variant, binary, self._best_ms)
                trial = dataclasses.replace(trial, time_ms=time_ms, serial=self._serial)
        except CompileError as error:
            trial = dataclasses.replace(trial, outcome="not compiled", reason=str(error))
        except KernelError as error:
            trial = dataclasses.replace(trial, outcome="failed", reason=str(error))
        self._proposer.tell(variant, trial.time_ms)
        self._record(variant, trial)

    def _record(self, variant: Variant, trial: Trial) -> None:
        if self._stopped and trial.outcome == "failed":  # it was killed, and is not to blame
            raise Stopped
        self._trials[variant] = trial
        self._log.append(trial)
        warn_if_rejected(trial, self._device.gpu)

    def _reject(self, variant: Variant, reason: str) -> None:
        self._record(variant, Trial(variant.config, self._key(variant), "failed", reason=reason))

    def _decide(self, default: Built) -> Winner:
        """Gate the finalists and rank them afresh. The incumbent stays unless it is beaten by more than the noise."""
        verdicts: dict[Built, Verdict] = {}
        rejected = 0
        timed = {variant: trial.time_ms for variant, trial in self._trials.items() if trial.outcome == "ok"}
        leaders = sorted(timed, key=timed.__getitem__)
        incumbents = self._incumbents(default[0])
        for variant in dict.fromkeys([*incumbents, *leaders]):
            if len(verdicts) >= self._judge.finalists + len(incumbents) or rejected == MAX_REJECTED_FINALISTS:
                break
            self._progress(f"checking {variant}")
            built = variant, self._cache.build_kernel(variant)
            verdict = self._verdict(*built)
            if verdict.passed:
                verdicts[built] = verdict
            else:
                rejected += 1
                self._reject(variant, verdict.reason)

        self._progress("ranking the finalists")
        entrants, ranking = self._rank(list(verdicts))
        times = dict(zip(entrants, ranking.times_ms, strict=True))
        best = min(entrants, key=times.__getitem__)
        if entrants[0][0] in incumbents and times[best] * (1 + ranking.noise) >= times[entrants[0]]:
            best = entrants[0]
        default_ms = times.get(default, self._trials[default[0]].time_ms)
        return Winner(
            problem=self._problem,
            gpu=self._device.gpu,
            config=best[0].config,
            time_ms=float(f"{times[best]:.6g}"),
            origin=self._judge.origin,
            trials=len(self._trials),
            default={
                "config": default[0].config,
                "time_ms": float(f"{default_ms:.6g}") if default_ms < math.inf else None,
            },
            cubin_sha256=best[1].checksum,
            check={name: getattr(verdicts[best], name) for name in ("on", "level", "error_ratio", "gate")},
            timing=ranking.method,
            versions=versions(),
        )

    def _incumbents(self, default: Variant) -> list[Variant]:
        """What runs today, and the default. Estimates have no noise, so there they compete like any other."""
        if self._judge.origin != "measured":
            return []
        problem, gpu = self._problem, self._device.gpu
        current = [stored_variant(problem, gpu, winner.config) for winner in self._cache.winners_for(problem, gpu)[:1]]
        failed = {variant for variant, trial in self._trials.items() if trial.outcome == "failed"}
        return [variant for variant in dict.fromkeys([*current, default]) if variant and variant not in failed]

    def _verdict(self, variant: Variant, binary: Binary) -> Verdict:
        """The whole gate. On a GPU it depends on the size, so an earlier pass does not count there."""
        known = stored_verdict(self._cache, self._device, binary)
        if known and known.passed and known.level == "full" and not self._device.has_clock:
            return known
        return verify(self._worker, self._cache, self._device, variant, binary, "full", self._problem)

    def _rank(self, entrants: list[Built]) -> tuple[list[Built], Ranking]:
        if entrants:
            with contextlib.suppress(KernelError):
                return entrants, self._judge.final(entrants)
        survivors = []
        for built in entrants:  # the race crashed, so each runs alone to show which did it
            try:
                self._judge.final([built])
                survivors.append(built)
            except KernelError as error:
                self._reject(built[0], str(error))
        if not survivors:
            reasons = [trial.reason for trial in self._trials.values() if trial.reason]
            raise KernelError(
                f"no candidate passed on {self._device.gpu.name}, so no winner was stored (the last: {reasons[-1]}). "
                "Please report this, with the file from `flashgen doctor --report FILE`"
            )
        return survivors, self._judge.final(survivors)

    def _key(self, variant: Variant) -> str:
        return f"{binary_key(variant.source, variant.gpu.target)} {self._judge.stamp(variant)}"

    @property
    def _best_ms(self) -> float:
        return min((trial.time_ms for trial in self._trials.values()), default=math.inf)

    def _progress(self, stage: str) -> None:
        if self._stopped:
            raise Stopped
        finished = len(self._trials)
        self._report(Progress(finished, max(self._planned, finished), self._resumed, self._best_ms, stage))


def versions() -> dict[str, str]:
    return {"flashgen": __version__, "nvrtc": ".".join(map(str, nvrtc_version()))}


def warn_if_rejected(trial: Trial, gpu: Gpu) -> None:
    if trial.outcome in ("failed", "not compiled"):
        warnings.warn(
            f"REJECTED `{describe(trial.config)}` on {gpu.name}: {trial.reason}. Every feasible config should be "
            "right, so this is a bug in the template: please report it",
            FlashgenWarning,
            stacklevel=3,
        )


def require_tunable(problem: Problem, gpu: Gpu) -> None:
    if problem.empty:
        raise ArgumentError(f"there is nothing to tune for an empty problem ({problem}): give sizes of 1 or more")
    if problem.nbytes > gpu.memory_bytes:
        raise DeviceMemoryError(
            f"Q, K, V and O take {problem.nbytes / GIB:.1f} GiB and {gpu.name} has "
            f"{gpu.memory_bytes / GIB:.1f} GiB ({problem}): use a smaller batch or length"
        )
