"""Arrays of any other library, through DLPack, and the small array that their callers get back."""

import contextlib
import weakref
from typing import Any

import numpy as np

from flashgen.devices import Device, Event
from flashgen.errors import ArgumentError, FlashgenError
from flashgen.runtime.arrays.base import Library, TensorDesc, TensorRef, open_gpu
from flashgen.runtime.arrays.capsule import CPU, CUDA, CUDA_HOST, CUDA_MANAGED, VERSION, make_capsule, read_capsule

_DEFAULT_STREAM = 1  # DLPack forbids 0
_NO_WAIT = -1


class DLPackArray:
    """This result has only a `shape` and `dtype`. Hand it to your library's `from_dlpack`."""

    def __init__(self, shape: tuple[int, ...], dtype: str, gpu: int | None, device: Device, stream: int) -> None:
        self.shape, self.dtype = shape, dtype
        self._form = TensorDesc.compact(shape, dtype)
        self._place = (CPU, 0) if gpu is None else (CUDA, gpu)
        self._writes: list[Event] = []  # the latest, if any; a list, so that the finalizer sees it too
        nbytes = self._form.size * self._form.itemsize
        if gpu is None:
            self._memory = np.empty(nbytes, np.uint8)
            self.address: int = self._memory.ctypes.data
        else:
            self.address = device.allocate(nbytes, stream)
            self._writes.append(device.record(stream))
            weakref.finalize(self, _free, device, self.address, self._writes).atexit = False

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._place

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self._place):
            raise BufferError("this array is only lent in place: import it first, then copy or move it")
        if stream != _NO_WAIT:
            for event in self._writes:
                event.precede(stream or _DEFAULT_STREAM)
        return make_capsule(TensorRef(self._form, self.address, self), *self._place)

    def __repr__(self) -> str:
        kind, index = self._place
        return f"<DLPackArray {self.shape} {self.dtype} on {'the host' if kind == CPU else f'cuda:{index}'}>"


def _free(device: Device, address: int, writes: list[Event]) -> None:
    """Frees on the default stream, because the caller may have destroyed the one that wrote the array."""
    with contextlib.suppress(FlashgenError):  # after a crash or a fork there is nothing left to free
        for event in writes:
            event.precede(0)
        device.free(address)


class DLPackLibrary(Library):
    title = "DLPack"

    def gpu(self, name: str, array: Any) -> int | None:
        try:
            kind, index = array.__dlpack_device__()
        except Exception as error:
            raise _refusal(name, error) from error
        if kind in (CPU, CUDA_HOST):
            return None
        if kind in (CUDA, CUDA_MANAGED):
            return int(index)
        raise ArgumentError(f"{name} is on DLPack device type {int(kind)}: move it to a CUDA GPU or to the CPU")

    def describe_tensor(self, name: str, array: Any, gpu: int | None, stream: int) -> TensorRef:
        options = {}
        if gpu is not None:
            capturing = open_gpu(gpu).is_capturing(stream)
            options["stream"] = self.stream_during_capture() if capturing else stream or _DEFAULT_STREAM
        try:
            try:
                capsule = array.__dlpack__(**options, max_version=VERSION)
            except TypeError:  # from before DLPack 1.0
                capsule = array.__dlpack__(**options)
        except Exception as error:
            raise _refusal(name, error) from error
        return read_capsule(name, capsule)

    def stream_during_capture(self) -> int:
        """Returns the stream to export on. A capturing stream may not wait for work outside its graph."""
        return _NO_WAIT

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str, device: Device, stream: int) -> tuple[Any, int]:
        if device.is_capturing(stream):
            raise ArgumentError(
                "DLPack offers no allocator, so a call during graph capture cannot make its results: "
                "pass out= and leave return_lse off, or for gradients use PyTorch or CuPy arrays"
            )
        array = DLPackArray(shape, dtype, self.gpu("q", like), device, stream)
        return array, array.address

    def written(self, array: Any, device: Device, stream: int) -> None:
        if isinstance(array, DLPackArray) and array._writes and not device.is_capturing(stream):
            array._writes[:] = [device.record(stream)]


def _refusal(name: str, error: Exception) -> ArgumentError:
    reason = str(error).strip().partition("\n")[0]
    return ArgumentError(
        f"{name} cannot be exported through DLPack ({reason}): pass a live, untraced array that lies on one device"
    )
