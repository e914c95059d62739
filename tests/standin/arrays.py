"""Arrays in the stand-in GPUs' memory: a DLPack producer, and doubles of PyTorch, CuPy and JAX.

Each double has only what flashgen uses of the real library, and reuses memory as the real one does: an array's memory
is free again, in the order of the stream that it was allocated on, as soon as the array is dropped.
"""

import contextlib
import ctypes
import math
import sys
import threading
from types import ModuleType, SimpleNamespace

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided

from tests.standin.machine import LOCK, Event, Stream, contexts

_TYPE_CODES = {
    "bool": 6,
    "float8_e4m3fn": 10,
    "int64": 0,
    "uint8": 1,
    "int32": 0,
    "float16": 2,
    "float32": 2,
    "float64": 2,
    "bfloat16": 4,
}
_TORCH_STATES = "_len_torch_dispatch_stack", "_is_tracing", "_is_any_autocast_enabled"
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def new_stream(gpu=0):
    """It does not wait for the default stream, as those of PyTorch and JAX do not."""
    return Stream(contexts()[gpu], blocking=False)


class _Current(threading.local):
    def __init__(self):
        self.streams = {}
        self.gpu = 0


_current = _Current()


def current_stream(gpu):
    return _current.streams.get(gpu, contexts()[gpu].default_stream)


@contextlib.contextmanager
def using(stream):
    """Make the stream the doubles' current one on its GPU."""
    before = _current.streams
    _current.streams = {**before, stream.context.index: stream}
    try:
        yield stream
    finally:
        _current.streams = before


@contextlib.contextmanager
def capturing(stream):
    """Yields a function that replays the graph, once the block has ended."""
    stream.begin_capture()
    graph = stream.capture
    try:
        yield lambda: stream.replay(graph)
    finally:
        stream.end_capture()


class Block:
    def __init__(self, nbytes, stream, kept=False):
        self.stream, self.kept = stream, kept
        with LOCK:
            self.address = stream.context.allocate(nbytes) if nbytes else 0

    def __del__(self):
        if getattr(self, "address", 0) and not self.kept:
            with LOCK:  # a caching allocator tells the driver nothing, so no capture sees this
                capture, self.stream.capture = self.stream.capture, None
                self.stream.free(self.address)
                self.stream.capture = capture


class Array:
    """What the doubles share. `steps` are the strides in elements."""

    keeps_graph_memory = False

    def __init__(self, block, shape, dtype, steps=None, offset=0):
        self.block, self.shape, self.numpy_dtype = block, tuple(shape), np.dtype(dtype)
        self.steps = tuple(steps or (math.prod(shape[axis + 1 :]) for axis in range(len(shape))))
        self.itemsize = self.numpy_dtype.itemsize
        self.address = block.address + offset * self.itemsize
        self.context = block.stream.context

    @classmethod
    def stream_for(cls, gpu):
        return current_stream(gpu)

    @classmethod
    def allocate(cls, shape, dtype, gpu=0):
        stream = cls.stream_for(gpu)
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        return cls(Block(nbytes, stream, kept=cls.keeps_graph_memory and bool(stream.capture)), shape, dtype)

    @classmethod
    def of(cls, values, gpu=0):
        return cls.allocate(values.shape, values.dtype, gpu).assign(values)

    def view(self, shape, steps, offset=0):
        return type(self)(self.block, shape, self.numpy_dtype, steps, offset)

    def _runs(self):
        """The index and address of each stretch of adjacent elements."""
        axes = self.shape[:-1] if self.steps[-1:] == (1,) else self.shape
        indices = np.ndindex(*axes) if math.prod(self.shape) else ()
        return [(i, self.address + self.itemsize * sum(map(int.__mul__, i, self.steps))) for i in indices]

    def assign(self, values):
        """Queued on the library's stream, so the values are not there until something waits for it."""
        values, runs, memory = np.array(values, self.numpy_dtype), self._runs(), self.context.memory

        def write():
            for index, address in runs:
                memory.write(address, values[index].tobytes())

        self.stream_for(self.context.index).enqueue(write)
        return self

    def read(self, stream=None):
        """What the library would see: it waits for its own stream, and for no other."""
        (stream or self.stream_for(self.context.index)).synchronize()
        values = np.empty(self.shape, self.numpy_dtype)
        for index, address in self._runs():
            run = values[(*index, ...)]
            run[...] = self.context.memory.read(address, run.nbytes).view(self.numpy_dtype).reshape(run.shape)
        return values


