"""One call's arguments, sorted by name into options, given arrays, and small arrays that the host holds."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flashgen.devices import Device
from flashgen.errors import ArgumentError
from flashgen.runtime.arrays import Library, TensorDesc, TensorRef, library_of
from flashgen.runtime.arrays.base import ITEMSIZES
from flashgen.runtime.arrays.libraries import dtype_name
from flashgen.runtime.options import BLOCK_LISTS, CAPTURED_ARRAYS, CAPTURED_NUMBERS, OPTIONS, stream_handle
from flashgen.scalars import shown
from flashgen.spec.args import APPEND_ARGS, INDEX_ARGS
from flashgen.spec.dtypes import storage_of
from flashgen.spec.features import FEATURE_ARGS
from flashgen.tracing import computed

_ARGS = *INDEX_ARGS, *APPEND_ARGS, *FEATURE_ARGS.values()
_DECLARED = {name: arg for arg in _ARGS for name in (arg.name, arg.keyword) if name}
# These may be on the host wherever q is. Each has the dtype that the kernels read it as.
SMALL_ARRAYS = {name: storage_of(arg.dtype) for name, arg in _DECLARED.items() if arg.host_ok or name in BLOCK_LISTS}
_HOST_OK = CAPTURED_ARRAYS.union(SMALL_ARRAYS)  # a captured array keeps its own dtype
ARRAYS = CAPTURED_ARRAYS.union(
    ("q", "k", "v", "k_cache", "v_cache", "out", "dout", "lse", "dlse", "workspace"), _DECLARED
)
PLAIN_VALUES = list, tuple, range, int, float, np.generic


def is_array(name: str) -> bool:
    return name in ARRAYS or name[-1] == "]"  # or one of a list, such as outs[0]


def spoken(name: str) -> str:
    """Returns what a message calls an array. The caller never sees the names of those that a function captures."""
    if name in CAPTURED_ARRAYS:
        return f"an array that {name.partition('_')[0]}_mod reads"
    return f"block_mask.{name}" if name in BLOCK_LISTS else name


def place(gpu: int | None) -> str:
    return "the host" if gpu is None else f"cuda:{gpu}"


class Request:
    """Borrows each array from its library, having checked that all share one library and one place.

    Calls with equal keys differ only in their addresses, and in the values of `host_arrays`.
    """

    __slots__ = (
        "_like", "arrays", "determinism", "gpu", "host_arrays", "key", "kv_at_one_address", "library", "options",
        "own_stream", "stream", "stream_given",
    )  # fmt: skip

    def __init__(self, arguments: Mapping[str, Any], leader: str = "q", library: Library | None = None) -> None:
        self._like = q = arguments.get(leader)
        self.library = library = library or library_of(leader, q)
        self.gpu = gpu = library.gpu(leader, q)
        self.own_stream = None if gpu is None else library.current_stream(gpu)
        stream = arguments.get("stream")
        self.stream_given = stream is not None
        own = 0 if self.own_stream is None else self.own_stream
        self.stream = stream = own if stream is None else stream_handle(stream)

        self.arrays: dict[str, TensorRef] = {}
        self.host_arrays: dict[str, NDArray[Any]] = {}
        self.options: dict[str, Any] = {}
        key: list[Any] = [gpu]
        for name, value in arguments.items():
            if value is None:
                continue
            if name in ARRAYS or (name not in OPTIONS and is_array(name)):
                # The usual array is like q in type and place, and that is quick to see.
                like_q = value is q or (type(value) is type(q) and library.gpu(name, value) == gpu)
                if name in _HOST_OK and not (like_q and gpu is not None) and not _is_on_a_gpu(name, value):
                    key += name, self._take_from_host(name, value)
                    continue
                if not like_q:
                    self._check_beside(leader, name, value)
                self.arrays[name] = operand = library.describe_tensor(name, value, gpu, stream)
                key += name, operand.form
            elif name in OPTIONS:
                plain, parse = OPTIONS[name]
                if type(value) is not plain:
                    if getattr(value, "requires_grad", False):  # its library refuses it, unless gradients are off
                        library_of(name, value).describe_tensor(name, value, None, 0)
                    value = parse(value)
                self.options[name] = value
                # A function can tell 0.0 from -0.0, which are equal.
                key += name, computed(repr, value) if name in CAPTURED_NUMBERS else value
        # The library's setting matters only to a backward pass that has not asked for determinism itself.
        unordered = "dout" in self.arrays and not self.options.get("deterministic")
        self.determinism = library.determinism() if unordered else None
        if self.determinism:
            self.options["deterministic"] = True
        get = self.arrays.get
        k, v = get("k_cache") or get("k"), get("v_cache") or get("v")
        self.kv_at_one_address = k is not None and v is not None and k.address == v.address
        self.key = (*key, self.kv_at_one_address, self.determinism)

    def _take_from_host(self, name: str, value: Any) -> object:
        """Stores a small array that is on the host, and returns its part of the key."""
        if name in OPTIONS and isinstance(value, numbers.Real):
            self.options[name] = OPTIONS[name][1](value)
            return self.options[name]
        self.host_arrays[name] = values = host_values(name, value)
        return _small_array_form(name, values) if name in CAPTURED_ARRAYS else values.shape

    def _check_beside(self, leader: str, name: str, array: Any) -> None:
        name = spoken(name)
        library = library_of(name, array)
        gpu = library.gpu(name, array)  # this comes first, since it hands a call with a traced array to JAX
        if library is not self.library:
            raise ArgumentError(
                f"{leader} is a {self.library.title} array and {name} is a {library.title} array: "
                "convert them to one library"
            )
        if gpu != self.gpu:
            raise ArgumentError(
                f"{leader} is on {place(self.gpu)} and {name} is on {place(gpu)}: move them to one device"
            )

    @property
    def forms(self) -> dict[str, TensorDesc]:
        """The descriptions of the caller's arrays, and then of the host's small arrays as the device gets them."""
        host_arrays = {name: _small_array_form(name, values) for name, values in self.host_arrays.items()}
        return {name: operand.form for name, operand in self.arrays.items()} | host_arrays

    def empty(self, shape: tuple[int, ...], dtype: str, device: Device) -> tuple[Any, int]:
        """Returns a new array of the caller's type, from the caller's allocator, and its address."""
        return self.library.empty(self._like, shape, dtype, device, self.stream)


def without_repeats(values: NDArray[Any]) -> NDArray[Any]:
    """Returns the view that has only the first element along each broadcast axis."""
    index: Any = (*(slice(None if stride else 1) for stride in values.strides), ...)
    return values[index]  # type: ignore[no-any-return]


def _small_array_form(name: str, values: NDArray[Any]) -> TensorDesc:
    if name not in CAPTURED_ARRAYS:
        return TensorDesc.compact(values.shape, SMALL_ARRAYS[name])
    stored = TensorDesc.compact(without_repeats(values).shape, dtype_name(values.dtype))
    return stored._replace(shape=values.shape, strides=stored.steps)


def _is_on_a_gpu(name: str, value: Any) -> bool:
    return not isinstance(value, PLAIN_VALUES) and library_of(name, value).gpu(name, value) is not None


def host_values(name: str, value: Any) -> NDArray[Any]:
    """Returns a copy, so that what is checked is what runs. It has 64 bits, so that a wrong value is not cut short.
    Any values are right for a captured array, so of that it returns a view."""
    if name == "seed" and isinstance(value, int | float | np.generic) and np.array(value).dtype.kind not in "iu":
        raise ArgumentError(f"seed is {shown(value)}: pass a whole number of at most 64 bits")
    if isinstance(value, PLAIN_VALUES):
        try:
            values = np.array(value)
        except (ValueError, TypeError, RuntimeError):
            raise ArgumentError(f"{name} is no regular list of numbers: give every row the same length") from None
        dtype = dtype_name(values.dtype)
    else:
        library = library_of(spoken(name), value)
        if library.gpu(spoken(name), value) is not None:
            raise ArgumentError(f"{spoken(name)} is a {library.title} array on a GPU: convert it to q's library")
        operand = library.describe_tensor(spoken(name), value, None, 0)
        dtype = operand.form.dtype
        values = library.host_view(operand) if dtype in ITEMSIZES else np.empty(1, object)

    if name in CAPTURED_ARRAYS:
        return values
    whole = values.dtype.kind in "iu"
    if SMALL_ARRAYS[name] == "float32":
        if whole or (dtype in ITEMSIZES and "float" in dtype):
            return values.astype(np.float64)
    elif whole or not values.size:  # an empty list has no type
        return (np.minimum(values, 2**63 - 1) if dtype == "uint64" and name != "seed" else values).astype(np.int64)
    raise ArgumentError(f"{spoken(name)} has dtype {dtype}: convert it to {SMALL_ARRAYS[name]}")
