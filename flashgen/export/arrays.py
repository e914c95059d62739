"""The arrays that a C caller passes. One table gives their fields, their checks and the example's buffers."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from flashgen.arithmetic import select
from flashgen.export.arguments import Arguments
from flashgen.kernels import Call, HeadStrides, MaskStrides, Strides
from flashgen.kernels.copy import View
from flashgen.problem import ITEMSIZE

MAX_STRIDE = 2**48  # elements, of either sign
_STRIDE_TYPES: dict[tuple[str, ...], str] = {
    Strides._fields: "strides",
    MaskStrides._fields: "mask_strides",
    HeadStrides._fields: "head_strides",
}


class Array(NamedTuple):
    """`axes` are the fields of its strides, from the outermost axis on. Any further axes are contiguous."""

    name: str
    element: str  # a precision, "int32" or "bool"
    shape: tuple[Any, ...]
    comment: str = ""
    axes: tuple[str, ...] = ()
    tensor: bool = False  # whether its last axis is a row of the kernel's width and alignment
    written: Any = False
    required: Any = True
    itemsize: Any = 4

    @property
    def stride_field(self) -> str:
        return {"slopes": "slope_stride"}.get(self.name, f"{self.name}_stride")

    @property
    def stride_axes(self) -> tuple[str, ...]:
        return Strides._fields if self.tensor else self.axes

    @property
    def stride_type(self) -> str | None:
        """The header's struct, if it has several strides."""
        return _STRIDE_TYPES.get(self.stride_axes)

    @property
    def strides(self) -> list[str]:
        """In C."""
        return [f"a->{self.stride_field}.{axis}".rstrip(".") for axis in self.axes]

    @property
    def contiguous_strides(self) -> list[Any]:
        return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.axes))]


class Arrays(dict[str, Array]):
    """By name, which is that of a Call's buffer."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments, self._spec = arguments, arguments.spec
        rows = arguments.queries[1]
        self._rows = (rows,) if self._spec.varlen else (arguments.problem.batch, rows)
        every = *self._main(), *self._features(), *self._sequences()
        super().__init__((array.name, array) for array in every)

    def _tensor(self, name: str, like: str, comment: str = "", rows: Any = None, **roles: Any) -> Array:
        """An array whose rows are those of Q, K, V or O."""
        arguments, variant, spec = self._arguments, self._arguments.variant, self._spec
        outer = rows or (arguments.keys if like in "kv" else arguments.queries)
        heads = arguments.problem.kv_heads if like in "kv" else arguments.problem.heads
        shape = *outer, heads, variant.width if like in "qk" else variant.value_width
        packed = spec.varlen and not (spec.page_size and like in "kv")
        element = "bf16" if (spec.dtype, like) == ("fp8", "o") else spec.dtype
        axes = Strides._fields[packed:]
        return Array(name, element, shape[packed:], comment, axes, True, itemsize=ITEMSIZE[element], **roles)

    def _main(self) -> Iterator[Array]:
        spec, problem, tensor = self._spec, self._arguments.problem, self._tensor
        appended = self._arguments.numbers.get("appended", 0)
        yield tensor("q", "q")
        yield from (tensor(name, name, written=appended > 0) for name in "kv")
        if spec.kvcache:
            yield from (tensor(f"new_{name}", name, rows=(problem.batch, appended)) for name in "kv")
        yield tensor("o", "o", "fp16 with out_is_fp16" if spec.dtype == "fp8" else "", written=not spec.backward)
        rows = *self._rows[:-1], problem.heads, self._rows[-1]
        yield Array("lse", "fp32", rows, written=not spec.backward, required=spec.backward)
        if spec.backward:
            yield tensor("dout", "o")
            yield Array("dlse", "fp32", rows, "the LSE's gradient", required=False)
            yield from (tensor(f"d{name}", name, written=True) for name in "qkv")

    def _features(self) -> Iterator[Array]:
        spec, problem = self._spec, self._arguments.problem
        scores, axes = (problem.batch, problem.heads, problem.seqlen_q, problem.seqlen_k), MaskStrides._fields
        if spec.mask == "bool":
            yield Array("mask", "bool", scores, "0 hides a key", axes, itemsize=1)
        elif spec.mask:
            itemsize = select(self._arguments.numbers.get("bias_is_fp32", True), 4, 2)
            yield Array("mask", "fp32", scores, "added to the scaled scores", axes, itemsize=itemsize)
        if spec.alibi:
            yield Array("slopes", "fp32", (problem.batch, problem.heads), "ALiBi's", HeadStrides._fields)
        if spec.sinks:
            yield Array("sinks", "fp32", (problem.heads,), "one more logit for each head")
        if spec.sinks and spec.backward:
            yield Array("dsinks", "fp32", (problem.heads,), written=True)
        for name in "qkv" if spec.dtype == "fp8" else ():
            shape = problem.batch, problem.kv_heads
            yield Array(f"{name}_descale", "fp32", shape, "", HeadStrides._fields, required=False)

    def _sequences(self) -> Iterator[Array]:
        spec, arguments, batch = self._spec, self._arguments, self._arguments.problem.batch
        if spec.varlen:
            no_lengths = arguments.program.given("!a->lengths", "bool", False, True)
            yield Array("q_offsets", "int32", (batch + 1,), "0, then where each sequence ends", required=batch > 0)
            required = (batch > 0) & (no_lengths if spec.page_size else True)
            comment = "the same, or NULL with `lengths`" if spec.page_size else "the same"
            yield Array("k_offsets", "int32", (batch + 1,), comment, required=required)
            yield Array("lengths", "int32", (batch,), "how many of its keys each sequence uses", required=False)
        if spec.kvcache:
            comment = "each cache's rows before the append; may be NULL if nothing is appended"
            yield Array("lengths", "int32", (batch,), comment, required=arguments.numbers["appended"] > 0)
        if spec.page_size:
            yield Array("table", "int32", (batch, arguments.table_width), "each sequence's pages", ("",))

    def strides(self, name: str) -> list[Any]:
        """As symbols. A packed tensor has none for the batch."""
        array, given = self[name], self._arguments.program.given
        symbols = [given(stride, "int64_t", -MAX_STRIDE, MAX_STRIDE) for stride in array.strides]
        return [0, *symbols] if array.tensor and len(symbols) == 2 else symbols

    def view(self, name: str) -> View:
        return View((1, *self[name].shape)[-4:], (*self.strides(name), 1))

    def call(self) -> Call:
        def strides(kind: Any, *names: str) -> list[Any]:
            return [kind(*self.strides(name)) if name in self else kind() for name in names]

        return Call(
            strides(Strides, *"qkvo"),
            mask_strides=strides(MaskStrides, "mask")[0],
            slope_strides=strides(HeadStrides, "slopes")[0],
            descale_strides=strides(HeadStrides, "q_descale", "k_descale", "v_descale"),
            table_stride=self.strides("table")[0] if "table" in self else 0,
            gradient_strides=strides(Strides, "dout", "dq", "dk", "dv") if self._spec.backward else (),
            **self._arguments.numbers,
        )