class Producer(Array):
    """An array of an unknown library, which computes on a stream of its own and speaks only DLPack."""

    _streams = {}  # noqa: RUF012
    read_only = False

    @classmethod
    def stream_for(cls, gpu):
        if gpu not in cls._streams:
            cls._streams[gpu] = new_stream(gpu)
        return cls._streams[gpu]

    def __dlpack_device__(self):
        return 2, self.context.index

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream != 0, "DLPack forbids stream 0"
        if stream != -1:
            with LOCK:
                ready = Event(self.context)
                ready.record(self.stream_for(self.context.index))
                ready.precede(self.context.stream(stream or 1))
        # NumPy builds the capsule, over a dummy that keeps this array alive. Its fields are then set by their offsets.
        dummy = np.zeros(1, f"u{self.itemsize}").view(_Keeper)
        dummy.kept = self
        bits = as_strided(dummy, self.shape, [step * self.itemsize for step in self.steps], subok=True)
        bits.kept = self
        bits.flags.writeable = not self.read_only
        capsule = bits.__dlpack__(max_version=max_version)
        tensor = _capsule_pointer(capsule, b"dltensor_versioned") + 32 if max_version else _tensor_of(capsule)
        ctypes.c_uint64.from_address(tensor).value = self.block.address
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        ctypes.c_uint8.from_address(tensor + 20).value = _TYPE_CODES[self.numpy_dtype.name]
        ctypes.c_uint64.from_address(tensor + 40).value = self.address - self.block.address
        return capsule

    @classmethod
    def from_dlpack(cls, array):
        kind, gpu = array.__dlpack_device__()
        capsule = array.__dlpack__(stream=cls.stream_for(gpu).handle)
        tensor = _tensor_of(capsule)
        assert (ctypes.c_int32 * 2).from_address(tensor + 8)[:] == [kind, gpu] == [2, gpu]
        ndim = ctypes.c_int32.from_address(tensor + 16).value
        code, bits = (ctypes.c_uint8 * 2).from_address(tensor + 20)
        shape = (ctypes.c_int64 * ndim).from_address(ctypes.c_uint64.from_address(tensor + 24).value)[:]
        dtype = {(2, 16): np.float16, (2, 32): np.float32, (4, 16): ml_dtypes.bfloat16}[code, bits]
        address = ctypes.c_uint64.from_address(tensor).value
        return cls(SimpleNamespace(address=address, stream=cls.stream_for(gpu), capsule=capsule), shape, dtype)


class _Keeper(np.ndarray):
    """A NumPy array that can hold an attribute."""


def _tensor_of(capsule):
    return _capsule_pointer(capsule, b"dltensor")


class JaxArray(Producer):
    @property
    def device(self):
        return SimpleNamespace(local_hardware_id=self.context.index)

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream != -1, "JAX takes -1 for a handle"
        return super().__dlpack__(stream=stream)


class Tensor(Array):
    keeps_graph_memory = True
    is_cuda, is_cpu, requires_grad = True, False, False
    version = 0

    @property
    def dtype(self):
        return f"torch.{self.numpy_dtype.name}"

    def get_device(self):
        return self.context.index

    device = property(get_device)

    def is_neg(self):
        return False

    def stride(self):
        return self.steps

    def storage_offset(self):
        return 0

    def data_ptr(self):
        return self.address

    def new_empty(self, size, *, dtype):
        return Tensor.allocate(size, dtype.removeprefix("torch."), self.context.index)

    def new_empty_strided(self, size, steps, *, dtype):
        tensor = self.new_empty(size, dtype=dtype)
        assert tensor.steps == steps
        return tensor

    def increment_version(self):
        self.version += 1


class _CupyDevice:
    def __init__(self, index):
        self.id = index

    def __enter__(self):
        self._before, _current.gpu = _current.gpu, self.id

    def __exit__(self, *error):
        _current.gpu = self._before


class CupyArray(Array):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.dtype, self.data = self.numpy_dtype, SimpleNamespace(ptr=self.address)
        self.strides = tuple(step * self.itemsize for step in self.steps)
        self.device = _CupyDevice(self.context.index)


def _zeros(shape, dtype, *, device):
    return JaxArray.of(np.zeros(shape, dtype), device.local_hardware_id)


def _never():
    return False


def install_doubles():
    """Make the doubles this process's `torch`, `cupy` and `jax`. Returns each library's array type by name."""
    modules = {
        "torch": {
            "Tensor": Tensor,
            **{name: f"torch.{name}" for name in _TYPE_CODES},
            "is_grad_enabled": lambda: True,
            "no_grad": contextlib.nullcontext,
            "are_deterministic_algorithms_enabled": _never,
            "compiler": SimpleNamespace(is_dynamo_compiling=_never),
            "autograd": SimpleNamespace(
                graph=SimpleNamespace(increment_version=Tensor.increment_version),
                forward_ad=SimpleNamespace(_current_level=-1),
            ),
            "_C": SimpleNamespace(_cuda_getCurrentRawStream=_raw_stream, **dict.fromkeys(_TORCH_STATES, _never)),
        },
        "cupy": {
            "ndarray": CupyArray,
            "empty": lambda shape, dtype: CupyArray.allocate(shape, dtype, _current.gpu),
            "cuda": SimpleNamespace(get_current_stream=lambda gpu: SimpleNamespace(ptr=_raw_stream(gpu))),
        },
        "jax": {"Array": JaxArray, "numpy": SimpleNamespace(zeros=_zeros)},
    }
    for name, members in modules.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(members)
    return {"torch": Tensor, "cupy": CupyArray, "jax": JaxArray, "dlpack": Producer}


def _raw_stream(gpu):
    return _current.streams[gpu].handle if gpu in _current.streams else 0


def upload(kind, arrays, gpu=0):
    return [kind.of(array, gpu) for array in arrays]


def read(result):
    """The values of a double, or of any other array on a stand-in GPU."""
    return (result if isinstance(result, Array) else Producer.from_dlpack(result)).read()
