"""The backward kernels' parameter structs."""

import functools
from collections.abc import Iterable, Iterator

from flashgen.kernels.backward import gradients
from flashgen.kernels.params import (
    ORDER,
    Line,
    Params,
    factors,
    feature_buffers,
    feature_strides,
    lse_shape,
    sizes,
    strides_of,
)
from flashgen.spec.attention import AttentionSpec


def renormalises(spec: AttentionSpec) -> bool:
    """Returns whether a row's logits may all be so large, as the lowest float is, that its LSE loses their number."""
    return spec.mask == "bias" or spec.score_mod is not None


@functools.cache
def simt_params(spec: AttentionSpec) -> Params:
    scratch = Line("float*", "delta renorm" if renormalises(spec) else "delta", "scratch, laid out as the LSE is")
    order = Line("int", "heads group query_tiles key_tiles", "query heads, the GQA group, and the blocks for each head")
    return Params((*_lines(spec, "q k v out dout", [scratch], [order]), *factors(spec, logits=True)))


@functools.cache
def tensor_core_params(spec: AttentionSpec, *, kv_loader: str, logits: bool) -> Params:
    inputs = "q k v out dout" if kv_loader == "pointers" else "q k out dout" if renormalises(spec) else "out dout"
    scratch = (
        Line("float*", "stats dq_sums", "for each tile of queries: its RowStats, and its dQ in fp32"),
        Line("float*", "key_sums", "with several splits, each block's dK and dV in fp32"),
        Line("int*", "tile_counter dq_semaphore", "null unless deterministic"),
    )
    order = ORDER, Line("int", "query_tiles splits", "for each head; the blocks that share a tile of keys")
    return Params((*_lines(spec, inputs, scratch, order), *factors(spec, logits)))


def _lines(spec: AttentionSpec, inputs: str, scratch: Iterable[Line], order: Iterable[Line]) -> Iterator[Line]:
    summed = [arg.gradient.name for arg in spec.summed_gradients]
    yield Line("const elem*", inputs)
    yield Line("elem*", "dq dk dv")
    yield Line("const float*", "lse dlse", f"{lse_shape(spec)}; the second may be null")
    yield from feature_buffers(spec)
    yield from (Line("float*", f"{name} {name}_sums", "the gradient, and its partial sums") for name in summed)
    yield from (Line("float*", arg.gradient.name, f"the gradient of {arg.name}") for arg in spec.added_gradients)
    yield from gradients.scratch_lines(spec)
    yield from scratch
    yield Line("Strides", " ".join(f"{name}_stride" for name in f"{inputs} dq dk dv".split()))
    yield from feature_strides(spec)
    yield from (line for arg in spec.added_gradients for line in strides_of(arg.gradient))
    yield from (Line("i64", f"{name}_batch_heads {name}_terms", "the shape of those partial sums") for name in summed)
    yield from gradients.number_lines(spec)
    yield from order
    yield from sizes(spec)
