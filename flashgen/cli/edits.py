"""`--source FILE.cu`: an edited kernel names its own class and GPU, so the other options may be left out."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from flashgen.cli.options import ProblemOptions, chosen_device, gpu_of, machine_device
from flashgen.cli.output import note
from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS, Gpu
from flashgen.kernels.edited import EditedSource
from flashgen.problem import Problem

SourceOption = Annotated[
    Path | None, typer.Option("--source", metavar="FILE.cu", help="A kernel from `flashgen inspect -o`, edited.")
]
_KV_HEADS = 8


def emulator_for(gpu: Gpu | str) -> str | None:
    """The emulated device of a GPU's model, or else the first of its architecture."""
    target, model = (gpu, None) if isinstance(gpu, str) else (gpu.target, gpu.model)
    names = sorted((name for name in GPUS if GPUS[name].target == target), key=lambda name: GPUS[name].model != model)
    return f"emu:{names[0]}" if names else None


def device_for(edit: EditedSource, named: str | None) -> str:
    """The device that the user named, else the usual one if the file is for its architecture, else an emulated one."""
    if named or gpu_of(machine_device(None)).target == edit.target:
        return chosen_device(named)
    if (emulator := emulator_for(edit.target)) is None:
        raise ArgumentError(f"{edit.path} is for {edit.target}, which is not emulated: name such a GPU with --device")
    note(f"{edit.path} is for {edit.target}: using {emulator}.")
    return emulator


def is_unedited(path: Path) -> bool:
    """Whether a file is a kernel's source as the templates make it."""
    try:
        edit = EditedSource.read(path)
        problem = Problem(heads=edit.group, kv_heads=1, seqlen_q=1, **edit.fields)
    except ArgumentError:
        return False
    for model in GPUS.values():
        with contextlib.suppress(ArgumentError):
            if edit.variant(problem, model).source == edit.text:
                return True
    return False


def problems_for(edit: EditedSource, options: ProblemOptions, gpu: Gpu) -> list[Problem]:
    """The file's class fills in for the options that were not given."""
    implied: dict[str, Any] = {name: value for name, value in edit.fields.items() if value}
    if "window" in implied:
        implied["window"] = "{}:{}".format(*implied["window"])
    spelt = {name: value if value is True else str(value) for name, value in implied.items()}
    missing: dict[str, Any] = {name: value for name, value in spelt.items() if getattr(options, name) is None}
    filled, given = dataclasses.replace(options, **missing), options.values()
    if edit.group == 1 or {"heads", "kv_heads"} <= given.keys():
        return filled.problems(gpu)
    counts = given.get("heads") or [count * edit.group for count in given.get("kv_heads", [_KV_HEADS])]
    each = (dataclasses.replace(filled, heads=str(count), kv_heads=str(count // edit.group or 1)) for count in counts)
    return [problem for one in each for problem in one.problems(gpu)]
