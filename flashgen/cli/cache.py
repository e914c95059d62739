"""The `flashgen cache` commands."""

import functools
import itertools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from flashgen.cache import Cache, Winner, bundles, pruning
from flashgen.cli.help import HelpCommand, HelpGroup
from flashgen.cli.listing import winners_on_hand
from flashgen.cli.options import CacheOption, DeviceOption, JsonOption, ProblemOptions, chosen_device, gpu_of
from flashgen.cli.output import note, print_json, print_table
from flashgen.cli.workloads import Workload, with_workload
from flashgen.compiler import Binary
from flashgen.devices import match_compiler
from flashgen.errors import CacheError
from flashgen.gpus import MIB, Gpu
from flashgen.kernels import Variant, stored_variant
from flashgen.kernels.copy import COPY_NAME, copy_source
from flashgen.kernels.helpers import helper_sources
from flashgen.runtime.building import build_entries
from flashgen.scalars import counted

app = typer.Typer(cls=HelpGroup, rich_markup_mode=None, help="Build, export, import or prune the cache.")
_command = functools.partial(app.command, cls=HelpCommand)

BundleArgument = Annotated[Path, typer.Argument(metavar="FILE.zip", help="The bundle.")]

_PARTS = {"winners": "winners", "kernels": "kernels", "checks": "verdicts", "trials": "trial logs"}
_REASONS: dict[pruning.Reason, str] = {
    "debris": "damaged or half written",
    "kernels": "of kernels that no winner needs",
    "trials": "trial logs",
    "estimates": "estimated winners",
}


@_command("build")
@with_workload
def build(work: Workload, device: DeviceOption = None, cache: CacheOption = None, json: JsonOption = False) -> None:
    """Compile kernels ahead of time, which needs no GPU.

    It builds the winners on hand, yours and the shipped ones. With --model or --problems, it builds what those
    problems would run instead: a winner, or else the default.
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
        built = _build_winners(store, work.options, device)
    if json:
        print_json([{"target": v.target, "config": v.config, "cubin_sha256": b.checksum} for v, b in built])
    else:
        print(f"{counted(len(built), 'kernel is', 'kernels are')} ready in {store.path}")


def _build_winners(store: Cache, options: ProblemOptions, device: str | None) -> list[tuple[Variant, Binary]]:
    records = winners_on_hand(store, options, device)
    wanted = _kernels_of(records)
    note(f"Building {counted(len(wanted), 'kernel')} for {counted(len(records), 'winner')}")
    with ThreadPoolExecutor(4) as pool:
        binaries = list(pool.map(store.build_kernel, wanted.values()))
    targets = {variant.gpu.target for variant in wanted.values()} | store.built_targets()
    if gpu := _only(device):
        targets.add(gpu.target)
    helpers = _helpers_of(records, targets)

    # A prune that began before a target had any kernel may have removed some, so each is built again if it is gone.
    builders = store, Cache(store.path, strict=True)  # the second only reads, which proves that the write succeeded
    try:
        with store.locked():  # taken only now, because a finishing search waits for the lock
            for variant, builder in itertools.product(wanted.values(), builders):
                builder.build_kernel(variant)
            for ((source, target), name), builder in itertools.product(helpers.items(), builders):
                builder.build(source, target, name)
    except CacheError:
        raise CacheError(
            f"the cubins could not be written to {store.path}: free some space, or use --cache DIR"
        ) from None
    return list(zip(wanted.values(), binaries, strict=True))


@_command("export")
def export(
    file: BundleArgument, device: DeviceOption = None, cache: CacheOption = None, json: JsonOption = False
) -> None:
    """Write your winners, kernels, verdicts and trial logs to one file.

    --device narrows it to one GPU model.
    """
    store, gpu = Cache(cache, strict=True), _only(device)
    counts = bundles.export_bundle(store.path, file, gpu)
    _note_unbuilt(store, gpu)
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
    if gpu and not counts["winners"]:
        note(f"warning: {file} has no winner for {gpu.name}: leave out --device to take those of every model.")
    _note_unbuilt(store, gpu)
    note(f"Cache: {store.path}")


@_command("prune")
def prune(
    kernels: Annotated[
        bool,
        typer.Option(
            "--kernels",
            help="Also kernels that no winner needs: old templates', beaten finalists, and the defaults that calls "
            "built, which a strict process may rely on.",
        ),
    ] = False,
    trials: Annotated[bool, typer.Option("--trials", help="Also trial logs, so searches start afresh.")] = False,
    estimates: Annotated[bool, typer.Option("--estimates", help="Also your estimated winners.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files, and remove none.")] = False,
    device: DeviceOption = None,
    cache: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Remove damaged files, and whatever else you ask for.

    A measured winner always stays.
    """
    store, gpu = Cache(cache), _only(device)
    asked = {"debris": True, "kernels": kernels, "trials": trials, "estimates": estimates}
    chosen, verb = [], "Would remove" if dry_run else "Removed"
    try:
        with store.locked():
            files = _removable(store, gpu, estimates)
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
    if not chosen:
        note(f"Nothing to remove in {store.path}")


