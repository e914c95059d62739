"""Formats measured speeds as Markdown, for the manual's page and the README's headline."""

import dataclasses
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from flashgen.bench import FLASHGEN, Cell, Report, plot, suite_for
from flashgen.bench.mixed import describe
from flashgen.bench.suites import ODD_HEAD_DIMS
from flashgen.gpus import Gpu
from flashgen.problem import Problem
from flashgen.scalars import counted

PAGE = "docs/speed.md"
CUDNN = "cudnn"
SHORT_LENGTH = 1024
MEAN_GOAL, LOWEST_GOAL, GROUP_GOAL = 1.0, 0.9, 1.15
GROUPS: dict[str, Callable[[Problem], object]] = {
    "causal lengths up to 1k": lambda problem: problem.causal and problem.seqlen_q <= SHORT_LENGTH,
    "head dim 64": lambda problem: problem.head_dim == 64,
    "odd head dims": lambda problem: problem.head_dim in ODD_HEAD_DIMS,
}
VERSIONS = "flashgen", "driver", "nvrtc", CUDNN


class Figure(NamedTuple):
    """Summarizes flashgen's speed over cuDNN's on some problems, of which `compared` have both times."""

    name: str
    value: float | None
    goal: float | None
    compared: int
    problems: int
    failed: int  # the problems on which flashgen was tried and has no time

    @property
    def verdict(self) -> str:
        if self.goal is None or (self.value is None and not self.failed):
            return "-"
        if self.failed:
            return f"missed: flashgen failed on {self.failed}"
        words = "met" if (self.value or 0) >= self.goal else "missed"
        return words if self.compared == self.problems else f"{words} on those timed"


@dataclasses.dataclass
class Speeds:
    """Holds everything that was timed on one GPU model."""

    gpu: Gpu
    date: str = ""
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    left_out: set[str] = dataclasses.field(default_factory=set)
    cells: dict[Problem, Cell] = dataclasses.field(default_factory=dict)

    @property
    def plot_name(self) -> str:
        return f"speed-{self.gpu.model}.png"

    def standard(self, backward: bool = False) -> list[Problem]:
        """Returns the standard suite's problems, without the one in fp32, which cuDNN does not support."""
        problems = suite_for("standard", self.gpu, backward=backward).problems
        return [problem for problem in problems if problem.dtype != "fp32"]

    def cells_of(self, problems: Iterable[Problem]) -> list[Cell]:
        return [self.cells[problem] for problem in problems if problem in self.cells]

    def figures(self) -> list[Figure]:
        """Returns the standard suite's mean and lowest ratios, each group's mean, and the backward pass's mean."""

        def figure(
            name: str,
            goal: float | None,
            problems: list[Problem],
            summary: Callable[[list[float]], float] = statistics.geometric_mean,
        ) -> Figure:
            cells = self.cells_of(problems)
            ratios = [ratio for cell in cells if (ratio := cell.ratio_to(CUDNN))]
            failed = sum(cell.entries[FLASHGEN].status != "ok" for cell in cells)
            return Figure(name, summary(ratios) if ratios else None, goal, len(ratios), len(problems), failed)

        forward = self.standard()
        return [
            figure("the standard suite", MEAN_GOAL, forward),
            figure("its lowest cell", LOWEST_GOAL, forward, min),
            *(figure(name, GROUP_GOAL, list(filter(admits, forward))) for name, admits in GROUPS.items()),
            figure("the backward pass", None, self.standard(backward=True)),
        ]

    def plot(self) -> bytes | None:
        """Returns a PNG of the standard suite's forward pass."""
        cells = [
            dataclasses.replace(cell, entries={name: cell.entries[name] for name in (FLASHGEN, CUDNN)})
            for cell in self.cells_of(self.standard())
            if CUDNN in cell.entries
        ]
        name = self.gpu.name.replace("$", r"\$")  # matplotlib treats text between dollar signs as mathematics
        return plot.draw(Report(name, self.gpu.dram_gb_per_s, {}, {}, cells), "png") if cells else None


