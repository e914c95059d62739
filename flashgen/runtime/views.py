"""An array as the kernels see it: four axes, with strides in elements."""

import functools
import math

from flashgen.errors import ArgumentError
from flashgen.kernels import Strides, Variant
from flashgen.kernels.copy import View
from flashgen.runtime.arrays import Form


@functools.lru_cache(maxsize=64)  # in decoding, only K and V change from plan to plan
def view_of(name: str, form: Form, axes: tuple[int, ...]) -> View:
    """Returns the view. Missing axes come first, as in broadcasting, and `axes` orders all but a mask's."""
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


def addressable(view: View, form: Form, width: int, variant: Variant) -> bool:
    """Returns whether a kernel that reads rows of this width can use Q, K, V, O or a gradient in place."""
    *steps, column = view.strides
    batch, rows, heads, columns = view.shape
    dense_rows = columns == width and (column == 1 or width == 1)
    aligned = math.gcd(form.alignment, math.gcd(*steps) * form.itemsize) % variant.alignment == 0
    return dense_rows and aligned and variant.can_address(Strides(*steps), rows, heads, batch)
