"""Records the attention that a module with no weights computes, whichever way it does so."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from flashgen.models.layers import Layer
from flashgen.models.weightless import MAX_ELEMENTS, PRODUCTS, Tensor, Weightless, stand_in, tensors_in
from flashgen.problem import Window

_HIDDEN = -1e3  # a score that is lowered by more than this is masked


@dataclass(frozen=True)
class WatchedCall:
    layer: Layer
    queries: int
    keys: int
    path: str  # the name of the module that was entered last
    own: bool = False  # whether the layer spells out its products and its softmax


class Reach(NamedTuple):
    """What a mask does at lengths beyond those of the run."""

    window: Window | None = None
    chunk: int | None = None


@dataclass(frozen=True, eq=False)
class _Product:
    elements: int
    depth: int


class Watcher(Weightless):
    """Sees PyTorch's SDPA and FlexAttention, any softmax between two products, and whatever is passed to `record`.

    A tensor's marks say which masks, products and softmaxes it comes from. They last until the next product.
    """

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[WatchedCall] = []
        self.path = ""

    def record(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **known: Any) -> Tensor:
        """Notes a call on arrays of (batch, heads, length, dim), and returns its output."""
        heads, kv_heads = (tensor.shape[-3] if tensor.ndim > 3 else 1 for tensor in (q, k))
        if heads % kv_heads or q.shape[-1] != k.shape[-1]:
            raise ValueError(f"its queries of {tuple(q.shape)} do not fit its keys of {tuple(k.shape)}")
        layer = _masked(plain_layer(heads, kv_heads, q.shape[-1], v.shape[-1]), mask, q.shape[-2])
        layer = replace(layer, **{field: value for field, value in known.items() if value})
        self.calls.append(WatchedCall(layer, q.shape[-2], k.shape[-2], self.path))
        return stand_in((*q.shape[:-1], v.shape[-1]), q.dtype)

    def compute(self, name: str, func: Any, inputs: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "scaled_dot_product_attention":
            given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False))
            given |= kwargs
            q, k, v, mask = given["query"], given["key"], given["value"], given.get("attn_mask")
            return self.record(q, k, v, mask, causal=given.get("is_causal"), scale=given.get("scale"))
        if name == "flex_attention":
            self.record(args[0], args[1], args[2], None)
        result = super().compute(name, func, inputs, args, kwargs)
        if name in PRODUCTS:
            marks = self._product(inputs, result)
        elif name in ("linear", "addmm", "embedding"):
            return result
        else:
            marks = frozenset().union(*map(marks_of, inputs))
        if marks and name == "softmax":
            marks = self._softmax(inputs[0])
        for tensor in tensors_in(result) if marks else ():
            tensor.flashgen_marks = marks
        return result

    def _product(self, inputs: list[Tensor], result: Tensor) -> frozenset[object]:
        left = inputs[-2:][0]
        for call in (mark for mark in marks_of(left) if isinstance(mark, WatchedCall)):
            rows = left.numel() // call.keys
            if rows and rows % (call.layer.heads * call.queries) == 0 and result.numel() % rows == 0:
                self.calls.append(replace(call, layer=replace(call.layer, value_dim=result.numel() // rows)))
        return frozenset([_Product(result.numel(), left.shape[-1])])

    def _softmax(self, scores: Tensor) -> frozenset[object]:
        """Products are zeros, so the scores hold only the mask and the bias. Every run has a batch of one."""
        products = [mark for mark in marks_of(scores) if isinstance(mark, _Product)]
        depths = [product.depth for product in products if product.elements == scores.numel()]
        if not depths or scores.ndim not in (3, 4):
            return frozenset()
        heads, queries, keys = scores.shape[-3:]
        layer = plain_layer(heads, heads, max(depths), max(depths))
        if scores.numel() <= MAX_ELEMENTS:
            layer = _masked(layer, scores, queries)
        layer = replace(layer, bias=layer.bias or len(products) > 1)
        return frozenset([WatchedCall(layer, queries, keys, self.path, own=True)])


def marks_of(tensor: Tensor | None) -> frozenset[object]:
    return getattr(tensor, "flashgen_marks", frozenset())


def plain_layer(heads: int, kv_heads: int, head_dim: int, value_dim: int) -> Layer:
    sizes = {"head_dim": head_dim, "value_dim": value_dim, "scale": 1 / math.sqrt(head_dim)}
    return Layer(name="full", heads=heads, kv_heads=kv_heads, causal=False, **sizes)  # type: ignore[arg-type]


def _masked(layer: Layer, mask: Tensor | None, queries: int) -> Layer:
    """Returns the layer with the causality, the window and the bias that this mask gives it."""
    if mask is None:
        return layer
    for reach in (mark for mark in marks_of(mask) if isinstance(mark, Reach) and any(mark)):
        layer = replace(layer, name="chunked" if reach.chunk else "sliding", window=reach.window, chunk=reach.chunk)
    if mask.numel() > MAX_ELEMENTS:  # it has no values, and only a bias differs from head to head
        return replace(layer, bias=mask.is_floating_point() and mask.ndim > 2 and mask.shape[-3] > 1)
    mask = mask.reshape(-1, *mask.shape[-2:])
    visible = mask > _HIDDEN if mask.is_floating_point() else mask.bool()
    causal = mask.shape[1] == queries > 1 and not visible[..., :queries].triu(1).any()
    causal &= not (layer.window and layer.window[1])
    added = mask.is_floating_point() and bool(mask[visible].any())
    alibi = added and _is_alibi(mask[:, -1, visible[0, -1]])
    return replace(layer, causal=causal, alibi=alibi, bias=added and not alibi)


def _is_alibi(rows: Tensor) -> bool:
    """Whether each head's bias for the last query rises by a constant step from key to key."""
    steps = rows.float().diff()
    return bool(steps.numel() and (steps > 0).all() and torch.allclose(steps, steps[:, :1], rtol=0.1))
