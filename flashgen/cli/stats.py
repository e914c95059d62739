"""Computes the figures that `flashgen inspect --emit stats` prints."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from flashgen.cli.output import note, speed
from flashgen.errors import CompileError
from flashgen.kernels import Variant, unsupported_reasons
from flashgen.problem import Problem
from flashgen.runtime.selection import Choice
from flashgen.scalars import counted

NAME_WIDTH = 17


def collect(problem: Problem, choice: Choice, pins: Mapping[str, object]) -> dict[str, Any]:
    from flashgen.checking import statistics  # it loads the emulator

    variant, binary = choice.variant, choice.binary
    try:
        loop = statistics.loop_instructions(variant, binary)
    except CompileError as error:
        note(f"warning: no instruction counts, because {error}")
        loop = None
    return {
        "target": variant.target,
        "entries": sorted(re.findall(r"\.entry (\w+)", binary.ptx), key=lambda name: not name.startswith("attention")),
        "threads": variant.threads,
        "registers": binary.registers,
        "spill_bytes": binary.spill_bytes,
        "shared_bytes": variant.shared_bytes,
        "tensor_columns": variant.tensor_columns,
        "bank_conflicts": statistics.loop_bank_conflicts(variant, binary),
        "main_loop": loop,
        "estimate": _estimate(problem, variant, binary.registers),
        "passed_over": _passed_over(choice, pins),
    }


def _estimate(problem: Problem, variant: Variant, registers: int) -> dict[str, Any]:
    """Returns the estimate, with a bandwidth if this kernel or a perfect one is DRAM-bound, as in decoding."""
    gpu, estimate = variant.gpu, variant.estimate(problem, registers)
    peak_gflops = gpu.peak_flops(problem.dtype) * gpu.sms * gpu.clock_ghz
    by_memory = estimate.bound == "DRAM" or problem.traffic / gpu.dram_gb_per_s > problem.flops / peak_gflops
    return {**estimate._asdict(), "gb_per_s": problem.traffic / estimate.ms / 1e6 if by_memory else None}


def _passed_over(choice: Choice, pins: Mapping[str, object]) -> dict[str, str]:
    """Returns each family that is usually faster, with the reason why it is not used."""
    variant = choice.variant
    if "family" in pins:
        otherwise = f"family={variant.family} is pinned"
    elif choice.winner:
        otherwise = f"a search stored this {variant.family} kernel as its winner ({choice.origin})"
    else:
        otherwise = "FLASHGEN_STRICT is set, and the cache has no built kernel of it"
    reasons = unsupported_reasons(variant.spec, variant.gpu)
    faster = itertools.takewhile(lambda family: family != variant.family, reasons)
    # The advice that follows a reason's semicolon is left out.
    return {family: reason.partition("; ")[0] if (reason := reasons[family]) else otherwise for family in faster}


def describe(problem: Problem, figures: dict[str, Any]) -> list[str]:
    estimate, loop, columns = figures["estimate"], figures["main_loop"], figures["tensor_columns"]
    lines = {
        "target": figures["target"],
        "threads": figures["threads"],
        "registers": f"{figures['registers']} a thread",
        "spills": f"{figures['spill_bytes']} bytes",
        "shared memory": f"{figures['shared_bytes']} bytes",
        **({"tensor memory": f"{columns} columns"} if columns else {}),
        "occupancy": f"{counted(estimate['blocks_per_sm'], 'block')} an SM, {estimate['waves']:.2f} waves",
        "bank conflicts": f"{figures['bank_conflicts']} in the main loop (counted on the emulator)",
    }
    main, *helpers = figures["entries"]
    if helpers:
        lines["entries"] = f"{main}, the main one, and {', '.join(helpers)}. Registers and spills are the most of any"
    if loop:
        lines["main loop"] = (
            f"{loop['per_score']:.2f} instructions per score, {loop['instructions']} in all (a count, no speed)"
        )
        if problem.sparse:
            lines["main loop"] += ", for a tile that the masks leave whole"
        elif problem.mask and not problem.dense_mask:
            lines["main loop"] += ", with a dense mask; key padding takes fewer"
        elif problem.window:
            lines["main loop"] += ", only for tiles that the window leaves unchanged"
        if columns:
            lines["softmax warps"] = f"that loop is theirs, and has {loop['mufu_per_score']:.2f} MUFU per score"
        if loop["per_kib_copied"]:
            lines["copying"] = f"{loop['per_kib_copied']:g} warp instructions in that loop for each KiB that it copies"
        if loop["producer_instructions"]:
            lines["producer"] = (
                f"{loop['producer_instructions']} instructions in each loading warp, for a block of keys"
            )
        lines["stall cycles"] = f"{loop['stall_cycles']} in the main loop (the least that a warp's step takes)"
        lines["instruction mix"] = ", ".join(f"{opcode} {count}" for opcode, count in loop["mix"].items())
    lines["time"] = f"{speed(problem, estimate['ms'], 'estimated')}, bound by {estimate['bound']}"
    if problem.sparse:
        lines["time"] += ", if no tile is skipped"
    elif problem.mask:
        lines["time"] += ", with a dense mask" if problem.mask == "bias" else ", with key padding"
    if estimate["gb_per_s"] is not None:
        lines["bandwidth"] = f"{estimate['gb_per_s']:.0f} GB/s (estimated)"
    lines |= {f"not {family}": reason for family, reason in figures["passed_over"].items()}
    return [f"{name:{NAME_WIDTH}}{value}" for name, value in lines.items()]
