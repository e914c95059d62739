"""The cache is a writable folder, searched before the read-only one that ships with the package."""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

from flashgen import resources
from flashgen.cache import binaries, files, layout, winners
from flashgen.cache.trials import TrialLog
from flashgen.cache.winners import Winner
from flashgen.compiler import Binary, binary_key, compile_source
from flashgen.errors import ArgumentError, CacheError
from flashgen.gpus import Gpu, usual_target
from flashgen.problem import Problem
from flashgen.scalars import shown
from flashgen.settings import switch


class Buildable(Protocol):
    @property
    def target(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def config(self) -> Mapping[str, object]: ...


class CheckStore(Protocol):
    """The part of a cache that holds the results of the correctness check."""

    def check(self, binary: Binary, gpu: Gpu, executor: str) -> dict[str, Any] | None: ...

    def store_check(self, binary: Binary, gpu: Gpu, executor: str, result: Mapping[str, object]) -> None: ...


class Cache:
    """Reads and writes a cache folder. Readers take no lock, and damage or a failed write only gives a warning."""

    generation: ClassVar[int] = 0  # counts this process's stored winners, to invalidate memoized lookups
    _unsaved: ClassVar[dict[Path, Winner]] = {}  # winners that could not be written still serve this process

    def __init__(self, path: str | os.PathLike[str] | None = None, *, strict: bool | None = None) -> None:
        if path is not None and not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"cache is {shown(path)}: it must be a folder's path")
        self.path = _folder(path or os.environ.get("FLASHGEN_CACHE"))
        self.strict = switch("FLASHGEN_STRICT", default=False) if strict is None else strict
        self._roots = list(dict.fromkeys((self.path, resources.TUNED)))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps pruning from running while a winner and its kernel are written, if the file system has locks."""
        with contextlib.ExitStack() as held:
            with contextlib.suppress(ImportError, OSError):
                import fcntl

                folder = os.open(self.path, os.O_RDONLY)
                held.callback(os.close, folder)
                fcntl.flock(folder, fcntl.LOCK_EX)
                held.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # a forked child may hold the descriptor too
            yield

    # Binaries

    def build(self, source: str, target: str, name: str, config: Mapping[str, object] | None = None) -> Binary:
        """Returns the binary of a source from the cache, or compiles and stores it."""
        stem = _stem(name, source, target)
        for root in self._roots:
            binary = binaries.load(root, stem)
            if binary and binary.source == source:
                return binary
        if self.strict:
            if binary := self._built_by_any_compiler(source, target):
                return binary
            raise CacheError(
                f"FLASHGEN_STRICT is set and {self.path} has no built {name} kernel for {target}: "
                "run `flashgen tune` or `flashgen cache build` first"
            )
        binary = compile_source(source, target)
        self.store_binary(binary, target, name, config)
        return binary

    def store_binary(self, binary: Binary, target: str, name: str, config: Mapping[str, object] | None) -> None:
        binaries.store(self.path, _stem(name, binary.source, target), binary, target, config)

    def build_kernel(self, variant: Buildable) -> Binary:
        return self.build(variant.source, variant.target, str(variant.config["family"]), variant.config)

    def would_rebuild(self, path: Path) -> bool:
        """Returns whether a file belongs to a kernel in this folder that fails its checksums."""
        path = path.resolve()
        inside = path.is_relative_to(self.path) and layout.part_of(path.relative_to(self.path).as_posix()) == "kernels"
        return inside and not binaries.verified_meta(binaries.read(self.path, path.stem))

    def built_configs(self, target: str) -> Iterator[Mapping[str, object]]:
        """Yields the configs of all attention kernels on disk for the GPUs of a target."""
        for root in self._roots:
            for _, meta in binaries.metas(root):
                if usual_target(meta["target"]) == usual_target(target) and meta["config"]:
                    yield meta["config"]

    def built_targets(self) -> set[str]:
        """Returns `Gpu.target` of the GPUs for which this folder has a binary."""
        return {usual_target(meta["target"]) for _, meta in binaries.metas(self.path)}

    def _built_by_any_compiler(self, source: str, target: str) -> Binary | None:
        wanted, current = binaries.checksum(source.encode()), binary_key(source, target)
        for root in self._roots:
            for stem, meta in binaries.metas(root):
                same = (meta["target"], meta["sha256"].get("cu")) == (target, wanted)
                if same and not stem.endswith(current) and (binary := binaries.load(root, stem)):
                    return binary
        return None

    # Winners

    def store_winner(self, winner: Winner) -> None:
        path = winners.record_path(self.path, winner)
        if winners.store(self.path, winner):
            Cache._unsaved.pop(path, None)
        else:
            Cache._unsaved[path] = winner
        Cache.generation += 1

    def store_with_kernel(self, winner: Winner, binary: Binary) -> None:
        """Stores both under the lock, because pruning would take the kernel for unused until its record is written."""
        with self.locked():
            self.store_binary(binary, binary.target or winner.gpu.target, winner.config["family"], winner.config)
            self.store_winner(winner)

    def could_not_store(self, winner: Winner) -> bool:
        """Returns whether writing this winner failed, so that it lasts only as long as the process."""
        return winners.record_path(self.path, winner) in Cache._unsaved

    def owns(self, record: Path) -> bool:
        """Returns whether a record's path is in this folder rather than the shipped one."""
        return record.parents[2] == self.path

    def winners(self, pattern: str) -> list[tuple[Path, Winner]]:
        """Returns the path and record of each match for a "gpu model/file name" glob, the user's before the shipped."""
        unsaved, name = Cache._unsaved.items(), f"{pattern}.json"
        found = [(path, winner) for path, winner in unsaved if self.owns(path) and path.match(name)]
        for root in self._roots:
            paths = files.listing(root / "winners", name)
            found += [(path, winner) for path in paths if (winner := winners.load(path))]
        return found

    def winners_for(self, problem: Problem, gpu: Gpu) -> list[Winner]:
        """Returns the stored records that may serve a problem, best first."""
        # No spec has an underscore in its name, so the pattern does not match the specs with more features.
        return rank_winners((winner for _, winner in self.winners(f"{gpu.model}/{problem.spec}_*")), problem, gpu)

    # Checks and trials

    def store_check(self, binary: Binary, gpu: Gpu, executor: str, result: Mapping[str, object]) -> None:
        files.publish(self.path, self.path / _check_name(binary, gpu, executor), json.dumps(result).encode())

    def check(self, binary: Binary, gpu: Gpu, executor: str) -> dict[str, Any] | None:
        """Returns the latest correctness check result for this exact cubin on this GPU model."""
        results = (files.read_json(root / _check_name(binary, gpu, executor)) for root in self._roots)
        return next(filter(None, results), None)

    def checks(self, gpu: Gpu, executor: str) -> dict[str, dict[str, Any]]:
        """Returns this folder's check results for a GPU model, keyed by the first digits of each cubin's checksum."""
        paths = (path for path in layout.paths(self.path, "checks", gpu) if path.suffix == f".{executor}")
        return {path.stem: result for path in paths if (result := files.read_json(path))}

    def trial_log(self, problem: Problem, gpu: Gpu, executor: str) -> TrialLog:
        sizes = f"b{problem.batch}-h{problem.heads}-q{problem.seqlen_q}-k{problem.seqlen_k}"
        alignment = "-top-left" if problem.causal == "top_left" else ""
        window = "-left{}-right{}".format(*problem.window) if problem.window else ""
        name = f"{problem.spec}_{sizes}{window}{alignment}.{executor}.jsonl"
        return TrialLog(self.path, self.path / "trials" / gpu.model / name)


