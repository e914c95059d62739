"""Loading ahead of time every kernel that a server's calls can pick."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

from flashgen.arithmetic import round_up
from flashgen.cache import Cache, Winner, rank_winners
from flashgen.checking import Worker
from flashgen.devices import Device
from flashgen.problem import MAX_SIZE, AttentionSpec, Bucket, Problem
from flashgen.runtime import selection
from flashgen.runtime.arrays.base import numpy_dtype
from flashgen.runtime.copy_check import require_checked_copies
from flashgen.runtime.dispatch import default_cache
from flashgen.runtime.kernel import not_empty
from flashgen.runtime.selection import Choice
from flashgen.spec.functions import MAX_INDEX

UNSUITED_HANDICAP = 2


class PreloadedKernels:
    """Holds the loaded kernels of one class: those of its records, and the defaults of a few sizes.

    There are hundreds of buckets, and their defaults would be dozens of binaries to compile and check. So a bucket
    with no record takes the estimator's best of these, which is arithmetic and can wait until a call asks.
    """

    def __init__(self, problems: Sequence[Problem], device: Device, cache: Cache, worker: Worker) -> None:
        self._gpu, spec = device.gpu, problems[0].spec
        self._limits = [_limit(problem) for problem in problems]
        self._picked: dict[Bucket, Choice] = {}

        # The records are read once, so that `pick` opens no file.
        self._records = [winner for _, winner in cache.winners(f"{device.gpu.model}/{spec}_*")]
        tuned = [winner.problem for winner in self._records if winner.problem.spec == spec and self._reaches(winner)]
        smaller = _smaller(max(problems, key=lambda problem: math.prod(problem.bucket)))
        by_bucket = {problem.bucket: problem for problem in (*problems, *smaller, *tuned)}
        self._choices = [
            selection.first_to_pass(problem, device, cache, worker, records=self._records)
            for problem in by_bucket.values()
        ]
        binaries = {choice.binary.checksum: choice for choice in self._choices}
        self.binaries = [choice.binary for choice in binaries.values()]
        self._defaults = [
            Choice(dataclasses.replace(choice.variant, splits=splits), choice.binary, "default")
            for choice in binaries.values()
            for splits in choice.variant.split_counts
        ]

    def _covers(self, bucket: Sequence[float]) -> bool:
        return any(all(size <= most for size, most in zip(bucket, limit, strict=True)) for limit in self._limits)

    def _reaches(self, winner: Winner) -> bool:
        """Whether a record serves any covered bucket. A measurement also serves the buckets at half its sizes."""
        return self._covers([size / (2 if winner.origin == "measured" else 1) for size in winner.problem.bucket])

    def pick(self, problem: Problem) -> Choice | None:
        bucket = problem.bucket
        if bucket not in self._picked and self._covers(bucket):
            winners, typical = rank_winners(self._records, problem, self._gpu), problem.rounded_up()
            tuned = (choice for winner in winners for choice in self._choices if choice.winner is winner)
            self._picked[bucket] = next(tuned, None) or min(self._defaults, key=lambda choice: _cost(choice, typical))
        return self._picked.get(bucket)


def _cost(choice: Choice, problem: Problem) -> tuple[bool, float]:
    """Knobs that no default would have are only a handicap, or a decode's tile would serve a prefill for its splits.
    But an invariant class keeps to its own number of splits, on which its bits depend."""
    unsuited, ms = not choice.variant.suits(problem), choice.variant.estimate(problem).ms
    return unsuited and problem.batch_invariant, ms * (UNSUITED_HANDICAP if unsuited else 1)


def _limit(problem: Problem) -> Bucket:
    """Returns the largest bucket that a call at these sizes can have. For lengths on the device the host knows only a
    bound: the whole packed tensor, or all the pages that a row of the block table can name."""
    seqlen_q, seqlen_k = problem.seqlen_q, round_up(problem.seqlen_k, problem.page_size or 1)
    if problem.varlen:
        seqlen_q, seqlen_k = problem.batch * seqlen_q, problem.batch * seqlen_k
    most = MAX_INDEX if problem.spec.functions else MAX_SIZE
    return dataclasses.replace(problem, seqlen_q=min(seqlen_q, most), seqlen_k=min(seqlen_k, most)).bucket


def _smaller(problem: Problem) -> list[Problem]:
    """Returns the sizes that need other tiles: too little work to fill the GPU, and in a forward pass one query."""
    short = min(problem.seqlen_q, 256)
    return [
        dataclasses.replace(problem, batch=1),
        dataclasses.replace(problem, batch=1, seqlen_q=short, seqlen_k=min(problem.seqlen_k, 256)),
        *([] if problem.backward else [dataclasses.replace(problem, seqlen_q=1)]),
    ]


def preload(problems: Iterable[Problem], device: Device, cache: Cache) -> None:
    """Checks and loads the kernels for these problems and for smaller ones, and registers them for later calls."""
    by_spec: dict[AttentionSpec, list[Problem]] = {}
    for problem in problems:
        by_spec.setdefault(problem.spec, []).append(not_empty(problem))

    numpy_dtype("bfloat16")  # it imports ml_dtypes, which a call may need for any array on the host
    with Worker(device.name) as worker:
        preloaded = {spec: PreloadedKernels(sizes, device, cache, worker) for spec, sizes in by_spec.items()}
        require_checked_copies(device, cache, worker)
    # Loading makes a context. In exclusive-process mode, that has to wait until the worker has gone.
    device.load(selection.copy_binary(device, cache))
    for spec, kernels in preloaded.items():
        for binary in kernels.binaries:
            device.load(binary)
        selection.register_preloaded(spec, kernels.pick, device, cache, default_cache())
