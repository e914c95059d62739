"""The strided copy, which stages the views that an attention kernel cannot address, and fills empty results."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from flashgen.arithmetic import ceil_div, maximum, refuse
from flashgen.compiler import render
from flashgen.launch import Launch, Scalar
from flashgen.spec.attention import AttentionSpec

COPY_NAME = "copy"
# What the copy can turn a small array into, by its dtype. An integer that does not fit becomes the nearest that does.
CONVERSIONS = {"float16": "float32", "bfloat16": "float32", "int64": "int32"}
WARPS = 4
CHUNK = 8  # the columns that one thread appends or merges
MAX_STATES = 8  # the partial results that one launch merges
DTYPE_CODES = {name: code for code, name in enumerate(("float16", "bfloat16", "float32", "float8_e4m3fn"))}
_MAX_CHUNKS = 2**31 - 1
_BLOCK_ROWS = 32


class View(NamedTuple):
    """The sizes of a (batch, row, head, column) array, and its strides in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]


class NamedView(NamedTuple):
    """A view of the buffer of this name, and its dtype as NumPy names it."""

    name: str
    view: View
    dtype: str


NO_ARRAY = NamedView("", View((0, 0, 0, 0), (0, 0, 0, 0)), "float32")  # its pointer is null


@functools.cache
def copy_source() -> str:
    """Returns the one source for every element size and GPU. It holds the append and merge kernels too."""
    sizes = {"block_rows": _BLOCK_ROWS, "warps": WARPS, "chunk": CHUNK, "max_states": MAX_STATES}
    return render("copy.cu.jinja", dtypes=DTYPE_CODES, **sizes)


def array_field(name: str, code: Literal["i", "q", "f"], values: Sequence[float]) -> list[Scalar]:
    return [Scalar(f"{name}.{index}", code, value) for index, value in enumerate(values)]


def chunks_in(shape: Sequence[int]) -> int:
    """Returns how many threads an array of this shape needs. An empty row has one too."""
    return math.prod(shape[:-1]) * maximum(ceil_div(shape[-1], CHUNK), 1)


def plan_chunks(entry: str, chunks: int, arrays: Sequence[NamedView], scalars: tuple[Scalar, ...]) -> Launch:
    """Returns a launch with a thread for each chunk."""
    refuse(chunks > _MAX_CHUNKS, "the call has more rows than one launch can move: split the batch")
    return Launch(entry, ceil_div(chunks, 32 * WARPS), 32 * WARPS, 0, tuple([array.name for array in arrays]), scalars)


def plan_copy(target: View, source: View, itemsize: int, convert: str | None = None) -> Launch:
    """Returns the launch. If the views differ in their last size, the source's rows are cut or padded with zeros.

    `convert` is the source's dtype, if it is to go through one of the CONVERSIONS.
    """
    batch, rows, heads, width = target.shape
    sizes = {"heads": heads, "rows": rows, "target_width": width, "source_width": source.shape[-1]}
    scalars = (
        *array_field("target_stride", "q", target.strides),
        *array_field("source_stride", "q", source.strides),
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
