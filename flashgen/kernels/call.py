"""What a launch must know of a call beyond its Problem: where the arrays' elements lie, and a few numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple


class Strides(NamedTuple):
    """In elements, of either sign. The elements of one row are adjacent.

    A packed tensor has no batch axis, and its `batch` is not used. In a paged cache it steps from page to page.
    """

    batch: int
    row: int
    head: int


class MaskStrides(NamedTuple):
    """In elements; 0 along an axis that broadcasts or has length 1."""

    batch: int = 0
    head: int = 0
    row: int = 0
    key: int = 0


class HeadStrides(NamedTuple):
    """Of an fp32 array with a number for each (batch, head), in elements; 0 along an axis that broadcasts."""

    batch: int = 0
    head: int = 0


@dataclass(frozen=True)
class Call:
    """A Schedule's buffers have these names. Those of features that are off do not appear, and "optional" ones may be
    null.

    q, k, v, o           rows of the variant's `width` (Q, K) and `value_width` (V, O) elements
    lse                  optional; contiguous fp32 (batch, heads, seqlen_q), or (heads, total_q) for varlen
    mask                 bytes that are 0 to hide a key, or a bias
    slopes               for each (batch, query head)
    sinks                contiguous fp32, for each query head
    q_descale, k_descale, v_descale   optional; for each (batch, KV head)
    q_offsets            varlen: contiguous int32, batch + 1
    k_offsets            varlen: the same. Over pages only their differences count, and with `lengths` it is optional
    lengths              optional; contiguous int32, batch: the keys in use before `appended`; negative is none at all.
                         Without it, a kvcache call has the problem's seqlen_k
    table                pages: int32 (batch, capacity / page_size), whose rows are contiguous

    A backward pass reads `o` and `lse`, which is then not optional, and has these as well:

    dout                 rows like O's
    dlse                 optional; the LSE's gradient, laid out as the LSE is
    dq, dk, dv           written, in rows like those of Q, K and V: every row, even of a packed tensor's unused end
    dsinks               written; contiguous fp32, for each query head

    Offsets and lengths are clamped to the buffers, and a page that does not exist reads as zeros.
    """

    strides: Sequence[Strides]  # of Q, K, V and O
    scale: float | None = None  # times any descales of Q and K that are plain numbers
    sm_margin: int = 0  # SMs that a kernel whose blocks outlast their tiles leaves free

    mask_strides: MaskStrides = MaskStrides()  # noqa: RUF009
    bias_is_fp32: bool = True  # and not of the inputs' type; fp8 inputs take only fp32
    slope_strides: HeadStrides = HeadStrides()  # noqa: RUF009

    descale_strides: Sequence[HeadStrides] = (HeadStrides(),) * 3  # of Q, K and V
    value_scale: float = 1.0  # a descale of V that is a plain number
    out_dtype: Literal["bf16", "fp16"] = "bf16"  # for fp8; any other output has the inputs' type

    total_q: int = 0  # varlen: the rows of Q
    capacity: int = 0  # ragged: the rows of packed K, or of one sequence's cache, or that a row of the table can name
    appended: int = 0  # kvcache: rows that an earlier launch has written after `lengths`
    pages: int = 0
    table_stride: int = 0

    gradient_strides: Sequence[Strides] = ()  # backward: of dO, dQ, dK and dV
    deterministic: bool = False  # backward: blocks add to dQ in a fixed order
