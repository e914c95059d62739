"""Running an edited source. It is checked like any kernel, but nothing takes over if it fails."""

import os
from pathlib import Path

from flashgen.cache import Cache
from flashgen.checking import Worker
from flashgen.compiler import Binary
from flashgen.devices import Device
from flashgen.errors import ArgumentError, CacheError, CompileError, KernelError
from flashgen.kernels.edited import EditedSource
from flashgen.problem import Problem
from flashgen.runtime.selection import Choice, Pins, objection, parse_pins


def build_edit(edit: EditedSource, cache: Cache) -> Binary:
    """It is stored without a config, so no look-up ever finds it."""
    if cache.would_rebuild(Path(edit.path)):
        raise ArgumentError(
            f"{edit.path} was edited inside the cache, which takes that for damage and overwrites it: "
            "move it to another folder"
        )
    try:
        return cache.build(edit.text, edit.target, "edited")
    except CompileError as error:
        raise CompileError(edit.located(error)) from None
    except CacheError:
        raise CacheError(
            f"FLASHGEN_STRICT is set and {cache.path} has no build of {edit.path} as it is now: "
            f"run `flashgen verify --source {edit.path}` with that cache first"
        ) from None


def choose_edit(
    source: str | os.PathLike[str], problem: Problem, device: Device, cache: Cache, config: Pins | None
) -> Choice:
    """The file is read on every call, so a process sees each new edit."""
    edit = EditedSource.read(source)
    variant = edit.variant(problem, device.gpu, None if config is None else parse_pins(config))
    choice = Choice(variant, build_edit(edit, cache), "pinned")
    with Worker(device.name) as worker:
        reason = objection(choice, device, cache, worker)
    if reason is not None:
        raise KernelError(
            f"{edit.path} failed its check on {device.gpu.name}: {edit.located(reason)}. "
            f"Correct it, and run `flashgen verify --source {edit.path}`"
        )
    return choice
