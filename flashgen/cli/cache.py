"""The `flashgen cache` commands."""

import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from flashgen.cache import Cache, built_problems, bundles, pruning
from flashgen.cli.help import HelpCommand, HelpGroup
from flashgen.cli.listing import winners_on_hand
from flashgen.cli.needed import helpers_of, kernels_of, kernels_picked, note_unbuilt
from flashgen.cli.options import CacheOption, DeviceOption, JsonOption, ProblemOptions, chosen_device, gpu_of
from flashgen.cli.output import note, print_json, print_table
from flashgen.cli.workloads import Workload, with_workload
from flashgen.compiler import Binary
from flashgen.devices import match_compiler
from flashgen.errors import CacheError
from flashgen.gpus import MIB, Gpu
from flashgen.kernels import Variant
from flashgen.runtime.building import build_entries, store_kernels
from flashgen.scalars import counted

app = typer.Typer(cls=HelpGroup, rich_markup_mode=None, help="Build, export, import or prune the cache.")
_command = functools.partial(app.command, cls=HelpCommand)

BundleArgument = Annotated[Path, typer.Argument(metavar="FILE.zip", help="The bundle.")]

_PARTS = {
    "winners": "winners",
    "kernels": "kernels",
    "checks": "verdicts",
    "trials": "trial logs",
    "problems": "problems",
}
_REASONS: dict[pruning.Reason, str] = {
    "debris": "damaged or half written",
    "kernels": "of kernels that no winner or problem needs",
    "trials": "trial logs",
    "estimates": "estimated winners",
    "problems": "problems that were built ahead",
}


@_command("build")
@with_workload
def build(work: Workload, device: DeviceOption = None, cache: CacheOption = None, json: JsonOption = False) -> None:
    """Compile kernels ahead of time, which needs no GPU.

    With --model or --problems, it builds what those problems would run: a winner, or else the default. Without them
    it builds the winners on hand, yours and the shipped ones, and the problems of earlier builds.
    """
    match_compiler()
    store = Cache(cache, strict=False)
    if work.named:
        gpu = gpu_of(chosen_device(device))
        if work.dry_run:
            work.show({gpu: work.plan(gpu)}, store)
            return
        entries = work.entries(gpu)
        note(f"Building the kernels of {counted(len(entries), 'problem')} for {gpu.name}")
        built = [(choice.variant, choice.binary) for choice in build_entries(entries, gpu, store)]
    else:
        work.refuse("it builds the winners on hand unless it has --model or --problems")
        built = _build_on_hand(store, work.options, device)
    if json:
        print_json([{"target": v.target, "config": v.config, "cubin_sha256": b.checksum} for v, b in built])
    else:
        print(f"{counted(len(built), 'kernel is', 'kernels are')} ready in {store.path}")


def _build_on_hand(store: Cache, options: ProblemOptions, device: str | None) -> list[tuple[Variant, Binary]]:
    records, gpu = winners_on_hand(store, options, device), _only(device)
    listed = built_problems.load_all(store.path, gpu)
    problems = [one for one in listed if not one.entry.is_call or options.admits(one.entry.problem)]
    wanted = kernels_of(records)
    note(f"Building {counted(len(wanted), 'kernel')} for {counted(len(records), 'winner')}")
    if problems:
        note(f"Building the kernels of {counted(len(problems), 'problem')} from earlier builds")
        wanted |= kernels_picked(problems, store)[0]
    with ThreadPoolExecutor(4) as pool:
        binaries = list(pool.map(store.build_kernel, wanted.values()))
    targets = {variant.gpu.target for variant in wanted.values()} | store.built_targets()
    if gpu:
        targets.add(gpu.target)
    store_kernels(store, wanted.values(), helpers_of(records, problems, targets))
    return list(zip(wanted.values(), binaries, strict=True))


@_command("export")
def export(
    file: BundleArgument, device: DeviceOption = None, cache: CacheOption = None, json: JsonOption = False
) -> None:
    """Write your winners, problems, kernels and logs to one file.

    --device narrows it to one GPU model.
    """
    store, gpu = Cache(cache, strict=True), _only(device)
    problems = built_problems.load_all(store.path, gpu)
    needed = {*kernels_picked(problems, store)[0], *helpers_of((), problems)}
    counts = bundles.export_bundle(store.path, file, gpu, needed)
    note_unbuilt(store, gpu)
    if json:
        print_json({part: counts[part] for part in _PARTS})
    else:
        listed = ", ".join(counted(counts[part], words.removesuffix("s")) for part, words in _PARTS.items())
        print(f"Wrote {file} ({_size(file.stat().st_size)}): {listed}")


