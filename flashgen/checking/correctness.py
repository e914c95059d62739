"""Running the exact binary on hard inputs, and comparing every element of its results with float64."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.backward.inputs import Given, expected_gradients, given_for
from flashgen.checking.backward.layout import GradientBuffers, GradientRows
from flashgen.checking.cases import cases
from flashgen.checking.edits import ReferencedBinary
from flashgen.checking.inputs import Case, Inputs
from flashgen.checking.layout import CaseBuffers, Guarded
from flashgen.checking.levels import Level
from flashgen.checking.reference import TELLING, Arithmetic, Bounded, error_ratio, expected
from flashgen.compiler import Binary
from flashgen.devices import Device
from flashgen.errors import DeviceError, KernelError
from flashgen.kernels import Variant
from flashgen.launch import Schedule

Results = Sequence[NDArray[Any]]  # one array for each sequence


class WorstError(NamedTuple):
    ratio: float  # of error to tolerance
    batch: int
    head: int
    row: int
    column: int
    name: str  # of the result
    expected: float
    actual: float
    telling: bool  # whether some element of O or dV is far enough from 0 for its tolerance to show a fault

    def __str__(self) -> str:
        size = "not finite" if np.isinf(self.ratio) else f"{self.ratio:.3g} times the tolerance"
        place = f"{self.name}, batch {self.batch}, head {self.head}, row {self.row}, column {self.column}"
        return f"the error in {place} is {size} (expected {self.expected:.7g}, got {self.actual:.7g})"


@contextlib.contextmanager
def on_device(device: Device, buffers: Mapping[str, Guarded]) -> Iterator[list[int]]:
    """Uploads the buffers and yields the addresses of their values. On exit they hold what the device left in them."""
    addresses: list[int] = []
    try:
        for buffer in buffers.values():
            addresses.append(device.allocate(buffer.bytes.nbytes))
            device.upload(addresses[-1], buffer.bytes)
        yield [address + buffer.offset for address, buffer in zip(addresses, buffers.values(), strict=True)]
        for address, buffer in zip(addresses, buffers.values(), strict=True):
            device.download(address, buffer.bytes)
    finally:
        # A crash fails every later call, and the first error is the one to report.
        with contextlib.suppress(KernelError):
            for address in addresses:
                device.free(address)


def run_guarded(device: Device, binary: Binary, schedule: Schedule, buffers: Mapping[str, Guarded]) -> None:
    """Runs the launches on these buffers. Raises KernelError if they misuse their scratch or their counters."""
    # With counters of its own, a kernel that fails cannot spoil the device's.
    counters = {name: Guarded.holding(np.zeros(nbytes, np.uint8)) for name, nbytes in schedule.counters.items()}
    run = schedule.bind(lambda launch: device.bind(binary, launch), [*counters, *buffers])
    scratch = Guarded.blank(schedule.scratch_bytes, np.uint8)
    with on_device(device, {"scratch": scratch, **counters, **buffers}) as addresses:
        run(0, *addresses)
        for (name, nbytes), address in zip(schedule.counters.items(), addresses[1:], strict=False):
            device.require_zero(name, address, nbytes)
    for name, buffer in {"scratch": scratch, **counters}.items():
        buffer.take_values(name)


def _run(device: Device, variant: Variant, binary: Binary, case: Case, layout: CaseBuffers) -> None:
    before = {name: buffer.bytes.copy() for name, buffer in layout.buffers.items() if name not in layout.outputs}
    run_guarded(device, binary, variant.schedule(case.problem, layout.call), layout.buffers)
    if not all(np.array_equal(old, layout.buffers[name].bytes) for name, old in before.items()):
        raise KernelError("the kernel changed its inputs")


def run_case(device: Device, variant: Variant, binary: Binary, case: Case, inputs: Inputs) -> tuple[Results, Results]:
    """Returns the kernel's O and LSE. Raises KernelError if it wrote anywhere else."""
    layout = CaseBuffers(variant, case, inputs)
    _run(device, variant, binary, case, layout)
    return layout.results()


