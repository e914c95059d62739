"""Runs one search, from the first trial to the stored winner."""

import collections
import contextlib
import functools
import hashlib
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from flashgen.cache import Trial, Winner
from flashgen.checking import Verdict, Worker, stored_verdict, verify, verify_copies
from flashgen.compiler import Binary, nvrtc_version
from flashgen.devices import Device
from flashgen.errors import ArgumentError, DeviceError, DeviceMemoryError, KernelError
from flashgen.gpus import GIB, Gpu
from flashgen.kernels import Variant, default_variant, outline, searched_families, stored_variant, variants
from flashgen.kernels.helpers import helper_sources
from flashgen.problem import Problem
from flashgen.tuning.compiling import sharing_cores
from flashgen.tuning.evaluators import Built, Ranking
from flashgen.tuning.plan import SearchPlan
from flashgen.tuning.store import SearchStore
from flashgen.tuning.trials import TrialRunner, hung
from flashgen.version import __version__

MAX_EARLY_FAILURES = 4  # a family with this many failures and no passing trial gets no more trials
MAX_REJECTED_FINALISTS = 8  # the limit for each family


@dataclass(frozen=True)
class Progress:
    """Describes a search's progress. `resumed` of the finished trials came from the log."""

    finished: int
    planned: int
    resumed: int
    best_ms: float
    stage: str
    spent_seconds: float = 0  # how much of the budget is used