@_command("import")
def import_(
    file: BundleArgument,
    replace: Annotated[
        bool, typer.Option("--replace", help="Take the bundle's winner even where yours came from as many trials.")
    ] = False,
    max_mib: Annotated[
        int,
        typer.Option(
            metavar="N",
            min=1,
            help="Refuse a bundle that unpacks to more than this many MiB.",
            show_default=str(bundles.MAX_BYTES // MIB),
        ),
    ] = bundles.MAX_BYTES // MIB,
    device: DeviceOption = None,
    cache: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Merge a bundle into your cache.

    Its kernels will run on your GPU, so import only what you trust.
    """
    store, gpu = Cache(cache, strict=True), _only(device)
    counts = bundles.import_bundle(store.path, file, gpu, max_bytes=max_mib * MIB, replace=replace)
    if json:
        print_json(counts)
    else:
        outcomes = {part: [f"{count} {outcome}" for outcome, count in sorted(counts[part].items())] for part in _PARTS}
        print_table(None, [(words, ", ".join(outcomes[part]) or "none") for part, words in _PARTS.items()])
    if kept := counts["winners"]["kept"]:
        note(f"Kept {kept} of your winners over the bundle's: --replace takes the bundle's.")
    if gpu and not (counts["winners"] or counts["problems"]):
        note(f"warning: {file} has no winner for {gpu.name}: leave out --device to take those of every model.")
    note_unbuilt(store, gpu)
    note(f"Cache: {store.path}")


@_command("prune")
def prune(
    kernels: Annotated[
        bool,
        typer.Option(
            "--kernels",
            help="Also kernels that no winner or built problem needs: old templates', beaten finalists, and the "
            "defaults that calls built, which a strict process may rely on.",
        ),
    ] = False,
    trials: Annotated[bool, typer.Option("--trials", help="Also trial logs, so searches start afresh.")] = False,
    estimates: Annotated[bool, typer.Option("--estimates", help="Also your estimated winners.")] = False,
    problems: Annotated[
        bool, typer.Option("--problems", help="Also the problems that were built ahead, which keep their kernels.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files, and remove none.")] = False,
    device: DeviceOption = None,
    cache: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Remove damaged files, and whatever else you ask for.

    A measured winner always stays.
    """
    store, gpu = Cache(cache, strict=True), _only(device)
    asked = {"debris": True, "kernels": kernels, "trials": trials, "estimates": estimates, "problems": problems}
    chosen, verb = [], "Would remove" if dry_run else "Removed"
    try:
        with store.locked():
            files = _removable(store, gpu, asked)
            for file in files:
                if asked[file.reason]:
                    if not dry_run:
                        _remove(file.path)
                    chosen.append(file)
    finally:  # outside the lock, so that a pager never blocks a search
        for file in () if json else chosen:
            print(f"{verb} {file.path.relative_to(store.path)}")
    if json:
        print_json([{"path": str(path), "bytes": nbytes, "reason": reason} for path, nbytes, reason in chosen])
    for reason, words in _REASONS.items():
        if sizes := [file.nbytes for file in files if file.reason == reason]:
            amount = f"{counted(len(sizes), 'file')}, {_size(sum(sizes))}: {words}"
            note(f"{verb} {amount}" if asked[reason] else f"--{reason} would remove {amount}")
    if any(file.reason == "kernels" for file in chosen):
        note("A strict process may need those that its calls built: `flashgen cache build --problems` keeps them.")
    if not chosen:
        note(f"Nothing to remove in {store.path}")


def _removable(strict: Cache, gpu: Gpu | None, asked: Mapping[str, bool]) -> list[pruning.Removable]:
    """Returns every file that some option would remove. A record or a problem comes before its kernel."""
    owners = [*pruning.estimates(strict.path, gpu), *pruning.all_files(strict.path, "problems", gpu)]
    leaving = {file.path for file in owners if asked[file.reason]}
    targets = strict.built_targets()
    records = [(path, w) for path, w in strict.winners("*/*") if path not in leaving and w.gpu.target in targets]
    problems = [one for one in built_problems.load_all(strict.path, None) if one.path not in leaving]
    needed = {*kernels_of(records), *kernels_picked(problems, strict)[0], *helpers_of(records, problems, targets)}
    return [
        *owners,
        *pruning.incomplete_files(strict.path, gpu),
        *pruning.unused_kernels(strict.path, gpu, needed, keep_edits=any(one.entry.source for one in problems)),
        *pruning.all_files(strict.path, "trials", gpu),
    ]


def _only(device: str | None) -> Gpu | None:
    return None if device is None else gpu_of(device)


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise CacheError(f"cannot remove {path} ({error.strerror}): prune as the cache's owner") from None


def _size(nbytes: int) -> str:
    return f"{nbytes / MIB:.1f} MiB" if nbytes >= MIB else f"{nbytes / 1024:.1f} KiB"