def rank_winners(candidates: Iterable[Winner], problem: Problem, gpu: Gpu) -> list[Winner]:
    """Returns the records that may serve a problem, best first.

    First come the measurements within a factor of two of its bucket in each size, nearest first, and then the
    estimates for the bucket itself.
    """
    ranked = []
    for winner in candidates:
        steps = [abs(math.log2(a / b)) for a, b in zip(problem.bucket, winner.problem.bucket, strict=True)]
        near = max(steps) <= (1 if winner.origin == "measured" else 0)
        if near and (winner.problem.spec, winner.gpu.model) == (problem.spec, gpu.model):
            ranked.append(((winner.origin != "measured", sum(steps)), winner))
    return [winner for _, winner in sorted(ranked, key=lambda entry: entry[0])]


def _folder(chosen: str | os.PathLike[str] | None) -> Path:
    """Returns the cache's path. With no home folder, as under a container's arbitrary user, it is the null device."""
    try:
        if not chosen:
            import platformdirs

            chosen = platformdirs.user_cache_dir("flashgen")
        return Path(os.path.realpath(Path(chosen).expanduser()))
    except RuntimeError:
        files.warn_unwritable(Path(os.devnull), OSError("there is no home folder to put it in"))
        return Path(os.devnull)


def _stem(name: str, source: str, target: str) -> str:
    return f"{name}-{target}-{binary_key(source, target)}"


def _check_name(binary: Binary, gpu: Gpu, executor: str) -> Path:
    return Path("checks", gpu.model, f"{binary.checksum[: layout.CHECK_DIGITS]}.{executor}")
