"""Finds a Transformers model's attention by running it with no weights."""

import bisect
import inspect
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import masking_utils
from transformers.initialization import no_init_weights
from transformers.models.auto import configuration_auto, modeling_auto

from flashgen.errors import ArgumentError
from flashgen.models.asking import NotAsked
from flashgen.models.families import ModelFamily, family_name
from flashgen.models.inputs import inputs_for, medium_of
from flashgen.models.layers import Layer, chunk_note, scale_note
from flashgen.models.section import ConfigSection, shortened
from flashgen.models.source import FILE_NAME
from flashgen.models.watching import Reach, WatchedCall, Watcher, marks_of
from flashgen.models.weightless import Tensor, built
from flashgen.scalars import counted

_NAME = "fgen_watcher"
_FAR = 2**30  # a position with more keys on each side than any window has
_CACHES = {"cache", "past_key_values", "use_cache"}


def ask(values: dict[str, Any], notes: list[str]) -> tuple[str, list[Layer]]:
    """Returns what was asked, and the distinct layers."""
    model_type = values["model_type"]
    if model_type not in configuration_auto.CONFIG_MAPPING_NAMES:
        version = transformers.__version__
        raise NotAsked(f"Transformers {version} has no model_type {shortened(repr(model_type))}", expected=True)
    config = _config(values, notes)
    try:
        model = _build(config)
    except ImportError:  # a tower may need a package that is not installed
        if (text := config.get_text_config()) is config:
            raise
        model = _build(text)
    run = _Run(model, notes)
    if run.calls and all(call.own for call in run.calls) and family_name(model_type, "text"):
        # A short run does not show such a layer's window, and the key reader's table has these families' facts.
        raise NotAsked("its layers do not call Transformers' attention interface", expected=True)
    if not (run.calls or config.architectures or model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        raise NotAsked(f"{type(model).__name__} calls no attention, and the file names no class with a head")
    return f"{type(model).__name__} of Transformers {transformers.__version__}", run.layers()


def _config(values: dict[str, Any], notes: list[str]) -> Any:
    if values.get("backbone") and not values.get("backbone_config"):  # Transformers would look the name up online
        stages = (values.pop("backbone_kwargs", None) or {}).get("out_indices", [1, 2, 3, 4])
        values["backbone_config"] = {"model_type": "timm_backbone", "backbone": values.pop("backbone")}
        values["backbone_config"]["out_indices"] = stages
    with tempfile.TemporaryDirectory() as folder:  # only a file's keys can change its class, as Ministral's do
        Path(folder, FILE_NAME).write_text(json.dumps(values))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    backbone: Any = getattr(config, "backbone_config", None)
    if getattr(backbone, "model_type", None) == "timm_backbone":
        notes.append("the backbone is not described in the file, so any attention in it is left out")
        config.backbone_config = transformers.ResNetConfig(out_indices=list(backbone.out_indices))
    return config


def _model_class(config: Any) -> Any:
    """Returns the class that the file names, else the model without a head."""
    listed: list[str] = []
    for table in (modeling_auto.MODEL_MAPPING_NAMES, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        entry = table.get(config.model_type, ())
        listed += [entry] if isinstance(entry, str) else entry
    stem = type(config).__name__.removesuffix("Config")
    for name in (*(config.architectures or [])[:1], *listed, f"{stem}Model", f"{stem}ForConditionalGeneration"):
        if getattr(kind := getattr(transformers, name, None), "config_class", None) is type(config):
            return kind
    if not listed:
        raise NotAsked(f"Transformers has no model class for {type(config).__name__}", expected=True)
    return getattr(transformers, listed[0])  # some configs are for another family's classes


def _build(config: Any) -> Any:
    kind = _model_class(config)
    config._attn_implementation = config._experts_implementation = "eager"
    with no_init_weights():
        model = built(lambda: kind(config))
    for module in model.modules():  # only now, since some layers look the name up in a table of their own
        if isinstance(getattr(module, "config", None), transformers.PreTrainedConfig):
            module.config._attn_implementation = _NAME
    return model


class _Run:
    """Runs a model, and then each model inside it that this did not reach, such as a vision tower."""

    def __init__(self, model: Any, notes: list[str]) -> None:
        self.calls: list[WatchedCall] = []
        self._notes, self._watcher = notes, Watcher()
        self._modules = dict(model.named_modules())
        self._parts = {
            path: module for path, module in self._modules.items() if isinstance(module, transformers.PreTrainedModel)
        }
        self._entered: set[str] = set()
        transformers.AttentionInterface.register(_NAME, self._attention)
        transformers.AttentionMaskInterface.register(_NAME, _mask)
        for path, module in self._modules.items():
            module.register_forward_pre_hook(lambda *_, path=path: self._enter(path))

        errors: dict[str, Exception] = {}
        for path, part in self._parts.items():
            reached = set(self._entered)
            if not any(f"{one}.".startswith(f"{path}.") for one in reached):
                try:
                    self.calls += self._part_calls(part, is_tower=medium_of(model) == "text" != medium_of(part))
                except Exception as error:
                    errors[path] = error
                    self._entered = reached
        # A model that failed as a whole is known from its parts only if no part that reads text failed too.
        innermost = (path for path in errors if not any(one.startswith(f"{path}.") for one in self._parts))
        lost_text = any(path and medium_of(self._parts[path]) == "text" for path in innermost)
        if "" in errors and (lost_text or all(call.layer.tower for call in self.calls)):
            raise errors[""]

    def layers(self) -> list[Layer]:
        named = {path: type(module).__name__ for path, module in self._modules.items()}
        named = {path: name for path, name in named.items() if name.endswith("Attention")}
        if not self.calls and named:
            raise NotAsked("its attention is not one softmax between two products")
        seen = {call.path.rsplit(".", up)[0] for call in self.calls for up in range(call.path.count(".") + 1)}
        if idle := sorted({name for path, name in named.items() if path not in seen}):
            self._notes.append(f"the run saw no plain attention in some layers, which are left out: {', '.join(idle)}")
        if any(call.own for call in self.calls):
            self._notes.append("some layers compute attention themselves, so a window or a scale there goes unseen")
        layers = list(dict.fromkeys(call.layer for call in self.calls))
        self._notes += filter(None, map(scale_note, layers))
        self._notes += (chunk_note(layer.chunk) for layer in layers if layer.chunk)
        return layers

    def _enter(self, path: str) -> None:
        self._watcher.path = path
        self._entered.add(path)

    def _forward(self, part: Any, larger: bool) -> list[WatchedCall]:
        self._watcher.calls = []
        with torch.no_grad(), self._watcher:
            part(**inputs_for(part, larger))
        return self._watcher.calls

    def _part_calls(self, part: Any, is_tower: bool) -> Iterator[WatchedCall]:
        calls = self._forward(part, larger=False)
        medium = medium_of(part)
        # A length is fixed if larger inputs do not change it.
        again = self._forward(part, larger=True) if calls and medium != "text" else []
        if len(again) > len(calls):
            self._notes.append(f"some {medium} layers attend inside parts of their input, which needs --varlen")
        decodes = any(call.layer.causal and self._has_cache(call.path) for call in calls)
        for index, call in enumerate(calls):
            layer, other = call.layer, again[index] if len(again) == len(calls) else None
            cross = layer.cross or (not layer.causal and call.queries != call.keys)
            heads = self._own_heads(call) if call.own else None
            side = re.search(r"(en|de)coder", call.path) if part.config.is_encoder_decoder else None
            prefix = f"{medium} " if is_tower else f"{side[0]} " if side and not cross else ""
            layer = replace(
                layer,
                name=prefix + ("cross" if cross else layer.name),
                heads=heads or layer.heads,
                kv_heads=heads or layer.kv_heads,
                causal=layer.causal and not cross,
                cross=cross,
                tower=is_tower,
                decodes=decodes and (layer.causal or cross),
                context=_context(self._enclosing(call.path)[-1].config),
                tokens=call.queries if other and other.queries == call.queries else None,
                source_tokens=call.keys if cross and other and other.keys == call.keys else None,
            )
            if layer.causal and call.keys > call.queries:
                self._notes.append("compressed or added keys are not plain attention: only the tokens' own keys count")
            yield replace(call, layer=layer)
        depth = getattr(part.config.get_text_config(), "num_hidden_layers", None)
        if medium == "text" and isinstance(depth, int) and 0 < len(calls) < depth:
            others = counted(depth - len(calls), "layer")
            self._notes.append(f"{others} of {depth} made no call of softmax attention, and will not be tuned")

    def _own_heads(self, call: WatchedCall) -> int | None:
        """A layer that attends inside windows may fold them into its heads, so its own count is the better one."""
        for path in (call.path, call.path.rpartition(".")[0]):
            for name in ("num_heads", "num_attention_heads"):
                if isinstance(heads := getattr(self._modules[path], name, None), int) and call.layer.heads % heads == 0:
                    return heads
        return None

    def _enclosing(self, path: str) -> list[Any]:
        return [part for name, part in self._parts.items() if not name or f"{path}.".startswith(f"{name}.")]

    def _has_cache(self, path: str) -> bool:
        return any(
            _CACHES & inspect.signature(part.forward).parameters.keys()
            or part.config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
            for part in self._enclosing(path)
        )

    def _attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **given: Any
    ) -> tuple[Tensor, None]:
        """Implements Transformers' attention interface. As in eager attention, only the mask hides keys."""
        if any(given.get(name) is not None for name in ("indices", "block_indices")):
            self._notes.append("an indexer picks each query's keys, which is not plain attention: all keys count")
        rank, rotary = getattr(module, "kv_lora_rank", None), getattr(module, "qk_rope_head_dim", 0)
        bias = given.get("position_bias")
        learned = bias is not None and bool(marks_of(bias) or bias.any())  # T5's cross-attention gets zeros
        edited = attention_mask is not None and not hasattr(attention_mask, "flashgen_unedited")
        model_mask = (
            "edited" if edited or (bias is not None and not learned) else attention_mask is not None and "padding"
        )
        out = self._watcher.record(
            query,
            key,
            value,
            attention_mask,
            scale=float(given.get("scaling") or 0),
            softcap=float(given.get("softcap") or 0),
            sinks=any(sinks is not None for sinks in (given.get("s_aux"), given.get("sinks"))),
            bias=learned,
            cross="Cross" in type(module).__name__ or getattr(module, "is_cross_attention", False),
            latent=rank and key.shape[-1] != rank + rotary and (rank + rotary, rank),
            model_mask=model_mask,
        )
        return out.transpose(1, 2).contiguous(), None


def _mask(mask_function: Callable[..., Tensor] = masking_utils.causal_mask_function, **given: Any) -> Tensor:
    """Implements Transformers' mask interface: eager attention's mask, marked with how far it reaches."""
    mask = masking_utils.eager_mask(mask_function=mask_function, **given | {"allow_is_bidirectional_skip": False})
    try:
        reach = _reach(mask_function)
    except IndexError:  # the function reads an array of the run's own length
        span = given.get("local_size")
        reach = Reach((span - 1, 0) if span else None)
    mask.flashgen_marks, mask.flashgen_unedited = frozenset([reach]), True
    return mask


def _reach(function: Callable[..., Tensor]) -> Reach:
    zero = torch.tensor(0)

    def extent(query: int, direction: int) -> int:
        """Returns how many keys the query sees on one side, or -1 if there is no limit."""

        def sees(distance: int) -> bool:
            return bool(function(zero, zero, torch.tensor(query), torch.tensor(query + direction * distance)))

        if not sees(1):
            return 0
        return -1 if sees(_FAR // 2) else bisect.bisect(range(1, _FAR // 2), False, key=lambda far: not sees(far))

    left, right = extent(_FAR, -1), extent(_FAR, 1)
    if left >= 0 and extent(_FAR - left, -1) == 0 and (before := extent(_FAR - left - 1, -1)) > 0:
        return Reach(chunk=before + 1)
    return Reach((left, right) if left >= 0 or right > 0 else None)


def _context(config: Any) -> int | None:
    try:
        return ConfigSection("", vars(config), ModelFamily(), []).size("max_position_embeddings")
    except ArgumentError:  # -1 means that there is no limit
        return None