def _removable(store: Cache, gpu: Gpu | None, without_estimates: bool) -> list[pruning.Removable]:
    """Returns every file that some option would remove."""
    estimated = pruning.estimates(store.path, gpu)
    leaving = {file.path for file in estimated if without_estimates}
    targets = store.built_targets()
    staying = [(path, w) for path, w in store.winners("*/*") if path not in leaving and w.gpu.target in targets]
    needed = {*_kernels_of(staying), *_helpers_of(staying, targets)}
    return [  # a record is removed before its kernel
        *estimated,
        *pruning.incomplete_files(store.path, gpu),
        *pruning.unused_kernels(store.path, gpu, needed),
        *pruning.trial_logs(store.path, gpu),
    ]


def _only(device: str | None) -> Gpu | None:
    return None if device is None else gpu_of(device)


def _kernels_of(records: Iterable[tuple[Path, Winner]]) -> dict[tuple[str, str], Variant]:
    """Returns the variants that the records name, keyed by source and target."""
    wanted = {}
    for path, winner in records:
        if variant := stored_variant(winner.problem, winner.gpu, winner.config):
            wanted[variant.source, variant.target] = variant
        else:
            note(f"Skipped {path}: today's templates have no such config, so it is not used. Tune it again.")
    return wanted


def _helpers_of(records: Iterable[tuple[Path, Winner]], targets: Iterable[str]) -> dict[tuple[str, str], str]:
    """Returns the names of the helper kernels that the records and the targets need, keyed in the same way."""
    return {(copy_source(), target): COPY_NAME for target in targets} | {
        (source, winner.gpu.target): name
        for _, winner in records
        for name, source in helper_sources(winner.problem).items()
    }


def _note_unbuilt(strict: Cache, gpu: Gpu | None) -> None:
    """Prints how many winners have no built kernel, which includes those built from another version's templates."""
    own = [(path, winner) for path, winner in strict.winners(f"{gpu.model if gpu else '*'}/*") if strict.owns(path)]
    if unbuilt := sum(not _is_built(strict, variant) for variant in _kernels_of(own).values()):
        note(f"Not built: {unbuilt} of the winners' kernels. For a strict process, run `flashgen cache build` first.")


def _is_built(strict: Cache, variant: Variant) -> bool:
    try:
        strict.build_kernel(variant)
    except CacheError:
        return False
    return True


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise CacheError(f"cannot remove {path} ({error.strerror}): prune as the cache's owner") from None


def _size(nbytes: int) -> str:
    return f"{nbytes / MIB:.1f} MiB" if nbytes >= MIB else f"{nbytes / 1024:.1f} KiB"
