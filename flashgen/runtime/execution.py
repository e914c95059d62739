"""Runs a prepared call: on GPU arrays in place and in stream order, and on host arrays through copies."""

import contextlib
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from flashgen.devices import Device, Event
from flashgen.errors import ArgumentError
from flashgen.forks import fork_guard
from flashgen.runtime.arrays.base import ALIGNMENT, TensorDesc, TensorRef, numpy_dtype
from flashgen.runtime.contents import for_the_device
from flashgen.runtime.options import CAPTURED_ARRAYS
from flashgen.runtime.prepared import PreparedCall
from flashgen.runtime.request import Request, spoken
from flashgen.scalars import counted

# Arrays that a stream may still be using, where their library does not know of that stream and would reuse their
# memory as soon as they were dropped. Each call releases those whose work is done.
HELD: dict[tuple[Device, int], deque[tuple[Event, object]]] = {}
_holding = threading.Lock()


def uploaded_form(name: str, form: TensorDesc) -> TensorDesc:
    """Returns the description of a host array's copy on the device. A mask's repeated axes have length 1 there."""
    return TensorDesc.compact(form.stored_shape if name == "mask" else form.shape, form.dtype)


@fork_guard()
def run_on_host(prepared: PreparedCall, request: Request, arguments: Mapping[str, Any], return_lse: bool) -> list[Any]:
    """Returns the outputs, and then the LSE if that is asked for, as `run_on_gpu` does."""
    device, stream, library, arrays = prepared.device, request.stream, request.library, request.arrays
    if device.is_capturing(stream):
        raise ArgumentError("host arrays cannot be used during graph capture: move them to the GPU first")
    forms = {name: uploaded_form(name, operand.form) for name, operand in arrays.items()} | prepared.allocated

    with contextlib.ExitStack() as allocations:

        def allocate(nbytes: int) -> int:
            address = device.allocate(nbytes, stream) if nbytes else 0
            if address:
                allocations.callback(device.free, address, stream)
            return address

        def fetch(address: int, form: TensorDesc) -> Any:
            array, host_address = request.empty(form.shape, form.dtype, device)
            if address:
                device.download(address, library.host_view(TensorRef(form, host_address, array)), stream)
            return array

        # Device memory first: if the problem does not fit, that is the error to see, and no time goes into copies.
        addresses = {name: allocate(form.size * form.itemsize) for name, form in forms.items()}
        if prepared.lse:
            addresses["lse"] = allocate(prepared.lse.size * prepared.lse.itemsize if return_lse else 0)
        scratch = allocate(prepared.scratch_bytes)
        for name, operand in arrays.items():
            if addresses[name] and not (name == "out" and prepared.fills_out):
                index: Any = (*map(slice, forms[name].shape), ...)
                stored = library.host_view(operand)[index]
                device.upload(addresses[name], np.ascontiguousarray(stored, numpy_dtype(operand.form.dtype)), stream)
        _launch(prepared, request, scratch, [*addresses.values()])

        # K's cache and V's may share memory, so each gives back only what the call changed in it.
        updates = []
        for name in prepared.written:
            if name in arrays and addresses[name]:
                view, bits = library.host_view(arrays[name]), f"u{forms[name].itemsize}"
                result = np.empty(forms[name].shape, numpy_dtype(forms[name].dtype))
                device.download(addresses[name], result, stream)
                updates.append(
                    (view, result, name == "out" or result.view(bits) != np.asarray(view, result.dtype).view(bits))
                )
                library.written(arguments[name], device, stream)
        for view, result, changed in updates:
            np.copyto(view, result, where=changed)
        made = prepared.allocated | {"lse": prepared.lse} if prepared.lse and return_lse else prepared.allocated
        results = [fetch(addresses[name], form) for name, form in made.items()]
        return [arguments["out"], *results] if prepared.fills_out else results


