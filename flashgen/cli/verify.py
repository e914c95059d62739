"""The `flashgen verify` command."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import typer

from flashgen import checking
from flashgen.cache import Cache
from flashgen.cli import parsing
from flashgen.cli.edits import (
    ReferenceOption,
    SourceOption,
    device_for,
    emulator_for,
    problems_for,
    reference_for,
    with_functions,
)
from flashgen.cli.listing import winners_on_hand
from flashgen.cli.options import (
    CacheOption,
    DeviceOption,
    JsonOption,
    ProblemOptions,
    SetOption,
    chosen_device,
    gpu_of,
)
from flashgen.cli.output import note, print_json, say, speed
from flashgen.cli.workloads import Workload, with_workload
from flashgen.compiler import Binary
from flashgen.devices import Device, gpu_count, open_device
from flashgen.errors import ArgumentError, DeviceMemoryError, KernelError
from flashgen.gpus import GPUS
from flashgen.kernels import Variant, stored_variant
from flashgen.kernels.edited import EditedSource
from flashgen.problem import Problem
from flashgen.runtime.edits import REFERENCE_HINT, Reference, build_edit
from flashgen.runtime.selection import Choice, look_up
from flashgen.scalars import counted

_INDENT = len("passed  ")


class _EditTiming(NamedTuple):
    original_ms: float
    edited_ms: float
    noise: float  # two times that differ by less than this fraction are a tie


@dataclasses.dataclass(frozen=True)
class _CheckResult:
    problem: Problem
    device: str
    variant: Variant
    verdict: checking.Verdict
    source: str | None = None
    timing: _EditTiming | None = None

    def to_json(self) -> dict[str, Any]:
        about = {"problem": self.problem.as_dict(), "device": self.device, "config": self.variant.config}
        edited = {"source": self.source, "timing": self.timing and self.timing._asdict()} if self.source else {}
        return {**about, **dataclasses.asdict(self.verdict), **edited}

    def lines(self) -> list[str]:
        passed, kernel = self.verdict.passed, f"{self.source}, an edit of " if self.source else ""
        lines = [
            f"{'passed' if passed else 'FAILED'}  {self.problem} on {self.device}: {kernel}{self.variant}",
            f"the worst error is {self.verdict.error_ratio} of the tolerance" if passed else self.verdict.reason,
        ]
        if self.timing:
            original, edited, noise = self.timing
            tie = ", which is within the noise" if abs(edited / original - 1) <= noise else ""
            lines += [
                f"original  {speed(self.problem, original, 'measured')}",
                f"edited    {speed(self.problem, edited, 'measured')}: {edited / original:.3f} times as long{tie}",
            ]
        return [lines[0], *(" " * _INDENT + line for line in lines[1:])]


@with_workload
def verify(
    work: Workload,
    everything: Annotated[
        bool, typer.Option("--all", help="Check every winner in your cache that matches the options.")
    ] = False,
    source: SourceOption = None,
    reference: ReferenceOption = None,
    pins: SetOption = None,
    device: DeviceOption = None,
    cache: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Run the full correctness check on a kernel.

    On a GPU, it also times an edited kernel. The exit status is 1 if a check fails.
    """
    if everything and (pins or source):
        raise ArgumentError(
            f"--all checks the stored winners as they are: leave out {'--set' if pins else '--source'} or --all"
        )
    store, knobs = Cache(cache, strict=False if source else None), parsing.pins(pins)
    function = reference_for(source, reference)
    if source:
        work.refuse("--source names one kernel")
        checks = _check_edit(EditedSource.read(source), store, work.options, device, knobs, function)
    elif everything:
        work.refuse("--all checks the stored winners")
        checks = _check_stored_winners(store, work.options, device)
    else:
        name = chosen_device(device)
        if work.dry_run:
            work.show({gpu_of(name): work.some(gpu_of(name))}, store)
            return
        checks = _check_requested_kernels(store, work, name, knobs)
    results = []
    for check in checks:
        results.append(check)
        for line in () if json else check.lines():
            say(line, _INDENT)
    if json:
        print_json([check.to_json() for check in results])
    if not results:
        note(f"No winners to verify in {store.path}.")
    if failed := sum(not check.verdict.passed for check in results):
        if source:
            hint = "" if function else f". {REFERENCE_HINT}"
            raise KernelError(f"{source} failed the correctness check: correct it, and verify it again{hint}")
        raise KernelError(
            f"{failed} of {counted(len(results), 'kernel')} failed the correctness check and will not be used: "
            "please report this, with the file from `flashgen doctor --report FILE`"
        )
    if len(results) > 1:
        note(f"All {len(results)} checks passed.")


