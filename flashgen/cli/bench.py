"""The `flashgen bench` command."""

import contextlib
import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flashgen.cache import Cache
from flashgen.cli import parsing
from flashgen.cli.backups import Output
from flashgen.cli.options import CacheOption, DeviceOption, JsonOption, gpu_of, machine_device
from flashgen.cli.output import note, phrases, print_json, print_table, print_to_stderr, say, wrapped
from flashgen.cli.tables import parts, problem_table
from flashgen.cli.workloads import Workload, with_workload
from flashgen.devices import open_device
from flashgen.errors import ArgumentError, KernelError
from flashgen.kernels import FAMILIES, outline
from flashgen.problem import Problem
from flashgen.scalars import counted, shown

if TYPE_CHECKING:  # the package is imported late, so that no other command pays for it
    from flashgen.bench import Cell, Report
    from flashgen.bench.machine_code import Count


class SuiteName(enum.StrEnum):
    STANDARD = "standard"
    DECODE = "decode"
    SERVING = "serving"
    MODELS = "models"
    VIDEO = "video"
    FLEX = "flex"


@with_workload
def bench(
    work: Workload,
    suite: Annotated[
        SuiteName | None,
        typer.Option(
            case_sensitive=False,
            metavar="NAME",
            help=f"A set of problems: {', '.join(SuiteName)}. Problem options filter it.",
        ),
    ] = None,
    peers: Annotated[
        str | None,
        typer.Option(
            metavar="LIST", help="Of cudnn, torch-flash, efficient, flex, fa2, fa3, fa4; or none.", show_default="all"
        ),
    ] = None,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Ask every backward pass for gradients that repeat bit for bit.")
    ] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw it, as .png, .svg or .pdf.")] = None,
    device: DeviceOption = None,
    cache: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Time flashgen beside each peer that is installed.

    With no GPU, it compares machine code instead.
    """
    from flashgen.bench import FLASHGEN, Session, suite_for
    from flashgen.bench.machine_code import backward_counts, case_counts, forward_counts, tcgen05_counts
    from flashgen.bench.plot import draw, plot_format
    from flashgen.bench.suites import skip_reason
    from flashgen.doctor import versions

    name, store, chosen, kind = machine_device(device), Cache(cache), _peers(peers), plot and plot_format(plot)
    gpu = gpu_of(name)
    if suite:
        work.refuse("--suite names all the problems")
        problems, left_out, mixes = suite_for(suite, gpu, work.options.admits, bool(work.options.backward))
    elif work.dry_run:
        work.show({gpu: work.some(gpu)}, store)
        return
    else:
        every = {row.problem: ", ".join(row.layers) for row in work.some(gpu)}
        left_out = {problem: why for problem in every if work.named and (why := skip_reason(problem, gpu))}
        problems, mixes = {problem: layers for problem, layers in every.items() if problem not in left_out}, {}
    if left_out and not problems:
        raise ArgumentError(f"{gpu.name} can run none of those problems: {'; '.join(dict.fromkeys(left_out.values()))}")
    if not problems:
        raise ArgumentError(f"no problem of the {suite} suite has those options: leave some out, or leave out --suite")
    passes = {problem.backward for problem in problems}
    if deterministic and True not in passes:
        raise ArgumentError("--deterministic is for gradients, since a forward pass always repeats: add --backward")
    if name.startswith("emu:"):
        cause = f"{name} has no clock" if device else "No GPU is in use (`flashgen doctor` says why)"
        instead = (
            "Counting the default kernels' instructions" if work.named else "Comparing machine code at fixed shapes"
        )
        note(f"{cause}, so nothing is timed{' or plotted' if plot else ''}. {instead}.")
        if work.named:
            cases = {problem: str(problem) for problem in (*problems, *left_out)}
            counts = (count for backward in (False, True) for count in case_counts(store, cases, gpu, backward))
            _print_problem_counts(list(cases), {count.case: count for count in counts}, json)
            return
        if suite is SuiteName.FLEX:
            tables = [case_counts(store, problems, gpu, backward) for backward in sorted(passes)]
        elif gpu.sm.tensor_columns:
            tables = [tcgen05_counts(store, backward) for backward in sorted(passes)]
        else:
            tables = [(backward_counts if backward else forward_counts)(store) for backward in sorted(passes)]
        _print_counts(tables, json)
        return

    with contextlib.closing(Session(open_device(name), store, chosen, versions(), deterministic)) as session:
        report = session.report
        report.left_out = left_out
        try:
            for number, (problem, model) in enumerate(problems.items(), 1):
                print_to_stderr(wrapped(f"Timing {number} of {len(problems)} on {name}: {phrases(parts(problem))}"))
                session.measure(problem, model, mixes.get(problem, ()))
        finally:  # whatever ends the run, the finished cells are shown
            if report.cells:
                print_json(report.to_json()) if json else print_report(report)
                if plot and kind:
                    Output(plot, store).write(draw(report, kind))
    if failed := sum(cell.entries[FLASHGEN].status != "ok" for cell in report.cells):
        raise KernelError(
            f"flashgen has no time for {failed} of {counted(len(problems), 'problem')}: the results say why"
        )


def _peers(text: str | None) -> list[str]:
    from flashgen.bench import PEERS

    names = list(PEERS) if text is None else parsing.items(text.lower())
    if names != ["none"] and not set(names) <= set(PEERS):
        raise ArgumentError(f"--peers is {shown(text)}: list some of {', '.join(PEERS)}, or say none")
    return [name for name in PEERS if name in names]


def print_report(report: "Report") -> None:
    units = {"TFLOP/s": "TFLOP/s", "GB/s": f"GB/s with its share of the memory's {report.dram_gb_per_s:.0f} GB/s"}
    rates = ", or ".join(dict.fromkeys(units[cell.unit] for cell in report.cells))
    print(f"{report.gpu}. Measured: ms and {rates}, the {report.method['method']} in interleaved rounds.")
    if report.deterministic:
        print("Every backward pass was asked to be deterministic.")
    print("; ".join(f"{name}: {version}" for name, version in report.versions.items()), end="\n\n")
    rows = [_row(report, cell) for cell in report.cells]
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    print_table(header, ([row[column] or "-" for column in header] for row in rows))
    print()
    for category, summary in report.summaries().items():
        print(
            f"{category}: flashgen's speed is {summary.geometric_mean:.3f} times the best peer's (the geometric mean "
            f"of {summary.compared} of {counted(summary.cells, 'problem')}), and at worst {summary.lowest:.3f} times."
        )
    if not report.summaries():
        print("There is no ratio: no problem has a time from both flashgen and a peer.")
    for target in report.targets():
        print(target)
    if any(cell.origin in ("default", "estimated") for cell in report.cells):
        print("A default or estimated kernel was not chosen by timing on this GPU: `flashgen tune` may find a faster.")
    entries = (item for cell in report.cells for item in cell.entries.items())
    notes = (f"{name} {'*' if e.time_ms else e.status}: {e.reason}" for name, e in entries if e.reason)
    for line in dict.fromkeys(notes):
        print(line)
    for problem, why in report.left_out.items():
        print(f"Left out, because {why}: {problem}")


def _row(report: "Report", cell: "Cell") -> dict[str, object]:
    """Returns one cell's row of the table. A column that is empty in every row is not shown."""
    from flashgen.bench.mixed import describe

    def result(name: str) -> str:
        entry = cell.entries[name]
        if not entry.time_ms:
            return entry.status
        share = f" {report.bandwidth_share(cell, name):.0%}" if cell.memory_bound else ""
        return f"{entry.time_ms:<7.4g} {cell.rate(name):.4g}{share}{' *' if entry.reason else ''}"

    def times(ratio: float | None) -> str:
        return f"{ratio:.2f}" if ratio else ""

    batch, heads, length, dim, dtype, *features = describe(cell.problem, cell.mix)
    return {
        "model": cell.model,
        "batch": batch.removeprefix("batch "),
        "heads": heads.removeprefix("heads "),
        "length": length.removeprefix("length ").replace(" x ", "x"),
        "dim": dim.removeprefix("head dim "),
        "dtype": dtype,
        "features": ", ".join(features),
        "density": "" if cell.density == 1 else f"{cell.density:.1%}",
        "kernel": cell.config and f"{cell.config['family']} ({cell.origin})",
        **{name: result(name) for name in report.candidates},
        "ratio": times(cell.ratio),
        "best peer": cell.best_peer,
        "over no mask": times(report.over_unmasked(cell)),
        "over bf16": times(report.over_bf16(cell)),
        "over unpaged": times(report.over_unpaged(cell)),
        "noise": "" if cell.noise is None else f"{cell.noise:.1%}",
        "MHz": cell.clock_mhz,
    }


