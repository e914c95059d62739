"""The declaration of an array or a number that a call takes, and those of the arrays that belong to no feature."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from flashgen.errors import ArgumentError
from flashgen.scalars import real

QLayout = Literal["dense", "varlen"]
KvLayout = Literal["dense", "varlen", "cache", "paged"]

MAX_FACTOR = 2.0**127  # kernels multiply a scale by log2(e) in fp32


class Strides(NamedTuple):
    """Strides in elements, of either sign. The elements of one row are adjacent."""

    batch: int = 0  # unused in a packed tensor; in a paged cache it steps from page to page
    row: int = 0
    head: int = 0


class MaskStrides(NamedTuple):
    """Strides in elements, which are 0 where the mask broadcasts."""

    batch: int = 0
    head: int = 0
    row: int = 0
    key: int = 0


class HeadStrides(NamedTuple):
    """The strides of an array with one entry for each batch and head."""

    batch: int = 0
    head: int = 0


class TableStride(NamedTuple):
    """The stride of a table whose rows are contiguous."""

    batch: int = 0


@dataclass(frozen=True)
class TensorArg:
    """One array of a call. It has the same name in the API, in a launch and in the CUDA."""

    name: str
    dims: tuple[str, ...]  # the name of each axis's size
    dtype: str  # a precision, "float64", "bool", or an integer type as NumPy names it
    about: str = ""  # what it holds, for messages and for comments in generated code
    strides: Any = None  # which of the stride types above the kernel takes; without one the array is contiguous
    written: bool = False
    optional: bool = False  # whether the kernel takes a null pointer for it
    broadcasts: bool = False  # whether any axis may be missing or of length 1; otherwise only a strided batch axis may
    host_ok: bool = False  # whether it may be on the host while Q is on a GPU
    minus_infinity: str = ""  # what an entry of -inf stands for, where one is allowed
    grad_kernel: str = ""  # if it has a gradient, the kernel that adds up the backward pass's partial sums of it
    keyword: str = ""  # the argument of `attention_with_kvcache` that it is, if that has another name
    c_name: str = ""  # its field in the exported C header, if that has another name
    sized: bool = False  # whether it may have any shape, so that the kernel takes the size and stride of each axis
    added_grad: bool = False  # whether a backward pass returns its gradient, which it adds up from those of the scores

    @classmethod
    def of_any_shape(cls, name: str, ndim: int, dtype: str, about: str = "", **traits: Any) -> "TensorArg":
        return cls(name, tuple(f"{name}_size{axis}" for axis in range(ndim)), dtype, about, sized=True, **traits)

    @property
    def is_operand(self) -> bool:
        """Whether it is Q, K, V, the output or one of their gradients, whose rows the kernel loads as vectors."""
        return self.strides is Strides

    @property
    def gradient(self) -> "TensorArg":
        """The declaration of its gradient, which a backward pass writes."""
        dtype = self.dtype if self.is_operand else "fp32"
        c_name = f"d{self.c_name}" if self.c_name and not self.is_operand else ""
        return TensorArg(
            f"d{self.name}", self.dims, dtype, strides=self.strides, written=True, sized=self.sized, c_name=c_name
        )

    def shape(self, sizes: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple([1 if dim == "1" else sizes[dim] for dim in self.dims])


@dataclass(frozen=True)
class ScalarArg:
    """One number of a call, which the kernel reads at run time."""

    name: str
    type: Literal["float", "int", "bool"]
    default: float  # for a feature's option this is a typical value, since 0 turns the feature off
    about: str = ""
    low: float = -MAX_FACTOR
    high: float = MAX_FACTOR
    inverse: bool = False  # whether the kernel also gets 1 / value, as inverse_NAME
    allowed: str = "positive and finite, or 0 for none"  # an option's range, in words
    only_for: tuple[str, ...] = ()  # the precisions of Q with which it exists, if not all
    # A number that is no option follows from a call's other arguments, in one of these two ways.
    tests_dtype: tuple[str, str] | None = None  # it is whether this array has this dtype, as NumPy names it
    keyword: str = ""  # it is this argument, where that is a plain number

    def derived(self, dtypes: Mapping[str, str], options: Mapping[str, Any]) -> Any:
        """Returns its value in a call whose arrays have these dtypes."""
        if self.tests_dtype:
            return dtypes[self.tests_dtype[0]] == self.tests_dtype[1]
        return options.get(self.keyword, self.default)

    def parse(self, value: Any) -> float:
        """Returns the value of a feature's option, with 0 for None."""
        number = 0.0 if value is None else real(self.name, value)
        if number != 0 and not self.low <= number <= self.high:
            raise ArgumentError(f"{self.name} is {number}: it must be {self.allowed}")
        return number


OUT_IS_FP16 = ScalarArg("out_is_fp16", "bool", False, "otherwise the output is bf16", tests_dtype=("out", "float16"))

# The axes before the heads, in each layout.
Q_ROWS: dict[QLayout, tuple[str, ...]] = {"dense": ("batch", "seqlen_q"), "varlen": ("total_q",)}
KV_ROWS: dict[KvLayout, tuple[str, ...]] = {
    "dense": ("batch", "seqlen_k"),
    "varlen": ("total_k",),
    "cache": ("batch", "capacity"),
    "paged": ("pages", "page_size"),
}

_INDEX = TensorArg("", ("batch + 1",), "int32", "0, then where each sequence ends", host_ok=True)
CU_SEQLENS_Q = replace(_INDEX, name="cu_seqlens_q", c_name="q_offsets")
CU_SEQLENS_K = replace(_INDEX, name="cu_seqlens_k", c_name="k_offsets")
# A negative length marks an idle sequence. Without this array a sequence uses all of its keys.
SEQUSED_K = TensorArg(
    "seqused_k",
    ("batch",),
    "int32",
    "how many of its keys each sequence uses",
    optional=True,
    host_ok=True,
    keyword="cache_seqlens",
    c_name="lengths",
)
BLOCK_TABLE = TensorArg(
    "block_table", ("batch", "table_width"), "int32", "each sequence's pages", TableStride, host_ok=True, c_name="table"
)
INDEX_ARGS = CU_SEQLENS_Q, CU_SEQLENS_K, SEQUSED_K, BLOCK_TABLE
# Only the kernel that appends to a cache reads these.
APPEND_ARGS = (
    TensorArg("slots", ("appended",), "int32", host_ok=True),
    TensorArg("rotary_seqlens", ("batch",), "int32", host_ok=True),
    *(TensorArg(name, ("positions", "rotary_dim / 2"), "fp32") for name in ("rotary_cos", "rotary_sin")),
)
