"""Computes the data for each chart. Positions are percentages, so a chart fits any window without scaling its text."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from flashgen.cache import Trial

SLOWEST_SHOWN = 2.0  # as a multiple of the best time
SHADES = (0.01, 0.03, 0.06, 0.12, 0.25, 0.5)  # the heat map's steps, as fractions above the best time
RIDGE = 0.05  # with ridge regression, knobs that only ever changed together share their effect
MIN_TRIALS = 4
MAX_GAP = math.log(1e6)  # the log of the largest ratio between two times that is shown


class Point(NamedTuple):
    number: int
    trial: Trial
    x: float
    y: float | None  # None for a rejected trial
    best_y: float | None  # the position of the best time so far
    next_x: float
    leads: bool


class ProgressChart(NamedTuple):
    points: list[Point]
    times: list[tuple[float, float]]  # each gridline's position and time
    counts: list[tuple[float, int]]
    default_y: float | None
    clipped: int  # how many are too slow for the scale, and lie at its top


class HeatMapCell(NamedTuple):
    tried: int
    best: Trial
    excess: float  # the fraction by which it is slower than the best trial of all
    shade: int


class HeatMap(NamedTuple):
    columns: list[str]
    rows: dict[str, list[HeatMapCell | None]]


class KnobEffect(NamedTuple):
    knob: str
    cost: float  # the fraction by which its worst value is slower than its best
    best: str
    worst: str


def excess(time_ms: float, best_ms: float) -> float:
    return math.expm1(min(math.log(time_ms) - math.log(best_ms), MAX_GAP))


def setting(value: object) -> str:
    """Formats a knob's value as `--set` takes it."""
    return "none" if value is None else str(value).lower()


def progress(trials: Sequence[Trial], default_ms: float | None) -> ProgressChart | None:
    """Returns the chart of each trial's time and the best time so far."""
    times = [trial.time_ms for trial in trials if trial.time_ms < math.inf]
    if not times:
        return None
    marked = [min(times), default_ms or times[0]]
    low = min(marked)
    high = max(*marked, min(max(times), low * SLOWEST_SHOWN), low * 1.02)
    span = high - low if low < high < math.inf else low

    def x(number: int) -> float:
        return round(100 * (number - 0.5) / len(trials), 2)

    def y(time_ms: float) -> float | None:
        return round(95 - 90 * min((time_ms - low) / span, 1), 2) if time_ms < math.inf else None

    bests = itertools.accumulate((trial.time_ms for trial in trials), min)
    points = [
        Point(number, trial, x(number), y(trial.time_ms), y(best), min(x(number + 1), 100), trial.time_ms == best)
        for number, (trial, best) in enumerate(zip(trials, bests, strict=True), 1)
    ]
    step = next(size for power in itertools.count() for m in (1, 2, 5) if len(trials) <= 8 * (size := m * 10**power))
    return ProgressChart(
        points,
        [(95 - 30 * line, low + span / 3 * line) for line in range(4)],
        [(x(number), number) for number in sorted({1, *range(step, len(trials) + 1, step)})],
        y(default_ms) if default_ms else None,
        sum(time_ms > high for time_ms in times),
    )


def heat_map(trials: Sequence[Trial]) -> HeatMap | None:
    """Returns the best trial of each tile size. block_n has more values, so it runs down the page."""
    tiles: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        tiles.setdefault((setting(trial.config.get("block_m")), setting(trial.config.get("block_n"))), []).append(trial)
    best_ms = min((trial.time_ms for trial in trials), default=math.inf)
    if best_ms == math.inf:
        return None

    def cell(tried: list[Trial]) -> HeatMapCell:
        best = min(tried, key=lambda trial: trial.time_ms)
        above = excess(best.time_ms, best_ms)
        return HeatMapCell(len(tried), best, above, sum(above > step for step in SHADES))

    columns, rows = (_in_order(sizes) for sizes in zip(*tiles, strict=True))
    return HeatMap(columns, {n: [cell(tiles[m, n]) if (m, n) in tiles else None for m in columns] for n in rows})


def effects(timed: Sequence[Trial]) -> list[KnobEffect]:
    """Returns the effect of each knob that was varied, largest first, or nothing if there are too few trials.

    A search does not vary one knob at a time, so plain means would credit a knob with its companions' gains. The log
    of time is fitted instead as a sum, with one term for each step from a knob's value to its next.
    """
    knobs = dict.fromkeys(knob for trial in timed for knob in trial.config)
    settings = {knob: [setting(trial.config.get(knob)) for trial in timed] for knob in knobs}
    varied = {knob: values for knob, each in settings.items() if len(values := _in_order(each)) > 1}
    if len(timed) < MIN_TRIALS or not varied:
        return []
    ranks = {knob: np.array([values.index(value) for value in settings[knob]]) for knob, values in varied.items()}
    steps = np.hstack([ranks[knob][:, None] >= np.arange(1, len(values)) for knob, values in varied.items()])
    design, logs = steps - steps.mean(axis=0), np.log([trial.time_ms for trial in timed])
    terms = iter(np.linalg.solve(design.T @ design + RIDGE * np.eye(design.shape[1]), design.T @ (logs - logs.mean())))
    found = []
    for knob, values in varied.items():
        levels = np.cumsum([0, *itertools.islice(terms, len(values) - 1)])
        cost = math.expm1(min(np.ptp(levels), MAX_GAP))
        found.append(KnobEffect(knob, cost, values[levels.argmin()], values[levels.argmax()]))
    return sorted(found, key=lambda effect: -effect.cost)


def _in_order(settings: Iterable[str]) -> list[str]:
    """Sorts a knob's distinct values, with whole numbers in numeric order."""
    return sorted(set(settings), key=lambda text: (len(text) if text.isdigit() else 0, text))
