"""Shows the searches' progress on stderr, as live bars on a terminal or as occasional lines in a log."""

import collections
import contextlib
import math
import time
from collections.abc import Iterator

import rich.console
import rich.progress
import rich.table

from flashgen.cli.output import note
from flashgen.tuning import Job, Progress

LOG_SECONDS = 5.0


class Display:
    """Shows a line for each running search. The bar and the time left cover all of them, as they share one budget."""

    def __init__(self, budget: float | None) -> None:
        self._budget, self._name_devices = budget, False
        self._start, self._logged = time.monotonic(), -math.inf
        self._searches = self._done = 0
        self._earlier = 0  # trials that this run made in searches that have ended
        self._earlier_seconds = collections.defaultdict[str, float](float)  # the budget that they spent on each GPU
        self._places: dict[Job, int] = {}
        self._running: dict[Job, Progress] = {}
        self._lines: dict[Job, rich.progress.TaskID] = {}
        # The text takes the width that is left, or a long config would squeeze the bar out.
        column = rich.table.Column(ratio=1, no_wrap=True)
        text = rich.progress.TextColumn("{task.description}", markup=False, table_column=column)
        columns = rich.progress.SpinnerColumn(), rich.progress.BarColumn(10), text
        console = rich.console.Console(stderr=True)
        self._bar = rich.progress.Progress(
            *columns, console=console, expand=True, transient=True, redirect_stdout=False
        )

    @contextlib.contextmanager
    def live(self, *, name_devices: bool) -> Iterator[None]:
        self._start, self._name_devices = time.monotonic(), name_devices
        with self._bar if self._bar.console.is_terminal else contextlib.nullcontext():
            yield

    def add(self, searches: int) -> None:
        self._searches += searches

    def begin(self, job: Job) -> int:
        """Adds a search's line and returns its number. A search that restarts on another GPU keeps its number."""
        if job not in self._lines:
            self._lines[job] = self._bar.add_task("starting", total=1)
        return self._places.setdefault(job, len(self._places) + 1)

    def report(self, job: Job, progress: Progress) -> None:
        self._running[job] = progress
        line = f"{self._status(job, progress)}: {progress.stage}"
        if self._bar.console.is_terminal:
            completed = self._done + sum(each.finished / (each.planned + 1) for each in self._running.values())
            self._bar.update(self._lines[job], completed=completed / self._searches, description=line)
        elif time.monotonic() - self._logged > LOG_SECONDS or progress.finished == progress.planned > 0:
            self._logged = time.monotonic()
            note(f"  {line}")

    @contextlib.contextmanager
    def ending(self, job: Job) -> Iterator[None]:
        """Removes a search's line, and hides the bars while its result is printed."""
        self._done += 1
        self._places.setdefault(job, len(self._places) + 1)
        if last := self._running.pop(job, None):
            self._earlier += last.finished - last.resumed
            self._earlier_seconds[job.gpu_info.name] += last.spent_seconds
        showing = self._bar.live.is_started
        if showing:
            self._bar.stop()
        if job in self._lines:
            self._bar.remove_task(self._lines.pop(job))
        yield
        if showing:
            self._bar.start()

    def _status(self, job: Job, progress: Progress) -> str:
        parts = [job.gpu_info.name] if self._name_devices else []
        if self._searches > 1:
            parts.append(f"problem {self._places[job]}/{self._searches}")
        resumed = f" ({progress.resumed} resumed)" if progress.resumed else ""
        parts.append(f"trial {progress.finished}/{progress.planned}{resumed}")
        if math.isfinite(progress.best_ms):
            parts.append(f"best {progress.best_ms:.4g} ms ({job.gpu_info.origin})")
        running, spent = self._running.values(), time.monotonic() - self._start
        made = self._earlier + sum(each.finished - each.resumed for each in running)
        to_make = progress.planned * (self._searches - self._done) - sum(each.finished for each in running)
        budget_left = (self._budget or math.inf) - self._earlier_seconds[job.gpu_info.name] - progress.spent_seconds
        left = min(spent / made * to_make if made else math.inf, budget_left)
        if 0 < left < math.inf:
            parts.append(f"about {left:.0f} s left" if left < 120 else f"about {left / 60:.0f} min left")
        return ", ".join(parts)
