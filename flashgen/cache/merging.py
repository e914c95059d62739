"""Merges one cache's files into another."""

import collections
import contextlib
import json
from pathlib import Path
from typing import Literal

from flashgen.cache import binaries, files, layout, winners
from flashgen.cache.store import Cache
from flashgen.cache.trials import Trial, TrialLog
from flashgen.errors import CacheError, warn
from flashgen.gpus import Gpu
from flashgen.reading import parse_json

# "kept" means that the cache's own, different item stays. "present" means that the cache already had the item.
MergeOutcome = Literal["added", "replaced", "present", "kept", "skipped"]
MergeCounts = dict[str, collections.Counter[MergeOutcome]]


def merge(source: Path, root: Path, gpu: Gpu | None, *, replace: bool) -> MergeCounts:
    """Merges the files, and returns counts of the outcomes for each part.

    The records go last, so an interrupted merge leaves no record without its cubin.
    """
    merger = _Merger(source, root, replace)
    with contextlib.suppress(OSError):  # the lock needs the folder; the first write reports any failure
        root.mkdir(parents=True, exist_ok=True)
    with Cache(root).locked():  # pruning would take a kernel for unused until its record is written
        return {
            "kernels": collections.Counter(map(merger.kernel, layout.kernel_names(source, gpu))),
            "checks": collections.Counter(map(merger.check, layout.paths(source, "checks", gpu))),
            "trials": collections.Counter(map(merger.log, layout.paths(source, "trials", gpu))),
            "problems": collections.Counter(map(merger.problem, layout.paths(source, "problems", gpu))),
            "winners": collections.Counter(map(merger.record, layout.paths(source, "winners", gpu))),
        }


class _Merger:
    def __init__(self, source: Path, root: Path, replace: bool) -> None:
        self._source, self._root, self._replace = source, root, replace

    def kernel(self, name: str) -> MergeOutcome:
        ours = binaries.read(self._root, name)
        if binaries.verified_meta(ours):
            return "present"
        for suffix in binaries.SUFFIXES:
            self._copy(self._source / "kernels" / f"{name}.{suffix}")
        return "replaced" if ours else "added"

    def check(self, path: Path) -> MergeOutcome:
        theirs, ours = path.read_bytes(), files.read(self._place(path))
        if ours is not None and _priority(theirs) <= _priority(ours):
            return "present" if _priority(theirs) == _priority(ours) else "kept"
        return self._copy(path)

    def log(self, path: Path) -> MergeOutcome:
        """Appends only the trials of configs that our log lacks, because a config's last line takes precedence."""
        log = TrialLog(self._root, self._place(path))
        tried = set(map(_trial_identity, log.read()))
        new = [trial for trial in TrialLog(self._source, path).read() if _trial_identity(trial) not in tried]
        if not new:
            return "present"
        self._require(log.append(*new))
        return "added"

    def problem(self, path: Path) -> MergeOutcome:
        return "present" if files.read_json(self._place(path)) else self._copy(path)

    def record(self, path: Path) -> MergeOutcome:
        """Merges a winner's record. Estimates and measurements have different file names, so they never conflict."""
        place = self._place(path)
        try:
            theirs, ours = winners.parse(path.read_bytes()), winners.parse(files.read(place) or b"")
        except winners.NewerFormat:
            warn(f"{place} is not imported, because yours or the bundle's is from a newer flashgen: upgrade")
            return "skipped"
        if theirs == ours:
            return "present"
        # Times from two GPUs, or of two sizes in one bucket, are not comparable, so the longer search is preferred.
        if theirs and ours and theirs.trials <= ours.trials and not self._replace:
            return "kept"
        return self._copy(path)

    def _place(self, path: Path) -> Path:
        return self._root / path.relative_to(self._source)

    def _copy(self, path: Path) -> MergeOutcome:
        existed = files.read(self._place(path)) is not None
        self._require(files.publish(self._root, self._place(path), path.read_bytes()))
        return "replaced" if existed else "added"

    def _require(self, written: bool) -> None:
        if not written:
            raise CacheError(
                f"the import stopped, because {self._root} cannot be written. What it added so far is whole: "
                "free some space and import again, or use --cache DIR"
            )


def _priority(verdict: bytes) -> tuple[int, bool, bool]:
    """Returns a check result's priority: a newer check version first, then a failure, then the full check."""
    try:
        fields = parse_json(verdict)
        return int(fields["gate"]), not fields["passed"], fields["level"] == "full"
    except (ValueError, TypeError, KeyError, OverflowError):
        return -1, False, False


def _trial_identity(trial: Trial) -> str:
    return json.dumps([trial.key, trial.config], sort_keys=True)
