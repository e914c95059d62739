"""Runs trials. Each variant is compiled ahead, checked and timed, and its outcome is logged."""

import collections
import itertools
import math
import re
import time
from collections.abc import Generator, Iterable

from flashgen.cache import Trial
from flashgen.cache.trials import Outcome
from flashgen.checking import Hang, Worker, blames_kernel, record_failure, stored_failure, stored_verdict
from flashgen.compiler import Binary, binary_key
from flashgen.devices import Device, device_serial
from flashgen.errors import CompileError, KernelError, warn
from flashgen.gpus import Gpu
from flashgen.kernels import Variant, describe, searched_families, stored_variant
from flashgen.kernels.space import SKIP_VARIABLE
from flashgen.problem import Problem
from flashgen.tuning.compiling import Compilation, compile_threads
from flashgen.tuning.evaluators import evaluator_for
from flashgen.tuning.store import SearchStore, TrialStore
from flashgen.tuning.timer import ImpossibleTime

# A busy machine or a faulty clock can cause these, so they count for one run and the next tries the config again.
_BUSY_MACHINE = re.compile(f"{Hang.WORDS}|beyond the GPU's peak|NVRTC did not finish|NVRTC_ERROR_OUT_OF_MEMORY")


class TrialRunner:
    """Runs one problem's trials. `trials` has each variant's latest result in trial order, starting with the log's."""

    def __init__(self, problem: Problem, device: Device, cache: SearchStore, worker: Worker, log: TrialStore) -> None:
        self._problem, self._device, self._cache, self._log = problem, device, cache, log
        self.evaluator = evaluator_for(problem, device, worker)
        self.serial = device_serial(device)
        self.trials = self._resume()
        self._leading: dict[Variant, Binary] = {}  # kept so that the finalists need no second compile
        self._flawed_defaults: set[str] = set()

    @property
    def leaders(self) -> list[Variant]:
        """Returns the variants that have a time, fastest first."""
        timed = (variant for variant, trial in self.trials.items() if trial.outcome == "ok")
        return sorted(timed, key=lambda variant: self.trials[variant].time_ms)

    @property
    def best_ms(self) -> float:
        return min((trial.time_ms for trial in self.trials.values()), default=math.inf)

    def key(self, variant: Variant) -> str:
        """Returns the key that a logged trial must have to be still valid."""
        return f"{binary_key(variant.source, variant.target)} {self.evaluator.stamp(variant)}"

    def binary(self, variant: Variant) -> Binary:
        return self._leading.get(variant) or self._cache.build_kernel(variant)

    def allow_flaws(self, family: str) -> None:
        """Lets a family's kernels be timed even if they spill, which is needed where its default does."""
        self._flawed_defaults.add(family)

    def run(self, variants: Iterable[Variant], end: float = math.inf) -> Generator[tuple[Variant, Trial], None, None]:
        """Tries the variants until `time.monotonic()` reaches `end`. Each is taken only when a core is free for it."""
        pending: collections.deque[Compilation] = collections.deque()
        variants = iter(variants)
        try:
            while time.monotonic() < end:
                pending.extend(map(Compilation, itertools.islice(variants, max(compile_threads() - len(pending), 0))))
                if not pending:
                    break
                variant = pending[0].variant
                try:
                    trial = self.run_one(variant, pending[0].result())
                except CompileError as error:
                    trial = self._record(variant, "not compiled", reason=str(error))
                pending.popleft()
                yield variant, trial
        finally:
            for compilation in pending:  # the interpreter must not shut down under NVRTC
                compilation.wait()

    def run_one(self, variant: Variant, binary: Binary) -> Trial:
        """Runs one trial. Raises DeviceError, and logs nothing, if the variant could not be tried."""
        if binary.ptxas_warning and variant.family not in self._flawed_defaults:
            return self._record(variant, "flawed", reason=binary.ptxas_warning)
        if failure := stored_failure(self._cache, self._device, binary):
            return self.reject(variant, binary, failure.reason)
        try:
            time_ms = self.evaluator.trial(variant, binary, self.best_ms)
        except KernelError as error:
            return self.blame(variant, binary, error)
        trial = self._record(variant, "ok", time_ms)
        built = self._leading | {variant: binary}
        finalists = self.leaders[: self.evaluator.finalists]
        self._leading = {leader: built[leader] for leader in finalists if leader in built}
        return trial

    def blame(self, variant: Variant, binary: Binary, error: KernelError) -> Trial:
        """Rejects a variant that failed in the worker, and stores that verdict so that no call runs it either."""
        if not isinstance(error, ImpossibleTime):  # its result was right, so the clock may be at fault
            record_failure(self._cache, self._device, binary, "short", error)
        return self.reject(variant, binary, str(error))

    def reject(self, variant: Variant, binary: Binary, reason: str) -> Trial:
        """Logs a failure. The binary is stored for the bug report, and so that a later search can find its verdict."""
        self._cache.store_binary(binary, variant.target, variant.family, variant.config)
        return self._record(variant, "failed", reason=reason)

    def _record(self, variant: Variant, outcome: Outcome, time_ms: float = math.inf, reason: str = "") -> Trial:
        serial = self.serial if outcome == "ok" else ""
        trial = self.trials[variant] = Trial(variant.config, self.key(variant), outcome, time_ms, reason, serial)
        self._log.append(trial)
        warn_if_rejected(trial, self._device.gpu)
        return trial

    def _resume(self) -> dict[Variant, Trial]:
        gpu, found = self._device.gpu, {}
        families = searched_families(self._problem.spec, gpu)
        for trial in self._log.read():
            searched = trial.config.get("family") in families
            variant = stored_variant(self._problem, gpu, trial.config) if searched else None
            # Two GPUs of one model can differ by more than good configs do, so another GPU's times are measured again.
            same_gpu = trial.serial in ("", self.serial)
            if variant and same_gpu and (trial.config, trial.key) == (variant.config, self.key(variant)):
                found[variant] = trial
        return {variant: trial for variant, trial in found.items() if self._still_holds(variant, trial)}

    def _still_holds(self, variant: Variant, trial: Trial) -> bool:
        """Returns whether a logged trial is still valid.

        A rejection lapses if the machine may have caused it, or if the kernel has since passed the full check.
        """
        if trial.outcome not in ("failed", "not compiled"):
            return True
        if not blames_kernel(trial.reason) or _BUSY_MACHINE.search(str(trial.reason)):
            return False
        if trial.outcome == "not compiled":
            return True
        verdict = stored_verdict(self._cache, self._device, self._cache.build_kernel(variant))
        return not (verdict and verdict.passed and verdict.level == "full")


def hung(trial: Trial) -> bool:
    return Hang.WORDS in str(trial.reason)


def warn_if_rejected(trial: Trial, gpu: Gpu) -> None:
    if trial.outcome in ("failed", "not compiled"):
        meanwhile = f". {SKIP_VARIABLE}={trial.config['family']} leaves its family out" if hung(trial) else ""
        warn(
            f"REJECTED `{describe(trial.config)}` on {gpu.name}: {trial.reason}. Every feasible config should be "
            f"right, so this is a bug in the template: please report it{meanwhile}"
        )
