"""Shows the searches' progress on stderr, as a table: redrawn on a terminal, and with occasional rows in a log."""

import collections
import contextlib
import math
import time
from collections.abc import Iterable, Iterator

import rich.console
import rich.progress
import rich.text

from flashgen.cli.output import note, print_to_stderr, wrapped
from flashgen.scalars import counted
from flashgen.tuning import Job, Progress

LOG_SECONDS = 5.0
_WIDTHS = {"problem": 9, "trial": 7, "best": 24, "left": 7}  # the stage takes the rest of the line


class _Bar(rich.progress.Progress):
    """A bar under some lines of text."""

    text = ""

    def get_renderables(self) -> Iterable[rich.console.RenderableType]:
        if self.text:
            yield rich.text.Text(self.text)
        yield from super().get_renderables()


class Display:
    """Shows a row for each running search. The bar and the time left cover all of them, as they share one budget."""

    def __init__(self, budget: float | None) -> None:
        self._budget = budget
        self._start, self._logged = time.monotonic(), -math.inf
        self._searches = self._done = 0
        self._earlier = 0  # trials that this run made in searches that have ended
        self._earlier_seconds = collections.defaultdict[str, float](float)  # the budget that they spent on each GPU
        self._places: dict[Job, int] = {}
        self._running: dict[Job, Progress] = {}
        self._has_header = False  # whether the log's last lines are the table
        columns = rich.progress.SpinnerColumn(), rich.progress.BarColumn(30)
        self._bar = _Bar(*columns, console=rich.console.Console(stderr=True), transient=True, redirect_stdout=False)
        self._task = self._bar.add_task("", total=1)

    @contextlib.contextmanager
    def live(self) -> Iterator[None]:
        self._start = time.monotonic()
        with self._bar if self._bar.console.is_terminal else contextlib.nullcontext():
            yield

    def add(self, searches: int) -> None:
        self._searches += searches

    def begin(self, job: Job) -> int:
        """Returns a search's number. A search that restarts on another GPU keeps its number."""
        self._has_header = False
        return self._places.setdefault(job, len(self._places) + 1)

    def report(self, job: Job, progress: Progress) -> None:
        before = self._running.get(job, Progress(0, 0, 0, math.inf, ""))
        if progress.resumed > before.resumed:
            which = f"Problem {self._places[job]} resumes" if self._searches > 1 else "It resumes"
            note(f"  {which} after {counted(progress.resumed, 'trial')}.")
        self._running[job] = progress
        if self._bar.console.is_terminal:
            self._redraw()
        elif time.monotonic() - self._logged > LOG_SECONDS or progress.finished == progress.planned > before.finished:
            print_to_stderr(self._table([job], header=not self._has_header))
            self._logged, self._has_header = time.monotonic(), True

    @contextlib.contextmanager
    def ending(self, job: Job) -> Iterator[None]:
        """Removes a search's row, and hides the table while its result is printed."""
        self._done += 1
        self.begin(job)
        if last := self._running.pop(job, None):
            self._earlier += last.finished - last.resumed
            self._earlier_seconds[job.gpu_info.name] += last.spent_seconds
        showing = self._bar.live.is_started
        if showing:
            self._bar.text = ""  # a restart erases as many lines as were last drawn
            self._bar.stop()
        yield
        if showing:
            self._bar.start()
            self._redraw()

    def _redraw(self) -> None:
        self._bar.text = self._table(self._running, header=bool(self._running))
        completed = self._done + sum(each.finished / (each.planned + 1) for each in self._running.values())
        self._bar.update(self._task, completed=completed / self._searches)

    def _table(self, jobs: Iterable[Job], header: bool) -> str:
        widths = {name: width for name, width in _WIDTHS.items() if name != "problem" or self._searches > 1}
        rows = [({name: name for name in widths}, "stage")] * header
        rows += [(self._cells(job), self._running[job].stage) for job in jobs]
        starts = ("  " + "".join(f"{cells[name]:{width}} " for name, width in widths.items()) for cells, _ in rows)
        return "\n".join(wrapped(start + stage, len(start)) for start, (_, stage) in zip(starts, rows, strict=True))

    def _cells(self, job: Job) -> dict[str, str]:
        progress, running, spent = self._running[job], self._running.values(), time.monotonic() - self._start
        made = self._earlier + sum(each.finished - each.resumed for each in running)
        to_make = progress.planned * (self._searches - self._done) - sum(each.finished for each in running)
        budget_left = (self._budget or math.inf) - self._earlier_seconds[job.gpu_info.name] - progress.spent_seconds
        left = min(spent / made * to_make if made else math.inf, budget_left)
        return {
            "problem": f"{self._places[job]}/{self._searches}",
            "trial": f"{progress.finished}/{progress.planned}",
            "best": f"{progress.best_ms:.4g} ms ({job.gpu_info.origin})" if math.isfinite(progress.best_ms) else "-",
            "left": "-"
            if not 0 < left < math.inf
            else f"{math.ceil(left)} s"
            if left < 120
            else f"{left / 60:.0f} min",
        }
