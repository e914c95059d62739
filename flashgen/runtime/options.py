"""The options of a call that are not arrays. Each becomes a plain value, so that it can be part of a cache key."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from flashgen.devices import device_name
from flashgen.errors import ArgumentError
from flashgen.problem import parse_causal, parse_window
from flashgen.runtime.arrays.libraries import PyTorchRequired
from flashgen.scalars import plain, real, shown, spelled, whole
from flashgen.spec import features
from flashgen.spec.args import MAX_FACTOR
from flashgen.spec.dtypes import parse_dtype
from flashgen.spec.functions import MAX_ARRAYS, MAX_SCALARS, UserFunction

# Where each layout keeps its (batch, row, head, column) axes.
AXES = {"bshd": (0, 1, 2, 3), "bhsd": (0, 2, 1, 3)}
# For streams that lack `__cuda_stream__`: older PyTorch's, older CuPy's, and a generic `torch.Stream`.
_HANDLE_ATTRIBUTES = "cuda_stream", "ptr", "native_handle"
_KINDS = features.FUNCTION_FIELDS.values()
# Every name that a traced function can give to what it captures.
CAPTURED_ARRAYS = frozenset(f"{kind}_array{index}" for kind in _KINDS for index in range(MAX_ARRAYS))
CAPTURED_NUMBERS = frozenset(f"{kind}_scalar{index}" for kind in _KINDS for index in range(MAX_SCALARS))
BLOCK_LISTS = tuple(arg.name for arg in features.BLOCK_MASK.tensors)
BLOCK_NUMBERS = "block_size_q", "block_size_kv", "block_seqlen_q", "block_seqlen_k"  # the lengths that it was made for


def stream_handle(stream: Any) -> int:
    """Returns the raw handle of whatever a caller passes as `stream=`."""
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__  # a method, or in its first form an attribute
        _, handle = protocol() if callable(protocol) else protocol
    elif type(stream).__name__ in ("CUstream", "cudaStream_t"):
        handle = int(stream)
    else:
        handle = next((getattr(stream, name) for name in _HANDLE_ATTRIBUTES if hasattr(stream, name)), stream)
    handle = plain("stream", handle)
    if isinstance(handle, bool) or not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise ArgumentError(f"stream is {shown(stream)}: pass a PyTorch or CuPy stream, or a raw handle as an int")
    return handle


def parse_factor(name: str, factor: Any) -> float:
    value = factor if type(factor) is float else real(name, factor)
    if math.isnan(value) or abs(value) > MAX_FACTOR:
        raise ArgumentError(f"{name} is {value}: it must be finite and fit fp32")
    return value


def _parse_layout(layout: Any) -> str:
    if not isinstance(layout, str) or layout not in AXES:
        raise ArgumentError(f"layout is {shown(layout)}: use 'bshd' for (batch, seqlen, heads, head_dim), or 'bhsd'")
    return str(layout)


def _parse_flag(name: str, value: Any) -> bool:
    flag = plain(name, value)
    if not isinstance(flag, int) or flag not in (False, True):
        raise ArgumentError(f"{name} is {shown(value)}: pass True or False")
    return bool(flag)


def _parse_precision(dtype: Any) -> str:
    """Returns the precision or, if it is none, its own name, so that a later message can list the valid ones."""
    try:
        return parse_dtype(dtype)
    except ArgumentError:
        return spelled(dtype)


def _parse_device(device: Any) -> str:
    return "cuda" if spelled(device) == "cuda" else device_name(device)


def _as_traced(number: Any) -> Any:
    """The tracer has checked a function's numbers."""
    return number


def _parse_graph(graph: Any) -> UserFunction:
    if type(graph) is not UserFunction:
        raise PyTorchRequired("a function that torch.compile has recorded runs only as an op")
    return graph


_FLAGS = "deterministic", "batch_invariant", "rotary_interleaved", "bias_grad", "alibi_grad", "captured_grad"
# A value of the type beside its parser goes into the key as it is, and is checked only when the key is new.
OPTIONS: dict[str, tuple[type | None, Callable[[Any], Any]]] = {
    "causal": (bool, parse_causal),
    "window": (None, parse_window),
    **{name: (float, arg.parse) for name, arg in features.OPTIONS.items()},
    **{name: (bool, partial(_parse_flag, name)) for name in _FLAGS},
    "layout": (str, _parse_layout),
    "precision": (str, _parse_precision),
    "out_dtype": (str, _parse_precision),
    "device": (str, _parse_device),
    **{name: (float, partial(parse_factor, name)) for name in ("scale", *features.DESCALES)},
    **{name: (int, partial(whole, name)) for name in ("sm_margin", "max_seqlen_q", "max_seqlen_k", *BLOCK_NUMBERS)},
    **dict.fromkeys(features.FUNCTION_FIELDS, (UserFunction, _parse_graph)),
    **dict.fromkeys(CAPTURED_NUMBERS, (float, _as_traced)),
}
