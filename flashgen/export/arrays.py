"""The arrays that a C caller passes. Their fields, their checks and the example's buffers come from here."""

import itertools
import math
from typing import Any, NamedTuple

from flashgen.arithmetic import select
from flashgen.export.arguments import Arguments
from flashgen.kernels import Call
from flashgen.kernels.copy import View
from flashgen.spec.args import HeadStrides, MaskStrides, Strides, TableStride, TensorArg
from flashgen.spec.dtypes import ITEMSIZE

MAX_STRIDE = 2**48  # elements, of either sign
ELEMENT_BYTES = {**ITEMSIZE, "float64": 8, "int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1}
_C_TYPES = {"float64": "double", "fp32": "float", "bool": "uint8_t", "fp16": "void", "bf16": "void"}
MAX_RANK = 4  # of an array in the launcher's checks
_STRIDE_TYPES: dict[tuple[str, ...], str] = {
    Strides._fields: "strides",
    MaskStrides._fields: "mask_strides",
    HeadStrides._fields: "head_strides",
}


class CArray(NamedTuple):
    """One array of the C struct. `axes` are the fields of its strides, outermost first; later axes are contiguous."""

    name: str
    element: str  # as in `TensorArg.dtype`
    shape: tuple[Any, ...]
    comment: str
    axes: tuple[str, ...]
    tensor: bool  # whether its last axis is a row of the kernel's width and alignment
    written: Any
    required: Any
    itemsize: Any
    full_shape: tuple[Any, ...]  # which the header states; a gradient that sums an axis has one entry along it
    view_of: str | None = None  # the array whose address and strides it must have

    @property
    def c_type(self) -> str:
        return "void" if self.tensor or self.name == "mask" else _C_TYPES.get(self.element, f"{self.element}_t")

    @property
    def checked_shape(self) -> tuple[Any, ...]:
        """Its shape for the launcher's checks. Only a contiguous array has no axis, or more than those take."""
        return self.shape if 0 < len(self.shape) <= MAX_RANK else (math.prod(self.shape),)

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
        """The C expression for each stride."""
        return [f"a->{self.stride_field}.{axis}".rstrip(".") for axis in self.axes]

    @property
    def contiguous_strides(self) -> list[Any]:
        return [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.axes))]


class Arrays(dict[str, CArray]):
    """The class's arrays, by their names in `AttentionSpec.args`."""

    def __init__(self, arguments: Arguments) -> None:
        self._arguments, self._spec = arguments, arguments.spec
        super().__init__((name, self._declare(arg)) for name, arg in self._spec.args.items() if self._spec.takes(name))
        self._add_conditions()

    def _declare(self, arg: TensorArg) -> CArray:
        shape, summed = arg.shape(self._arguments.sizes), self._arguments.summed.get(arg.name)
        if summed:  # such a gradient is contiguous
            shape = tuple(select(switch, 1, size) for switch, size in zip(summed, shape, strict=True))
        fields = arg.strides._fields if arg.strides and not summed else ()
        axes = ("",) if arg.strides is TableStride else fields[1 - len(arg.dims) :] if arg.is_operand else fields
        return CArray(
            name=arg.c_name or arg.name,
            element=arg.dtype,
            shape=shape,
            comment="with 1 for each axis that it sums" if summed else arg.about,
            axes=axes,
            tensor=arg.is_operand,
            written=arg.written,
            required=not arg.optional,
            itemsize=ELEMENT_BYTES[arg.dtype],
            full_shape=arg.shape(self._arguments.sizes),
        )

    def _add_conditions(self) -> None:
        """Adds what depends on the call's other arguments."""
        spec, arguments = self._spec, self._arguments

        def change(name: str, **fields: Any) -> None:
            self[name] = self[name]._replace(**fields)

        if "bias_is_fp32" in arguments.scalars:
            change("mask", itemsize=select(arguments.scalars["bias_is_fp32"], 4, 2))
        if "out_is_fp16" in arguments.scalars:
            change("out", comment="fp16 with out_is_fp16")
        if spec.block_mask:
            for name, other in itertools.permutations(("full_kv_num_blocks", "full_kv_indices")):
                given = arguments.program.given(f"a->{other} != NULL", "bool", False, True)
                change(name, required=given, comment=f"NULL if {other} is")
        if spec.kvcache:
            appends = arguments.sizes["appended"] > 0
            change("k", written=appends)
            change("v", written=appends)
            change("seqused_k", required=appends, comment="the rows before the append; may be NULL without one")
        if spec.shared_kv:
            for name, whole in ("v", "k"), ("new_v", "new_k"):
                if name in self:
                    change(name, view_of=whole, comment=f"the first columns of {whole}, with its address and strides")
        if spec.varlen:
            any_rows = arguments.sizes["batch"] > 0
            change("cu_seqlens_q", required=any_rows)
            change("cu_seqlens_k", required=any_rows)
            if spec.page_size:
                no_lengths = arguments.program.given("!a->lengths", "bool", False, True)
                change("cu_seqlens_k", required=any_rows & no_lengths, comment="the same, or NULL with `lengths`")

    def strides(self, name: str) -> list[Any]:
        """Returns the array's strides as symbols. A packed tensor's batch stride is 0."""
        array, given = self[name], self._arguments.program.given
        symbols = [given(stride, "int64_t", -MAX_STRIDE, MAX_STRIDE) for stride in array.strides]
        return [0, *symbols] if array.tensor and len(symbols) == 2 else symbols

    def view(self, name: str) -> View:
        return View((1, *self[name].shape)[-4:], (*self.strides(name), 1))

    def call(self) -> Call:
        strides: dict[str, Any] = {}
        for name, array in self.items():
            arg = self._spec.args[name]
            if arg.sized:
                strides[name] = _compact_strides(array.shape)
            elif arg.strides:
                strides[name] = arg.strides(*(self.strides(name) if array.axes else _compact_strides(array.shape)))
        shapes = {name: array.shape for name, array in self.items() if self._spec.args[name].sized}
        return Call(strides, scalars=self._arguments.scalars, shapes=shapes, **self._arguments.numbers)


def _compact_strides(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the strides of a contiguous array. That of an axis of length 1 is 0, as in a call from Python."""
    return tuple(select(size > 1, math.prod(shape[axis + 1 :]), 0) for axis, size in enumerate(shape))
