"""Loading ahead of time every kernel that a server's calls can pick."""

import dataclasses
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from flashgen.arithmetic import round_up
from flashgen.cache import Cache, Winner
from flashgen.checking import Worker
from flashgen.devices import Device, default_device_name, open_device
from flashgen.errors import ArgumentError
from flashgen.forks import fork_guard
from flashgen.problem import MAX_SIZE, AttentionSpec, Bucket, Problem
from flashgen.runtime import selection
from flashgen.runtime.arrays.base import numpy_dtype
from flashgen.runtime.dispatch import default_cache
from flashgen.runtime.kernel import not_empty
from flashgen.runtime.selection import Choice


class _ReadOnce(Cache):
    """A cache whose records stay as they were when it first read them."""

    def __init__(self, cache: Cache) -> None:
        super().__init__(cache.path, strict=cache.strict)
        self._records: dict[str, list[tuple[Path, Winner]]] = {}

    def winners(self, pattern: str) -> list[tuple[Path, Winner]]:
        if pattern not in self._records:
            self._records[pattern] = super().winners(pattern)
        return self._records[pattern]


class _Shelf:
    """The loaded kernels of one class: those of its records, and the defaults of a few sizes.

    There are hundreds of buckets, and their defaults would be dozens of binaries to compile and check. So a bucket
    with no record takes the estimator's best of these, which is arithmetic and can wait until a call asks.
    """

    def __init__(self, problems: Sequence[Problem], device: Device, cache: _ReadOnce, worker: Worker) -> None:
        self._gpu, self._cache = device.gpu, cache
        self._limits = [_limit(problem) for problem in problems]
        self._picked: dict[Bucket, Choice] = {}

        records = cache.winners(f"{device.gpu.model}/{problems[0].spec}_*")
        tuned = [
            winner.problem for _, winner in records if winner.problem.spec == problems[0].spec and self._reaches(winner)
        ]
        smaller = _smaller(max(problems, key=lambda problem: math.prod(problem.bucket)))
        by_bucket = {problem.bucket: problem for problem in (*problems, *smaller, *tuned)}
        self._choices = [selection.first_to_pass(problem, device, cache, worker) for problem in by_bucket.values()]
        binaries = {choice.binary.checksum: choice for choice in self._choices}
        self.binaries = [choice.binary for choice in binaries.values()]
        self._defaults = [
            Choice(dataclasses.replace(choice.variant, splits=splits), choice.binary, "default")
            for choice in binaries.values()
            for splits in choice.variant.knobs.get("splits", (1,))
        ]

    def _covers(self, bucket: Sequence[float]) -> bool:
        return any(all(size <= most for size, most in zip(bucket, limit, strict=True)) for limit in self._limits)

    def _reaches(self, winner: Winner) -> bool:
        """A measurement also serves the buckets at half its sizes."""
        return self._covers([size / (2 if winner.origin == "measured" else 1) for size in winner.problem.bucket])

    def pick(self, problem: Problem) -> Choice | None:
        bucket = problem.bucket
        if bucket not in self._picked and self._covers(bucket):
            winners, typical = self._cache.winners_for(problem, self._gpu), problem.rounded_up()
            tuned = (choice for winner in winners for choice in self._choices if choice.winner is winner)
            self._picked[bucket] = next(tuned, None) or min(
                self._defaults, key=lambda choice: choice.variant.estimate(typical).ms
            )
        return self._picked.get(bucket)


def _limit(problem: Problem) -> Bucket:
    """The largest bucket of a call at these sizes. Of lengths on the device, the host knows only a bound: the whole
    of a packed tensor, or of the pages that a sequence's row of the table can name."""
    seqlen_q, seqlen_k = problem.seqlen_q, round_up(problem.seqlen_k, problem.page_size or 1)
    if problem.varlen:
        seqlen_q, seqlen_k = problem.batch * seqlen_q, problem.batch * seqlen_k
    return dataclasses.replace(problem, seqlen_q=min(seqlen_q, MAX_SIZE), seqlen_k=min(seqlen_k, MAX_SIZE)).bucket


def _smaller(problem: Problem) -> list[Problem]:
    """The sizes that want other tiles: too little work to fill the GPU, and in a forward pass a single query."""
    short = min(problem.seqlen_q, 256)
    return [
        dataclasses.replace(problem, batch=1),
        dataclasses.replace(problem, batch=1, seqlen_q=short, seqlen_k=min(problem.seqlen_k, 256)),
        *([] if problem.backward else [dataclasses.replace(problem, seqlen_q=1)]),
    ]


@fork_guard()
def warmup(
    problems: Problem | Iterable[Problem], *, device: Any = None, cache: Cache | str | os.PathLike[str] | None = None
) -> None:
    """Load and check every kernel that calls of these classes can pick, at these sizes or smaller ones.

    After it no such call compiles, starts a process, loads a module or opens a file, until this process tunes again.
    The calls use what was found in `cache`, even if their own cache is another.
    """
    classes: dict[AttentionSpec, list[Problem]] = {}
    for problem in problems if isinstance(problems, Iterable) else [problems]:
        if not isinstance(problem, Problem):
            raise ArgumentError(f"a problem is a {type(problem).__name__}: pass a flashgen.Problem, or a list of them")
        classes.setdefault(problem.spec, []).append(not_empty(problem))
    opened = open_device(default_device_name() if device is None else device)
    store = _ReadOnce(cache if isinstance(cache, Cache) else Cache(cache))

    numpy_dtype("bfloat16")  # it imports ml_dtypes, which a call may need for any array on the host
    with Worker(opened.name) as worker:
        shelves = {kind: _Shelf(sizes, opened, store, worker) for kind, sizes in classes.items()}
    # Loading makes a context. In exclusive-process mode, that has to wait until the worker has gone.
    opened.load(selection.copy_binary(opened, store))
    for kind, shelf in shelves.items():
        for binary in shelf.binaries:
            opened.load(binary)
        selection.shelve(kind, shelf.pick, opened, store, default_cache())
