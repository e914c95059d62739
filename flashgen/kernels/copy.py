"""The strided copy, which stages the views that an attention kernel cannot address."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from flashgen.arithmetic import ceil_div
from flashgen.compiler import render
from flashgen.launch import Launch, Scalar

COPY_NAME = "copy"
# What the copy can turn a small array into, by its dtype. An integer that does not fit becomes the nearest that does.
CONVERSIONS = {"float16": "float32", "bfloat16": "float32", "int64": "int32"}
WARPS = 4
_BLOCK_ROWS = 32
_AXES = ("batch", "row", "head", "column")


class View(NamedTuple):
    """The sizes of a (batch, row, head, column) array, and its strides in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


@functools.cache
def copy_source() -> str:
    """One source for every element size and GPU. It holds the append kernel too."""
    return render("copy.cu.jinja", block_rows=_BLOCK_ROWS, warps=WARPS)


def stride_fields(views: Mapping[str, View]) -> list[Scalar]:
    return [
        Scalar(f"{name}_stride.{axis}", "q", stride)
        for name, view in views.items()
        for axis, stride in zip(_AXES, view.strides, strict=True)
    ]


def plan_copy(target: View, source: View, itemsize: int, convert: str | None = None) -> Launch:
    """The views may differ in their last size: the source's rows are cut short, or padded with zeros.

    `convert` is the source's dtype, if it is to go through one of the CONVERSIONS.
    """
    batch, rows, heads, width = target.shape
    sizes = {"heads": heads, "rows": rows, "target_width": width, "source_width": source.shape[-1]}
    scalars = (
        *stride_fields({"target": target, "source": source}),
        *(Scalar(name, "i", size) for name, size in sizes.items()),
    )
    entry = f"convert_{convert}" if convert else f"copy_{8 * itemsize}"
    return Launch(entry, batch * heads * ceil_div(rows, _BLOCK_ROWS), 32 * WARPS, 0, ("target", "source"), scalars)


def plan_sum_for_sinks(shape: tuple[int, ...]) -> Launch:
    """The sinks' gradient when no row sees a key, from a compact LSE gradient of (batch, 1, heads, rows)."""
    batch, _, heads, rows = shape
    scalars = Scalar("batch", "i", batch), Scalar("rows", "i", rows)
    return Launch("sum_for_sinks", heads, 32, 0, ("dsinks", "sinks", "dlse"), scalars)
