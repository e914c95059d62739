"""The backward kernels' parameter structs."""

import functools
from collections.abc import Iterable, Iterator

from flashgen.kernels.params import ORDER, Line, Params, factors, feature_buffers, feature_strides, lse_shape, sizes
from flashgen.problem import AttentionSpec


@functools.cache
def simt_params(spec: AttentionSpec) -> Params:
    scratch = Line("float*", "delta share" if spec.mask == "bias" else "delta", "scratch, laid out as the LSE is")
    order = Line("int", "heads group query_tiles key_tiles", "query heads; those that share K and V; blocks a head")
    return Params((*_lines(spec, "q k v o dout", [scratch], [order]), *factors(spec, logits=True)))


@functools.cache
def tensor_core_params(spec: AttentionSpec, *, strided: bool, logits: bool) -> Params:
    inputs = "q k v o dout" if strided else "q k o dout" if spec.mask == "bias" else "o dout"
    scratch = (
        Line("float*", "stats dq_sums", "for each tile of queries: its RowStats, and its dQ in fp32"),
        Line("float*", "key_sums", "with several splits, each block's dK and dV in fp32"),
        Line("int*", "tickets turns", "null unless deterministic"),
    )
    order = ORDER, Line("int", "query_tiles splits", "slots for each head; blocks that share a tile of keys")
    return Params((*_lines(spec, inputs, scratch, order), *factors(spec, logits)))


def _lines(spec: AttentionSpec, inputs: str, scratch: Iterable[Line], order: Iterable[Line]) -> Iterator[Line]:
    yield Line("const elem*", inputs)
    yield Line("elem*", "dq dk dv")
    yield Line("const float*", "lse dlse", f"{lse_shape(spec)}; the second may be null")
    yield from feature_buffers(spec)
    if spec.sinks:
        yield Line("float*", "dsinks sink_sums", "the gradient, and the terms that add up to it")
    yield from scratch
    yield Line("Strides", " ".join(f"{name}_stride" for name in f"{inputs} dq dk dv".split()))
    yield from feature_strides(spec)
    if spec.sinks:
        yield Line("i64", "sink_pairs sink_terms", "the shape of sink_sums; its pairs are batches and heads")
    yield from order
    yield from sizes(spec)
