"""Finds the kernels that a cache must hold: those of its winners, and of the problems that were built ahead."""

import contextlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from flashgen.cache import Cache, Winner, built_problems
from flashgen.cache.built_problems import BuiltProblem
from flashgen.cli.output import note
from flashgen.errors import ArgumentError, CacheError
from flashgen.gpus import Gpu
from flashgen.kernels import Variant, stored_variant
from flashgen.kernels.copy import COPY_NAME, copy_source
from flashgen.runtime.building import helpers_for
from flashgen.runtime.selection import look_up

Records = Iterable[tuple[Path, Winner]]
Kernels = dict[tuple[str, str], Variant]  # by source and target


def kernels_of(records: Records) -> Kernels:
    wanted = {}
    for path, winner in records:
        if variant := stored_variant(winner.problem, winner.gpu, winner.config):
            wanted[variant.source, variant.target] = variant
        else:
            note(f"Skipped {path}: today's templates have no such config, so it is not used. Tune it again.")
    return wanted


def kernels_picked(problems: Sequence[BuiltProblem], store: Cache) -> tuple[Kernels, int]:
    """Returns the kernels that the problems' calls would pick, and how many problems have none in a strict cache.

    Any other cache compiles them. An edited source is left out, as no upgrade changes it.
    """

    def pick(built: BuiltProblem) -> Variant | None:
        try:
            with contextlib.suppress(CacheError):
                return look_up(built.entry.problem, built.gpu, store, built.entry.config).variant
        except ArgumentError as error:  # today's templates lack a knob that it pins
            note(f"Skipped {built.path}: {error}")
        return None

    with ThreadPoolExecutor(4) as pool:
        picked = list(pool.map(pick, (built for built in problems if built.entry.is_call)))
    return {(variant.source, variant.target): variant for variant in picked if variant}, picked.count(None)


def helpers_of(
    records: Records, problems: Sequence[BuiltProblem], targets: Iterable[str] = ()
) -> dict[tuple[str, str], str]:
    """Returns the names of the helper kernels that all of these need, by source and target."""
    placed = [(one.problem, one.gpu) for _, one in records] + [(one.entry.problem, one.gpu) for one in problems]
    return {(copy_source(), target): COPY_NAME for target in targets} | helpers_for(placed)


def note_unbuilt(strict: Cache, gpu: Gpu | None) -> None:
    """Prints how many kernels are not built, which includes those built from another version's templates."""
    own = [(path, winner) for path, winner in strict.winners(f"{gpu.model if gpu else '*'}/*") if strict.owns(path)]
    unbuilt = {
        "winners": sum(not _is_built(strict, variant) for variant in kernels_of(own).values()),
        "problems": kernels_picked(built_problems.load_all(strict.path, gpu), strict)[1],
    }
    if missing := " and ".join(f"{count} of the {whose}' kernels" for whose, count in unbuilt.items() if count):
        note(f"Not built: {missing}. For a strict process, run `flashgen cache build` first.")


def _is_built(strict: Cache, variant: Variant) -> bool:
    try:
        strict.build_kernel(variant)
    except CacheError:
        return False
    return True
