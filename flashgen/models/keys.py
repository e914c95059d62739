"""Reads a config from its keys alone: its language model, and its vision and audio towers."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from flashgen.errors import ArgumentError, FlashgenWarning
from flashgen.models.families import FAMILIES, ModelFamily, Role, family_name
from flashgen.models.layers import Layer, stack_layers
from flashgen.models.section import KNOWN_KEYS, ConfigSection, shortened
from flashgen.problem import parse_dtype

TOWER_KEYS = {"vision_config": "vision", "audio_config": "audio"}
_TEXT_KEYS = ("text_config", "llm_config", "language_config")

_NAMED_KEYS = 8  # how many unknown keys a warning names
_SUSPECT = re.compile(
    r"attn|attention|head|window|sliding|swa|sink|alibi|softcap|causal|bidirectional|sparse|latent|relative"
    r"|(^|_)(kv|qk|mla|mqa|gqa|local)(_|$)|multi_query|query_group|layer_type|block_type|position_embedding_type"
)
# These are about dropout, projections, norms, positions or other kinds of layer.
_HARMLESS = re.compile(
    r"drop|norm|rope|rotary|_bias$|_impl|lm_head|mamba|linear_|_experts$|^parallel_|^_|^output_|^use_flash"
)


def read_layers(config: dict[str, Any], notes: list[str]) -> list[Layer]:
    root = ConfigSection("", config, ModelFamily(), notes)
    if all(isinstance(root.raw(side), dict) for side in ("encoder", "decoder")):
        raise ArgumentError("it joins two models: save its `encoder` and `decoder` blocks as files, and name each")
    key = next((key for key in _TEXT_KEYS if root.mapping(key)), "")
    text = _section(root, key, "text")
    towers = [layer for key in TOWER_KEYS if root.mapping(key) for layer in read_tower(config, key, notes)]
    only_towers = towers and not key and text.raw("num_attention_heads") is None
    return ([] if only_towers else _layers(text, _role(text))) + towers


def warn_of_unknown_keys(config: dict[str, Any], subject: str) -> None:
    """Warns of the keys that this reader does not know, and whose names suggest that they change the attention."""
    if unknown := list(dict.fromkeys(_unknown_keys(config))):
        named = ", ".join(unknown[:_NAMED_KEYS]) + " and others" * (len(unknown) > _NAMED_KEYS)
        warnings.warn(
            f"flashgen does not read {named} in the config of {subject}, which may change the attention: "
            "check the problems, and correct them with options such as --kv-heads",
            FlashgenWarning,
            stacklevel=1,
        )


def _unknown_keys(section: dict[str, Any], prefix: str = "") -> Iterator[str]:
    family = FAMILIES.get(family_name(str(section.get("model_type")), "text") or "", ModelFamily())
    known = KNOWN_KEYS | set(family.spellings.values())
    for key, value in section.items():
        if isinstance(value, dict) and key in (*_TEXT_KEYS, *TOWER_KEYS, "attn_config"):
            yield from _unknown_keys(value, f"{prefix}{key}.")
        elif key not in known and _is_suspect(key, value):
            yield prefix + shortened(key if key.isprintable() else repr(key))


def _is_suspect(key: str, value: Any) -> bool:
    if value is None or (value is False and "causal" not in key) or value == "absolute" or _HARMLESS.search(key):
        return False
    blocks = (block for block in (value if isinstance(value, list) else [value]) if isinstance(block, dict))
    return bool(_SUSPECT.search(key)) or any(_is_suspect(*item) for block in blocks for item in block.items())


def _section(root: ConfigSection, key: str, part: str) -> ConfigSection:
    values = root.mapping(key) if key else root.values
    model_type = values.get("model_type") or root.values.get("model_type")
    name = family_name(model_type, part) if isinstance(model_type, str) else None
    # A tower that bears the whole model's type must not take the language model's defaults.
    if name and part != "text" and FAMILIES[name].role != "encoder" and not FAMILIES[name].unsupported_reason:
        name = None
    section = ConfigSection(key, values, FAMILIES[name] if name else ModelFamily(), root.notes)
    if name is None:
        unknown = f"model_type {shortened(repr(model_type))} is not known" if model_type else "there is no model_type"
        section.note(f"{unknown}, so only the usual keys are read, and sinks or a bias would go unseen")
    return section


def _role(section: ConfigSection) -> Role:
    if section.raw("use_bidirectional_attention") in (True, "all") or section.flag("is_causal") is False:
        return "encoder"
    if section.family.defaults:
        return "decoder" if section.family.role == "encoder" and section.flag("is_decoder") else section.family.role
    if section.flag("is_encoder_decoder"):
        return "encoder-decoder"
    classes = " ".join(map(str, section.items("architectures")))
    if "CausalLM" in classes or "LMHead" in classes:
        return "decoder"
    if "MaskedLM" in classes or (section.raw("patch_size") and not section.raw("vocab_size")):
        section.note("it looks like an encoder, so attention goes both ways: --causal changes that")
        return "encoder"
    section.note("nothing says whether it is causal, so it is taken as a decoder: --no-causal changes that")
    return "decoder"


def read_tower(config: dict[str, Any], key: str, notes: list[str]) -> list[Layer]:
    """Returns a tower's layers. A tower that cannot be read is left out with a note, and is not an error."""
    part = TOWER_KEYS[key]
    section = _section(ConfigSection("", config, ModelFamily(), notes), key, part)
    try:
        return [replace(layer, name=f"{part} {layer.name}", tower=True) for layer in _layers(section, "encoder")]
    except ArgumentError as error:
        section.note(f"left out, because {error}")
        return []