def run_on_gpu(prepared: PreparedCall, request: Request, arguments: Mapping[str, Any], return_lse: bool) -> list[Any]:
    device, stream, library, arrays = prepared.device, request.stream, request.library, request.arrays
    scratch, scratch_address = None, workspace_address(prepared, request) if "workspace" in arrays else 0
    own, holds = stream == request.own_stream, bool(HELD)
    # During capture most libraries would hand scratch out again, and each replay would write over its new owner.
    pooled, lacks_scratch = own and library.pools_for_graphs, prepared.scratch_bytes and not scratch_address
    # The driver is slow to answer, so it is asked only if that matters.
    capturing = bool((holds or not own or (lacks_scratch and not pooled)) and device.is_capturing(stream))
    if holds and not capturing:  # a library may free memory in a way that capture forbids
        _release_finished()
    if request.host_arrays:
        _check_uploads(request, device)

    addresses = [operand.address for operand in arrays.values()]
    results = [arguments["out"]] if prepared.fills_out else []
    allocated = prepared.allocated.values()
    for form in (*allocated, prepared.lse) if return_lse and prepared.lse else allocated:
        array, address = request.empty(form.shape, form.dtype, device)
        results.append(array)
        addresses.append(address)
    if prepared.lse and not return_lse:
        addresses.append(0)
    if lacks_scratch and (pooled or not capturing):
        scratch, scratch_address = request.empty((prepared.scratch_bytes,), "uint8", device)

    if own and (scratch_address or not prepared.scratch_bytes):
        _launch(prepared, request, scratch_address, addresses)
        for name in prepared.written:
            if name in arrays:
                library.written(arguments[name], device, stream)
    else:
        caches = [arguments[name] for name in prepared.written if name in arrays and name != "out"]
        _run_guarded(prepared, request, scratch, scratch_address, addresses, results + caches, capturing)
    return results


def workspace_address(prepared: PreparedCall, request: Request) -> int:
    """Returns the address of the caller's workspace, or 0 without one. Refuses one that is too small."""
    if not (workspace := request.arrays.get("workspace")):
        return 0
    if workspace.form.size < prepared.scratch_bytes:
        raise ArgumentError(
            f"workspace has {counted(workspace.form.size, 'byte')} and the call needs {prepared.scratch_bytes}: "
            "size it with kernel.workspace_bytes()"
        )
    return workspace.address


def _check_uploads(request: Request, device: Device) -> None:
    """Refuses a host array during capture, as no replay would see it change. A single number joins the graph,
    unless a function reads it from an array."""
    arrays = (name for name, values in request.host_arrays.items() if values.ndim or name in CAPTURED_ARRAYS)
    name = next(arrays, None)
    if name and device.is_capturing(request.stream):
        raise ArgumentError(
            f"{spoken(name)} is on the host, which a captured graph cannot read: move it to the GPU first"
        )


def _launch(prepared: PreparedCall, request: Request, scratch: int, addresses: list[int]) -> None:
    scratch = (scratch + (ALIGNMENT - 1)) & -ALIGNMENT
    for name, offset, size in prepared.uploads:
        values = for_the_device(name, request.host_arrays[name])
        addresses.append(scratch + offset)
        if size and values.ndim:
            prepared.device.upload(scratch + offset, values, request.stream)
        elif size:  # unlike an upload, this does not wait for the stream; a number of 64 bits is alone, and takes two
            for index, word in enumerate(values.reshape(1).view(f"u{min(values.itemsize, 4)}")):
                prepared.device.fill(scratch + offset + 4 * index, word, size, request.stream)
    prepared.run(request.stream, scratch, *addresses)


def _run_guarded(
    prepared: PreparedCall,
    request: Request,
    scratch: Any,
    scratch_address: int,
    addresses: list[int],
    results: list[Any],
    capturing: bool,
) -> None:
    """Runs a call whose scratch a graph must own, or whose stream is not the current one of the arrays' library."""
    device, library, stream, own_stream = prepared.device, request.library, request.stream, request.own_stream
    foreign = stream != own_stream

    with contextlib.ExitStack() as after:
        if prepared.scratch_bytes and not scratch_address:
            scratch_address = device.allocate(prepared.scratch_bytes, stream)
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
        _launch(prepared, request, scratch_address, addresses)
        for array in results:
            library.written(array, device, stream)


def _hold(device: Device, stream: int, arrays: object) -> None:
    with fork_guard(), _holding:
        event = device.record(stream)
        HELD.setdefault((device, stream), deque()).append((event, arrays))


def _release_finished() -> None:
    with fork_guard(), _holding:
        for key, calls in list(HELD.items()):
            while calls and calls[0][0].is_done():  # a stream finishes its calls in order
                calls.popleft()
            if not calls:
                del HELD[key]
