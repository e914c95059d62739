"""Holds what the stages share: the GPU, one worker, the time that is left, and the families that are skipped."""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple, Self

from flashgen.cache import Cache, files
from flashgen.checking import Worker, verdicts
from flashgen.devices import open_device
from flashgen.hardware_run.layout import CACHE, FAMILIES
from flashgen.hardware_run.problems import Problems
from flashgen.kernels import unsupported_reasons
from flashgen.kernels.space import SKIP_VARIABLE

SHORT_CHECK_SECONDS = 10.0  # a short check that takes longer has hung; it needs well under a second
JOB_SECONDS = 30.0  # the same for any other job, besides its kernels' time; ranking can take 13


class FamilyFailure(NamedTuple):
    """Describes a family whose default kernel failed the short check in one pass."""

    family: str
    backward: bool
    hung: bool
    reason: str
    cubin_sha256: str


class StageContext:
    def __init__(self, folder: Path, end: float, tiny: bool) -> None:
        self.folder, self.end, self.tiny = folder, end, tiny
        self.device = open_device("cuda:0")
        self.problems = Problems(self.device.gpu, tiny)
        self.worker = Worker(self.device.name)  # a GPU in exclusive-process mode allows only one
        self.failures = [FamilyFailure(**fields) for fields in json.loads(files.read(folder / FAMILIES) or b"[]")]
        reasons = unsupported_reasons(self.problems.plain()[0].spec, self.device.gpu)
        self.skipped_by_hand = {family for family, reason in reasons.items() if reason and SKIP_VARIABLE in reason}
        os.environ["FLASHGEN_CACHE"] = str(folder / CACHE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.worker.close()

    @property
    def seconds_left(self) -> float:
        return self.end - time.monotonic()

    def prepare_checks(self) -> None:
        """Skips the families that hung, here and in child processes. One that was wrong still runs, to show why."""
        self._skip({failure.family for failure in self.failures if failure.hung})
        verdicts.GPU_SECONDS = SHORT_CHECK_SECONDS

    def prepare_timing(self, backward: bool) -> Cache:
        """Skips the families that failed in this pass, and returns the cache for the searches over the others.

        A search without a family has a cache of its own, so that its winner neither ships nor outlasts the fault.
        """
        skipped = self._skip({failure.family for failure in self.failures if failure.backward == backward})
        # A rehearsal's driver may run its kernels on the emulator.
        verdicts.GPU_SECONDS = verdicts.EMULATOR_SECONDS if self.tiny else JOB_SECONDS
        return Cache(self.folder / "-without-".join([CACHE, *skipped]))

    def _skip(self, families: set[str]) -> list[str]:
        skipped = sorted(families - {"simt"} | self.skipped_by_hand)  # no other family can replace simt
        os.environ[SKIP_VARIABLE] = ",".join(skipped)
        return skipped
