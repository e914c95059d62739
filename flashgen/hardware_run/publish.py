"""Turn archives of .ci/gpu into the manual's table and plot, the README's headline, the measured records in tuned/,
and the timing tables in benchmarks/tables/.

Name every archive that is to count, because the page and the headline are written anew from these alone.
"""

import argparse
import contextlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from flashgen.bench.plot import plot_format
from flashgen.cache import files, winners
from flashgen.errors import ArgumentError, FlashgenError
from flashgen.hardware_run import pages
from flashgen.hardware_run.archives import Archive, read_archive
from flashgen.hardware_run.layout import ROOT

README_HEADING = "## What has run where"


def publish(paths: Sequence[Path], root: Path) -> list[Path]:
    """Writes the results into the checkout at `root`, and returns the paths. It replaces none until all are ready."""
    archives = sorted(map(read_archive, paths), key=lambda archive: archive.time)
    contents: dict[Path, bytes] = {}
    # The last to write a path wins: the longer search, the fuller table, and otherwise the later run.
    for winner in sorted((winner for one in archives for winner in one.winners), key=lambda winner: winner.trials):
        contents[winners.record_path(root / "tuned", winner)] = winners.encode(winner)
    for table in sorted((table for one in archives for table in one.tables), key=lambda table: table.rows):
        stem = root / "benchmarks" / "tables" / table.gpu.model / table.name
        contents |= {stem.with_suffix(".csv"): table.csv, stem.with_suffix(".json"): table.json}
    if speeds := merged_speeds(archives):
        plot_format(root / "docs" / speeds[0].plot_name)
        plots = {one.plot_name: image for one in speeds if (image := one.plot())}
        contents |= {root / "docs" / name: image for name, image in plots.items()}
        contents[root / pages.PAGE] = pages.page(speeds, set(plots)).encode()
        contents[root / "README.md"] = _with_headline(root / "README.md", pages.headline(speeds))
    if not contents:
        raise ArgumentError("nothing was written, because no archive holds a time: run the headline stage of .ci/gpu")
    with contextlib.ExitStack() as renames:
        for path, data in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            file = renames.enter_context(files.replacing(path))
            file.write(data)
            file.flush()
    return list(contents)


def merged_speeds(archives: Sequence[Archive]) -> list[pages.Speeds]:
    """Merges the cells. For one problem a tuned kernel's cell wins, and otherwise the later, never the faster."""
    found: dict[str, pages.Speeds] = {}
    for archive in archives:
        for gpu, report in archive.reports:
            for cell in report.cells:
                speeds = found.setdefault(gpu.model, pages.Speeds(gpu))
                speeds.date = archive.time[:10]
                speeds.versions |= report.versions
                speeds.left_out |= archive.left_out
                if cell.origin == "measured" or speeds.cells.get(cell.problem, cell).origin != "measured":
                    speeds.cells[cell.problem] = cell
    return list(found.values())


def _with_headline(readme: Path, headline: str) -> bytes:
    text = readme.read_text(encoding="utf-8")
    paragraph = re.search(rf"^{README_HEADING}\n\n(\*\*.+(?:\n.+)*)", text, re.MULTILINE)
    if not paragraph:
        raise ArgumentError(f"nothing was written, because {readme} has no bold paragraph under `{README_HEADING}`")
    return (text[: paragraph.start(1)] + headline + text[paragraph.end(1) :]).encode()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archives", metavar="ARCHIVE", type=Path, nargs="+", help="a flashgen-gpu.tar.gz")
    try:
        written = publish(parser.parse_args().archives, ROOT)
    except (FlashgenError, OSError) as error:
        print("error:", *str(error).split(), file=sys.stderr)
        return 1
    print(*(path.relative_to(ROOT) for path in written), sep="\n")
    print("Read the diff, and reword whatever else the README and the manual say of kernels that have not run.")
    return 0