def _introduce_counts(tables: list[list["Count"]], json: bool) -> None:
    """Prints what the counts are. With `json`, that is all the output."""
    about = "Instructions per score in the main loop. This is a count, and no speed.\n"
    if tables[0][0].quoted:
        about += "flashgen's were counted now. The peers' were counted once, at the versions named, and are quoted."
    else:
        about += "Each is for a tile that the mask leaves whole. The peers need a GPU, so they have no count here."
    if any(FAMILIES[str(count.config["family"])].tensor_memory for table in tables for count in table):
        about += "\nA tcgen05 kernel's count is that of its softmax warps alone."
    if json:
        print_json({"measured": False, "about": about, "counts": [row._asdict() for table in tables for row in table]})
    for line in () if json else about.splitlines():
        say(line, 0)


def _print_problem_counts(problems: list[Problem], counts: dict[str, "Count"], json: bool) -> None:
    _introduce_counts([list(counts.values())], json)
    if not json:
        columns = {
            case: {"kernel": outline(count.config), "spills": _spills(count), "count": count.figure}
            for case, count in counts.items()
        }
        print("\n" + problem_table([(problem, columns[str(problem)]) for problem in problems]))


def _print_counts(tables: list[list["Count"]], json: bool) -> None:
    _introduce_counts(tables, json)
    for counts in () if json else tables:
        backward_heading = "Backward, each at its own tile. After a + is what the producer warps add"
        print(f"\n{backward_heading if counts[0].backward else 'Forward'}")
        rows = (
            [
                count.target,
                count.head_dim,
                count.case or ("causal" if count.causal else "none"),
                phrases(["{block_m} x {block_n}".format(**count.config)]),
                count.config["family"],
                _spills(count),
                phrases([count.figure]),
                *(f"{figure:.2f}" if figure else "-" for figure in count.quoted.values()),
            ]
            for count in counts
        )
        header = "target", "dim", "mask", "tile", "family", "spills", "flashgen", *counts[0].quoted
        print_table(header, rows, fit=True)


def _spills(count: "Count") -> str:
    return f"{count.spill_bytes} bytes" if count.spill_bytes else "none"
