"""Reads a whole config file, with its language model and its vision and audio towers."""

from dataclasses import dataclass, replace

from flashgen.errors import ArgumentError
from flashgen.models.families import FAMILIES, ModelFamily, Role, family_name
from flashgen.models.layers import Layer, stack_layers
from flashgen.models.section import ConfigSection, shortened
from flashgen.models.source import read_config
from flashgen.problem import parse_dtype

_TEXT_KEYS = ("text_config", "llm_config", "language_config")
_TOWER_KEYS = {"vision_config": "vision", "audio_config": "audio"}


@dataclass(frozen=True)
class Model:
    layers: list[Layer]
    dtype: str | None  # None if the file names no precision that attention runs in
    notes: list[str]  # each assumption, and each part that is left out
    reading: str = "Read from the file's keys."


def read_model(name: str) -> Model:
    """Reads the attention layers from a config file, a folder that holds one, or a Hugging Face model."""
    config = read_config(name)
    try:
        return _model(ConfigSection("", config, ModelFamily(), []))
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None


def _model(root: ConfigSection) -> Model:
    if all(isinstance(root.raw(side), dict) for side in ("encoder", "decoder")):
        raise ArgumentError("it joins two models: save its `encoder` and `decoder` blocks as files, and tune each")
    key = next((key for key in _TEXT_KEYS if root.mapping(key)), "")
    text = _section(root, key, "text")
    towers = [layer for key, part in _TOWER_KEYS.items() if root.mapping(key) for layer in _tower(root, key, part)]
    only_towers = towers and not key and text.raw("num_attention_heads") is None
    layers = ([] if only_towers else _layers(text, _role(text))) + towers
    if not layers:
        raise ArgumentError("it describes no attention: none of its layers is softmax attention")
    return Model(layers, _dtype(text.raw("dtype") or root.raw("dtype")), root.notes)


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


def _tower(root: ConfigSection, key: str, part: str) -> list[Layer]:
    """Returns a tower's layers. A tower that cannot be read is left out with a note, and is not an error."""
    section = _section(root, key, part)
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
        replace(layer, name="cross", causal=False, window=None, bias=False, source_tokens=_tokens(section))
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


def _dtype(name: object) -> str | None:
    """Returns the config's dtype, or None. An 8-bit type there describes the weights, and not attention."""
    try:
        dtype = parse_dtype(name)
    except ArgumentError:
        return None
    return None if dtype == "fp8" else dtype
