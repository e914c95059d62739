"""Reads a model or a pipeline: by asking the library that knows it, and else from the keys of its config."""

import importlib
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from flashgen.errors import ArgumentError, FlashgenWarning
from flashgen.models import keys
from flashgen.models.asking import NotAsked, asking, buildable
from flashgen.models.layers import Layer
from flashgen.models.source import PipelineConfigs, read_source
from flashgen.problem import MAX_HEAD_DIM, MAX_VALUE_DIM

_MAX_PADDED_PROMPT = 512  # pipelines pad a prompt to a limit this short, such as CLIP's 77


@dataclass(frozen=True)
class Model:
    layers: list[Layer]
    dtype: str | None  # None if the file names no precision that attention runs in
    notes: list[str]  # each assumption, and each part that is left out
    reading: str  # which way it was read, in whole sentences


def read_model(name: str) -> Model:
    """Reads the attention layers from a config file, the folder of a model or a pipeline, or a Hugging Face name."""
    source = read_source(name)
    try:
        model = _pipeline(source) if isinstance(source, PipelineConfigs) else _model(source)
        if not model.layers:
            raise ArgumentError("it describes no attention: none of its layers is softmax attention")
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None
    return model


def _model(config: dict[str, Any], subject: str = "the model") -> Model:
    notes: list[str] = []
    try:
        asked, layers = _ask(config, notes)
    except NotAsked as reason:
        return _from_keys(config, subject, reason)
    reading = f"Read {subject} by running {asked} with no weights."
    if "auto_map" in config:
        notes.append("the file names code of its own, which is never run: the library's class stands for it")
        keys.warn_of_unknown_keys(config, subject)
    for key, part in keys.TOWER_KEYS.items():
        if not layers or not isinstance(config.get(key), dict) or any(one.name.startswith(part) for one in layers):
            continue
        assumed: list[str] = []
        tower = keys.read_tower(config, key, assumed)
        if tower and _sizes(tower) <= _sizes(one for one in layers if not one.causal):  # it is the model's main input
            continue
        layers += tower
        notes += assumed
        if tower:
            reading += f" That did not reach {key}, which was read from its keys."
            keys.warn_of_unknown_keys({key: config[key]}, subject)
    if not (served := _servable(layers, notes)) and layers:
        raise ArgumentError(notes[-1])
    return Model(served, keys.dtype_of(config), list(dict.fromkeys(notes)), reading)


def _sizes(layers: Iterable[Layer]) -> set[tuple[int, int]]:
    return {(layer.heads, layer.head_dim) for layer in layers}


def _ask(config: dict[str, Any], notes: list[str]) -> tuple[str, list[Layer]]:
    if isinstance(config.get("_class_name"), str):
        library = "Diffusers"
    elif isinstance(config.get("model_type"), str):
        library = "Transformers"
    else:
        raise NotAsked("it has no model_type", expected=True)
    values = buildable(config)
    with asking(library):
        found: tuple[str, list[Layer]] = importlib.import_module(f"flashgen.models.ask_{library.lower()}").ask(
            values, notes
        )
    return found


def _from_keys(config: dict[str, Any], subject: str, reason: NotAsked) -> Model:
    notes: list[str] = []
    try:
        layers = keys.read_layers(config, notes)
    except ArgumentError as error:
        raise ArgumentError(f"{error} (its keys were read, because {reason})") from None
    if layers and not reason.expected:
        message = f"{subject} is read from its keys, which may mislead, because {reason}: check the problems"
        warnings.warn(message, FlashgenWarning, stacklevel=1)
    if layers:
        keys.warn_of_unknown_keys(config, subject)
    return Model(layers, keys.dtype_of(config), notes, f"Read {subject} from its keys, because {reason}.")


def _servable(layers: list[Layer], notes: list[str]) -> list[Layer]:
    """Leaves out what is too wide for any kernel, so that it does not stop the rest of the model."""
    kept = []
    for layer in layers:
        if layer.head_dim > MAX_HEAD_DIM or layer.value_dim > MAX_VALUE_DIM:
            notes.append(
                f"layers of head dim {layer.head_dim} are left out: the most is {MAX_HEAD_DIM}/{MAX_VALUE_DIM}"
            )
        elif layer.latent and (layer.latent[0] > MAX_HEAD_DIM or layer.latent[1] > MAX_VALUE_DIM):
            notes.append("no kernel has latent dims of {}/{}, so those layers decode expanded".format(*layer.latent))
            kept.append(replace(layer, latent=None))
        else:
            kept.append(layer)
    return kept


def _pipeline(pipeline: PipelineConfigs) -> Model:
    """The denoisers are the model, and the other components are its towers. Nothing in a pipeline decodes."""
    parts, notes = {}, []
    for name, config in pipeline.components.items():
        try:
            if isinstance(config, ArgumentError):
                raise config
            parts[name] = _model(config, name)
        except ArgumentError as error:
            if _is_denoiser(name):
                raise ArgumentError(f"{name}: {error}") from None
            notes.append(f"{name}: left out, because {error}")
    # The denoiser attends to the prompt, which has a known length if every text encoder has the same limit.
    limits = {layer.context for name, part in parts.items() if name.startswith("text_encoder") for layer in part.layers}
    prompt = limits.pop() if len(limits) == 1 and max(one or 0 for one in limits) <= _MAX_PADDED_PROMPT else None
    layers = []
    for name, part in parts.items():
        notes += (f"{name}: {note}" for note in part.notes)
        for layer in part.layers:
            layer = replace(layer, name=f"{name} {layer.name}", decodes=False, tower=not _is_denoiser(name))
            layers.append(replace(layer, source_tokens=prompt) if layer.cross and not layer.tower else layer)
    dtype = next((part.dtype for name, part in parts.items() if _is_denoiser(name)), None)
    return Model(layers, dtype, notes, " ".join(part.reading for part in parts.values()))


def _is_denoiser(component: str) -> bool:
    return component == "prior" or any(word in component for word in ("transformer", "unet", "controlnet"))
