"""Lists what each `model_type` implies: defaults for keys that its files may omit, and facts that have no key."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Role = Literal["decoder", "encoder", "causal encoder", "encoder-decoder"]


@dataclass(frozen=True)
class ModelFamily:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    role: Role = "decoder"
    spellings: Mapping[str, str] = field(default_factory=dict)  # keys that only this family spells its own way
    sinks: bool = False
    alibi: bool = False
    bias: bool = False  # whether self-attention adds a learned bias to the scores
    scale: float | None = None
    class_tokens: int = 0  # how many tokens a vision tower adds to its patches
    caveat: str = ""  # what is not plain attention, in every model of the family
    unsupported_reason: str = ""  # why there is nothing to tune

    def having(self, **defaults: Any) -> "ModelFamily":
        return replace(self, defaults={**self.defaults, **defaults})


def _shape(layers: int, heads: int, width: int, kv_heads: int | None = None, **traits: Any) -> ModelFamily:
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "hidden_size": width}
    return ModelFamily({**sizes, "num_key_value_heads": kv_heads}, **traits)


_LATENT = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512}
_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096}
_QWEN = _shape(32, 32, 4096, 32).having(**_QWEN_WINDOW, max_window_layers=28)
_QWEN_VL = _shape(80, 64, 8192, 8).having(**_QWEN_WINDOW, max_window_layers=80)
_QWEN_HYBRID = {"head_dim": 256, "full_attention_interval": 4}
_GEMMA = _shape(26, 8, 2304, 4).having(head_dim=256, sliding_window=4096, query_pre_attn_scalar=256)
_BERT = _shape(12, 12, 768, role="encoder")
_PATCHES = _BERT.having(image_size=224, patch_size=16)
_T5 = _shape(6, 8, 512, role="encoder-decoder", bias=True, scale=1.0).having(head_dim=64)

FAMILIES: dict[str, ModelFamily] = {
    **dict.fromkeys(("llama", "granite", "granitemoe", "olmo", "olmo2"), _shape(32, 32, 4096)),
    "llama4_text": _shape(48, 40, 5120, 8).having(head_dim=128, attention_chunk_size=8192, no_rope_layer_interval=4),
    "mistral": _shape(32, 32, 4096, 8).having(sliding_window=4096),
    "mixtral": _shape(32, 32, 4096, 8),
    "qwen2": _QWEN,
    "qwen2_moe": _shape(24, 16, 2048, 16).having(**_QWEN_WINDOW, sliding_window_pattern=2),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text"), _QWEN_VL),
    "qwen3": _QWEN.having(head_dim=128),
    "qwen3_moe": _shape(24, 32, 2048, 4).having(**_QWEN_WINDOW),
    "qwen3_next": _shape(48, 16, 2048, 2).having(**_QWEN_HYBRID),
    "qwen3_5_text": _shape(32, 16, 4096, 4).having(**_QWEN_HYBRID),
    "qwen3_5_moe_text": _shape(40, 16, 2048, 2).having(**_QWEN_HYBRID),
    "gemma": _shape(28, 16, 3072, 16).having(head_dim=256),
    "gemma2": _GEMMA.having(sliding_window_pattern=2, attn_logit_softcapping=50.0),
    "gemma3_text": _GEMMA.having(sliding_window_pattern=6),
    "gemma4_text": _shape(30, 8, 2304, 4, scale=1.0).having(
        head_dim=256, global_head_dim=512, sliding_window=512, sliding_window_pattern=6
    ),
    "gpt_oss": _shape(36, 64, 2880, 8, sinks=True).having(head_dim=64, sliding_window=128, sliding_window_pattern=2),
    "deepseek_v2": _shape(32, 32, 4096).having(**_LATENT),
    "deepseek_v3": _shape(61, 128, 7168).having(**_LATENT),
    "deepseek_v32": _shape(
        61, 128, 7168, caveat="an indexer picks each query's keys, which is not plain attention: all keys are tuned for"
    ).having(**_LATENT),
    "deepseek_v4": _shape(
        43, 64, 4096, 1, sinks=True, caveat="compressed KV is not plain attention: only the sliding window is tuned"
    ).having(head_dim=512, sliding_window=128),
    "cohere2": _shape(40, 64, 8192).having(sliding_window=4096, sliding_window_pattern=4),
    "olmo3": _shape(32, 32, 4096).having(sliding_window=4096, sliding_window_pattern=4),
    "jamba": _shape(32, 32, 4096, 8).having(attn_layer_period=8, attn_layer_offset=4),
    "phi3": _shape(32, 32, 3072),
    "falcon": _shape(32, 71, 4544).having(multi_query=True),
    "gpt2": _shape(12, 12, 768),
    "gpt_bigcode": _shape(12, 12, 768).having(multi_query=True),
    "gpt_neo": _shape(
        24, 16, 2048, scale=1.0, spellings={"sliding_window": "window_size", "layer_types": "attention_layers"}
    ).having(sliding_window=256, layer_types=["global", "local"] * 12),
    "bloom": _shape(2, 8, 64, alibi=True),
    "mpt": _shape(24, 16, 2048).having(alibi=True),
    # Encoders
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "wav2vec2", "siglip_text_model"), _BERT),
    "distilbert": _BERT.having(num_hidden_layers=6),
    "mpnet": replace(_BERT, bias=True),
    "modernbert": _BERT.having(num_hidden_layers=22, local_attention=128, global_attn_every_n_layers=3),
    "clip_text_model": _shape(12, 8, 512, role="causal encoder"),
    **dict.fromkeys(("t5", "mt5"), _T5),
    "bart": _shape(12, 16, 1024, role="encoder-decoder"),
    "whisper": _shape(4, 6, 384, role="encoder-decoder", scale=1.0).having(max_source_positions=1500),
    # Vision and audio towers
    "siglip_vision_model": _PATCHES,
    "vit": replace(_PATCHES, class_tokens=1),
    "dinov2": replace(_PATCHES, class_tokens=1).having(patch_size=14),
    "clip_vision_model": replace(_PATCHES, class_tokens=1).having(patch_size=32),
    "llama4_vision_model": _shape(34, 16, 768, role="encoder", class_tokens=1).having(image_size=448, patch_size=14),
    "gemma4_vision": _shape(16, 12, 768, role="encoder", scale=1.0).having(head_dim=64),
    "qwen2_vl_vision": _shape(32, 16, 1280, role="encoder", spellings={"hidden_size": "embed_dim"}),
    "qwen2_5_vl_vision": _shape(
        32, 16, 3584, role="encoder", caveat="most layers attend inside squares of patches, which needs --varlen"
    ),
    **dict.fromkeys(("qwen3_5_vision", "qwen3_5_moe_vision"), _shape(27, 16, 1152, role="encoder")),
    "gemma4_audio": ModelFamily(unsupported_reason="its chunks with relative positions are not plain attention"),
    # Some of these have a `num_heads` all the same.
    **dict.fromkeys(
        ("mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm"), ModelFamily(unsupported_reason="it is a recurrent model")
    ),
}

# These towers come from another family. The table is for files whose nested section has no `model_type`.
_BORROWED = {("gemma3", "vision"): "siglip", ("llava", "vision"): "clip", ("llava", "text"): "llama"}


def family_name(model_type: str, part: str) -> str | None:
    """Returns the key in FAMILIES for one part ("text", "vision" or "audio") of a model type."""
    stem = _BORROWED.get((model_type, part), model_type)
    return next((name for name in (f"{stem}_{part}", f"{stem}_{part}_model", stem) if name in FAMILIES), None)
