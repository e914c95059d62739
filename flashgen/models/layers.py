"""Finds the distinct attention layers of one stack, with their heads, dims, windows and score modifiers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from flashgen.errors import ArgumentError
from flashgen.models.schedule import LayerKind, layer_kinds, sliding_window
from flashgen.models.section import ConfigSection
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
    cross: bool = False
    # The mask that Transformers passes, if it was asked: its own for a padded batch, or one that the model has edited.
    model_mask: Literal["padding", "edited"] | None = None
    decodes: bool = False
    tower: bool = False  # whether it is in a vision or audio tower
    context: int | None = None  # the longest sequence that the model takes
    tokens: int | None = None  # the length of every input
    source_tokens: int | None = None  # the length of the keys in cross-attention, if it is fixed


def scale_note(layer: Layer) -> str | None:
    """Returns a note if calls cannot leave the scale at its default."""
    if not layer.latent and math.isclose(layer.scale, 1 / math.sqrt(layer.head_dim), rel_tol=1e-6):
        return None
    return f"calls need scale={layer.scale:.6g}, which does not change the kernels"


def chunk_note(chunk: int) -> str:
    return f"chunks of {chunk} are not a window: those layers' problems are one chunk, and you split the input"


def stack_layers(section: ConfigSection, causal: bool) -> list[Layer]:
    """Returns a stack's distinct self-attention layers, in order."""
    if section.family.caveat:
        section.note(section.family.caveat)
    listed = section.mapping("per_layer_config")
    section.require_few("per_layer_config", listed)
    per_layer = {key.lstrip("0") or "0": values for key, values in listed.items()}
    kinds = layer_kinds(section).items()
    layers = (_layer(_of_layer(section, per_layer, index, kind), kind, causal) for index, kind in kinds)
    return list(dict.fromkeys(layers))


def _of_layer(section: ConfigSection, per_layer: Mapping[str, object], index: int, kind: LayerKind) -> ConfigSection:
    """Returns the section with one layer's own values in place of the common ones."""
    if per_layer:
        own = per_layer.get(str(index))
        if not isinstance(own, dict | None):
            raise section.wrong(f"per_layer_config.{index}", own, "an object")
        return section.having(own or {})
    if kind == "full" and (head_dim := section.size("global_head_dim")):
        section = section.having({"head_dim": head_dim})
        if section.flag("attention_k_eq_v") and (kv_heads := section.size("num_global_key_value_heads")):
            return section.having({"num_key_value_heads": kv_heads})
    return section


def _layer(section: ConfigSection, kind: LayerKind, causal: bool) -> Layer:
    heads = section.size("num_attention_heads")
    if heads is None:
        raise ArgumentError("it describes no attention: it has no num_attention_heads, or any key like it")
    latent = None
    if (rank := section.size("kv_lora_rank")) is not None:
        # Here `head_dim`, where there is one, is the rotary part alone.
        rotary = _required(section, "qk_rope_head_dim", low=0)
        head_dim, value_dim = _required(section, "qk_nope_head_dim") + rotary, _required(section, "v_head_dim")
        kv_heads, latent = heads, (rank + rotary, rank)
    else:
        head_dim, kv_heads = _head_dim(section, heads), _kv_heads(section, heads)
        value_dim = section.size("v_head_dim") or head_dim
    layer = Layer(
        name="full",
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=value_dim,
        scale=_scale(section, head_dim, latent is not None),
        causal=causal,
        softcap=section.real("attn_logit_softcapping") or 0.0,
        alibi=section.family.alibi or bool(section.flag("alibi")),
        sinks=section.family.sinks,
        bias=section.family.bias,
        latent=latent,
    )
    if note := scale_note(layer):
        section.note(note)
    if kind == "sliding" and (span := sliding_window(section)):
        return replace(layer, name="sliding", window=_window(section, span, causal))
    if kind == "sliding":
        section.note("layer_types names sliding layers but no window is in use, so they see every key")
    if kind == "chunked":
        chunk = _required(section, "attention_chunk_size")
        section.note(chunk_note(chunk))
        return replace(layer, name="chunked", chunk=chunk)
    return layer


def _required(section: ConfigSection, key: str, low: int = 1) -> int:
    if (value := section.size(key, low)) is None:
        raise section.wrong(key, None, "given for this kind of attention")
    return value


def _head_dim(section: ConfigSection, heads: int) -> int:
    if head_dim := section.size("head_dim"):
        return head_dim
    width = section.size("hidden_size")
    if width is None:
        raise ArgumentError("it has neither head_dim nor hidden_size: add one of them")
    if width % heads:
        raise ArgumentError(f"it has no head_dim, and {heads} heads do not divide the width of {width}: add head_dim")
    if not section.family.defaults:
        section.note(f"head_dim is not given, so it is the width over the heads, {width // heads}")
    return width // heads


def _kv_heads(section: ConfigSection, heads: int) -> int:
    if section.flag("multi_query") and not section.flag("new_decoder_architecture"):
        return 1
    if section.raw("attn_config.attn_type") == "multiquery_attention":
        return 1
    kv_heads = section.size("num_key_value_heads")
    if kv_heads is None and not section.family.defaults:
        section.note("num_key_value_heads is not given, so each head has keys of its own")
    if heads % (kv_heads or heads):
        raise section.wrong("num_key_value_heads", kv_heads, f"a divisor of the {heads} heads")
    return kv_heads or heads


def _window(section: ConfigSection, span: int, causal: bool) -> Window:
    if causal:
        return span - 1, 0
    if section.size("local_attention") or section.raw("use_bidirectional_attention"):  # these count both sides together
        return span // 2, span // 2
    return span - 1, span - 1


def _scale(section: ConfigSection, head_dim: int, latent: bool) -> float:
    scale = section.family.scale or section.real("attention_multiplier")
    scale = scale or 1 / math.sqrt(section.real("query_pre_attn_scalar") or head_dim)
    if latent:  # YaRN sharpens the scores as it stretches the positions
        rope = replace(section, values=section.mapping("rope_parameters"))
        scale *= (1 + 0.1 * (rope.real("mscale_all_dim") or 0) * math.log(max(rope.real("factor") or 1, 1))) ** 2
    return scale
