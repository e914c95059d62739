"""Finds each layer's kind of attention, from `layer_types` or from the older keys that it replaced."""

import collections
from typing import Literal

from flashgen.models.section import MAX_LAYERS, ConfigSection, shortened
from flashgen.scalars import counted

LayerKind = Literal["full", "sliding", "chunked"]

UNCOUNTED_LAYERS = 48  # enough to show every kind of layer in any usual pattern
_NAMED_KINDS = 4  # how many unsupported kinds the notes name

_KINDS: dict[str, LayerKind] = {
    **dict.fromkeys(("full_attention", "attention", "global", "indexed_attention"), "full"),
    **dict.fromkeys(("sliding_attention", "local"), "sliding"),
    # These keep a sliding window beside their compressed keys.
    **dict.fromkeys(("compressed_sparse_attention", "heavily_compressed_attention"), "sliding"),
    "chunked_attention": "chunked",
}


def layer_kinds(section: ConfigSection) -> dict[int, LayerKind]:
    """Returns the kind of each softmax attention layer, by its index."""
    names = section.items("layer_types") or _implied(section)
    if not all(isinstance(name, str) for name in names):
        raise section.wrong("layer_types", names, "a list of names such as full_attention")
    unserved = collections.Counter(name for name in names if name not in _KINDS).most_common()
    kinds = [(shortened(repr(name)), count) for name, count in unserved[:_NAMED_KINDS]]
    if others := sum(count for _, count in unserved[_NAMED_KINDS:]):
        kinds.append(("of other kinds", others))
    for kind, count in kinds:
        verb, subject = ("is", "it") if count == 1 else ("are", "they")
        share = f"{count} of {counted(len(names), 'layer')} {verb} {kind}"
        section.note(f"{share}, which flashgen does not serve: {subject} {verb} left out")
    return {index: _KINDS[name] for index, name in enumerate(names) if name in _KINDS}


def sliding_window(section: ConfigSection) -> int | None:
    """Returns the number of keys in a sliding window, or None if the model has it switched off."""
    if section.flag("use_sliding_window") is False:
        return None
    return section.size("local_attention") or section.size("sliding_window", low=0) or None


def _implied(section: ConfigSection) -> list[str]:
    if (count := section.size("num_hidden_layers", high=MAX_LAYERS)) is None:
        section.note(f"the number of layers is not given, so it is taken as {UNCOUNTED_LAYERS}")
    layers = range(count or UNCOUNTED_LAYERS)

    def full_where(chosen: list[bool], otherwise: str) -> list[str]:
        return ["full_attention" if full else otherwise for full in chosen]

    def last_of_each(period: int) -> list[bool]:
        return [(index + 1) % period == 0 for index in layers]

    if period := section.size("full_attention_interval"):
        return full_where(last_of_each(period), "linear_attention")
    if period := section.size("attn_layer_period"):
        offset = section.size("attn_layer_offset", low=0) or 0
        return full_where([index % period == offset for index in layers], "mamba")
    if isinstance(letters := section.raw("hybrid_override_pattern"), str):
        section.require_few("hybrid_override_pattern", letters)
        return full_where([letter == "*" for letter in letters], "mamba or mlp")
    if section.size("attention_chunk_size"):
        # Despite the key's name, a 1 marks a layer with rotary positions, and those are the chunked ones.
        unchunked = [not rotary for rotary in section.items("no_rope_layers")]
        period = None if unchunked else section.size("no_rope_layer_interval")
        return full_where(unchunked or last_of_each(period or MAX_LAYERS + 1), "chunked_attention")
    if sliding_window(section) is None:
        return ["full_attention"] * len(layers)
    if period := section.size("global_attn_every_n_layers"):
        return full_where([index % period == 0 for index in layers], "sliding_attention")
    if period := section.size("sliding_window_pattern"):
        return full_where(last_of_each(period), "sliding_attention")
    heeded = "max_window_layers" in section.family.defaults or not section.family.defaults  # some save it and ignore it
    if heeded and (first := section.size("max_window_layers", low=0)) is not None:
        return full_where([index < first for index in layers], "sliding_attention")
    section.note("no key says which layers have the sliding window, so all do")
    return ["sliding_attention"] * len(layers)
