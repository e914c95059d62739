"""The kernel that appends new rows of K and V to a cache, in place. It is built with the copy."""

from collections.abc import Sequence

from flashgen.arithmetic import minimum
from flashgen.kernels.copy import WARPS, View, stride_fields
from flashgen.launch import Launch, Scalar

_TENSORS = "k_cache", "v_cache", "k", "v"


def plan_append(views: Sequence[View], itemsize: int, capacity: int, table_stride: int) -> Launch:
    """The views are of both caches, and then of the new K and V. With a null table, sequence b has page b alone."""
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
        *stride_fields(dict(zip(_TENSORS, views, strict=True))),
        Scalar("table_stride", "q", table_stride),
        *(Scalar(name, "i", size) for name, size in sizes.items()),
    )
    return Launch(f"append_{8 * itemsize}", batch * rows, 32 * WARPS, 0, (*_TENSORS, "lengths", "table"), scalars)
