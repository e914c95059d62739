"""Running a plan: on host arrays by copying them there and back, and on GPU arrays in place and in stream order."""

import contextlib
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from flashgen.devices import Device, Event
from flashgen.errors import ArgumentError
from flashgen.forks import fork_guard
from flashgen.runtime.arrays.base import ALIGNMENT, Form, Operand, numpy_dtype
from flashgen.runtime.contents import for_the_device
from flashgen.runtime.plan import Plan
from flashgen.runtime.request import Request

# Arrays that a stream may still be using, where their library does not know of that stream and would reuse their
# memory as soon as they were dropped. Each call releases those whose work is done.
_held: dict[tuple[Device, int], deque[tuple[Event, object]]] = {}
_holding = threading.Lock()


def _stored_shape(name: str, form: Form) -> tuple[int, ...]:
    """Returns a host array's shape on the device. A mask is never expanded, so its repeated axes have length 1."""
    if name != "mask":
        return tuple(form.shape)
    return tuple(size if stride else min(size, 1) for size, stride in zip(form.shape, form.strides, strict=True))


def uploaded_form(name: str, form: Form) -> Form:
    """Returns the description of a host array's copy on the device."""
    return Form.compact(_stored_shape(name, form), form.dtype)


@fork_guard()
def run_on_host(plan: Plan, request: Request, arguments: Mapping[str, Any], return_lse: bool) -> list[Any]:
    """Returns the outputs, and then the LSE if that is asked for, as `run_on_gpu` does."""
    device, stream, library, arrays = plan.device, request.stream, request.library, request.arrays
    if device.is_capturing(stream):
        raise ArgumentError("host arrays cannot be used during graph capture: move them to the GPU first")
    forms = {name: uploaded_form(name, operand.form) for name, operand in arrays.items()} | plan.allocated

    with contextlib.ExitStack() as allocations:

        def allocate(nbytes: int) -> int:
            address = device.allocate(nbytes, stream) if nbytes else 0
            if address:
                allocations.callback(device.free, address, stream)
            return address

        def fetch(address: int, form: Form) -> Any:
            array, host_address = request.empty(form.shape, form.dtype, device)
            if address:
                device.download(address, library.host_view(Operand(form, host_address, array)), stream)
            return array

        # Device memory first: if the problem does not fit, that is the error to see, and no time goes into copies.
        addresses = {name: allocate(form.size * form.itemsize) for name, form in forms.items()}
        if plan.lse:
            addresses["lse"] = allocate(plan.lse.size * plan.lse.itemsize if return_lse else 0)
        scratch = allocate(plan.scratch_bytes)
        for name, operand in arrays.items():
            if addresses[name] and not (name == "out" and plan.fills_out):
                index: Any = (*map(slice, forms[name].shape), ...)
                stored = library.host_view(operand)[index]
                device.upload(addresses[name], np.ascontiguousarray(stored, numpy_dtype(operand.form.dtype)), stream)
        _launch(plan, request, scratch, [*addresses.values()])

        for name in plan.written:
            if name in arrays and addresses[name]:
                result = np.empty(forms[name].shape, numpy_dtype(forms[name].dtype))
                device.download(addresses[name], result, stream)
                np.copyto(library.host_view(arrays[name]), result)
                library.written(arguments[name], device, stream)
        made = plan.allocated | {"lse": plan.lse} if plan.lse and return_lse else plan.allocated
        results = [fetch(addresses[name], form) for name, form in made.items()]
        return [arguments["out"], *results] if plan.fills_out else results


