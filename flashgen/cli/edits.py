"""`--source FILE.cu`: an edited kernel names its own class and GPU, so the other options may be left out."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from flashgen.cache import Cache
from flashgen.cli.functions import load_function, stored_function
from flashgen.cli.options import ProblemOptions, chosen_device, gpu_of
from flashgen.cli.output import note
from flashgen.errors import ArgumentError
from flashgen.gpus import GPUS, Gpu
from flashgen.kernels import stored_variant
from flashgen.kernels.edited import EditedSource
from flashgen.problem import Problem
from flashgen.spec.capture import parse_function

SourceOption = Annotated[
    Path | None, typer.Option("--source", metavar="FILE.cu", help="A kernel from `flashgen inspect -o`, edited.")
]
ReferenceOption = Annotated[
    str | None,
    typer.Option(
        "--reference",
        metavar="FILE.py:NAME",
        help="What --source computes, if not softmax attention: a function of one head's (scores, v).",
    ),
]
_KV_HEADS = 8


def reference_for(source: Path | None, text: str | None) -> Callable[..., Any] | None:
    if text is not None and source is None:
        raise ArgumentError("--reference says what an edited kernel computes: name that with --source FILE.cu")
    return None if text is None else load_function("--reference", text)


def with_functions(edit: EditedSource, options: ProblemOptions, cache: Cache) -> ProblemOptions:
    """Returns the options with the functions of the file's class, which are the user's or else those of a record."""
    functions = dict(options.functions)
    for field, digest in edit.digests.items():
        if field not in functions:
            if (found := stored_function(field, digest, cache)) is None:
                raise ArgumentError(
                    f"{edit.path} has the {field} {digest}, and no record in {cache.path} holds its graph: "
                    f"give the function with --{field.replace('_', '-')} FILE.py:NAME"
                )
            functions[field] = [found]
    return dataclasses.replace(options, functions=functions)


def emulator_for(edit: EditedSource, gpu: Gpu | None = None) -> str | None:
    """Returns an emulated device that runs the file, of the model of `gpu` if there is one."""
    names = [name for name in GPUS if edit.runs_on(GPUS[name])]
    names.sort(key=lambda name: gpu is not None and GPUS[name].model != gpu.model)
    return f"emu:{names[0]}" if names else None


def device_for(edit: EditedSource, named: str | None) -> str:
    """Returns the device that the user named, else the usual one if it runs the file, else an emulated one."""
    if named or edit.runs_on(gpu_of(None)):
        return chosen_device(named)
    if (emulator := emulator_for(edit)) is None:
        raise ArgumentError(f"{edit.path} is for {edit.target}, which is not emulated: name such a GPU with --device")
    note(f"{edit.path} is for {edit.target}: using {emulator}.")
    return emulator


def is_unedited(path: Path) -> bool:
    """Returns whether a file is a kernel's source exactly as today's templates write it."""
    try:
        edit = EditedSource.read(path)
        problem = Problem(heads=edit.spec.group, kv_heads=1, seqlen_q=1, **edit.spec.problem_fields())
    except ArgumentError:
        return False
    originals = (stored_variant(problem, gpu, edit.config) for gpu in GPUS.values() if edit.runs_on(gpu))
    return any(original and original.source == edit.text for original in originals)


def problems_for(edit: EditedSource, options: ProblemOptions, gpu: Gpu) -> list[Problem]:
    """Returns the problems that the options name. The file's class supplies the options that were not given."""
    implied: dict[str, Any] = {name: value for name, value in edit.spec.problem_fields().items() if value}
    if edit.spec.value_dim == edit.spec.head_dim:
        implied.pop("value_dim", None)  # so that it follows --head-dim
    if "window" in implied:
        implied["window"] = "{}:{}".format(*implied["window"])
    as_text = {name: value if value is True else str(value) for name, value in implied.items()}
    missing: dict[str, Any] = {name: value for name, value in as_text.items() if getattr(options, name) is None}
    if options.captured_grad is None and (digest := edit.digests.get("score_mod")):
        graphs = [parse_function("score_mod", one)[0] for one in options.functions.get("score_mod", ()) if one]
        missing["captured_grad"] = any(graph.digest != digest == graph.with_gradients().digest for graph in graphs)
    filled, given = dataclasses.replace(options, **missing), options.values()
    group = edit.spec.group
    if group == 1 or {"heads", "kv_heads"} <= given.keys():
        return filled.problems(gpu)
    counts = given.get("heads") or [count * group for count in given.get("kv_heads", [_KV_HEADS])]
    each = (dataclasses.replace(filled, heads=str(count), kv_heads=str(count // group or 1)) for count in counts)
    return [problem for one in each for problem in one.problems(gpu)]
