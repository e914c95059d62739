"""The stages that tune and benchmark. Each saves after every problem, so that a later command resumes from there."""

import contextlib
import functools
import importlib.util
import json
import random
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from flashgen import bench, tuning
from flashgen.bench.results import report_from_json
from flashgen.cache import files
from flashgen.cli.bench import print_report
from flashgen.doctor import versions
from flashgen.hardware_run.limits import Outcome, until, worst
from flashgen.hardware_run.run import StageContext
from flashgen.problem import Problem
from flashgen.runtime.selection import Choice, look_up
from flashgen.scalars import counted
from flashgen.tuning.compiling import compile_threads

# The trials should run out first. The seconds bound a search on a host with few cores.
HEADLINE_PLAN = tuning.SearchPlan(trials=32, seconds=18)
TUNE_PLAN = tuning.SearchPlan(trials=24, seconds=12)
OVERHEAD_SECONDS = 10  # for one problem's defaults, final ranking, full check and benchmark
HEADLINE_PEERS = "cudnn", "torch-flash"
# FlexAttention compiles for each problem, and `efficient` runs long, so with them the standard suite would not fit.
QUICK_PEERS = [name for name in bench.PEERS if name not in ("flex", "efficient")]


def headline(run: StageContext) -> Outcome:
    """Tunes and then times each shape, so the first speed is saved early. A shape is timed even if its search fails."""
    suite, outcomes = run.problems.headline(), []
    results = Results(run, "headline", suite, HEADLINE_PEERS)
    # The first import of PyTorch on a fresh machine reads gigabytes, so that is done beside the first search.
    subprocess.Popen([sys.executable, "-c", "import torch"], stderr=subprocess.DEVNULL)  # it ends with the stage
    with until(run.seconds_left):
        for number, problem in enumerate(suite.problems):
            if not _is_tuned(run, problem, own=True):
                outcomes.append(_search(run, problem, HEADLINE_PLAN, run.seconds_left / (len(suite.problems) - number)))
            outcomes.append(results.measure(problem))
        return worst(outcomes)
    return worst([*outcomes, Outcome.UNFINISHED])


def tune(run: StageContext) -> Outcome:
    """Tunes the problems that no measurement serves yet, and then each problem that has no winner of its own."""
    outcomes = []
    with until(run.seconds_left):
        for own in False, True:
            for problem in run.problems.to_tune():
                if not _is_tuned(run, problem, own):
                    outcomes.append(_search(run, problem, TUNE_PLAN, run.seconds_left))
                    if outcomes[-1] == Outcome.TOOL_MISSING:
                        return Outcome.TOOL_MISSING
        return worst(outcomes)
    return worst([*outcomes, Outcome.UNFINISHED])


def _is_tuned(run: StageContext, problem: Problem, own: bool) -> bool:
    winners = run.prepare_timing(problem.backward).winners_for(problem, run.device.gpu)
    return any(w.origin == "measured" and (w.problem.bucket == problem.bucket or not own) for w in winners)


def _search(run: StageContext, problem: Problem, plan: tuning.SearchPlan, share: float) -> Outcome:
    """Tunes one problem, with a budget that shrinks to fit its share of the stage's time."""
    if not importlib.util.find_spec("optuna"):
        print(f"{problem}: Optuna is not installed, so it was not tuned.")
        return Outcome.TOOL_MISSING
    cache, start = run.prepare_timing(problem.backward), time.monotonic()
    plan = tuning.SearchPlan(plan.trials, min(plan.seconds or share, max(share - OVERHEAD_SECONDS, share / 4)))
    try:
        winner = tuning.LocalRunner(run.device, run.worker).search(problem, cache, plan, lambda progress: None)
    except Exception:  # whatever went wrong, the other problems may still give their results
        print(f"{problem}: the search failed.\n{traceback.format_exc()}")
        return Outcome.FAILED
    spent = time.monotonic() - start
    print(f"{problem}: {winner.time_ms} ms after {counted(winner.trials, 'trial')} in {spent:.0f} s, {winner.config}")
    trials = cache.trial_log(problem, run.device.gpu, run.device.executor).read()
    return Outcome.FAILED if any(trial.outcome in ("failed", "not compiled") for trial in trials) else Outcome.PASSED


