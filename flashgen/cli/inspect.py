"""The `flashgen inspect` command."""

import enum
import json as jsonlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from flashgen.cache import Cache
from flashgen.checking import stored_verdict
from flashgen.cli import parsing, stats
from flashgen.cli.backups import Output
from flashgen.cli.options import CacheOption, DeviceOption, JsonOption, SetOption, chosen_device
from flashgen.cli.output import note, print_to_stderr, prose
from flashgen.cli.workloads import Workload, plan_table, with_workload
from flashgen.compiler import sass
from flashgen.devices import open_device
from flashgen.errors import ArgumentError
from flashgen.runtime.selection import Choice, look_up


class Emit(enum.StrEnum):
    CUDA = "cuda"
    PTX = "ptx"
    SASS = "sass"
    CUBIN = "cubin"
    STATS = "stats"


@with_workload
def inspect(
    work: Workload,
    emit: Annotated[
        Emit,
        typer.Option(
            case_sensitive=False, metavar="FORM", help=f"What to print: {', '.join(Emit)}.", show_default="cuda"
        ),
    ] = Emit.CUDA,
    pins: SetOption = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here instead.")] = None,
    device: DeviceOption = None,
    cache: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Print the kernel that a problem would run.

    It prints one kernel. Of several problems, --dry-run shows the list, and --pick chooses one.
    """
    if emit is Emit.CUBIN and (json or (output is None and sys.stdout.isatty())):
        raise ArgumentError("a cubin is binary: write it to a file with -o FILE, and without --json")
    opened, store = open_device(chosen_device(device)), Cache(cache)
    gpu = opened.gpu
    rows = work.some(gpu)
    if work.dry_run:
        work.show({gpu: rows}, store)
        return
    if rows[1:] and work.named:
        print_to_stderr(plan_table(rows, gpu, store))
        raise ArgumentError(f"inspect shows one kernel: choose one of these, as in --pick {rows[0].number}")
    if rows[1:]:
        raise ArgumentError("inspect shows one kernel: give one value for each option, not a list")
    problem, pinned = rows[0].problem, {**rows[0].pins, **parsing.pins(pins)}
    choice = look_up(problem, gpu, store, pinned)
    if (verdict := stored_verdict(store, opened, choice.binary)) and not verdict.passed:
        note(f"warning: this kernel failed its check on {opened.name}, so no call there runs it: {verdict.reason}")

    if emit is Emit.CUBIN:
        data = choice.binary.cubin
    else:
        content = stats.collect(problem, choice, pinned) if emit is Emit.STATS else {emit.value: _code(emit, choice)}
        about = {"problem": problem.as_dict(), "gpu": gpu.name, "config": choice.variant.config}
        if json:
            text = jsonlib.dumps({**about, "origin": choice.origin, **content}, indent=1) + "\n"
        elif emit is Emit.STATS:
            lines = stats.describe(problem, content)
            text = "".join(f"{line if output else prose(line, sys.stdout, stats.NAME_WIDTH)}\n" for line in lines)
        else:
            text = content[emit.value]
        data = text.encode()
    if output:
        Output(output, store).write(data)
    note(f"{problem} on {gpu.name}: {choice.variant} ({choice.origin})")
    if not output:
        sys.stdout.buffer.write(data)


def _code(emit: Emit, choice: Choice) -> str:
    if emit is Emit.SASS:
        return sass.disassemble(choice.binary.cubin)
    return choice.binary.ptx if emit is Emit.PTX else choice.binary.source
