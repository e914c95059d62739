"""Reads the sizes, switches, causal mask and window that a user gives to a call or a Problem."""

from typing import Any, Literal

from flashgen.errors import ArgumentError
from flashgen.scalars import plain, shown, whole

Causal = bool | Literal["top_left"]
Window = tuple[int, int]

MAX_SIZE = 2**30  # kernels add two lengths in a 32-bit int


def parse_causal(causal: Any) -> Causal:
    """Returns False, True (aligned bottom right) or "top_left"."""
    causal = plain("causal", causal)
    if isinstance(causal, str):
        if causal in ("top_left", "bottom_right"):
            return "top_left" if causal == "top_left" else True
    elif getattr(causal, "ndim", 0) == 0 and causal in (False, True):
        return bool(causal)
    for_masks = ", and pass a mask as mask=" if getattr(causal, "ndim", 0) else ""
    raise ArgumentError(f"causal is {shown(causal)}: use False, True (aligned bottom right) or 'top_left'{for_masks}")


def parse_size(name: str, value: Any, low: int, high: int) -> int:
    size = whole(name, value)
    if not low <= size <= high:
        raise ArgumentError(f"{name} is {shown(size)}: it must be from {low} to {high}")
    return size


def parse_window(window: Any, causal: Causal = False) -> Window | None:
    """Returns (left, right), inclusive and with -1 for no limit, or None if the window hides no more keys."""
    if window is None:
        return None
    window = plain("window", window, (2,))
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ArgumentError(f"window is {shown(window)}: give (left, right), with -1 or None for no limit")
    left, right = (-1 if side is None else parse_size("a side of the window", side, -1, 2**63) for side in window)
    left, right = (-1 if side >= MAX_SIZE - 1 else side for side in (left, right))
    return None if left < 0 and (causal or right < 0) else (left, 0 if causal else right)


def parse_flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    value = plain(name, value)
    if getattr(value, "ndim", 0) or value not in (False, True):
        raise ArgumentError(f"{name} is {shown(value)}: in a Problem it is True or False")
    return bool(value)