def run_suite(stage: str, name: str, peers: Sequence[str], run: StageContext, shuffled: bool = False) -> Outcome:
    """Benchmarks a suite. If time runs out, the finished part of a shuffled suite is a fair sample."""
    suite = run.problems.suite(name)
    problems, results = list(suite.problems), Results(run, stage, suite, peers)
    outcomes: list[Outcome] = []
    if shuffled:
        random.Random(0).shuffle(problems)
    with until(run.seconds_left):
        for at in range(0, len(problems), compile_threads()):
            batch = problems[at : at + compile_threads()]
            _compile(run, batch)
            outcomes += map(results.measure, batch)
        return worst(outcomes)
    return worst([*outcomes, Outcome.UNFINISHED])


def _compile(run: StageContext, problems: list[Problem]) -> None:
    """Compiles the problems' kernels into the cache, in parallel. An error is reported when its problem is measured."""
    for backward in False, True:
        cache = run.prepare_timing(backward)
        with ThreadPoolExecutor(compile_threads()) as pool:
            for problem in problems:
                if problem.backward == backward:
                    pool.submit(look_up, problem, run.device.gpu, cache)


class Results:
    """Keeps a suite's report in STAGE.json and STAGE.txt, starting from the cells that an earlier command saved."""

    def __init__(self, run: StageContext, stage: str, suite: bench.Suite, peers: Sequence[str]) -> None:
        self._run, self._suite, self._path = run, suite, run.folder / f"{stage}.json"
        self._sessions = {
            backward: bench.Session(run.device, run.prepare_timing(backward), peers, versions(), worker=run.worker)
            for backward in (False, True)
        }
        self._cells: dict[Problem, bench.Cell] = {}
        self._versions: dict[str, str] = {}
        self._cubins: dict[str, str] = {}  # the checksum of the kernel that was timed, by problem
        if self._path.exists():
            fields = json.loads(self._path.read_bytes())
            earlier = report_from_json(fields)
            if earlier.gpu == self._sessions[False].report.gpu:
                self._cells, self._versions = {cell.problem: cell for cell in earlier.cells}, earlier.versions
                self._cubins = fields.get("cubins", {})

    def measure(self, problem: Problem) -> Outcome:
        cache, session = self._run.prepare_timing(problem.backward), self._sessions[problem.backward]
        try:
            choice = look_up(problem, self._run.device.gpu, cache)
            if not self._still_holds(problem, choice):
                print(f"Timing {problem}")
                mix = self._suite.mixes.get(problem, ())
                self._cells[problem] = session.measure(problem, self._suite.problems[problem], mix)
                self._cubins[str(problem)] = choice.binary.checksum
                self._save(session.report)
        except Exception:  # the other problems may still give their results
            print(f"{problem}: the benchmark failed.\n{traceback.format_exc()}")
            return Outcome.FAILED
        return Outcome.PASSED if self._cells[problem].entries[bench.FLASHGEN].status == "ok" else Outcome.FAILED

    def _still_holds(self, problem: Problem, choice: Choice) -> bool:
        """Returns whether a saved cell is still valid. It is timed again once tuning or an edit changes its kernel."""
        cell = self._cells.get(problem)
        if cell is None or cell.entries[bench.FLASHGEN].status != "ok":
            return False
        same_cubin = self._cubins.get(str(problem)) == choice.binary.checksum
        return same_cubin and (cell.config, cell.origin) == (choice.variant.config, choice.origin)

    def _save(self, latest: bench.Report) -> None:
        self._versions |= latest.versions
        cells = [self._cells[problem] for problem in self._suite.problems if problem in self._cells]
        report = bench.Report(latest.gpu, latest.dram_gb_per_s, self._versions, latest.method, cells)
        report.left_out = self._suite.left_out
        with files.replacing(self._path) as saved:
            saved.write(json.dumps(report.to_json() | {"cubins": self._cubins}, indent=1).encode())
        with self._path.with_suffix(".txt").open("w") as file, contextlib.redirect_stdout(file):
            print_report(report)


STAGES: dict[str, Callable[[StageContext], Outcome]] = {
    "headline": headline,
    "tune": tune,
    "bench": functools.partial(run_suite, "bench", "standard", QUICK_PEERS, shuffled=True),
    "backward": functools.partial(run_suite, "backward", "backward", QUICK_PEERS, shuffled=True),
    "flex": functools.partial(run_suite, "flex", "flex", ["flex"]),
    **{name: functools.partial(run_suite, name, name, QUICK_PEERS) for name in ("serving", "video")},
    **{name: functools.partial(run_suite, name, name, list(bench.PEERS)) for name in ("decode", "models")},
}
