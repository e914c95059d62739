"""Finds the distinct attention layers of one stack, with their heads, dims, windows and score modifiers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from flashgen.errors import ArgumentError
from flashgen.models.block import Block
from flashgen.models.schedule import Kind, layer_kinds, sliding_window
from flashgen.problem import Window


@dataclass(frozen=True, kw_only=True)
class Layer:
    """Describes one kind of attention layer. The caller chooses any length that is None."""

    name: str
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    causal: bool
    window: Window | None = None
    softcap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    bias: bool = False
    latent: tuple[int, int] | None = None  # the head dim and value dim when decoding absorbs the projections
    chunk: int | None = None
    decodes: bool = False
    tower: bool = False  # whether it is in a vision or audio tower
    context: int | None = None  # the longest sequence that the model takes
    tokens: int | None = None  # the length of every input
    source_tokens: int | None = None  # the length of the keys in cross-attention, if it is fixed


def stack_layers(block: Block, causal: bool) -> list[Layer]:
    """Returns a stack's distinct self-attention layers, in order."""
    if block.family.caveat:
        block.note(block.family.caveat)
    listed = block.mapping("per_layer_config")
    block.require_few("per_layer_config", listed)
    per_layer = {key.lstrip("0") or "0": values for key, values in listed.items()}
    kinds = layer_kinds(block).items()
    return list(dict.fromkeys(_layer(_of_layer(block, per_layer, index, kind), kind, causal) for index, kind in kinds))


def _of_layer(block: Block, per_layer: Mapping[str, object], index: int, kind: Kind) -> Block:
    """Returns the section with one layer's own values in place of the common ones."""
    if per_layer:
        own = per_layer.get(str(index))
        if not isinstance(own, dict | None):
            raise block.wrong(f"per_layer_config.{index}", own, "an object")
        return block.having(own or {})
    if kind == "full" and (head_dim := block.size("global_head_dim")):
        block = block.having({"head_dim": head_dim})
        if block.flag("attention_k_eq_v") and (kv_heads := block.size("num_global_key_value_heads")):
            return block.having({"num_key_value_heads": kv_heads})
    return block


def _layer(block: Block, kind: Kind, causal: bool) -> Layer:
    heads = block.size("num_attention_heads")
    if heads is None:
        raise ArgumentError("it describes no attention: it has no num_attention_heads, or any key like it")
    latent = None
    if (rank := block.size("kv_lora_rank")) is not None:
        # Here `head_dim`, where there is one, is the rotary part alone.
        rotary = _required(block, "qk_rope_head_dim", low=0)
        head_dim, value_dim = _required(block, "qk_nope_head_dim") + rotary, _required(block, "v_head_dim")
        kv_heads, latent = heads, (rank + rotary, rank)
    else:
        head_dim, kv_heads = _head_dim(block, heads), _kv_heads(block, heads)
        value_dim = block.size("v_head_dim") or head_dim
    layer = Layer(
        name="full",
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=value_dim,
        scale=_scale(block, head_dim, latent is not None),
        causal=causal,
        softcap=block.real("attn_logit_softcapping") or 0.0,
        alibi=block.family.alibi or bool(block.flag("alibi")),
        sinks=block.family.sinks,
        bias=block.family.bias,
        latent=latent,
    )
    if kind == "sliding" and (span := sliding_window(block)):
        return replace(layer, name="sliding", window=_window(block, span, causal))
    if kind == "sliding":
        block.note("layer_types names sliding layers but no window is in use, so they see every key")
    if kind == "chunked":
        chunk = _required(block, "attention_chunk_size")
        block.note(f"chunks of {chunk} are not a window: those layers are tuned on one chunk, and you split the input")
        return replace(layer, name="chunked", chunk=chunk)
    return layer


def _required(block: Block, key: str, low: int = 1) -> int:
    if (value := block.size(key, low)) is None:
        raise block.wrong(key, None, "given for this kind of attention")
    return value


def _head_dim(block: Block, heads: int) -> int:
    if head_dim := block.size("head_dim"):
        return head_dim
    width = block.size("hidden_size")
    if width is None:
        raise ArgumentError("it has neither head_dim nor hidden_size: add one of them")
    if width % heads:
        raise ArgumentError(f"it has no head_dim, and {heads} heads do not divide the width of {width}: add head_dim")
    if not block.family.defaults:
        block.note(f"head_dim is not given, so it is the width over the heads, {width // heads}")
    return width // heads


def _kv_heads(block: Block, heads: int) -> int:
    if block.flag("multi_query") and not block.flag("new_decoder_architecture"):
        return 1
    if block.raw("attn_config.attn_type") == "multiquery_attention":
        return 1
    kv_heads = block.size("num_key_value_heads")
    if kv_heads is None and not block.family.defaults:
        block.note("num_key_value_heads is not given, so each head has keys of its own")
    if heads % (kv_heads or heads):
        raise block.wrong("num_key_value_heads", kv_heads, f"a divisor of the {heads} heads")
    return kv_heads or heads


def _window(block: Block, span: int, causal: bool) -> Window:
    if causal:
        return span - 1, 0
    if block.size("local_attention") or block.raw("use_bidirectional_attention"):  # these count both sides together
        return span // 2, span // 2
    return span - 1, span - 1


def _scale(block: Block, head_dim: int, latent: bool) -> float:
    scale = block.family.scale or block.real("attention_multiplier")
    scale = scale or 1 / math.sqrt(block.real("query_pre_attn_scalar") or head_dim)
    if latent:  # YaRN sharpens the scores as it stretches the positions
        rope = replace(block, values=block.mapping("rope_parameters"))
        scale *= (1 + 0.1 * (rope.real("mscale_all_dim") or 0) * math.log(max(rope.real("factor") or 1, 1))) ** 2
    if latent or not math.isclose(scale, 1 / math.sqrt(head_dim)):
        block.note(f"calls need scale={scale:.6g}, which does not change the kernels that are tuned")
    return scale
