"""A kernel's parameter struct. One table both declares it in CUDA and packs it, so the two cannot drift apart."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from flashgen.kernels.call import HeadStrides, MaskStrides, Strides
from flashgen.launch import Scalar
from flashgen.problem import AttentionSpec


class Struct(NamedTuple):
    fields: tuple[str, ...]
    comment: str


_STRUCTS = {
    "Strides": Struct(Strides._fields, "in elements; the elements of a row are adjacent"),
    "MaskStrides": Struct(MaskStrides._fields, "in elements; 0 where the mask broadcasts"),
    "HeadStrides": Struct(HeadStrides._fields, "of an array with one entry for each batch and head"),
}
_CODES: dict[str, Literal["i", "q", "f"]] = {"int": "i", "i64": "q", "float": "f"}


class Line(NamedTuple):
    """Fields of one type. A type that ends in * makes them buffers."""

    type: str
    names: str  # separated by spaces
    comment: str = ""

    @property
    def declaration(self) -> str:
        star = "*" * self.type.endswith("*")
        text = f"{self.type.rstrip('*')} {', '.join(star + name for name in self.names.split())};"
        return f"{text}  // {self.comment}" if self.comment else text


ORDER = Line("int", "heads group pairs tiles section", "query heads; those that share K and V; see seat_of")


@dataclass(frozen=True)
class Params:
    lines: tuple[Line, ...]

    @property
    def structs(self) -> dict[str, Struct]:
        return {name: struct for name, struct in _STRUCTS.items() if any(line.type == name for line in self.lines)}

    @functools.cached_property
    def buffers(self) -> tuple[str, ...]:
        return tuple(name for line in self.lines if line.type.endswith("*") for name in line.names.split())

    @functools.cached_property
    def _fields(self) -> list[tuple[str, Literal["i", "q", "f"] | None]]:
        scalars = (line for line in self.lines if not line.type.endswith("*"))
        return [(name, _CODES.get(line.type)) for line in scalars for name in line.names.split()]

    def scalars(self, values: Mapping[str, Any]) -> tuple[Scalar, ...]:
        """The fields after the buffers. `values` may hold more than this struct needs."""
        packed = []
        for name, code in self._fields:
            if code:
                packed.append(Scalar(name, code, values[name]))
            else:
                packed += [Scalar(name, "q", stride) for stride in values[name]]
        return tuple(packed)


@functools.cache
def params_for(spec: AttentionSpec, *, strided: bool, logits: bool, counter: bool) -> Params:
    """`strided` kernels take pointers to Q, K and V; those that form `logits` take the scale as it is."""
    buffers = _buffers(spec, strided, counter)
    return Params((*buffers, *_strides(spec, strided), ORDER, *sizes(spec), *factors(spec, logits)))


def _buffers(spec: AttentionSpec, strided: bool, counter: bool) -> Iterator[Line]:
    if strided:
        yield Line("const elem*", "q k v")
    if strided or spec.varlen:
        yield Line("out_elem*" if spec.dtype == "fp8" else "elem*", "o")
    yield Line("float*", "lse", f"{lse_shape(spec)}, or null")
    yield from feature_buffers(spec)
    if spec.kvcache:
        yield Line("float*", "partial_o", "for each row and split")
        yield Line("float2*", "partial_sums", "see combine_splits")
    if counter:
        yield Line("u32*", "counter", "of the tiles handed out since the first round, or null")


def lse_shape(spec: AttentionSpec) -> str:
    return "(heads, total_q)" if spec.varlen else "(batch, heads, seqlen_q)"


def feature_buffers(spec: AttentionSpec) -> Iterator[Line]:
    if spec.mask:
        yield Line("const unsigned char*" if spec.mask == "bool" else "const void*", "mask")
    if spec.mask and not spec.backward:
        yield Line("int*", "summary", "null unless the mask is the same for every row")
    if spec.alibi:
        yield Line("const float*", "slopes")
    if spec.sinks:
        yield Line("const float*", "sinks")
    if spec.dtype == "fp8":
        yield Line("const float*", "q_descale k_descale v_descale", "each may be null")
    if spec.varlen:
        yield Line("const int*", "q_offsets k_offsets", "where each sequence starts, and where the last one ends")
    if spec.ragged:
        yield Line("const int*", "lengths", "how many keys each sequence has, or null")
    if spec.page_size:
        yield Line("const int*", "table", "each sequence's pages")


def _strides(spec: AttentionSpec, strided: bool) -> Iterator[Line]:
    if strided or spec.varlen:
        yield Line("Strides", "q_stride k_stride v_stride o_stride" if strided else "o_stride")
    yield from feature_strides(spec)


def feature_strides(spec: AttentionSpec) -> Iterator[Line]:
    if spec.mask:
        yield Line("MaskStrides", "mask_stride")
    if spec.mask and not spec.backward:
        yield Line("HeadStrides", "summary_stride")
    if spec.alibi:
        yield Line("HeadStrides", "slope_stride")
    if spec.dtype == "fp8":
        yield Line("HeadStrides", "q_descale_stride k_descale_stride v_descale_stride")
    if spec.page_size:
        yield Line("i64", "table_stride")


def sizes(spec: AttentionSpec) -> Iterator[Line]:
    if spec.varlen:
        yield Line("int", "batch total_q capacity top_left", "capacity: the most keys that the buffers can give")
    elif spec.kvcache:
        yield Line("int", "seqlen_q seqlen_k capacity appended top_left splits", "capacity: a sequence's most keys")
    else:
        yield Line("int", "seqlen_q seqlen_k diagonal")
    if spec.page_size:
        yield Line("int", "pages")
    if spec.window:
        yield Line("int", "left right", "how many keys a row sees on each side of its own")
    if spec.mask == "bias" and spec.dtype in ("fp16", "bf16"):
        yield Line("int", "bias_is_fp32")


def factors(spec: AttentionSpec, logits: bool) -> Iterator[Line]:
    if logits:
        yield Line("float", "scale")
    elif spec.backward:
        yield Line("float", "scale exponent_scale", "as given, and times log2 e")
    else:
        yield Line("float", "scale", "|scale| log2 e, and never 0")
        yield Line("int", "scale_sign", "1, 0 or -1")
    if spec.softcap:
        yield Line("float", "softcap inverse_softcap")
    if spec.dtype == "fp8":
        yield Line("float", "value_scale")
        yield Line("int", "out_is_fp16")
