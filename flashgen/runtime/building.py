"""Building ahead, with no GPU, all that a strict process needs for a file's problems."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from flashgen.cache import Cache, built_problems
from flashgen.cache.layout import EDITED_NAME
from flashgen.cache.problem_files import ListedProblem
from flashgen.errors import ArgumentError, CacheError
from flashgen.gpus import Gpu
from flashgen.kernels import Variant
from flashgen.kernels.edited import EditedSource
from flashgen.kernels.helpers import helper_sources
from flashgen.problem import Problem
from flashgen.runtime.edits import compile_edit
from flashgen.runtime.selection import Choice, look_up


def build_entries(entries: Sequence[ListedProblem], gpu: Gpu, cache: Cache) -> list[Choice]:
    """Stores each entry, the kernel that its calls would pick, and its helpers. Returns the distinct attention kernels.

    A log may name an edited source that has gone since. That is an error only after all else is built.
    """
    writer = Cache(cache.path, strict=False)
    with ThreadPoolExecutor(4) as pool:
        calls = (entry for entry in entries if entry.is_call)
        found = pool.map(lambda entry: look_up(entry.problem, gpu, writer, entry.config), calls)
        choices = {choice.binary.checksum: choice for choice in found}
    others, refusals = helpers_for((entry.problem, gpu) for entry in entries), {}
    for path in dict.fromkeys(entry.source for entry in entries if entry.source):
        try:
            compile_edit(edit := EditedSource.read(path), writer)
            others[edit.text, edit.target] = EDITED_NAME
        except ArgumentError as error:
            refusals[path] = error
    for entry in entries:
        if entry.source not in refusals:
            built_problems.store(cache.path, entry, gpu)
    store_kernels(cache, [choice.variant for choice in choices.values()], others)
    if refusals:
        first = next(iter(refusals.values()))
        raise ArgumentError(f"{first}, or remove that source's line from --problems. The other problems are built")
    return list(choices.values())


def helpers_for(problems: Iterable[tuple[Problem, Gpu]]) -> dict[tuple[str, str], str]:
    """Returns the names of the helper kernels that the problems need, keyed by source and target."""
    return {(source, gpu.target): name for problem, gpu in problems for name, source in helper_sources(problem).items()}


def store_kernels(cache: Cache, variants: Collection[Variant], others: Mapping[tuple[str, str], str]) -> None:
    """Builds whatever the cache lacks of these, which includes any that a prune has just removed.

    Compile the variants before this, because it holds the lock that a finishing search waits for.
    """
    try:
        with cache.locked():
            for strict in False, True:  # the second pass only reads, which proves that the writes succeeded
                builder = Cache(cache.path, strict=strict)
                for variant in variants:
                    builder.build_kernel(variant)
                for (source, target), name in others.items():
                    builder.build(source, target, name)
    except CacheError:
        raise CacheError(
            f"the cubins could not be written to {cache.path}: free some space, or use --cache DIR"
        ) from None
