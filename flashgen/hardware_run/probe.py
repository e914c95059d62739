"""The first stage of every command, which checks that the GPU is real and finds which families work on it."""

import dataclasses
import datetime
import importlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from flashgen.cache import Cache, files
from flashgen.checking import Hang, run_check
from flashgen.compiler import Binary, compile_source
from flashgen.devices import Device
from flashgen.doctor import versions
from flashgen.errors import KernelError
from flashgen.hardware_run.layout import FAMILIES, MACHINES
from flashgen.hardware_run.limits import Outcome
from flashgen.hardware_run.run import JOB_SECONDS, SHORT_CHECK_SECONDS, FamilyFailure, StageContext
from flashgen.kernels import Variant, default_variant, families
from flashgen.launch import Launch, Scalar
from flashgen.tuning.compiling import compile_threads

# A T4's peak is 40 times this. A CPU that stands in for a GPU, by emulating its code, is far below it.
LEAST_MULTIPLY_ADDS_PER_SECOND = 1e11

_SOURCE = """
struct Params { unsigned* out; int factor; int steps; };
extern "C" __global__ void count(const Params p) {
    unsigned x = threadIdx.x;
    for (int step = 0; step < p.steps; ++step) x = x * p.factor + 1;
    p.out[blockIdx.x * blockDim.x + threadIdx.x] = x;
}
"""
_THREADS, _FACTOR = 256, 1664525
_SIZES = [(2**size, 4 ** (size - 2)) for size in range(3, 11)]  # blocks and steps, up to 2^34 multiply-adds
_LONG_SECONDS = 0.1


def multiply_adds_per_second(device: Device, binary: Binary) -> float:
    """Returns the device's rate by the host's clock, or 0 if its results are wrong.

    A stand-in driver can make up its name and its event times, but not this.
    """
    importlib.import_module("flashgen.checking.workload")  # the first check must not spend its timeout on imports
    for blocks, steps in _SIZES:
        out, times = np.zeros((blocks, _THREADS), np.uint32), []
        at = device.allocate(out.nbytes)
        device.upload(at, out)
        scalars = Scalar("factor", "i", _FACTOR), Scalar("steps", "i", steps)
        launcher = device.bind(binary, Launch("count", blocks, _THREADS, 0, ("out",), scalars))
        for _ in range(3):
            start = time.perf_counter()
            launcher(0, at)
            device.synchronize()
            times.append(time.perf_counter() - start)
        device.download(at, out)
        device.free(at)
        power = pow(_FACTOR, steps, (_FACTOR - 1) * 2**32)  # with this modulus, the geometric series divides exactly
        expected = [(x * power + (power - 1) // (_FACTOR - 1)) % 2**32 for x in range(_THREADS)]
        if (out != expected).any():
            return 0.0
        if min(times) > _LONG_SECONDS:
            break
    return float(out.size * steps / min(times))


def probe(run: StageContext) -> Outcome:
    """Checks each family's default kernels. A recorded failure is not checked again until its cubin changes."""
    gpu, cache = run.device.gpu, Cache()
    with ThreadPoolExecutor(compile_threads()) as pool:
        builds = [
            pool.submit(default_variant, problem, gpu, cache.build_kernel, {"family": family})
            for problem in run.problems.plain()[:2]
            for family in reversed(families(problem.spec, gpu))
        ]
        _record_machine(run)
        kernels = [build.result() for build in builds]
    checksums = {binary.checksum for _, binary in kernels}
    failures = [failure for failure in run.failures if failure.cubin_sha256 in checksums]
    for variant, binary in kernels:
        known = any(failure.cubin_sha256 == binary.checksum for failure in failures)
        if not known and (error := short_check(run, variant, binary)):
            hung = isinstance(error, Hang)
            failures.append(FamilyFailure(variant.family, variant.spec.backward, hung, str(error), binary.checksum))
        with files.replacing(run.folder / FAMILIES) as file:
            file.write(json.dumps([failure._asdict() for failure in failures], indent=1).encode())
    for failure in failures:
        way = "backward" if failure.backward else "forward"
        print(f"The {failure.family} family failed in the {way} pass, and later stages avoid it: {failure.reason}")
    return Outcome.FAILED if failures else Outcome.PASSED


def short_check(run: StageContext, variant: Variant, binary: Binary) -> KernelError | None:
    try:
        run.worker.run_retrying(SHORT_CHECK_SECONDS, run_check, variant, binary, "short", None)
    except KernelError as error:
        print(f"{variant.spec}: FAILED, {variant}: {error}")
        return error
    print(f"{variant.spec}: passed, {variant}")
    return None


def _record_machine(run: StageContext) -> None:
    binary = compile_source(_SOURCE, run.device.gpu.target)
    rate = run.worker.run_retrying(JOB_SECONDS, multiply_adds_per_second, binary)
    machine = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "gpu": dataclasses.asdict(run.device.gpu),
        "tiny": run.tiny,
        "multiply_adds_per_second": rate,
        "skipped": sorted(run.skipped_by_hand),
        "versions": versions(),
    }
    with (run.folder / MACHINES).open("a") as file:
        print(json.dumps(machine), file=file)
    print(f"{run.device.gpu.name} did {rate:.3g} multiply-adds a second, by the host's clock.")
    if rate < LEAST_MULTIPLY_ADDS_PER_SECOND:
        print("That is too few for a real GPU, so this run counts as a rehearsal.")
