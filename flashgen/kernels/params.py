"""A kernel's parameter struct. One table both declares it in CUDA and packs it, so the two cannot drift apart."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from flashgen.launch import Scalar
from flashgen.spec.args import OUT_IS_FP16, HeadStrides, MaskStrides, Strides, TableStride, TensorArg
from flashgen.spec.attention import AttentionSpec


class StrideStruct(NamedTuple):
    fields: tuple[str, ...]
    comment: str


_STRUCTS = {
    "Strides": StrideStruct(Strides._fields, "in elements; the elements of a row are adjacent"),
    "MaskStrides": StrideStruct(MaskStrides._fields, "in elements; 0 where the mask broadcasts"),
    "HeadStrides": StrideStruct(HeadStrides._fields, "for an array with one entry for each batch and head"),
}
_ELEMENTS = {
    **{"float64": "double", "fp32": "float", "fp16": "unsigned short", "bf16": "unsigned short"},
    **{"int64": "i64", "int32": "int", "int16": "short", "int8": "signed char"},
    **dict.fromkeys(("uint8", "bool"), "unsigned char"),
}
SCALAR_CODES: dict[str, Literal["i", "q", "f"]] = {"int": "i", "i64": "q", "float": "f"}


class Line(NamedTuple):
    """One declaration of fields that share a type. If the type ends in *, they are buffers."""

    type: str
    names: str  # separated by spaces
    comment: str = ""

    @property
    def declaration(self) -> str:
        star = "*" * self.type.endswith("*")
        text = f"{self.type.rstrip('*')} {', '.join(star + name for name in self.names.split())};"
        return f"{text}  // {self.comment}" if self.comment else text


ORDER = Line("int", "heads group batch_heads tiles heads_per_l2_group", "group: the query heads of one KV head")


@dataclass(frozen=True)
class Params:
    lines: tuple[Line, ...]

    @property
    def structs(self) -> dict[str, StrideStruct]:
        return {name: struct for name, struct in _STRUCTS.items() if any(line.type == name for line in self.lines)}

    @functools.cached_property
    def buffers(self) -> tuple[str, ...]:
        return tuple(name for line in self.lines if line.type.endswith("*") for name in line.names.split())

    @functools.cached_property
    def _fields(self) -> list[tuple[str, Literal["i", "q", "f"] | None]]:
        scalars = (line for line in self.lines if not line.type.endswith("*"))
        return [(name, SCALAR_CODES.get(line.type)) for line in scalars for name in line.names.split()]

    def scalars(self, values: Mapping[str, Any]) -> tuple[Scalar, ...]:
        """Returns the fields after the buffers. `values` may hold more than this struct needs."""
        packed, new = [], tuple.__new__  # a named tuple's own constructor takes twice as long
        for name, code in self._fields:
            if code:
                packed.append(new(Scalar, (name, code, values[name])))
            else:
                for stride in values[name]:
                    packed.append(new(Scalar, (name, "q", stride)))
        return tuple(packed)


@functools.cache
def params_for(
    spec: AttentionSpec, *, mapped: tuple[str, ...], splits_kv: bool, balances: bool, logits: bool, tile_counter: bool
) -> Params:
    """Returns a forward kernel's struct, given the traits that `Variant` has under these names."""
    inputs, outputs = ([name for name in names if name not in mapped] for names in (("q", "k", "v"), ("out",)))
    lines = [
        Line("const elem*", "q" * ("q" in inputs)),
        Line("const kv_elem*", "k v" * ("k" in inputs)),
        Line("out_elem*", " ".join(outputs)),
    ]
    lines += Line("float*", "lse", f"{lse_shape(spec)}, or null"), *feature_buffers(spec)
    if splits_kv:
        lines += (
            Line("float*", "partial_o", "for each row and split"),
            Line("float2*", "partial_sums", "see combine_splits"),
        )
    if balances:
        lines += (
            Line("void*", "tile_list", "a Tile for each split, from schedule_tiles"),
            Line(
                "int2*", "split_rows", "for each row that has splits: the place of its first in that list, and the row"
            ),
            Line("void*", "list_lengths", "see ListLengths"),
        )
    if tile_counter:
        lines.append(Line("u32*", "tile_counter", "counts the tiles handed out after the first wave, or is null"))
    lines += Line("Strides", " ".join(f"{name}_stride" for name in inputs + outputs)), *feature_strides(spec)
    lines += ORDER, *sizes(spec), Line("int", "splits" * splits_kv), Line("int", "batch" * (balances and spec.kvcache))
    if balances:
        lines.append(Line("int", "slots list_capacity partials", "partials: a KV head's rows in partial_o"))
    return Params((*(line for line in lines if line.names), *factors(spec, logits)))


