"""The Hopper kernels describe a tensor to TMA as (column, row, head, batch)."""

from flashgen.arithmetic import select
from flashgen.kernels.call import Call, Strides
from flashgen.kernels.variant import SmemLayout
from flashgen.launch import TensorMap
from flashgen.problem import Problem

MAX_STRIDE_BYTES = 2**40

Extent = tuple[int, int, int]  # rows, heads and batch


def can_map(strides: Strides, rows: int, heads: int, batch: int) -> bool:
    return _fits(strides.batch, batch) & _fits(strides.row, rows) & _fits(strides.head, heads)


def _fits(stride: int, size: int) -> bool:
    return (size == 1) | ((stride > 0) & (stride < MAX_STRIDE_BYTES // 2))


def extents(problem: Problem, call: Call) -> tuple[Extent, Extent]:
    """Returns the extents of the queries and of the keys. A packed tensor is one long sequence, and a page is one."""
    rows, batch = (call.total_q, 1) if problem.varlen else (problem.seqlen_q, problem.batch)
    queries = rows, problem.heads, batch
    if problem.page_size:
        return queries, (problem.page_size, problem.kv_heads, call.pages)
    return queries, (call.capacity if problem.varlen or problem.kvcache else problem.seqlen_k, problem.kv_heads, batch)


def tensor_map(layout: SmemLayout, itemsize: int, sizes: tuple[int, int, int, int], strides: Strides) -> TensorMap:
    """Returns a map whose box is one panel of the tile."""
    # The stride of an axis of length 1 is never used, but the driver still checks it.
    (width, rows, heads, batch), panel = sizes, layout.panel
    steps = (
        select(rows > 1, strides.row, width) * itemsize,
        select(heads > 1, strides.head, width) * itemsize,
        select(batch > 1, strides.batch, width) * itemsize,
    )
    return TensorMap(itemsize, sizes, steps, (panel // itemsize, layout.rows, 1, 1), panel)
