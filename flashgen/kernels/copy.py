"""The strided copy, which stages the views that an attention kernel cannot address, and fills empty results."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from flashgen.arithmetic import ceil_div
from flashgen.compiler import render
from flashgen.launch import Launch, Scalar
from flashgen.spec.attention import AttentionSpec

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
    """Returns the one source for every element size and GPU. It holds the append kernel too."""
    return render("copy.cu.jinja", block_rows=_BLOCK_ROWS, warps=WARPS)


def stride_fields(views: Mapping[str, View]) -> list[Scalar]:
    return [
        Scalar(f"{name}_stride.{axis}", "q", stride)
        for name, view in views.items()
        for axis, stride in zip(_AXES, view.strides, strict=True)
    ]


def plan_copy(target: View, source: View, itemsize: int, convert: str | None = None) -> Launch:
    """Returns the launch. If the views differ in their last size, the source's rows are cut or padded with zeros.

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


def plan_zeros(name: str, view: View, itemsize: int) -> Launch:
    """Returns the launch that fills the buffer of this name with zeros."""
    return replace(plan_copy(view, View((*view.shape[:-1], 0), (0, 0, 0, 0)), itemsize), buffers=(name, ""))


def plan_empty_lse(spec: AttentionSpec, batch: int, heads: int, rows: int) -> list[Launch]:
    """Returns the launches that write the LSE of rows that see no key. If there are none, that LSE is -inf."""
    if not spec.sinks:
        return []
    shape = batch, heads, 1, rows
    launch = plan_copy(View(shape, (heads * rows, rows, 0, 1)), View(shape, (0, 1, 0, 0)), 4)
    return [replace(launch, buffers=("lse", "sinks"))]


def plan_empty_gradients(spec: AttentionSpec, batch: int, heads: int, rows: int) -> list[Launch]:
    """Returns the launches that turn a contiguous dLSE into the gradients that are not 0 when no row sees a key."""
    scalars = Scalar("batch", "i", batch), Scalar("rows", "i", rows)
    return [Launch("sum_for_sinks", heads, 32, 0, ("dsinks", "sinks", "dlse"), scalars)] if spec.sinks else []
