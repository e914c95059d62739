"""Lists the problems of one `flashgen tune` run for each GPU model, and reports on them as they are tuned."""

import contextlib
from collections.abc import Callable, Iterable

from flashgen.cache import Cache, Winner
from flashgen.cli.output import note, print_json, print_table, speed
from flashgen.cli.progress import Display
from flashgen.errors import CacheError, DeviceMemoryError, FlashgenError
from flashgen.gpus import Gpu
from flashgen.kernels import describe
from flashgen.models import ModelWorkload
from flashgen.problem import Problem
from flashgen.tuning import Job, Progress, effective_winner, require_tunable


class TuneReporter:
    """Implements the job scheduler's Listener, and prints the progress and the results."""

    def __init__(
        self, workload: Callable[[Gpu], ModelWorkload], cache: Cache, budget: float | None, json: bool
    ) -> None:
        self.plans: dict[str, dict[Problem, list[str]]] = {}  # each GPU model's problems, with the layers that use them
        self._workload, self._cache, self._json = workload, cache, json
        self._display = Display(budget)
        self._say: Callable[[str], None] = note
        self._lenient = False
        self._assumed: set[str] = set()
        self._winners: dict[Job, Winner | None] = {}
        self._unfit: list[DeviceMemoryError] = []
        self._failures: list[tuple[Job, FlashgenError]] = []

    def prepare(self, gpus: list[Gpu], *, lenient: bool, say: Callable[[str], None]) -> None:
        """Lists the problems for these GPUs, so that a mistake shows before any search starts.

        A problem that does not fit is skipped if it comes from a model, whose sizes the user did not choose, or if
        there are several GPU models, as it may suit only the larger.
        """
        self._lenient, self._say = lenient or len({gpu.model for gpu in gpus}) > 1, say
        if not any([self.problems_for(gpu) for gpu in gpus]):  # noqa: C419 (every one is planned)
            raise self._unfit[-1]

    def problems_for(self, gpu: Gpu) -> Iterable[Problem]:
        if gpu.model not in self.plans:
            self._lenient |= bool(self.plans)
            work = self._workload(gpu)
            for assumption in work.notes:
                if assumption not in self._assumed:
                    self._say(f"Assumed: {assumption}")
            self._assumed.update(work.notes)
            self.plans[gpu.model] = {p: uses for p, uses in work.problems.items() if self._fits(p, gpu)}
        return self.plans[gpu.model]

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

    def showing(self, spread: bool) -> contextlib.AbstractContextManager[None]:
        return self._display.live(name_devices=spread)

    def planned(self, jobs: list[Job]) -> None:
        self._winners |= dict.fromkeys(jobs)
        self._display.add(len(jobs))

    def started(self, job: Job) -> None:
        place = self._display.begin(job)
        count = f" ({place} of {len(self._winners)})" if len(self._winners) > 1 else ""
        note(f"Tuning {job.problem} on {job.gpu_info.name}{count}")

    def progressed(self, job: Job, progress: Progress) -> None:
        self._display.report(job, progress)

    def finished(self, job: Job, winner: Winner, searched: bool) -> None:
        standing = self._winners[job] = effective_winner(winner, self._cache)
        with self._display.ending(job):
            if not searched:
                note(f"Already tuned, in {winner.trials} trials: {job.problem} on {winner.gpu.name}")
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
        if winners and self._json:
            print_json([winner.to_json() for winner in winners])
        if lost := sum(map(self._cache.could_not_store, winners)):
            which = "the winner was" if len(winners) == 1 else f"{lost} of {len(winners)} winners were"
            raise CacheError(f"{which} not stored in {self._cache.path}: tune again with another --cache")
        if winners:
            note(f"Cache: {self._cache.path}")
        if len(self._winners) == len(self._failures) == 1:
            raise self._failures[0][1]
        if self._failures:
            job, error = self._failures[0]
            raise FlashgenError(
                f"{len(self._failures)} of {len(self._winners)} problems were not tuned, and the same command takes "
                f"them up again. The first was {job.problem} on {job.gpu_info.gpu.name}: {error}"
            )
        if not winners:
            raise self._unfit[-1]


def _print_winner(winner: Winner) -> None:
    problem, default_ms = winner.problem, winner.default.get("time_ms")
    default_speed = speed(problem, default_ms, winner.origin) if default_ms else "rejected"
    print(f"{problem} on {winner.gpu.name}")
    rows = [
        ("  winner", speed(problem, winner.time_ms, winner.origin), describe(winner.config)),
        ("  default", default_speed, describe(winner.default["config"])),
    ]
    print_table(None, rows)
    print(f"  {winner.trials} trials. The winner passed the full check on the {winner.check['on']}.", flush=True)
