"""The figures that `flashgen inspect --emit stats` prints."""

import re
from typing import Any

from flashgen.cli.output import note, speed
from flashgen.errors import CompileError
from flashgen.kernels import Config
from flashgen.problem import Problem
from flashgen.runtime.selection import Choice


def collect(problem: Problem, choice: Choice, pins: Config) -> dict[str, Any]:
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


def describe(problem: Problem, figures: dict[str, Any]) -> str:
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
