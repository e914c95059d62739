"""Lists the problems of one `flashgen tune` run for each GPU model, and reports on them as they are tuned."""

import contextlib
from collections.abc import Iterable

from flashgen.cache import Cache, Winner
from flashgen.cli.output import note, phrases, print_json, print_table, print_to_stderr, speed, wrapped
from flashgen.cli.progress import Display
from flashgen.cli.tables import parts, shared
from flashgen.cli.workloads import PlannedProblem, Workload
from flashgen.errors import CacheError, DeviceMemoryError, FlashgenError
from flashgen.gpus import Gpu
from flashgen.kernels import describe
from flashgen.problem import Problem
from flashgen.scalars import counted
from flashgen.tuning import Job, Progress, effective_winner, require_tunable


class TuneReporter:
    """Implements the job scheduler's Listener, and prints the progress and the results."""

    def __init__(self, work: Workload, cache: Cache, budget: float | None, json: bool) -> None:
        self.plans: dict[Gpu, list[PlannedProblem]] = {}  # for one GPU of each model
        self._work, self._cache, self._json = work, cache, json
        self._display = Display(budget)
        self._lenient = work.named
        self._common: list[str] = []  # the parts that all problems share
        self._winners: dict[Job, Winner | None] = {}
        self._unfit: list[DeviceMemoryError] = []
        self._failures: list[tuple[Job, FlashgenError]] = []

    def prepare(self, gpus: list[Gpu]) -> None:
        """Lists the problems for these GPUs, so that a mistake shows before any search starts.

        A problem that does not fit is skipped if it comes from a model or a file, whose sizes the user did not choose,
        or if there are several GPU models, as it may suit only the larger.
        """
        self._lenient |= len({gpu.model for gpu in gpus}) > 1
        if not any([self.problems_for(gpu) for gpu in gpus]):  # noqa: C419 (every one is planned)
            self._fail_as_none_fits()

    def _fail_as_none_fits(self) -> None:
        if not self._work.from_file:  # a file's kernels are still built
            raise self._unfit[-1]

    def problems_for(self, gpu: Gpu) -> Iterable[Problem]:
        gpu = next((known for known in self.plans if known.model == gpu.model), gpu)
        if gpu not in self.plans:
            self._lenient |= bool(self.plans)
            self.plans[gpu] = [row for row in self._work.plan(gpu) if self._fits(row.problem, gpu)]
        return dict.fromkeys(row.problem for row in self.plans[gpu])

    def _fits(self, problem: Problem, gpu: Gpu) -> bool:
        try:
            require_tunable(problem, gpu)
        except DeviceMemoryError as error:
            if not self._lenient:
                raise
            self._skip(error)
            return False
        return True

    def _skip(self, error: DeviceMemoryError) -> None:
        self._unfit.append(error)
        note(f"Skipped, because it does not fit: {error}")

    def showing(self) -> contextlib.AbstractContextManager[None]:
        return self._display.live()

    def planned(self, jobs: list[Job]) -> None:
        self._winners |= dict.fromkeys(jobs)
        self._display.add(len(jobs))
        problems = dict.fromkeys(job.problem for job in self._winners)
        self._common = shared([parts(problem) for problem in problems])
        if self._common:
            print_to_stderr(wrapped(f"In every problem: {phrases(self._common)}"))

    def _named(self, job: Job) -> str:
        return phrases(part for part in parts(job.problem) if part not in self._common) or "no other feature"

    def started(self, job: Job) -> None:
        place = self._display.begin(job)
        count = f" {place} of {len(self._winners)}" if len(self._winners) > 1 else ""
        print_to_stderr(wrapped(f"Tuning{count} on {job.gpu_info.name}: {self._named(job)}"))

    def progressed(self, job: Job, progress: Progress) -> None:
        self._display.report(job, progress)

    def finished(self, job: Job, winner: Winner, searched: bool) -> None:
        standing = self._winners[job] = effective_winner(winner, self._cache)
        with self._display.ending(job):
            if not searched:
                done = f"Already tuned for {winner.gpu.name}, in {counted(winner.trials, 'trial')}"
                print_to_stderr(wrapped(f"{done}: {self._named(job)}"))
            if standing is not winner:
                note("The cache holds a measurement for this problem, which an estimate does not replace.")
            if not self._json:
                _print_winner(standing)

    def failed(self, job: Job, error: FlashgenError) -> None:
        with self._display.ending(job):
            if self._lenient and isinstance(error, DeviceMemoryError):  # too little memory was free
                self._skip(error)
                return
            # When the last GPU is lost, all remaining problems fail with its error, which is printed once.
            if len(self._winners) > 1 and all(error is not earlier for _, earlier in self._failures):
                note(f"Failed: {job.problem} on {job.gpu_info.gpu.name}: {error}")
            self._failures.append((job, error))

    def conclude(self) -> None:
        """Prints where the winners are stored. Raises if a problem has no winner, or if one could not be stored."""
        winners = [winner for winner in self._winners.values() if winner]
        if self._json and (winners or (self._work.from_file and not self._failures)):
            print_json([winner.to_json() for winner in winners])
        if lost := sum(map(self._cache.could_not_store, winners)):
            which = (
                "the winner was"
                if len(winners) == 1
                else f"{lost} of {len(winners)} winners {'was' if lost == 1 else 'were'}"
            )
            raise CacheError(f"{which} not stored in {self._cache.path}: tune again with another --cache")
        if winners:
            note(f"Cache: {self._cache.path}")
        if len(self._winners) == len(self._failures) == 1:
            raise self._failures[0][1]
        if self._failures:
            job, error = self._failures[0]
            verb, which = (
                ("was", "it up again. It") if len(self._failures) == 1 else ("were", "them up again. The first")
            )
            raise FlashgenError(
                f"{len(self._failures)} of {len(self._winners)} problems {verb} not tuned, and the same command takes "
                f"{which} was {job.problem} on {job.gpu_info.gpu.name}: {error}"
            )
        if not winners:
            self._fail_as_none_fits()


def _print_winner(winner: Winner) -> None:
    problem, default_ms = winner.problem, winner.default.get("time_ms")
    default_speed = speed(problem, default_ms, winner.origin) if default_ms else "rejected"
    best, default = (describe(config).split() for config in (winner.config, winner.default["config"]))
    both = shared([best, default]) if best[0] == default[0] else []  # two families' knobs are not comparable
    print(wrapped(f"{phrases(parts(problem))} {phrases([f'on {winner.gpu.name}'])}", 4))
    rows = [
        (
            phrases([f"  {name}"]),
            figures if problem.sparse else phrases([figures]),  # those of a sparse problem are long, and may wrap
            " ".join(knob for knob in knobs if knob not in both),
        )
        for name, figures, knobs in (
            ("winner", speed(problem, winner.time_ms, winner.origin), best),
            ("default", default_speed, default),
        )
    ]
    print_table(None, rows, fit=True)
    if both:
        print(wrapped(f"  both     {' '.join(both)}", 11))
    print(
        f"  {counted(winner.trials, 'trial')}. The winner passed the full check on the {winner.check['on']}.",
        flush=True,
    )
