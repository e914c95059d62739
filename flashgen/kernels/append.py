"""The kernel that appends new rows of K and V to a cache, in place. It is in the same binary as the copy."""

from collections.abc import Sequence

from flashgen.arithmetic import minimum
from flashgen.kernels.copy import WARPS, View, stride_fields
from flashgen.launch import Launch, Scalar

APPEND_TENSORS = "k", "v", "new_k", "new_v"


def plan_append(views: Sequence[View], itemsize: int, capacity: int, table_stride: int) -> Launch:
    """Returns the launch, given the views of APPEND_TENSORS. With a null block table, sequence b has only page b."""
    k_cache, _, k, v = views
    batch, rows, heads, k_width = k.shape
    sizes = {
        "rows": rows,
        "heads": heads,
        "k_width": k_width,
        "v_width": v.shape[-1],
        "capacity": capacity,
        "pages": k_cache.shape[0],
        "page_size": minimum(k_cache.shape[1], capacity),
    }
    scalars = (
        *stride_fields(dict(zip(APPEND_TENSORS, views, strict=True))),
        Scalar("block_table_stride", "q", table_stride),
        *(Scalar(name, "i", size) for name, size in sizes.items()),
    )
    buffers = *APPEND_TENSORS, "seqused_k", "block_table"
    return Launch(f"append_{8 * itemsize}", batch * rows, 32 * WARPS, 0, buffers, scalars)
