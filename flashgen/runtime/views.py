"""A caller's array as the kernels see it: with four axes, and with strides in elements."""

import operator

from flashgen.errors import ArgumentError
from flashgen.kernels.copy import NamedView, View
from flashgen.runtime.arrays import TensorDesc


def element_strides(name: str, form: TensorDesc) -> tuple[int, ...]:
    steps, itemsize = form.steps, form.itemsize
    unit = itemsize // form.stride_unit
    if form.alignment % itemsize or (unit > 1 and any(step % unit for step in steps)):
        raise ArgumentError(f"{name} has elements that are not aligned to their size: pass a copy of it")
    return tuple([step // unit for step in steps]) if unit > 1 else steps


def view_of(name: str, form: TensorDesc, axes: tuple[int, ...]) -> View:
    """Returns the array with four axes. Missing ones come first, and `axes` orders those of any array but a mask."""
    shape, strides = tuple(form.shape), element_strides(name, form)
    if missing := 4 - len(shape):
        shape, strides = (1,) * missing + shape, (0,) * missing + strides
    if name in ("lse", "dlse"):  # one row for each head, so that a copy gives each its own block
        axes = 1, 0, 2, 3
    elif missing or name in ("mask", "dmask"):
        return View(shape, strides)
    reorder = operator.itemgetter(*axes)
    return View(reorder(shape), reorder(strides))


def named_view(name: str, form: TensorDesc) -> NamedView:
    """Returns the view of the argument of this name, with its axes in their own order."""
    return NamedView(name, view_of(name, form, (0, 1, 2, 3)), form.dtype)