def headline(speeds: Iterable[Speeds]) -> str:
    """Returns the README's headline, which is one paragraph that starts in bold."""
    sentences = []
    for one in speeds:
        mean, lowest, *others = one.figures()
        if mean.value is None:
            sentences.append(f"**flashgen has run on the {_text(one.gpu.name)}, with no forward ratio to cuDNN yet.**")
        else:
            sentences.append(
                f"**On the {_text(one.gpu.name)}, flashgen's forward pass has {_ratio(mean.value)} times cuDNN's "
                f"speed.** That is the geometric mean over {mean.compared} of the standard suite's {mean.problems} "
                f"shapes, and the lowest is {_ratio(lowest.value)}."
            )
        if found := [f"{_ratio(figure.value)} for {figure.name}" for figure in others if figure.value]:
            sentences.append(f"The mean is {', '.join(found)}.")
        if failed := sum(cell.entries[FLASHGEN].status != "ok" for cell in one.cells.values()):
            sentences.append(f"flashgen has no time for {failed} of the {counted(len(one.cells), 'problem')} tried.")
        sentences += _left_out(one)
    return "\n".join([*sentences, f"[Measured speed]({PAGE}) has every shape, and the goals."])


def page(speeds: Iterable[Speeds], plotted: set[str]) -> str:
    parts = [
        "# Measured speed",
        "`.ci/gpu-results` wrote this page from the archives of [`.ci/gpu`](gpu-run.md). A ratio is "
        "flashgen's speed over\na peer's in the same run, so above 1 is faster. [Benchmarking](benchmarking.md#method) "
        "has the method. A peer marked \\* reads other memory than flashgen does, such as a contiguous copy of pages.",
    ]
    for one in speeds:
        versions = "; ".join(f"{name}: {one.versions[name]}" for name in VERSIONS if name in one.versions)
        figures = [
            (f.name, _ratio(f.value, 3), f"{f.compared} of {f.problems}", _ratio(f.goal), f.verdict)
            for f in one.figures()
        ]
        parts += [
            f"## {_text(one.gpu.name)}",
            " ".join([_text(f"Measured on {one.date}, with {versions}."), *_left_out(one)]),
            _table(("shapes", "over cuDNN", "compared", "goal", "result"), figures),
            "Each figure but the lowest cell is a geometric mean.",
        ]
        if targets := Report(one.gpu.name, one.gpu.dram_gb_per_s, {}, {}, list(one.cells.values())).targets():
            rows = [
                (
                    t.figure,
                    _ratio(t.geometric_mean, 3),
                    _ratio(t.lowest, 3),
                    _ratio(t.at_least),
                    f"{t.met} of {t.problems}",
                )
                for t in targets
            ]
            parts.append(_table(("figure", "geometric mean", "lowest", "target for an H100", "reach it"), rows))
        if one.plot_name in plotted:
            parts.append(f"![The standard suite's forward pass beside cuDNN]({one.plot_name})")
        cells = one.cells_of(dict.fromkeys([*one.standard(), *one.standard(backward=True), *one.cells]))
        header = "problem", "kernel", "flashgen, ms", "rate", "cuDNN, ms", "over cuDNN", "over the best other peer"
        parts.append(_table(header, map(_row, cells)))
    return "\n\n".join(parts) + "\n"


def _left_out(speeds: Speeds) -> list[str]:
    return [f"Some or all of it ran without the {_text(family)} family." for family in sorted(speeds.left_out)]


def _row(cell: Cell) -> list[str]:
    def mark(name: str | None) -> str:
        return " *" if name and cell.entries[name].reason else ""

    def milliseconds(name: str) -> str:
        entry = cell.entries.get(name)
        return "-" if entry is None else f"{entry.time_ms:.4g}{mark(name)}" if entry.time_ms else entry.status

    others = dataclasses.replace(cell, entries={name: entry for name, entry in cell.entries.items() if name != CUDNN})
    rate = cell.rate(FLASHGEN)
    return [
        ": ".join(filter(None, [cell.model, ", ".join(describe(cell.problem, cell.mix))])),
        f"{cell.config['family']} ({cell.origin})" if cell.config else "-",
        milliseconds(FLASHGEN),
        f"{rate:.4g} {cell.unit}" if rate else "-",
        milliseconds(CUDNN),
        _ratio(cell.ratio_to(CUDNN)),
        f"{_ratio(others.ratio)} ({others.best_peer}{mark(others.best_peer)})" if others.ratio else "-",
    ]


def _ratio(value: float | None, digits: int = 2) -> str:
    return f"{value:.{digits}f}" if value else "-"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _text(words: object) -> str:
    """Escapes Markdown, so that text from an archive stays text on the page."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(str(words).split()))
