"""Python numbers from whatever a caller passes as one: also NumPy's scalars, and 0-d arrays on the host.

A value that is refused goes into its message through `shown`, and a count through `counted`.
"""

import math
import numbers
import operator
import reprlib
from collections.abc import Iterable
from typing import Any

from flashgen.errors import ArgumentError
from flashgen.tracing import Traced

_HOST_MEMORY = 1, 3  # DLPack's codes for the CPU and for pinned memory
_LONGEST_SHOWN = 100


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, _LONGEST_SHOWN, _LONGEST_SHOWN

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(shape := getattr(x, "shape", None), tuple) and shape:  # printing a GPU's array would wait for it
            return f"<{type(x).__name__} of shape {tuple(shape)}>"
        if isinstance(x, int) and x.bit_length() > 128:  # Python refuses to print a very long one
            return f"<{'negative ' * (x < 0)}int of {x.bit_length()} bits>"
        return super().repr1(x, level)

    def repr_instance(self, x: Any, level: int) -> str:
        return " ".join(super().repr_instance(x, level).split())

    repr_bytes = reprlib.Repr.repr_str


def shown(value: Any) -> str:
    """`repr` for a message: one short line, however large the value is."""
    text = _Brief().repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def counted(count: object, noun: str, plural: str = "") -> str:
    """Returns a count with its noun, as in "1 trial" and "2 trials". `plural` is for what does not just take an s."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def spelled(value: Any) -> str:
    """`str` of what should be a name, such as a dtype or a device. An array or a list is not written out."""
    return shown(value) if isinstance(value, Iterable | int) and not isinstance(value, str) else str(value)


def plain(name: str, value: Any, shape: tuple[int, ...] = ()) -> Any:
    """An array of that shape as Python values. Anything else is returned as it is, for its parser to judge."""
    if getattr(value, "shape", None) != shape:
        return value
    try:
        if not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] in _HOST_MEMORY:
            return value.tolist()
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
        raise ArgumentError(f"{name} is an array whose value cannot be read: pass a Python number") from None
    raise ArgumentError(f"{name} is on a GPU, and reading it would wait for the stream: pass its value, from .tolist()")


def whole(name: str, value: Any) -> int:
    if type(value) is int or isinstance(value, Traced):
        return value  # type: ignore[return-value]
    number = plain(name, value)
    if isinstance(number, bool) or hasattr(number, "shape") or not hasattr(number, "__index__"):
        raise ArgumentError(f"{name} is {shown(value)}: it must be a whole number")
    return operator.index(number)


def real(name: str, value: Any) -> float:
    """Infinite if it is too large for a float."""
    number = plain(name, value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise ArgumentError(f"{name} is {shown(value)}: it must be a number")
    try:
        return float(number)
    except OverflowError:
        return -math.inf if number < 0 else math.inf
