"""Finds the cache's files that can be removed, each with the reason."""

import contextlib
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from flashgen.cache import binaries, files, layout, winners
from flashgen.gpus import Gpu

MIN_AGE_SECONDS = 3600  # a newer file may belong to a writer that is still running

# The reasons appear in --json output. "debris" means incomplete or corrupt files, which no process can use.
Reason = Literal["debris", "kernels", "trials", "estimates", "problems"]


class Removable(NamedTuple):
    path: Path
    nbytes: int
    reason: Reason


def incomplete_files(root: Path, gpu: Gpu | None) -> list[Removable]:
    """Returns the half-written files, and the kernels that lack a file or fail their checksums."""
    groups = [[path] for path in layout.temporaries(root)]
    for name in layout.kernel_names(root, gpu):
        parts, paths = binaries.read(root, name), _kernel_files(root, name)
        if len(parts) == len(paths) and not binaries.verified_meta(parts):  # an unreadable file may be intact
            groups.append(paths)
    return _removable((path for group in groups if _old_enough(group) for path in group), "debris")


def unused_kernels(
    root: Path, gpu: Gpu | None, needed: Collection[tuple[str, str]], keep_edits: bool
) -> list[Removable]:
    """Returns the kernels whose source and target are not `needed`, and their passed checks. Failed checks are kept."""
    wanted = {(binaries.checksum(source.encode()), target) for source, target in needed}
    paths, gone, kept = [], set(), set()
    for name in layout.kernel_names(root, gpu):
        if meta := binaries.verified_meta(binaries.read(root, name)):
            cubin = meta["sha256"]["cubin"][: layout.CHECK_DIGITS]
            if (meta["sha256"]["cu"], meta["target"]) in wanted or (keep_edits and name.startswith(layout.EDITED_NAME)):
                kept.add(cubin)
            else:
                gone.add(cubin)
                paths += _kernel_files(root, name)
    gone -= kept
    paths += [path for path in layout.paths(root, "checks") if path.stem in gone and _is_pass(path)]
    return _removable(paths, "kernels")


def all_files(root: Path, part: Literal["trials", "problems"], gpu: Gpu | None) -> list[Removable]:
    return _removable(layout.paths(root, part, gpu), part)


def estimates(root: Path, gpu: Gpu | None) -> list[Removable]:
    """Returns the records whose contents say that they are estimates. Damaged and newer-format records are kept."""
    records = ((path, winners.load(path)) for path in layout.paths(root, "winners", gpu))
    return _removable((path for path, winner in records if winner and winner.origin == "estimated"), "estimates")


def _kernel_files(root: Path, name: str) -> list[Path]:
    """Returns a kernel's files with the .meta first, because readers see no kernel once that is removed."""
    paths = (root / "kernels" / f"{name}.{suffix}" for suffix in reversed(binaries.SUFFIXES))
    return [path for path in paths if path.exists()]


def _old_enough(paths: list[Path]) -> bool:
    try:
        return all(time.time() - path.stat().st_mtime > MIN_AGE_SECONDS for path in paths)
    except OSError:
        return False


def _is_pass(path: Path) -> bool:
    return (files.read_json(path) or {}).get("passed") is True


def _removable(paths: Iterable[Path], reason: Reason) -> list[Removable]:
    """Returns the paths with their sizes. Symbolic links are skipped, because the cache never makes one."""
    found = []
    for path in paths:
        with contextlib.suppress(OSError):
            if not path.is_symlink():
                found.append(Removable(path, path.stat().st_size, reason))
    return found
