"""Reads one section of a config file, with its keys' alternative spellings and its family's defaults."""

import json
import math
from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

from flashgen.errors import ArgumentError
from flashgen.models.families import ModelFamily
from flashgen.problem import MAX_SIZE

MAX_LAYERS = 4096

_SPELLINGS = {
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "n_kv_heads", "attn_config.kv_n_heads"),
    "hidden_size": ("n_embd", "n_embed", "d_model", "dim", "embed_dim"),
    "head_dim": ("d_kv",),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "depth", "encoder_layers", "decoder_layers"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "max_target_positions"),
    "layer_types": ("layers_block_type",),
    "alibi": ("attn_config.alibi",),
    "rope_parameters": ("rope_scaling",),
}
# The reader takes these keys, or knows that they leave the attention as it is.
KNOWN_KEYS = {
    *_SPELLINGS,
    *(spelling.rpartition(".")[2] for spellings in _SPELLINGS.values() for spelling in spellings),
    *("attention_chunk_size", "attention_k_eq_v", "attention_multiplier", "attn_layer_offset", "attn_layer_period"),
    *("attn_logit_softcapping", "attn_type", "full_attention_interval", "global_attn_every_n_layers"),
    *("global_head_dim", "is_causal", "kv_lora_rank", "local_attention", "max_window_layers", "multi_query"),
    *("num_global_key_value_heads", "per_layer_config", "qk_nope_head_dim", "query_pre_attn_scalar", "sliding_window"),
    *("sliding_window_pattern", "use_bidirectional_attention", "use_sliding_window", "v_head_dim"),
    *("auto_map", "final_logit_softcapping", "id2label", "label2id", "qk_head_dim", "quantization_config"),
}
# For these, null turns the feature off. For any other key it is the same as leaving the key out.
_NULL_IS_OFF = {"sliding_window", "attn_logit_softcapping", "attention_chunk_size", "num_key_value_heads"}


@dataclass(frozen=True)
class ConfigSection:
    """`name` is the section's key in the file, or empty for the top level. `notes` collects the assumptions."""

    name: str
    values: Mapping[str, Any]
    family: ModelFamily
    notes: list[str]

    def having(self, values: Mapping[str, Any]) -> "ConfigSection":
        return replace(self, values={**self.values, **values})

    def note(self, text: str) -> None:
        if (line := f"{self.name}: {text}" if self.name else text) not in self.notes:
            self.notes.append(line)

    def size(self, key: str, low: int = 1, high: int = MAX_SIZE) -> int | None:
        spelling, value = self._find(key)
        if value is None:
            return None
        number = _number(value)
        if not (low <= number <= high and number.is_integer()):
            raise self.wrong(spelling, value, f"a whole number from {low} to {high}")
        return int(number)

    def real(self, key: str) -> float | None:
        spelling, value = self._find(key)
        if value is not None and not 0 <= _number(value) < math.inf:
            raise self.wrong(spelling, value, "a number, and not negative")
        return None if value is None else _number(value)

    def flag(self, key: str) -> bool | None:
        spelling, value = self._find(key)
        if value not in (None, False, True):
            raise self.wrong(spelling, value, "true or false")
        return None if value is None else bool(value)

    def items(self, key: str) -> list[Any]:
        spelling, value = self._find(key)
        if not isinstance(value, list | None):
            raise self.wrong(spelling, value, "a list")
        self.require_few(spelling, value or [])
        return value or []

    def mapping(self, key: str) -> dict[str, Any]:
        spelling, value = self._find(key)
        if not isinstance(value, dict | None):
            raise self.wrong(spelling, value, "an object")
        return value or {}

    def raw(self, key: str) -> Any:
        return self._find(key)[1]

    def require_few(self, key: str, entries: Sized) -> None:
        """Raises if a value that has one entry per layer has too many."""
        if len(entries) > MAX_LAYERS:
            raise ArgumentError(
                f"{self._path(key)} has {len(entries)} entries, and the limit is {MAX_LAYERS}: shorten it"
            )

    def wrong(self, key: str, value: object, wanted: str) -> ArgumentError:
        return ArgumentError(f"{self._path(key)} is {shortened(json.dumps(value))}: it must be {wanted}")

    def _path(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key

    def _find(self, key: str) -> tuple[str, Any]:
        """Returns the key as the file spells it, and its value. A missing key gets the family's default and a note."""
        for spelling in (self.family.spellings.get(key, key), *_SPELLINGS.get(key, ())):
            value: Any = self.values
            for step in spelling.split("."):
                value = value.get(step) if isinstance(value, Mapping) else None
            if value is not None:
                return spelling, value
        default = None if key in _NULL_IS_OFF and key in self.values else self.family.defaults.get(key)
        if default is not None:
            self.note(f"{key} is not given, so it is the family's default, {json.dumps(default)}")
        return key, default


def shortened(text: str) -> str:
    """Truncates a value from the file for use in a message."""
    return text if len(text) <= 40 else text[:37] + "..."


def _number(value: object) -> float:
    """Returns the value as a number, or NaN if it is not one. Some tools save 32 as 32.0 or "32"."""
    try:
        return float(value) if isinstance(value, int | float | str) and not isinstance(value, bool) else math.nan
    except (ValueError, OverflowError):
        return math.nan
