"""What a launch must know of a call beyond its Problem: the arrays' strides, and a few numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flashgen.spec.args import Strides as Strides
from flashgen.spec.args import TableStride
from flashgen.spec.attention import AttentionSpec

FEWEST_SMS = 2  # an `sm_margin` must leave room for one cluster


@dataclass(frozen=True)
class Call:
    """A Schedule's buffers are the arrays of `AttentionSpec.args`, under the same names.

    The rows of Q and K have the variant's `width`, and those of V and the output its `value_width`. A backward pass
    writes every row of dQ, dK and dV, even at the unused end of a packed tensor. Kernels clamp offsets and lengths to
    the buffers, and read a page that does not exist as zeros. Over pages, only the differences of `cu_seqlens_k` count.
    """

    strides: Mapping[str, Any]  # by array, each of the type that its TensorArg names; those left out are 0
    scale: float | None = None  # times any descales of Q and K that are plain numbers
    sm_margin: int = 0  # the SMs that a persistent kernel leaves free
    deterministic: bool = False  # whether the blocks of a backward pass add to dQ in a fixed order
    scalars: Mapping[str, Any] = field(default_factory=dict)  # every ScalarArg of the class that is no option

    total_q: int = 0  # the rows of a packed Q
    capacity: int = 0  # the rows of a packed K, or of one sequence's cache, or that a row of the block table can name
    appended: int = 0  # the rows that an earlier launch has written to the cache after `seqused_k`
    pages: int = 0


def kernel_strides(spec: AttentionSpec, strides: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """Returns `Call.strides`, given the stride of each axis of each array. An array may lack its outer axes."""
    found = {}
    for name, arg in spec.args.items():
        if arg.strides and name in strides:
            steps = strides[name][:-1] if arg.strides in (Strides, TableStride) else strides[name]
            found[name] = arg.strides(*(0, 0, 0, 0, *steps)[-len(arg.strides._fields) :])
    return found
