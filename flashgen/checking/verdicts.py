"""Running the correctness check on a binary in a worker, and storing its verdict."""

import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass

from flashgen.cache import CheckStore
from flashgen.checking.levels import Level
from flashgen.checking.worker import Hang, Worker
from flashgen.compiler import Binary
from flashgen.devices import Device
from flashgen.errors import KernelError
from flashgen.kernels import Variant
from flashgen.problem import AttentionSpec, Problem
from flashgen.spec.functions import UserFunction

CHECK_VERSION = 2  # raise it when the check catches more, which outdates every stored verdict
REPEATS = 4
GPU_SECONDS = 60.0
EMULATOR_SECONDS = 900.0
HASHED_BYTES_PER_SECOND = 1e8  # on a slow host, the download included
SAMPLED_ELEMENTS_PER_SECOND = 2e6  # of Q and dO, in float64 on such a host
SECONDS_PER_NODE = 0.25  # a few passes over a million scores, with error bounds
# Version 0.1 stored these errors of the driver or the machine as failures of the kernel that was running.
_MACHINE_ERROR = re.compile(r"the process died|the NVIDIA driver lacks|cu\w+ failed with|the forward kernel that")


@dataclass(frozen=True)
class Verdict:
    passed: bool
    level: Level
    on: str  # "hardware" or "emulator"
    error_ratio: float | None = None  # the worst ratio of error to tolerance, if it passed
    reason: str = ""
    gate: int = CHECK_VERSION  # the version of the check, under the key that stored verdicts use


def deadline(device: Device, kernel_ms: float = 0) -> float:
    """Returns the seconds after which a job that should keep the GPU busy for `kernel_ms` is taken to hang."""
    return GPU_SECONDS + 20 * kernel_ms / 1000 if device.has_clock else EMULATOR_SECONDS


def function_seconds(spec: AttentionSpec) -> float:
    """Returns the further time that a check needs on the host to evaluate the user's functions."""
    from flashgen.checking.functions import evaluated_nodes  # late, as in `run_check`

    return SECONDS_PER_NODE * sum(evaluated_nodes(function) for function in spec.functions)


def sampling_seconds(problem: Problem) -> float:
    """Returns the time allowed for the reference of sampled gradients, which visits every query of two head groups."""
    if not problem.backward:
        return function_seconds(problem.spec)
    rows = problem.seqlen_q * (2 * problem.spec.group + problem.batch * len(problem.spec.summed_gradients))
    elements = rows * (problem.head_dim + problem.value_dim)
    return (
        elements / SAMPLED_ELEMENTS_PER_SECOND
        + problem.nbytes / HASHED_BYTES_PER_SECOND
        + function_seconds(problem.spec)
    )


def with_keys_split(variant: Variant) -> Variant:
    """Returns the variant to check. A binary's verdict holds for all its split counts, so the check must split."""
    return dataclasses.replace(variant, splits=max(variant.splits, 2)) if 2 in variant.split_counts else variant


def run_check(device: Device, variant: Variant, binary: Binary, level: Level, problem: Problem | None) -> float:
    """Runs the check in this process, and returns the worst ratio of error to tolerance. Raises KernelError."""
    # A process that only runs kernels reads verdicts, and should not pay for the reference and ml_dtypes.
    from flashgen.checking.correctness import check_cases
    from flashgen.checking.workload import check_at_size, oversubscribed_problem

    worst = check_cases(device, with_keys_split(variant), binary, level)
    if level == "full" and device.has_clock:
        for sized in filter(None, (oversubscribed_problem(variant), problem)):
            worst = max(worst, check_at_size(device, variant, binary, sized, REPEATS))
    return worst


def blames_kernel(reason: object) -> bool:
    """Whether the reason of a stored failure is one that counts against a kernel."""
    return not _MACHINE_ERROR.match(str(reason))


def stored_verdict(cache: CheckStore, device: Device, binary: Binary) -> Verdict | None:
    try:
        verdict = Verdict(**(cache.check(binary, device.gpu, device.executor) or {}))
    except TypeError:
        return None
    current = verdict.gate == CHECK_VERSION and isinstance(verdict.passed, bool)
    return verdict if current and blames_kernel(verdict.reason) else None


def stored_failure(cache: CheckStore, device: Device, binary: Binary) -> Verdict | None:
    """Returns the stored failure, if any. A race can pass a check by luck, so only `flashgen verify` replaces one."""
    verdict = stored_verdict(cache, device, binary)
    if verdict is None or verdict.passed:
        return None
    return dataclasses.replace(verdict, reason=f"{verdict.reason} (stored earlier; `flashgen verify` checks it again)")


def record_failure(cache: CheckStore, device: Device, binary: Binary, level: Level, error: KernelError) -> Verdict:
    """Stores a fault or a wrong result. A hang is not stored, because a busy GPU does the same to a correct kernel."""
    verdict = Verdict(False, level, device.executor, reason=str(error))
    if not isinstance(error, Hang):
        cache.store_check(binary, device.gpu, device.executor, dataclasses.asdict(verdict))
    return verdict


def verify(
    worker: Worker,
    cache: CheckStore,
    device: Device,
    variant: Variant,
    binary: Binary,
    level: Level,
    problem: Problem | None = None,
    *,
    replace: bool = False,
) -> Verdict:
    """Runs the correctness check and stores its verdict. Raises DeviceError if the kernel could not be tried.

    A stored failure is returned with no new check, unless it is to be replaced.
    """
    if not replace and (failure := stored_failure(cache, device, binary)):
        return failure
    seconds = deadline(device) + function_seconds(variant.spec)
    if problem and device.has_clock:
        runs = (REPEATS + 1) * (2 if problem.backward else 1)
        seconds = deadline(device, runs * variant.estimate(problem).ms) + sampling_seconds(problem)
        seconds += runs * problem.nbytes / HASHED_BYTES_PER_SECOND
    return _judge(
        lambda: worker.run_retrying(seconds, run_check, variant, binary, level, problem), cache, device, binary, level
    )


def verify_copies(worker: Worker, cache: CheckStore, device: Device, binary: Binary) -> Verdict:
    """Does the same for the append and merge kernels."""
    return _judge(lambda: worker.run_retrying(deadline(device), _run_copies, binary), cache, device, binary, "short")


def _run_copies(device: Device, binary: Binary) -> float:
    from flashgen.checking.copies import check_copies  # late, as in `run_check`

    return check_copies(device, binary)


def verify_builder(
    worker: Worker, cache: CheckStore, device: Device, binary: Binary, function: UserFunction
) -> Verdict:
    """Does the same for the kernels that build a block mask from a function."""
    return _judge(
        lambda: worker.run_retrying(deadline(device), _run_builder, binary, function), cache, device, binary, "short"
    )


def _run_builder(device: Device, binary: Binary, function: UserFunction) -> float:
    from flashgen.checking.block_masks import check_builder  # late, as in `run_check`

    return check_builder(device, binary, function)


def _judge(check: Callable[[], float], cache: CheckStore, device: Device, binary: Binary, level: Level) -> Verdict:
    try:
        ratio = check()
    except KernelError as error:
        return record_failure(cache, device, binary, level, error)
    verdict = Verdict(True, level, device.executor, error_ratio=round(ratio, 3))
    cache.store_check(binary, device.gpu, device.executor, dataclasses.asdict(verdict))
    return verdict
