"""Running an edited source. It is checked like any kernel, but there is no fallback if it fails."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flashgen.cache import Cache
from flashgen.cache.layout import EDITED_NAME
from flashgen.cache.problem_files import ListedProblem
from flashgen.checking import Worker, with_keys_split
from flashgen.compiler import Binary
from flashgen.devices import Device
from flashgen.errors import ArgumentError, CacheError, CompileError, KernelError
from flashgen.gpus import Gpu
from flashgen.kernels.edited import EditedSource
from flashgen.problem import Problem
from flashgen.runtime.selection import Choice, Pins, parse_pins, verification_error
from flashgen.runtime.strict import not_built

Reference = Callable[..., Any]
REFERENCE_HINT = "If it is not meant to be softmax attention, give its mathematics with reference= or --reference"


class _EditedBinary(Binary):
    @property
    def checksum(self) -> str:
        """Verdicts are stored by this. It covers the source too, whose comments and names shape the launch."""
        return hashlib.sha256(self.cubin + self.source.encode()).hexdigest()


def build_edit(
    edit: EditedSource, problem: Problem, gpu: Gpu, cache: Cache, pins: Pins | None, reference: Reference | None = None
) -> Choice:
    """Returns the compiled source with the variant that launches it. It has not been checked yet, and any check of it
    will compare it with the reference, if there is one."""
    variant = edit.variant(problem, gpu, pins)
    try:
        binary = compile_edit(edit, cache)
    except CacheError:
        entry = ListedProblem(problem, source=str(Path(edit.path).absolute()))
        raise not_built(f"build of {edit.path} as it is now", entry, gpu, cache) from None
    variant = dataclasses.replace(variant, edit=variant.edit.compiled(binary.ptx))
    if reference is not None:
        from flashgen.checking.edits import with_reference  # it loads ml_dtypes, which running a kernel does not need

        return Choice(variant, with_reference(binary, with_keys_split(variant), reference), "pinned")
    # Version 0.1 stored an edit's verdict by the cubin alone. A failure there stands until `verify` replaces it.
    verdicts = (cache.check(binary, gpu, executor) or {} for executor in ("hardware", "emulator"))
    failed = any(verdict.get("passed") is False for verdict in verdicts)
    return Choice(variant, binary if failed else _EditedBinary(**dataclasses.asdict(binary)), "pinned")


def compile_edit(edit: EditedSource, cache: Cache) -> Binary:
    """The binary is cached without a config, so no look-up ever finds it."""
    if cache.would_rebuild(Path(edit.path)):
        raise ArgumentError(
            f"{edit.path} was edited inside the cache, which takes that for damage and overwrites it: "
            "move it to another folder"
        )
    try:
        return cache.build(edit.text, edit.target, EDITED_NAME)
    except CompileError as error:
        raise CompileError(edit.located(error)) from None


def choose_edit(
    source: str | os.PathLike[str],
    problem: Problem,
    device: Device,
    cache: Cache,
    config: Pins | None,
    reference: Reference | None = None,
) -> Choice:
    """Returns the checked kernel of a file. The file is read on every call, so a process sees each new edit."""
    edit = EditedSource.read(source)
    choice = build_edit(edit, problem, device.gpu, cache, None if config is None else parse_pins(config), reference)
    with Worker(device.name) as worker:
        reason = verification_error(choice, device, cache, worker)
    if reason is not None:
        ending = " --reference FILE.py:NAME`" if reference else f"`. {REFERENCE_HINT}"
        raise KernelError(
            f"{edit.path} failed its check on {device.gpu.name}: {edit.located(reason)}. "
            f"Correct it, and run `flashgen verify --source {edit.path}{ending}"
        )
    return choice
