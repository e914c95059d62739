"""The `flashgen export` command."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from flashgen import checking
from flashgen.cache import Cache
from flashgen.cli import parsing
from flashgen.cli.edits import ReferenceOption, SourceOption, device_for, problems_for, reference_for, with_functions
from flashgen.cli.options import (
    CacheOption,
    DeviceOption,
    JsonOption,
    ProblemOptions,
    SetOption,
    chosen_device,
    with_problem_options,
)
from flashgen.cli.output import note, print_json, say
from flashgen.devices import Device, open_device
from flashgen.errors import ArgumentError, KernelError
from flashgen.export import Folder, bundle, check_name, exported_for
from flashgen.gpus import Gpu
from flashgen.kernels.edited import EditedSource
from flashgen.problem import Problem
from flashgen.runtime.edits import REFERENCE_HINT, build_edit
from flashgen.runtime.selection import Choice, copy_binary, look_up
from flashgen.spec.features import OPTIONS
from flashgen.version import __version__


@with_problem_options
def export(
    options: ProblemOptions,
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="A C identifier, for the files and functions.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder, which several exports may share.")
    ],
    force: Annotated[bool, typer.Option("--force", help="Overwrite files that you wrote or edited.")] = False,
    source: SourceOption = None,
    reference: ReferenceOption = None,
    pins: SetOption = None,
    device: DeviceOption = None,
    cache: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Write a kernel as CUDA, a cubin and a launcher in C.

    The launcher needs only the driver.
    """
    check_name(name)
    function = reference_for(source, reference)
    edit, store, knobs = EditedSource.read(source) if source else None, Cache(cache), parsing.pins(pins)
    opened = open_device(device_for(edit, device) if edit else chosen_device(device))
    (problem, *others), knobs = (
        _problems_and_pins(edit, options, opened.gpu, store, knobs) if edit else (options.problems(opened.gpu), knobs)
    )
    if others:
        raise ArgumentError("export writes one kernel: give one value for each option, not a list")
    if edit:
        choice = build_edit(edit, problem, opened.gpu, store, knobs, function)
    else:
        choice = look_up(problem, opened.gpu, store, knobs)
    variant, folder = choice.variant, Folder(output.expanduser(), name, force, source)
    files = bundle(name, variant, problem, choice.binary, copy_binary(opened, store))
    folder.check(files)

    verdict = _full_check(choice, problem, opened, store)
    if not verdict.passed:
        reason = edit.located(verdict.reason) if edit else verdict.reason
        remedy = f"correct {edit.path}" if edit else "pin another kernel with --set, and please report this"
        remedy += f". {REFERENCE_HINT}" if edit and not function else ""
        raise KernelError(
            f"nothing was exported, because `{variant}` failed the correctness check ({reason}): {remedy}"
        )
    about = {
        "name": name,
        "flashgen": __version__,
        "problem": problem.to_json(),
        "gpu": opened.gpu.name,
        "target": variant.target,
        "config": variant.config,
        "origin": choice.origin,
        "check": dataclasses.asdict(verdict),
    }
    paths = folder.write(files, about)

    if (variant.width, variant.value_width) != (problem.head_dim, problem.value_dim):
        widths = f"{variant.width} and {variant.value_width}"
        note(f"warning: this kernel needs rows padded with zeros, to {widths} elements")
    if json:
        print_json({**about, "files": list(map(str, paths))})
    else:
        say(f"{problem} on {opened.gpu.name}: {variant} ({choice.origin})")
        where = "the emulator" if verdict.on == "emulator" else "this GPU"
        say(f"It passed the correctness check on {where}. Written to {output}:")
        say("  " + " ".join(path.name for path in paths))


def _problems_and_pins(
    edit: EditedSource, options: ProblemOptions, gpu: Gpu, cache: Cache, pins: dict[str, object]
) -> tuple[list[Problem], dict[str, object]]:
    """The problem becomes the launcher's defaults, so the user must give the window and each feature's option."""
    if not options.values() and (earlier := exported_for(Path(edit.path))):
        problem, config = earlier
        return [problem], config | pins if edit.config.items() <= config.items() else pins
    used = (name for name in ("window", *OPTIONS) if getattr(edit.spec, name))
    if missing := [f"--{name.replace('_', '-')}" for name in used if not getattr(options, name)]:
        raise ArgumentError(
            f"{edit.path} does not hold the value that the launcher needs: give {' and '.join(missing)}"
        )
    return problems_for(edit, with_functions(edit, options, cache), gpu), pins


def _full_check(choice: Choice, problem: Problem, device: Device, cache: Cache) -> checking.Verdict:
    """Returns the full check's verdict. A stored pass is not enough on a GPU, where the check depends on the
    problem's size, or with split-KV, which that check may not have run."""
    verdict = checking.stored_verdict(cache, device, choice.binary)
    if verdict and verdict.passed and verdict.level == "full" and choice.variant.splits == 1 and not device.has_clock:
        return verdict
    note(f"Running the correctness check on {device.name}.")
    with checking.Worker(device.name) as worker:
        return checking.verify(worker, cache, device, choice.variant, choice.binary, "full", problem)
