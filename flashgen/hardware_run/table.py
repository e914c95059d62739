"""Times every config of a subspace, so that the estimator and the search can be evaluated later with no GPU."""

import contextlib
import csv
import dataclasses
import json
import math
import time
from pathlib import Path

from flashgen.cache import TrialLog
from flashgen.doctor import versions
from flashgen.hardware_run.limits import Outcome, until, worst
from flashgen.hardware_run.run import StageContext
from flashgen.kernels import Variant, variants
from flashgen.problem import Problem
from flashgen.tuning.trials import TrialRunner

CONFIGS, TINY_CONFIGS = 150, 3  # the most configs for each shape
COLUMNS = "outcome", "measured_ms", "estimated_ms", "reason"  # these follow the knobs' columns


def tables(run: StageContext) -> Outcome:
    shapes, outcomes = run.problems.to_tabulate(), []
    for number, problem in enumerate(shapes):
        seconds = run.seconds_left / (len(shapes) - number)
        outcomes.append(write_table(run, problem, run.folder / f"table-{number + 1}.csv", seconds))
    return worst(outcomes)


def subspace(ranked: list[Variant], most: int) -> tuple[dict[str, object], list[Variant]]:
    """Returns some pinned knobs, and every variant that has those values.

    Knobs are pinned to the best variant's values, in order, until at most `most` variants remain. That pins the tile,
    whose best sizes are published, and frees the switches, whose gains are not. Variants that differ from the best in
    fewer knobs come first, so that a table which is cut short shows each knob's own effect.
    """
    best = ranked[0]
    pins: dict[str, object] = {"family": best.family}
    knobs = iter(best.space)
    while len(ranked) > most:
        knob = next(knobs)
        pins[knob] = getattr(best, knob)
        ranked = [variant for variant in ranked if getattr(variant, knob) == pins[knob]]
    return pins, sorted(ranked, key=lambda variant: len(variant.config.items() - best.config.items()))


def write_table(run: StageContext, problem: Problem, path: Path, seconds: float) -> Outcome:
    """Writes the CSV file at `path`, and beside it a .json that describes it and a .jsonl from which it resumes."""
    end, gpu = time.monotonic() + seconds, run.device.gpu
    cache = run.prepare_timing(problem.backward)
    pins, chosen = subspace(variants(problem, gpu), TINY_CONFIGS if run.tiny else CONFIGS)
    knobs = list(chosen[0].config)
    about = {
        "gpu": gpu.name,
        "problem": problem.to_json(),
        "configs": len(chosen),
        "pinned": pins,
        "varied": {knob: sorted({variant.config[knob] for variant in chosen}) for knob in knobs if knob not in pins},
        "limits": dataclasses.asdict(gpu),
    }
    print(json.dumps(about))

    runner = TrialRunner(problem, run.device, cache, run.worker, TrialLog(path.parent, path.with_suffix(".jsonl")))
    left = [variant for variant in chosen if variant not in runner.trials]
    try:
        # The search's own deadline ends it between two trials, and the alarm ends one that hangs.
        with until(end + 2 - time.monotonic()), contextlib.closing(runner.run(left, end)) as results:
            for variant, trial in results:
                print(f"{variant}: {trial.reason or f'{trial.time_ms:.4g} ms'}")
    finally:
        trials = {variant: runner.trials[variant] for variant in chosen if variant in runner.trials}
        path.with_suffix(".json").write_text(json.dumps({**about, "versions": versions()}, indent=1))
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*knobs, *COLUMNS])
            for variant, trial in trials.items():
                times = trial.time_ms if trial.time_ms < math.inf else "", variant.estimate(problem).ms
                writer.writerow([*variant.config.values(), trial.outcome, *times, trial.reason])
    if any(trial.outcome in ("failed", "not compiled") for trial in trials.values()):
        return Outcome.FAILED
    return Outcome.PASSED if len(trials) == len(chosen) else Outcome.UNFINISHED
