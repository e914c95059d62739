"""`flashgen inspect`."""

import dataclasses
import enum
import json as jsonlib
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from flashgen.cache import Cache
from flashgen.checking import stored_verdict
from flashgen.cli import parsing
from flashgen.cli.edits import back_up_edits
from flashgen.cli.options import (
    CacheOption,
    DeviceOption,
    JsonOption,
    ProblemOptions,
    SetOption,
    chosen_device,
    with_problem_options,
)
from flashgen.cli.output import note, speed, write_file
from flashgen.compiler import sass
from flashgen.devices import open_device
from flashgen.errors import ArgumentError, CompileError
from flashgen.problem import Problem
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
    """Print the kernel that a problem would run: its CUDA, PTX, machine code, cubin or figures."""
    if emit is Emit.CUBIN and (json or (output is None and sys.stdout.isatty())):
        raise ArgumentError("a cubin is binary: write it to a file with -o FILE, and without --json")
    opened, store = open_device(chosen_device(device)), Cache(cache)
    gpu = opened.gpu
    problem, *others = options.problems(gpu)
    if others:
        raise ArgumentError("inspect shows one kernel: give one value for each option, not a list")
    choice = look_up(problem, gpu, store, parsing.pins(pins))
    if (verdict := stored_verdict(store, opened, choice.binary)) and not verdict.passed:
        note(f"warning: this kernel failed its check on {opened.name}, so no call there runs it: {verdict.reason}")

    if emit is Emit.CUBIN:
        data = choice.binary.cubin
    else:
        content = _statistics(problem, choice) if emit is Emit.STATS else {emit.value: _code(emit, choice)}
        about = {"problem": dataclasses.asdict(problem), "gpu": gpu.name, "config": choice.variant.config}
        if json:
            text = jsonlib.dumps({**about, "origin": choice.origin, **content}, indent=1) + "\n"
        else:
            text = _format_statistics(problem, content) if emit is Emit.STATS else content[emit.value]
        data = text.encode()
    if output:
        back_up_edits(output, gpu)
        write_file(output, data)
    note(f"{problem} on {gpu.name}: {choice.variant} ({choice.origin})")
    if not output:
        sys.stdout.buffer.write(data)


def _code(emit: Emit, choice: Choice) -> str:
    if emit is Emit.SASS:
        return sass.disassemble(choice.binary.cubin)
    return choice.binary.ptx if emit is Emit.PTX else choice.binary.source


def _statistics(problem: Problem, choice: Choice) -> dict[str, Any]:
    from flashgen.checking import statistics  # it loads the emulator

    variant, binary = choice.variant, choice.binary
    try:
        loop = statistics.loop_instructions(variant, binary)
    except CompileError as error:
        note(f"warning: no instruction counts, because {error}")
        loop = None
    return {
        "target": variant.gpu.target,
        "entries": sorted(re.findall(r"\.entry (\w+)", binary.ptx), key=lambda name: not name.startswith("attention")),
        "threads": variant.threads,
        "registers": binary.registers,
        "spill_bytes": binary.spill_bytes,
        "shared_bytes": variant.shared_bytes,
        "bank_conflicts": statistics.loop_bank_conflicts(variant, binary),
        "main_loop": loop,
        "estimate": variant.estimate(problem, binary.registers)._asdict(),
    }


def _format_statistics(problem: Problem, figures: dict[str, Any]) -> str:
    estimate, loop = figures["estimate"], figures["main_loop"]
    lines = {
        "target": figures["target"],
        "threads": figures["threads"],
        "registers": f"{figures['registers']} a thread",
        "spills": f"{figures['spill_bytes']} bytes",
        "shared memory": f"{figures['shared_bytes']} bytes",
        "occupancy": f"{estimate['blocks_per_sm']} blocks an SM, {estimate['waves']:.2f} waves",
        "bank conflicts": f"{figures['bank_conflicts']} in the main loop (counted on the emulator)",
    }
    main, *helpers = figures["entries"]
    if helpers:
        lines["entries"] = f"{main}, the main one, and {', '.join(helpers)}. Registers and spills are the most of any"
    if loop:
        lines["main loop"] = (
            f"{loop['per_score']:.2f} instructions per score, {loop['instructions']} in all (a count, no speed)"
        )
        if problem.mask or problem.window:
            lines["main loop"] += f", only for tiles that the {'mask' if problem.mask else 'window'} leaves unchanged"
        lines["instruction mix"] = ", ".join(f"{opcode} {count}" for opcode, count in loop["mix"].items())
    lines["time"] = f"{speed(problem, estimate['ms'], 'estimated')}, bound by {estimate['bound']}"
    return "".join(f"{name:17}{value}\n" for name, value in lines.items())