def run_backward_case(
    device: Device, variant: Variant, binary: Binary, case: Case, inputs: Inputs, given: list[Given]
) -> GradientRows:
    """Returns the kernel's gradients. One binary serves every split count, so the case chooses the count."""
    layout = GradientBuffers(variant, case, inputs, given)
    _run(device, dataclasses.replace(variant, splits=case.backward.splits), binary, case, layout)
    return layout.gradients()


def _worst_of(name: str, batch: int, head: int, expectation: Bounded, found: NDArray[Any]) -> WorstError:
    ratios = error_ratio(found, *expectation)
    at = np.unravel_index(ratios.argmax(), ratios.shape)
    (row, column), (exact, tolerance) = map(int, at), expectation
    telling = name in ("O", "dv") and bool((np.abs(exact) > TELLING * tolerance).any())
    return WorstError(float(ratios[at]), batch, head, row, column, name, float(exact[at]), float(found[at]), telling)


def _worst(errors: Iterable[WorstError]) -> WorstError:
    listed = list(errors)
    return max(listed, key=lambda error: error.ratio)._replace(telling=any(error.telling for error in listed))


def worst_error(inputs: Inputs, out: Results, lse: Results, arithmetic: Arithmetic) -> WorstError:
    """Returns the worst error of a forward pass. Each sequence's O is (rows, heads, dim), and its LSE (heads, rows)."""
    errors = []
    for batch, head in np.ndindex(len(inputs.q), inputs.problem.heads):
        if len(inputs.q[batch]):
            exact = expected(inputs.problem, inputs.head(batch, head), arithmetic)
            exact_lse = Bounded(exact.lse[:, None], exact.lse_tolerance[:, None])
            errors.append(_worst_of("O", batch, head, Bounded(exact.out, exact.out_tolerance), out[batch][:, head]))
            errors.append(_worst_of("the LSE", batch, head, exact_lse, lse[batch][head, :, None]))
    return _worst(errors)


def worst_gradient_error(inputs: Inputs, given: list[Given], found: GradientRows, arithmetic: Arithmetic) -> WorstError:
    errors = [
        _worst_of(name, batch, head, expectation, found[name][batch][:, head])
        for name, batch, head, expectation in expected_gradients(inputs, given, arithmetic)
        if expectation.exact.size
    ]
    return _worst(errors)


def case_error(device: Device, variant: Variant, binary: Binary, case: Case) -> WorstError:
    """Runs a case and returns its worst error. Raises KernelError if the kernel misbehaves."""
    inputs, outputs = binary.expected(case) if isinstance(binary, ReferencedBinary) else (case.inputs(), None)
    arithmetic = Arithmetic.of(case.problem.dtype, variant, case.features.fp8_out)
    try:
        if case.problem.backward:
            given = given_for(case, inputs)
            found = run_backward_case(device, variant, binary, case, inputs, given)
            return worst_gradient_error(inputs, given, found, arithmetic)
        out, lse = run_case(device, variant, binary, case, inputs)
    except KernelError as error:
        raise KernelError(f"{error}, on {case}") from None
    if outputs is None:
        return worst_error(inputs, out, lse, arithmetic)
    errors = (_worst_of("O", b, h, exact, out[b][:, h]) for (b, h), exact in outputs.items())
    return _worst(errors)


def _passed(device: Device, variant: Variant, binary: Binary, case: Case) -> WorstError:
    worst = case_error(device, variant, binary, case)
    if worst.ratio > 1:
        raise KernelError(f"wrong result: {worst}, on {case}")
    return worst


def check_cases(device: Device, variant: Variant, binary: Binary, level: Level) -> float:
    """Returns the worst ratio of error to tolerance. Raises KernelError if it is above 1, or the kernel misbehaves,
    and DeviceError, which blames no kernel, if passing the cases shows nothing."""
    if isinstance(binary, ReferencedBinary):  # the short check's scores are extreme, and saturate other functions
        level = "full"
    worst = _worst(_passed(device, variant, binary, case) for case in cases(variant, level))
    if variant.spec.functions and not worst.telling:
        raise DeviceError(
            f"the check found no values for which the functions of {variant.spec} leave a visible, finite score, so it "
            "cannot judge the kernel: look for a mask that hides everything, or a score that is not a number"
        )
    return worst.ratio
