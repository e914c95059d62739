"""The results of a benchmark. Only an output that passed its check has a time."""

import dataclasses
import statistics
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from flashgen.bench.mixed import Mix, Sequences, parts
from flashgen.kernels import Config
from flashgen.problem import Problem
from flashgen.scalars import counted

FLASHGEN, FLEX = "flashgen", "flex"
LONG_CONTEXT = 32768
COMPUTE_BOUND_ROWS = 128  # the query rows for each KV head from which tensor cores, not memory, set the time
Status = Literal["ok", "absent", "refused", "wrong", "crashed", "skipped"]


@dataclass(frozen=True)
class Entry:
    """Holds one candidate's result. `error_ratio` is the worst sampled error over flashgen's tolerance."""

    status: Status
    reason: str = ""
    time_ms: float | None = None
    error_ratio: float | None = None


@dataclass(frozen=True)
class Cell:
    """Holds the results for one problem.

    `origin` and `config` describe flashgen's kernel. Times that differ by less than the fraction `noise` are a tie.
    `density` is the share of the problem's scores that its functions and masks leave, and only those count as work.
    """

    problem: Problem
    origin: str | None
    config: Config | None
    entries: dict[str, Entry]
    model: str = ""
    mix: Mix = ()
    noise: float | None = None
    rounds: int = 0
    clock_mhz: int | None = None
    density: float = 1.0

    def tflops(self, name: str) -> float | None:
        time_ms = self.entries[name].time_ms
        return time_ms and self.density * sum(part.flops for part in parts(self.problem, self.mix)) / time_ms / 1e9

    def gb_per_s(self, name: str) -> float | None:
        """Returns the bandwidth, counting only the bytes that any kernel must move."""
        time_ms = self.entries[name].time_ms
        return time_ms and sum(part.traffic for part in parts(self.problem, self.mix)) / time_ms / 1e6

    @property
    def category(self) -> str:
        """Names the precision and the pass, which are summarized separately because their peers differ."""
        return self.problem.dtype + " backward" * self.problem.backward

    @property
    def memory_bound(self) -> bool:
        """Whether a few query rows read a long K and V, as in most decoding."""
        problem = self.problem
        few_rows = problem.seqlen_q * problem.spec.group < COMPUTE_BOUND_ROWS
        return few_rows and not problem.backward and (problem.kvcache or problem.seqlen_q < problem.seqlen_k)

    @property
    def unit(self) -> str:
        return "GB/s" if self.memory_bound else "TFLOP/s"

    def rate(self, name: str) -> float | None:
        return self.gb_per_s(name) if self.memory_bound else self.tflops(name)

    @property
    def best_peer(self) -> str | None:
        times = {name: entry.time_ms for name, entry in self.entries.items() if name != FLASHGEN and entry.time_ms}
        return min(times, key=times.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """Returns flashgen's speed divided by the best peer's."""
        return self.ratio_to(self.best_peer) if self.best_peer else None

    def ratio_to(self, peer: str) -> float | None:
        ours, theirs = self.entries[FLASHGEN].time_ms, self.entries[peer].time_ms if peer in self.entries else None
        return theirs / ours if ours and theirs else None

    def to_json(self) -> dict[str, Any]:
        fields = vars(self) | {"problem": self.problem.to_json()}
        fields["entries"] = {name: dataclasses.asdict(entry) for name, entry in self.entries.items()}
        for name, entry in fields["entries"].items():
            entry |= {"tflops": self.tflops(name), "gb_per_s": self.gb_per_s(name)}
        return {**fields, "best_peer": self.best_peer, "ratio": self.ratio}


class Summary(NamedTuple):
    geometric_mean: float
    lowest: float
    compared: int  # the cells in which both flashgen and a peer have a time
    cells: int


class Target(NamedTuple):
    """Holds a performance target for an H100, and what this GPU achieved on the problems that it covers."""

    figure: str
    at_least: float
    geometric_mean: float
    lowest: float
    met: int
    problems: int

    def __str__(self) -> str:
        return (
            f"{self.figure}: measured {self.geometric_mean:.3f} (the geometric mean) and at worst {self.lowest:.3f}. "
            f"The target for an H100 is {self.at_least:.2f}: {self.met} of {counted(self.problems, 'problem')} "
            f"{'reaches' if self.met == 1 else 'reach'} it."
        )


@dataclass
class Report:
    gpu: str
    dram_gb_per_s: float
    versions: dict[str, str]
    method: dict[str, Any]
    cells: list[Cell] = field(default_factory=list)
    left_out: dict[Problem, str] = field(default_factory=dict)
    deterministic: bool = False  # whether the backward passes were deterministic

    @property
    def candidates(self) -> list[str]:
        """Returns the names of the installed candidates, with flashgen first."""
        entries = (item for cell in self.cells for item in cell.entries.items())
        return list(dict.fromkeys(name for name, entry in entries if entry.status != "absent"))

    def summaries(self) -> dict[str, Summary]:
        """Returns a summary of the speed ratios for each category."""
        found = {}
        for category in dict.fromkeys(cell.category for cell in self.cells):
            cells = [cell for cell in self.cells if cell.category == category]
            if ratios := [cell.ratio for cell in cells if cell.ratio]:
                found[category] = Summary(statistics.geometric_mean(ratios), min(ratios), len(ratios), len(cells))
        return found

    def bandwidth_share(self, cell: Cell, name: str = FLASHGEN) -> float | None:
        rate = cell.gb_per_s(name)
        return rate and rate / self.dram_gb_per_s

    def over_unmasked(self, cell: Cell) -> float | None:
        return self._over_baseline(cell, mask=None, dense_mask=False, bias_grad=False) if cell.problem.mask else None

    def over_bf16(self, cell: Cell) -> float | None:
        return self._over_baseline(cell, dtype="bf16", kv_dtype=None) if cell.problem.spec.dtypes.kv == "fp8" else None

    def over_unpaged(self, cell: Cell) -> float | None:
        return self._over_baseline(cell, page_size=None) if cell.problem.page_size else None

    def _over_baseline(self, cell: Cell, **changes: Any) -> float | None:
        """Returns flashgen's speed divided by its speed on the problem with these changes, if both were timed."""
        times = {other.problem: other.entries[FLASHGEN].time_ms for other in self.cells if other.mix == cell.mix}
        own, baseline = cell.entries[FLASHGEN].time_ms, times.get(dataclasses.replace(cell.problem, **changes))
        return baseline / own if own and baseline else None

    def targets(self) -> list[Target]:
        """Returns the targets for which at least one cell has a result."""
        decoding = [cell for cell in self.cells if cell.memory_bound and not cell.problem.window]
        long = [cell for cell in decoding if cell.problem.seqlen_k >= LONG_CONTEXT]
        compute_bound = [cell for cell in self.cells if not (cell.memory_bound or cell.problem.backward)]
        latent = [cell for cell in compute_bound if cell.problem.shared_kv]
        prefill = [cell for cell in compute_bound if not cell.problem.shared_kv]
        fp8 = [cell for cell in prefill if cell.problem.dtype == "fp8"]
        windowed = [cell for cell in prefill if cell.problem.window]
        padded = [cell for cell in prefill if cell.problem.mask == "bool" and not cell.problem.dense_mask]
        backward = [cell for cell in self.cells if cell.problem.backward and not self.deterministic]
        programmed = [cell for cell in self.cells if cell.problem.spec.functions and not self.deterministic]
        over_flex = [[cell.ratio_to(FLEX) for cell in programmed if cell.problem.backward == way] for way in (0, 1)]
        goals = (
            ("long decoding: share of memory bandwidth", 0.88, [self.bandwidth_share(cell) for cell in long]),
            ("compute-bound latent decoding: TFLOP/s", 550, [cell.tflops(FLASHGEN) for cell in latent]),
            ("paged prefill: speed over unpaged", 1 / 1.05, [self.over_unpaged(cell) for cell in prefill]),
            ("windows: speed over the best peer's", 1.2, [cell.ratio for cell in windowed]),
            ("key-padding mask: speed over no mask's", 1 / 1.1, [self.over_unmasked(cell) for cell in padded]),
            ("FP8: speed over bf16's", 1.25, [self.over_bf16(cell) for cell in fp8]),
            ("backward: speed over the best peer's", 0.9, [cell.ratio for cell in backward]),
            ("functions, forward: speed over Flex's", 1.4, over_flex[0]),
            ("functions, backward: speed over Flex's", 1.4, over_flex[1]),
        )
        found = []
        for figure, goal, maybe in goals:
            if values := [value for value in maybe if value]:
                met = sum(value >= goal for value in values)
                found.append(Target(figure, goal, statistics.geometric_mean(values), min(values), met, len(values)))
        return found

    def to_json(self) -> dict[str, Any]:
        figures = self.bandwidth_share, self.over_unmasked, self.over_bf16, self.over_unpaged
        return {
            "measured": True,
            "gpu": self.gpu,
            "dram_gb_per_s": self.dram_gb_per_s,
            "versions": self.versions,
            "method": self.method,
            "deterministic": self.deterministic,
            "cells": [cell.to_json() | {figure.__name__: figure(cell) for figure in figures} for cell in self.cells],
            "left_out": [{"problem": one.to_json(), "reason": why} for one, why in self.left_out.items()],
            "targets": [target._asdict() for target in self.targets()],
            "ratios": {category: summary._asdict() for category, summary in self.summaries().items()},
        }


def report_from_json(fields: dict[str, Any]) -> Report:
    cells = [cell_from_json(cell) for cell in fields["cells"]]
    left_out = {Problem(**one["problem"]): one["reason"] for one in fields["left_out"]}
    report: Report = _known(Report, {**fields, "cells": cells, "left_out": left_out})
    return report


def cell_from_json(fields: dict[str, Any]) -> Cell:
    entries = {name: _known(Entry, entry) for name, entry in fields["entries"].items()}
    mix = tuple(Sequences(*sequences) for sequences in fields.get("mix", ()))
    fields = {"density": 1.0, **fields}
    cell: Cell = _known(Cell, {**fields, "problem": Problem(**fields["problem"]), "entries": entries, "mix": mix})
    return cell


def _known(kind: Any, fields: dict[str, Any]) -> Any:
    """Builds a dataclass from JSON fields, and ignores the derived ones."""
    return kind(**{known.name: fields[known.name] for known in dataclasses.fields(kind)})
