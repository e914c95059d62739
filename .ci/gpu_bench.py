"""A suite beside the peers, saved after each problem so that a later run goes on from there."""

import contextlib
import importlib.util
import json
import random

from gpu_limits import FAILED, PASSED, UNFINISHED, until

from flashgen import bench
from flashgen.bench import plot
from flashgen.bench.results import cell_from_json
from flashgen.cli.bench import print_report
from flashgen.doctor import versions
from flashgen.runtime.selection import look_up


def save(report, order, path):
    report.cells.sort(key=lambda cell: order.index(cell.problem))
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(report.to_json(), indent=1))
    partial.replace(path)
    with path.with_suffix(".txt").open("w") as file, contextlib.redirect_stdout(file):
        print_report(report)


def still_holds(cell, device, cache):
    """A cell is timed again once tuning has changed its kernel."""
    if cell.entries[bench.FLASHGEN].status != "ok":
        return False
    choice = look_up(cell.problem, device.gpu, cache)
    return (cell.config, cell.origin) == (choice.variant.config, choice.origin)


def run_suite(device, cache, suite, saved, seconds, shuffled):
    """Gives an exit status. If time runs out, what is done of a shuffled suite is a fair sample."""
    problems = suite.problems
    with contextlib.closing(bench.Session(device, cache, list(bench.PEERS), versions())) as session:
        report = session.report
        report.left_out = suite.left_out
        earlier = json.loads(saved.read_text()) if saved.exists() else {}
        if earlier.get("gpu") == report.gpu:
            report.versions = earlier["versions"] | report.versions
            cells = map(cell_from_json, earlier["cells"])
            report.cells += [cell for cell in cells if cell.problem in problems and still_holds(cell, device, cache)]
        left = [problem for problem in problems if problem not in [cell.problem for cell in report.cells]]
        if shuffled:
            random.Random(0).shuffle(left)
        with until(seconds):
            for problem in left:
                print(f"Timing {problem}")
                session.measure(problem, problems[problem])
                save(report, list(problems), saved)
    if report.cells:
        save(report, list(problems), saved)
        if importlib.util.find_spec("matplotlib"):
            saved.with_suffix(".png").write_bytes(plot.draw(report, "png"))
    if any(cell.entries[bench.FLASHGEN].status != "ok" for cell in report.cells):
        return FAILED
    return PASSED if len(report.cells) == len(problems) else UNFINISHED