class Search:
    """Searches for one problem's winner. An exception from `report` ends it, and finished trials stay logged."""

    def __init__(
        self,
        problem: Problem,
        device: Device,
        cache: SearchStore,
        worker: Worker,
        plan: SearchPlan,
        report: Callable[[Progress], None],
    ) -> None:
        from flashgen.tuning.space import SearchSpace  # the worker imports this package too, and has no use for Optuna
        from flashgen.tuning.study import Study

        require_tunable(problem, device.gpu)
        self._problem, self._device, self._cache, self._worker = problem, device, cache, worker
        self._gpu, self._plan, self._report = device.gpu, plan, report
        self._space = SearchSpace(feasible_variants(problem, device.gpu))
        log = cache.trial_log(problem, device.gpu, device.executor)
        self._runner = TrialRunner(problem, device, cache, worker, log)
        self._trials, self._evaluator = self._runner.trials, self._runner.evaluator
        self._resumed, self._spent_seconds = len(self._trials), 0.0
        self._planned = min(plan.trials or len(self._space), len(self._space))
        publish = plan.publish and functools.partial(plan.publish, self._study_name())
        self._study = Study(self._space, problem, plan.sampler, self._resumed, publish)
        for variant, trial in self._trials.items():
            self._tell(variant, trial)

    def run(self) -> Winner:
        """Tries each family's default, then the sampler's choices as far as the plan allows, and stores the winner."""
        with sharing_cores():
            default = self._try_defaults()[0]
            self._explore()
            winner, binary = self._choose_winner(default)
        sources = helper_sources(self._problem).items()  # a strict process cannot compile these
        copies, *_ = [self._cache.build(source, self._gpu.target, name) for name, source in sources]
        self._cache.store_with_kernel(winner, binary)
        # A server appends too. With this verdict in its bundle, it has nothing left to check.
        serves = self._problem.kvcache or self._problem.page_size
        if serves and self._device.has_clock and not stored_verdict(self._cache, self._device, copies):
            with contextlib.suppress(DeviceError):  # the first append then makes the check
                verify_copies(self._worker, self._cache, self._device, copies)
        return winner

    def _study_name(self) -> str:
        """Returns a name whose hash changes when the logged trials lapse, so that a study's times are comparable."""
        keys = [self._runner.key(family.variants[0]) for family in self._space.families.values()]
        digits = hashlib.sha256(repr((self._problem.to_json(), self._runner.serial, keys)).encode()).hexdigest()[:8]
        return f"{self._problem} on {self._gpu.name}, {self._evaluator.origin} ms ({digits})"

    def _try_defaults(self) -> list[Variant]:
        """Tries each family's default. With a limit of one trial, the slower is tried only if the faster fails."""
        defaults: list[Variant] = []
        for family in self._space.families:
            if len(defaults) >= self._planned and self._runner.leaders:
                break
            self._progress(f"the {family} default")
            variant, binary = default_variant(self._problem, self._gpu, self._cache.build_kernel, {"family": family})
            if binary.ptxas_warning:
                self._runner.allow_flaws(family)
            if variant not in self._trials:
                self._study.ask(variant)
                self._tell(variant, self._runner.run_one(variant, binary))
            defaults.append(variant)
        return defaults

    def _explore(self) -> None:
        start = time.monotonic()
        end = start + (math.inf if self._plan.seconds is None else self._plan.seconds)
        asked = itertools.islice(iter(self._study.ask, None), max(self._planned - len(self._trials), 0))
        self._progress("compiling")
        with contextlib.closing(self._runner.run(asked, end)) as results:
            for variant, trial in results:
                self._tell(variant, trial)
                self._spent_seconds = time.monotonic() - start
                self._progress(f"tried {outline(variant.config)}")

    def _tell(self, variant: Variant, trial: Trial) -> None:
        """Records a trial. A family that has never passed is dropped after one hang or a few failures."""
        self._study.tell(variant, trial)
        if trial.outcome == "failed":
            outcomes = [each.outcome for other, each in self._trials.items() if other.family == variant.family]
            if "ok" not in outcomes and (hung(trial) or outcomes.count("failed") >= MAX_EARLY_FAILURES):
                self._space.dropped.add(variant.family)

    def _choose_winner(self, default: Variant) -> tuple[Winner, Binary]:
        """Ranks the finalists, and runs the full check on the fastest. If that fails, the others are ranked again."""
        rejections = collections.Counter[str]()
        incumbents = self._incumbents(default)
        while finalists := self._finalists(incumbents, rejections):
            self._progress("ranking the finalists")
            if (ranking := self._rank_finalists(finalists, rejections)) is None:
                continue
            times = dict(zip(finalists, ranking.times_ms, strict=True))
            best, first = min(times, key=times.__getitem__), next(iter(times))
            if first in incumbents and times[best] * (1 + ranking.noise) >= times[first]:
                best = first  # the incumbent stays, unless it is beaten by more than the noise
            self._progress(f"checking {outline(best.config)}")
            verdict = self._verdict(best, finalists[best])
            if verdict.passed:
                default_ms = float(f"{times.get(default, self._trials[default].time_ms):.6g}")
                return Winner(
                    problem=self._problem,
                    gpu=self._gpu,
                    config=best.config,
                    time_ms=float(f"{times[best]:.6g}"),
                    origin=self._evaluator.origin,
                    trials=len(self._trials),
                    default={"config": default.config, "time_ms": default_ms if default_ms < math.inf else None},
                    cubin_sha256=finalists[best].checksum,
                    check={name: getattr(verdict, name) for name in ("on", "level", "error_ratio", "gate")},
                    timing=ranking.method,
                    versions=versions(),
                ), finalists[best]
            rejections[best.family] += 1
            self._study.tell(best, self._runner.reject(best, finalists[best], verdict.reason))
        reasons = [trial.reason for trial in self._trials.values() if trial.reason]
        raise KernelError(
            f"no candidate passed on {self._gpu.name}, so no winner was stored (the last: {reasons[-1]}). "
            "Please report this, with the file from `flashgen doctor --report FILE`"
        )

    def _incumbents(self, default: Variant) -> list[Variant]:
        """Returns the stored winner and the default, which win ties. Estimates have no noise, so they get none."""
        if self._evaluator.origin != "measured":
            return []
        problem, gpu = self._problem, self._gpu
        current = [stored_variant(problem, gpu, winner.config) for winner in self._cache.winners_for(problem, gpu)[:1]]
        return [variant for variant in [*current, default] if variant and variant.family in self._space.families]

    def _finalists(self, incumbents: list[Variant], rejections: collections.Counter[str]) -> dict[Variant, Binary]:
        def may_win(variant: Variant) -> bool:
            failed = variant in self._trials and self._trials[variant].outcome == "failed"
            return not failed and rejections[variant.family] < MAX_REJECTED_FINALISTS

        leaders = itertools.islice(filter(may_win, self._runner.leaders), self._evaluator.finalists)
        return {variant: self._runner.binary(variant) for variant in [*filter(may_win, incumbents), *leaders]}

    def _rank_finalists(self, finalists: dict[Variant, Binary], rejections: collections.Counter[str]) -> Ranking | None:
        """Ranks the finalists. If one crashes, each runs alone, the faulty one is rejected, and the result is None."""
        candidates: list[Built] = list(finalists.items())
        with contextlib.suppress(KernelError):
            return self._evaluator.final(candidates)
        before = rejections.total()
        for variant, binary in candidates:
            try:
                self._evaluator.final([(variant, binary)])
            except KernelError as error:
                if others := [other for other in candidates if other[1].cubin != binary.cubin]:
                    self._evaluator.require_healthy(others[-1])
                rejections[variant.family] += 1
                self._study.tell(variant, self._runner.blame(variant, binary, error))
        return None if rejections.total() > before else self._evaluator.final(candidates)

    def _verdict(self, variant: Variant, binary: Binary) -> Verdict:
        """Runs the full check. On a GPU it depends on the problem's size, so an earlier pass does not count there."""
        known = stored_verdict(self._cache, self._device, binary)
        if known and known.passed and known.level == "full" and not self._device.has_clock:
            return known
        return verify(self._worker, self._cache, self._device, variant, binary, "full", self._problem)

    def _progress(self, stage: str) -> None:
        finished, best_ms = len(self._trials), self._runner.best_ms
        self._report(
            Progress(finished, max(self._planned, finished), self._resumed, best_ms, stage, self._spent_seconds)
        )


def feasible_variants(problem: Problem, gpu: Gpu) -> list[list[Variant]]:
    """Returns the variants of each family that a search covers, best estimate first."""
    return [variants(problem, gpu, {"family": family}) for family in searched_families(problem.spec, gpu)]


def versions() -> dict[str, str]:
    return {"flashgen": __version__, "nvrtc": ".".join(map(str, nvrtc_version()))}


def require_tunable(problem: Problem, gpu: Gpu) -> None:
    if problem.empty:
        raise ArgumentError(f"there is nothing to tune for an empty problem ({problem}): give sizes of 1 or more")
    if problem.nbytes > gpu.memory_bytes:
        raise DeviceMemoryError(
            f"Q, K, V and O take {problem.nbytes / GIB:.1f} GiB and {gpu.name} has "
            f"{gpu.memory_bytes / GIB:.1f} GiB ({problem}): use a smaller batch or length"
        )