def run_on_gpu(plan: Plan, request: Request, arguments: Mapping[str, Any], return_lse: bool) -> list[Any]:
    device, stream, arrays = plan.device, request.stream, request.arrays
    if _held and not device.is_capturing(stream):  # a library may free memory in a way that capture forbids
        _release_finished()
    scratch, scratch_address = None, _workspace(plan, arrays["workspace"]) if "workspace" in arrays else 0
    if request.held:
        _check_uploads(request, device)

    addresses = [operand.address for operand in arrays.values()]
    results = [arguments["out"]] if plan.fills_out else []
    for form in (*plan.allocated.values(), plan.lse) if return_lse and plan.lse else plan.allocated.values():
        array, address = request.empty(form.shape, form.dtype, device)
        results.append(array)
        addresses.append(address)
    if plan.lse and not return_lse:
        addresses.append(0)

    own = stream == request.own_stream
    lacks_scratch = plan.scratch_bytes and not scratch_address
    # During capture most libraries would hand the memory out again, and each replay would write over its new owner.
    if lacks_scratch and ((own and request.library.pools_for_graphs) or not device.is_capturing(stream)):
        scratch, scratch_address = request.empty((plan.scratch_bytes,), "uint8", device)

    if own and (scratch_address or not plan.scratch_bytes):
        _launch(plan, request, scratch_address, addresses)
        for name in plan.written:
            if name in arrays:
                request.library.written(arguments[name], device, stream)
    else:
        caches = [arguments[name] for name in plan.written if name in arrays and name != "out"]
        _run_guarded(plan, request, scratch, scratch_address, addresses, results + caches)
    return results


def _workspace(plan: Plan, workspace: Operand) -> int:
    if workspace.form.size < plan.scratch_bytes:
        raise ArgumentError(
            f"workspace has {workspace.form.size} bytes and the call needs {plan.scratch_bytes}: "
            "size it with kernel.workspace_bytes()"
        )
    return workspace.address


def _check_uploads(request: Request, device: Device) -> None:
    """Refuses a host array during capture, as no replay would see it change. A single number joins the graph."""
    name = next((name for name, values in request.held.items() if values.ndim), None)
    if name and device.is_capturing(request.stream):
        raise ArgumentError(f"{name} is on the host, which a captured graph cannot read: move it to the GPU first")


def _launch(plan: Plan, request: Request, scratch: int, addresses: list[int]) -> None:
    scratch += -scratch % ALIGNMENT
    for name, offset, size in plan.uploads:
        values = for_the_device(request.held[name])
        addresses.append(scratch + offset)
        if size and values.ndim:
            plan.device.upload(scratch + offset, values, request.stream)
        elif size:  # unlike an upload, this does not wait for the stream
            plan.device.fill(scratch + offset, values.flat[0], size, request.stream)
    plan.run(request.stream, scratch, *addresses)


def _run_guarded(
    plan: Plan, request: Request, scratch: Any, scratch_address: int, addresses: list[int], results: list[Any]
) -> None:
    """Runs a call whose scratch a graph must own, or whose stream is not the current one of the arrays' library."""
    device, library, stream, own_stream = plan.device, request.library, request.stream, request.own_stream
    capturing, foreign = device.is_capturing(stream), stream != own_stream

    with contextlib.ExitStack() as after:
        if plan.scratch_bytes and not scratch_address:
            scratch_address = device.allocate(plan.scratch_bytes, stream)
            after.callback(device.free, scratch_address, stream)

        # The library's stream fills the inputs, and may still be using the memory that was just allocated.
        # A capturing stream can only wait for one that is part of a capture too.
        if foreign and own_stream is not None and (not capturing or device.is_capturing(own_stream)):
            device.record(own_stream).precede(stream)

        # A caller who has no stream, neither named nor current, has no way to order later work after this call.
        if library.needs_finished_results or (own_stream is None and not request.stream_given):
            after.callback(device.synchronize, stream)
        elif foreign and not capturing:
            after.callback(_hold, device, stream, (request, results, scratch))
        _launch(plan, request, scratch_address, addresses)
        for array in results:
            library.written(array, device, stream)


def _hold(device: Device, stream: int, arrays: object) -> None:
    with fork_guard(), _holding:
        event = device.record(stream)
        _held.setdefault((device, stream), deque()).append((event, arrays))


def _release_finished() -> None:
    with fork_guard(), _holding:
        for key, calls in list(_held.items()):
            while calls and calls[0][0].is_done():  # a stream finishes its calls in order
                calls.popleft()
            if not calls:
                del _held[key]