def _layers(section: ConfigSection, role: Role) -> list[Layer]:
    if section.family.unsupported_reason:
        raise ArgumentError(f"it describes no attention that flashgen serves: {section.family.unsupported_reason}")
    context = section.size("max_position_embeddings", low=-1)  # -1 is how some files say that there is no limit
    context = None if context == -1 else context
    if role != "encoder-decoder":
        layers = stack_layers(section, causal=role != "encoder")
        tokens = _tokens(section) if layers and role == "encoder" else None
        return [replace(layer, tokens=tokens, decodes=role == "decoder", context=context) for layer in layers]

    encoder = _layers(_side(section, "encoder"), "encoder")
    decoder = _layers(_side(section, "decoder"), "decoder")
    cross = [
        replace(layer, name="cross", cross=True, causal=False, window=None, bias=False, source_tokens=_tokens(section))
        for layer in decoder[:1]
    ]
    sides = (("encoder", encoder), ("decoder", decoder))
    return [replace(layer, name=f"{side} {layer.name}") for side, stack in sides for layer in stack] + cross


def _side(section: ConfigSection, side: str) -> ConfigSection:
    heads = section.size(f"{side}_attention_heads")
    return section.having({"num_attention_heads": heads} if heads else {})


def _tokens(section: ConfigSection) -> int | None:
    """Returns the length of an encoder's input, if all its images or audio clips have one size."""
    if frames := section.size("max_source_positions"):
        return frames
    if any(isinstance(section.raw(key), list) for key in ("image_size", "patch_size")):
        return None
    image, patch = section.size("image_size"), section.size("patch_size")
    return max(image // patch, 1) ** 2 + section.family.class_tokens if image and patch else None


def dtype_of(config: dict[str, Any]) -> str | None:
    """Returns the config's dtype, or None. An 8-bit type there describes the weights, and not attention."""
    sections = [section for section in (*map(config.get, _TEXT_KEYS), config) if isinstance(section, dict)]
    names = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    try:
        dtype = parse_dtype(next(filter(None, names), None))
    except ArgumentError:
        return None
    return None if dtype == "fp8" else dtype
