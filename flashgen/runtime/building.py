"""Building ahead, with no GPU, all that a strict process needs for a file's problems."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from flashgen.cache import Cache
from flashgen.cache.problem_files import ListedProblem
from flashgen.errors import CacheError
from flashgen.gpus import Gpu
from flashgen.kernels.edited import EditedSource
from flashgen.kernels.helpers import helper_sources
from flashgen.runtime.edits import compile_edit
from flashgen.runtime.selection import Choice, look_up


def build_entries(entries: Sequence[ListedProblem], gpu: Gpu, cache: Cache) -> list[Choice]:
    """Stores the kernel that each problem's calls would pick, and its helpers. Returns the distinct attention kernels.

    Raises CacheError if any could not be written.
    """
    writer, reader = (Cache(cache.path, strict=strict) for strict in (False, True))
    helpers = {source: name for entry in entries for name, source in helper_sources(entry.problem).items()}
    wanted = [entry for entry in entries if not (entry.problem.empty or entry.source)]
    edits = [EditedSource.read(path) for path in {entry.source for entry in entries} if path]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda entry: look_up(entry.problem, gpu, writer, entry.config), wanted)
        choices = {choice.binary.checksum: choice for choice in found}
    try:
        for store in writer, reader:  # reading proves that the write succeeded
            for choice in choices.values():
                store.build_kernel(choice.variant)
            for source, name in helpers.items():
                store.build(source, gpu.target, name)
            for edit in edits:
                compile_edit(edit, store)
    except CacheError:
        raise CacheError(
            f"the cubins could not be written to {cache.path}: free some space, or use --cache DIR"
        ) from None
    return list(choices.values())