def lse_shape(spec: AttentionSpec) -> str:
    return f"({', '.join(spec.args['lse'].dims)})"


def feature_buffers(spec: AttentionSpec) -> Iterator[Line]:
    for arg in *spec.feature_args, *spec.index_args:
        yield Line(pointer_type(arg), arg.name, ", ".join(filter(None, (arg.about, "may be null" * arg.optional))))
        if arg.name == "mask" and not (spec.backward or spec.dense_mask):
            yield Line("int*", "mask_summary", "null unless the mask is the same for every row")


def pointer_type(arg: TensorArg) -> str:
    is_bias = arg.name == "mask" and arg.dtype != "bool"  # its type is chosen at run time
    return f"const {'void' if is_bias else _ELEMENTS[arg.dtype]}*"


def feature_strides(spec: AttentionSpec) -> Iterator[Line]:
    for arg in *spec.feature_args, *spec.index_args:
        yield from strides_of(arg)
        if arg.sized and arg.dims:
            yield Line("int", " ".join(arg.dims))
        if arg.name == "mask" and not (spec.backward or spec.dense_mask):
            yield Line("HeadStrides", "mask_summary_stride")


def strides_of(arg: TensorArg) -> Iterator[Line]:
    if arg.sized:  # a kernel multiplies the last two for each score, which takes one instruction in 32 bits
        names = [f"{arg.name}_stride{axis}" for axis in range(len(arg.dims))]
        yield from (Line(kind, " ".join(some)) for kind, some in (("i64", names[:-2]), ("int", names[-2:])) if some)
    elif arg.strides:
        yield Line("i64" if arg.strides is TableStride else arg.strides.__name__, f"{arg.name}_stride")


def sizes(spec: AttentionSpec) -> Iterator[Line]:
    if spec.varlen:
        yield Line("int", "batch total_q capacity top_left", "capacity: the most keys that the buffers can give")
    elif spec.kvcache:
        yield Line("int", "seqlen_q seqlen_k capacity appended top_left", "capacity: a sequence's most keys")
    else:
        yield Line("int", "seqlen_q seqlen_k diagonal")
    if spec.page_size:
        yield Line("int", "pages")
    if spec.window:
        yield Line("int", "window_left window_right", "how many keys a row sees on each side of its own")
    yield from (Line("int", arg.name) for arg in spec.scalars if arg.type != "float" and arg is not OUT_IS_FP16)


def factors(spec: AttentionSpec, logits: bool) -> Iterator[Line]:
    if logits:
        yield Line("float", "scale")
    elif spec.backward:
        yield Line("float", "scale exponent_scale", "as given, and times log2 e")
    else:
        yield Line("float", "scale", "|scale| log2 e, and never 0")
        yield Line("int", "scale_sign", "1, 0 or -1")
    for arg in spec.scalars:
        if arg.type == "float":
            yield Line("float", f"{arg.name} inverse_{arg.name}" if arg.inverse else arg.name)
        elif arg is OUT_IS_FP16:
            yield Line("int", arg.name)
