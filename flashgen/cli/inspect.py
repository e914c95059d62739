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
from flashgen.cli.options import (
    CacheOption,
    DeviceOption,
    JsonOption,
    ProblemOptions,
    SetOption,
    chosen_device,
    with_problem_options,
)
from flashgen.cli.output import note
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


@with_problem_options
def inspect(
    options: ProblemOptions,
    emit: Annotated[Emit, typer.Option(case_sensitive=False, help="What to print.")] = Emit.CUDA,
    pins: SetOption = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here instead.")] = None,
    device: DeviceOption = None,
    cache: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Print the kernel that a problem would run: its CUDA, PTX, machine code, cubin or statistics."""
    if emit is Emit.CUBIN and (json or (output is None and sys.stdout.isatty())):
        raise ArgumentError("a cubin is binary: write it to a file with -o FILE, and without --json")
    opened, store = open_device(chosen_device(device)), Cache(cache)
    gpu = opened.gpu
    problem, *others = options.problems(gpu)
    if others:
        raise ArgumentError("inspect shows one kernel: give one value for each option, not a list")
    pinned = parsing.pins(pins)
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
        else:
            text = stats.describe(problem, content) if emit is Emit.STATS else content[emit.value]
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
