"""A caller's array as the kernels see it: with four axes, and with strides in elements."""

import functools
import math

from flashgen.errors import ArgumentError
from flashgen.kernels.copy import NamedView, View
from flashgen.runtime.arrays import TensorDesc


@functools.lru_cache(maxsize=64)  # in decoding, only K and V change from plan to plan
def view_of(name: str, form: TensorDesc, axes: tuple[int, ...]) -> View:
    """Returns the array with four axes. Missing ones come first, and `axes` orders those of any array but a mask."""
    if math.gcd(form.alignment, *form.byte_strides) % form.itemsize:
        raise ArgumentError(f"{name} has elements that are not aligned to their size: pass a copy of it")
    missing = 4 - len(form.shape)
    shape = (*[1] * missing, *form.shape)
    strides = (*[0] * missing, *[stride // form.itemsize for stride in form.byte_strides])
    if name in ("lse", "dlse"):  # one row for each head, so that a copy gives each its own block
        axes = 1, 0, 2, 3
    elif missing or name == "mask":
        return View(shape, strides)
    return View(tuple([shape[axis] for axis in axes]), tuple([strides[axis] for axis in axes]))


def named_view(name: str, form: TensorDesc) -> NamedView:
    """Returns the view of the argument of this name, with its axes in their own order."""
    return NamedView(name, view_of(name, form, (0, 1, 2, 3)), form.dtype)
