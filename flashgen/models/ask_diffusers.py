"""Finds a Diffusers component's attention by running each of its attention modules with no weights.

The components' own inputs have little in common, but those of their attention modules do.
"""

import inspect
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import diffusers
import torch

from flashgen.models.asking import NotAsked
from flashgen.models.layers import Layer, scale_note
from flashgen.models.section import shortened
from flashgen.models.watching import Watcher, plain_layer
from flashgen.models.weightless import built, stand_in

_QUERIES = "to_q", "to_query", "q_proj"
_KEYS = "to_k", "to_key", "k_proj"
_PROJECTIONS = torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d


def ask(values: dict[str, Any], notes: list[str]) -> tuple[str, list[Layer]]:
    """Returns what was asked, and the distinct layers."""
    name, library = values["_class_name"], f"Diffusers {diffusers.__version__}"
    kind: Any = getattr(diffusers, name, None)
    if diffusers.ModelMixin not in getattr(kind, "__mro__", ()):
        raise NotAsked(f"{library} has no model class {shortened(repr(name))}", expected=True)
    model = built(lambda: kind.from_config(values))
    watcher, layers = Watcher(), []
    with torch.no_grad(), diffusers.attention_backend("_native_math"):  # the user's own choice may be a hub kernel
        for path, module in model.named_modules():
            if _is_attention(module):
                named = f"{path.rpartition('.')[2]} {type(module).__name__}"
                cross = bool(getattr(module, "is_cross_attention", re.search("attn2|[cC]ross", named)))
                for layer in _layers(module, cross, watcher, notes):
                    layers.append(replace(layer, name="cross", cross=True) if cross else layer)
    notes += filter(None, map(scale_note, layers))
    return f"{name} of {library}", list(dict.fromkeys(layers))


def _is_attention(module: Any) -> bool:
    def named(one: Any) -> bool:
        name = type(one).__name__
        return bool(re.search("Attention|Attn", name)) and "Processor" not in name and bool(_projections(one))

    return named(module) and not any(map(named, module.children()))


def _projections(module: Any) -> list[Any]:
    return [child for child in module.children() if isinstance(child, _PROJECTIONS)]


def _first(module: Any, *names: str) -> Any:
    return next((found for name in names if (found := getattr(module, name, None)) is not None), None)


def _layers(module: Any, cross: bool, watcher: Watcher, notes: list[str]) -> list[Layer]:
    name = type(module).__name__
    for args, kwargs in _inputs(module, cross):
        watcher.calls = []
        try:
            with watcher:
                module(*args, **kwargs)
        except Exception:  # these are not its inputs, unless it came as far as attention
            if not watcher.calls:
                continue
        if not watcher.calls:
            notes.append(f"some {name} layers call no softmax attention: they are left out")
        return [call.layer for call in watcher.calls]

    heads, query = _first(module, "heads", "num_heads", "num_attention_heads"), _first(module, *_QUERIES)
    head_dim = _first(module, "head_dim", "dim_head", "dim_heads") or (heads and query and len(query.weight) // heads)
    if not (heads and head_dim) or "Linear" in type(getattr(module, "processor", None)).__name__:
        notes.append(f"the {name} layers did not run on plain inputs, and are left out")
        return []
    notes.append(f"the {name} layers did not run on plain inputs, so they count as full attention of their own sizes")
    key = _first(module, *_KEYS)
    return [plain_layer(heads, len(key.weight) // head_dim if key else heads, head_dim, head_dim)]


def _inputs(module: Any, cross: bool) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    """Yields the calls to try: on tokens, on an image and on a video, with and without a prompt."""
    query = _first(module, *_QUERIES) or _projections(module)[0]
    added = getattr(module, "add_k_proj", None)
    key = (None if cross else added) or _first(module, *_KEYS, "to_kv") or query
    width, prompt = query.weight.shape[1], stand_in((1, 5, key.weight.shape[1]))
    _, *others = inspect.signature(module.forward).parameters.values()
    plain = {one.name: None for one in others if one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD}
    prompted = plain | {one.name: prompt for one in others if one.name in ("encoder_hidden_states", "context")}
    for shape in (1, 8, width), (1, width, 4, 4), (1, width, 2, 4, 4):
        for kwargs in (prompted, plain) if cross or added else (plain, prompted):
            yield [stand_in(shape)], kwargs