def _check(cache: Cache, name: str, problem: Problem, variant: Variant, binary: Binary) -> _CheckResult:
    with checking.Worker(name) as worker:
        verdict = checking.verify(worker, cache, open_device(name), variant, binary, "full", problem, replace=True)
    return _CheckResult(problem, name, variant, verdict)


def _check_edit(
    edit: EditedSource,
    cache: Cache,
    options: ProblemOptions,
    device: str | None,
    pins: dict[str, object],
    reference: Reference | None,
) -> Iterator[_CheckResult]:
    """The emulator runs first even where there is a GPU, because only it reports line numbers and finds races that
    happen to give the right result."""
    name = device_for(edit, device)
    opened = open_device(name)
    problems = problems_for(edit, with_functions(edit, options, cache), opened.gpu)
    jobs = [(problem, build_edit(edit, problem, opened.gpu, cache, pins, reference)) for problem in problems]

    def check(on: str, problem: Problem, choice: Choice) -> _CheckResult:
        variant, binary = choice.variant, choice.binary
        found = _check(cache, on, problem, dataclasses.replace(variant, gpu=gpu_of(on)), binary)
        verdict = dataclasses.replace(found.verdict, reason=edit.located(found.verdict.reason))
        return dataclasses.replace(found, variant=variant, verdict=verdict, source=edit.path)

    emulator = emulator_for(edit, opened.gpu) if opened.has_clock else name
    emulated = check(emulator, *jobs[0]) if emulator else None
    if emulated is None or (opened.has_clock and emulated.verdict.reason.startswith("unsupported")):
        why = emulated.verdict.reason if emulated else f"{edit.target} is not emulated"
        note(f"warning: only {name} checks {edit.path}, so a race may go unseen ({why})")
    else:
        yield emulated
        if not emulated.verdict.passed:
            return
    if not opened.has_clock:
        note(f"{name} has no clock: on a GPU, {edit.path} is also timed beside the original.")
        return
    for problem, choice in jobs:
        found = check(name, problem, choice)
        if found.verdict.passed:
            found = dataclasses.replace(found, timing=_time_edit(cache, opened, problem, choice))
        yield found


def _time_edit(cache: Cache, device: Device, problem: Problem, edited: Choice) -> _EditTiming | None:
    """Times the edit beside the kernel that today's template makes from the same config."""
    from flashgen.tuning.evaluators import TimingEvaluator  # its package loads Optuna

    if (original := stored_variant(problem, device.gpu, edited.variant.config)) is None:
        note(f"The edit is not timed, because today's templates have no `{edited.variant}` to compare it with.")
        return None
    candidates = [(original, cache.build_kernel(original)), (edited.variant, edited.binary)]
    with checking.Worker(device.name) as worker:
        ranking = TimingEvaluator(problem, device, worker).final(candidates)
    return _EditTiming(ranking.times_ms[0], ranking.times_ms[1], ranking.noise)


def _check_requested_kernels(
    cache: Cache, work: Workload, name: str, pins: dict[str, object]
) -> Iterator[_CheckResult]:
    """The emulator's check does not depend on a problem's sizes, so there each kernel is checked once."""
    gpu, checked = gpu_of(name), dict[Variant, _CheckResult]()
    for row in (rows := work.some(gpu)):
        variant = look_up(row.problem, gpu, cache, {**row.pins, **pins}).variant
        try:
            if variant not in checked or open_device(name).has_clock:
                checked[variant] = _check(cache, name, row.problem, variant, cache.build_kernel(variant))
        except DeviceMemoryError as error:
            if not work.named or (row is rows[-1] and not checked):
                raise
            note(f"Skipped, because it does not fit: {row.problem}: {error}")
        else:
            yield dataclasses.replace(checked[variant], problem=row.problem)


def _check_stored_winners(cache: Cache, options: ProblemOptions, device: str | None) -> Iterator[_CheckResult]:
    """Checks each winner on a device of its GPU model: a real one if this machine has it, or else an emulated one."""
    if device:
        names = [chosen_device(device)]
    else:
        names = [*(f"cuda:{index}" for index in range(gpu_count())), *(f"emu:{gpu}" for gpu in GPUS)]
    by_model = {gpu_of(name).model: name for name in reversed(names)}
    for path, winner in winners_on_hand(cache, options, device):
        if not cache.owns(path):
            continue
        if (name := by_model.get(winner.gpu.model)) is None:
            note(f"Skipped {path}: {winner.gpu.name} is neither in this machine nor emulated.")
        elif (variant := stored_variant(winner.problem, gpu_of(name), winner.config)) is None:
            note(f"Skipped {path}: today's templates have no such config, so it is not used. Tune it again.")
        else:
            yield _check(cache, name, winner.problem, variant, cache.build_kernel(variant))
