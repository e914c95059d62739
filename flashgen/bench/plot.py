"""Draws a benchmark's results as bar charts. Only this module needs matplotlib."""

import io
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from flashgen.bench.mixed import describe
from flashgen.bench.peers import PEERS
from flashgen.bench.results import FLASHGEN, Cell, Report
from flashgen.errors import ArgumentError

FORMATS = "png", "svg", "pdf"
# This is Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
_PALETTE = "#000000", "#009e73", "#56b4e9", "#0072b2", "#cc79a7", "#f0e442", "#e69f00", "#d55e00"
_COLOURS = dict(zip((FLASHGEN, *PEERS), _PALETTE, strict=True))
_COLUMNS = 2
_GROUPS = 6  # the most groups of bars in one panel


def plot_format(path: Path) -> str:
    """Returns the plot's file format. It checks the path and matplotlib now, so that errors come before the timing."""
    kind = path.suffix.removeprefix(".").lower()
    if kind not in FORMATS:
        raise ArgumentError(f"cannot plot to {path}: end its name in {', '.join(f'.{kind}' for kind in FORMATS)}")
    if not path.parent.is_dir():
        raise ArgumentError(f"cannot plot to {path}: there is no folder {path.parent}")
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise ArgumentError("a plot needs matplotlib: pip install matplotlib") from None
    return kind


def draw(report: Report, kind: str) -> bytes:
    """Returns the contents of the plot file. The report must have at least one cell."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    panels, names = _panels(report.cells), report.candidates
    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(8 * columns, 3.8 * rows + 1), layout="constrained")
    for place, cells in enumerate(panels, 1):
        _draw_panel(figure.add_subplot(rows, columns, place), cells, names)
    title = f"Attention on {report.gpu}" + ", with deterministic gradients" * report.deterministic
    peer = names[1] if len(names) == 2 else "the best peer"
    figure.suptitle(f"{title}\nAbove each group: flashgen's speed over {peer}'s")
    patches = [Patch(color=_COLOURS[name], label=name) for name in names]
    figure.legend(handles=patches, loc="outside lower center", ncols=4 * columns, frameon=False)
    file = io.BytesIO()
    figure.savefig(file, format=kind)
    return file.getvalue()


def _panels(cells: list[Cell]) -> list[list[Cell]]:
    """Groups the cells into one panel per attention spec and unit.

    Head dims that have a single cell share a panel, and so do the layers of all models.
    """
    kinds = [cell.problem.spec._replace(group=1) for cell in cells]
    panels: dict[object, list[Cell]] = defaultdict(list)
    for kind, cell in zip(kinds, cells, strict=True):
        shared = kind if kinds.count(kind) > 1 else kind._replace(head_dim=0, value_dim=0)
        panels[cell.unit, None if cell.model else shared].append(cell)
    return [panel[at : at + _GROUPS] for panel in panels.values() for at in range(0, len(panel), _GROUPS)]


def _traits(cell: Cell) -> list[str]:
    return [trait.replace(" + ", "\n+ ") for trait in (cell.model, *describe(cell.problem, cell.mix)) if trait]


def _draw_panel(axes: Any, cells: list[Cell], names: list[str]) -> None:
    traits = [_traits(cell) for cell in cells]
    shared = [trait for trait in traits[0] if all(trait in others for others in traits)]
    width = 0.8 / max(len(names), 3)
    for place, cell in enumerate(cells):
        for index, name in enumerate(names):
            at = place + (index - (len(names) - 1) / 2) * width
            if rate := cell.rate(name):
                axes.bar(at, rate, width, color=_COLOURS[name])
            else:  # a missing bar must not look like a slow peer
                axes.text(at, 0, f" {cell.entries[name].status}", rotation=90, ha="center", va="bottom", size=7)
        if cell.ratio:
            top = max(cell.rate(name) or 0 for name in names)
            axes.annotate(f"{cell.ratio:.2f}", (place, top), (0, 3), textcoords="offset points", ha="center")
    axes.set_xticks(range(len(cells)), ["\n".join(t for t in own if t not in shared) for own in traits], size=8)
    axes.set(title=", ".join(shared), ylabel=cells[0].unit, xlim=(-0.5, len(cells) - 0.5))
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
