"""Runs the probes from the simplest up, so that the first to fail is the nearest to the cause.

Each runs in the worker process with a timeout, and the process is replaced after a failure.
"""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from flashgen.cache import Cache
from flashgen.checking import Worker, deadline
from flashgen.checking.cases import cases
from flashgen.checking.correctness import case_error
from flashgen.checking.inputs import Case
from flashgen.compiler import Binary, compile_source
from flashgen.devices import Device
from flashgen.doctor import instructions, pytorch
from flashgen.doctor.finding import Finding
from flashgen.errors import FlashgenError
from flashgen.kernels import Variant, default_variant, families
from flashgen.problem import Problem

PROBLEMS = [
    Problem(heads=32, seqlen_q=4096, head_dim=64, dtype="fp16", causal=True, backward=backward)
    for backward in (False, True)
]
DRIVER_CALLS = "driver calls"
PYTORCH_SECONDS = 300.0  # its first import can take minutes on a network disk


def run_probes(device: Device, cache: Cache, thorough: bool) -> Iterator[Finding]:
    """Probes the driver calls and each family's two passes. If `thorough`, it also probes instructions and PyTorch."""
    with Worker(device.name) as worker:
        driver = _attempt(worker, deadline(device), Finding(DRIVER_CALLS, "failed", ""), _driver_calls)
        yield driver
        if driver.status == "failed":  # every other probe makes the same calls
            return
        for form in instructions.INSTRUCTION_PROBES if thorough else ():
            if device.gpu.capability in form.capabilities:
                yield _form(worker, device, form)
        failed = []
        for problem in PROBLEMS:
            for family in reversed(families(problem.spec, device.gpu)):
                yield (finding := _family(worker, device, problem, family))
                if finding.status == "failed":
                    failed.append(finding.name)
        for name in pytorch.SCENARIOS if thorough else ():
            if device.executor == "emulator":
                yield Finding(name, "skipped", "it needs a GPU")
            elif failed:  # a scenario runs its kernel unchecked, and would wait minutes for one that hangs
                yield Finding(name, "skipped", f"the probe `{failed[0]}` failed")
            else:
                failure = Finding(name, "failed", "", seed=pytorch.CASE.seed)
                yield _attempt(worker, PYTORCH_SECONDS, failure, pytorch.run_scenario, name, cache)


def _attempt(
    worker: Worker, seconds: float, failure: Finding, job: Callable[..., Finding], *arguments: object
) -> Finding:
    """Returns the job's finding, or `failure` with the job's error as its detail."""
    try:
        finding = worker.run_retrying(seconds, job, *arguments)
    except FlashgenError as error:
        finding = dataclasses.replace(failure, detail=str(error))
    if finding.status == "failed":
        worker.close()
    return dataclasses.replace(finding, source=finding.source or failure.source)


def _form(worker: Worker, device: Device, form: instructions.InstructionProbe) -> Finding:
    failure = Finding(form.name, "failed", "", seed=instructions.SEED, source=form.source)
    try:
        binary = compile_source(form.source, device.gpu.specific_target)
    except FlashgenError as error:
        return dataclasses.replace(failure, detail=str(error))
    return _attempt(worker, deadline(device), failure, instructions.compare, form, binary)


def _family(worker: Worker, device: Device, problem: Problem, family: str) -> Finding:
    """Probes one family. The kernel is compiled afresh, so that nothing in the cache can cause a failure."""
    name = f"{family} family" + (", backward" if problem.backward else "")
    try:
        variant, binary = default_variant(
            problem, device.gpu, lambda variant: compile_source(variant.source, variant.target), {"family": family}
        )
    except FlashgenError as error:
        return Finding(name, "failed", str(error))
    case = cases(variant, "short")[0]
    failure = Finding(name, "failed", "", seed=case.seed, source=variant.source)
    return _attempt(worker, deadline(device), failure, _attention, name, variant, binary, case)


def _attention(device: Device, name: str, variant: Variant, binary: Binary, case: Case) -> Finding:
    ratio = case_error(device, variant, binary, case).ratio
    return Finding.of_ratio(name, ratio, case.seed, f", for `{variant}` on {case}")


def _driver_calls(device: Device) -> Finding:
    sent, received = np.arange(256, dtype=np.uint32), np.empty(768, np.uint32)
    at = device.allocate(received.nbytes)
    device.fill(at, np.uint32(7), received.size)
    device.upload(at, sent)
    device.copy(at + sent.nbytes, at, sent.nbytes)
    device.record(0).precede(0)
    device.download(at, received)
    device.free(at)
    if not np.array_equal(received, np.concatenate([sent, sent, np.full_like(sent, 7)])):
        return Finding(DRIVER_CALLS, "failed", "memory came back changed from the device: check the GPU and its driver")
    return Finding(DRIVER_CALLS, "ok", "memory, copies and events work")
