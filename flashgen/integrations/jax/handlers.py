"""What XLA runs for a custom call, on the CPU and on a GPU.

The call's attribute is JSON that says all but the addresses. It names no kernel and nothing of the process that wrote
it, so an executable from JAX's persistent cache means the same in another, and uses the kernels that are best there.
"""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from flashgen.devices import Device
from flashgen.integrations.jax.ffi import Execution, as_handler
from flashgen.runtime.arrays import Library, TensorDesc, TensorRef
from flashgen.runtime.arrays.base import VECTOR_BYTES, numpy_dtype, raw_view
from flashgen.runtime.bind import BACKWARD
from flashgen.runtime.dispatch import DISPATCHERS, MAX_PLANS, Dispatcher
from flashgen.runtime.execution import run_on_gpu
from flashgen.runtime.gradients import gradient_of
from flashgen.runtime.request import Request
from flashgen.spec.features import FUNCTION_FIELDS
from flashgen.spec.functions import UserFunction

Forms = Mapping[str, TensorDesc]


def options_text(options: Mapping[str, Any]) -> str:
    """Returns plain options as JSON. Unlike a tuple of them, that tells 1 from 1.0, and 0.0 from -0.0."""
    return json.dumps(options, default=UserFunction.to_json, sort_keys=True)


@functools.lru_cache(maxsize=MAX_PLANS)
def read_options(text: str) -> Mapping[str, Any]:
    options: dict[str, Any] = json.loads(text)
    return options | {name: UserFunction.from_json(options[name]) for name in FUNCTION_FIELDS if name in options}


def attribute(function: str, options: str, operands: Forms, results: Forms) -> str:
    arrays = ({name: (form.shape, form.dtype) for name, form in forms.items()} for forms in (operands, results))
    return json.dumps([function, options, *arrays])


@functools.lru_cache(maxsize=MAX_PLANS)
def _read_attribute(text: bytes) -> tuple[Dispatcher, Mapping[str, Any], Forms, Forms]:
    function, options, *arrays = json.loads(text)
    operands, results = ({name: TensorDesc.compact(*form) for name, form in forms.items()} for forms in arrays)
    return DISPATCHERS[function], read_options(options), operands, results


def _refs(forms: Forms, addresses: list[int]) -> Iterator[tuple[str, TensorRef]]:
    for (name, form), address in zip(forms.items(), addresses, strict=True):
        if low_bits := address % VECTOR_BYTES:
            form = form._replace(alignment=low_bits & -low_bits)
        yield name, TensorRef(form, address, None)


class XlaBuffers(Library):
    """XLA's buffers on a GPU, each as a TensorRef. Without an execution they are only described."""

    title = "JAX"

    def __init__(self, execution: Execution | None = None) -> None:
        self._execution = execution
        self._gpu, self._stream = (execution.gpu(), execution.stream()) if execution else (0, 0)
        self._results = [*execution.results] if execution else []
        self.scratch: list[tuple[int, int]] = []  # each one's address and bytes

    def gpu(self, name: str, array: Any) -> int:
        return self._gpu

    def describe_tensor(self, name: str, array: TensorRef, gpu: int | None, stream: int) -> TensorRef:
        return array

    def current_stream(self, gpu: int) -> int:
        return self._stream

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: Device, stream: int) -> tuple[Any, int]:
        """Returns the next result, or after the last of those, scratch. XLA's allocator holds most of the GPU."""
        assert self._execution
        if self._results:
            return None, self._results.pop(0)
        (nbytes,) = shape
        self.scratch.append((self._execution.allocate(nbytes), nbytes))
        return None, self.scratch[-1][0]


def _run_on_cuda(execution: Execution) -> None:
    dispatcher, options, operands, _ = _read_attribute(execution.attribute)
    arguments, buffers = dict(_refs(operands, execution.operands), **options), XlaBuffers(execution)
    request = Request(arguments, dispatcher.function.leader, buffers)
    try:
        run_on_gpu(dispatcher.plan(request), request, arguments, True)
    finally:
        for address, nbytes in buffers.scratch:
            execution.free(address, nbytes)


def _run_on_cpu(execution: Execution) -> None:
    """Runs the call as one on NumPy arrays, which are copied to the call's device and back."""
    dispatcher, options, operands, results = _read_attribute(execution.attribute)
    inputs, outputs = (
        {name: raw_view(ref).view(numpy_dtype(ref.form.dtype)) for name, ref in _refs(forms, addresses)}
        for forms, addresses in ((operands, execution.operands), (results, execution.results))
    )
    backward = dispatcher.function is BACKWARD
    found = dispatcher.call({**inputs, **options, "return_lse": not backward})
    for index, (name, output) in enumerate(outputs.items()):
        output[...] = gradient_of(found, name[1:]) if backward else found[index]


HANDLERS = {"cpu": as_handler(_run_on_cpu), "CUDA": as_handler(_run_on_cuda)}  # by XLA's name for the platform
