"""What a causal model's attention modules say of themselves. Nothing is run, and none of flashgen's code is used."""

import inspect
import re
from typing import NamedTuple

import torch
import transformers
from transformers.initialization import no_init_weights


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    causal: bool
    keys: int | None  # in a window, with the query's own
    softcap: float
    sinks: bool
    latent: tuple[int, int] | None
    added: str | None  # "alibi" or "bias"


_LINEAR = re.compile("Delta|Lightning|Linear|Rwkv")
_ELSEWHERE = re.compile("vision|visual|audio|image|vqmodel|cross_?att|encoder_attn|whisper")
_OUTPUTS = "o_proj", "out_proj", "dense"
# The modules do not show these facts, which are from the models' source.
_ADDED = {"bloom": "alibi", "mpt": "alibi"}
_ADDED |= dict.fromkeys(("cpmant", "doge", "prophetnet", "xlnet", "inkling_text"), "bias")
_ADDED |= dict.fromkeys(("inkling2_text", "inkling2_loop_text"), "bias")
_CAUSAL = {"bloom", "doge", "git", "gpt_neox_japanese", "mpt", "openai-gpt", "prophetnet"}


def causal_model(config):
    """Returns the language model on the meta device."""
    with torch.device("meta"), no_init_weights():
        try:
            return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        except (ImportError, AttributeError):  # a tower needs timm, or the class takes only the decoder's config
            if config.model_type.startswith("musicgen"):
                return getattr(transformers, type(config).__name__.replace("Config", "ForCausalLM"))(config.decoder)
            return transformers.AutoModelForCausalLM.from_config(config.get_text_config(), attn_implementation="eager")


def self_attention(model, model_type):
    """Returns the shapes of the language model's softmax self-attention."""
    return {
        _shape(module, path, model, model_type)
        for path, module in model.named_modules()
        if _is_attention(module) and not _ELSEWHERE.search(path) and not any(map(_is_attention, module.children()))
    }


def _is_attention(module):
    name = type(module).__name__
    return hasattr(module, "kv_b_proj") or (name.endswith("Attention") and not _LINEAR.search(name))


def _first(module, *names):
    return next((found for name in names if (found := getattr(module, name, None)) is not None), None)


def _shape(module, path, model, model_type):
    heads = _first(module, "num_heads", "num_attention_heads", "num_attn_heads", "n_heads", "n_head")
    head_dim = _first(module, "qk_head_dim", "head_dim", "attention_head_size", "head_size", "dim_head", "d_head")
    head_dim = head_dim or module.split_size // heads
    value_dim = _first(module, "v_head_dim") or head_dim
    heads = heads or _first(module, *_OUTPUTS).in_features // value_dim
    latent = None
    if hasattr(module, "kv_b_proj"):
        kv_heads, latent = heads, (module.kv_a_proj_with_mqa.out_features, module.kv_b_proj.in_features)
    elif isinstance(getattr(module, "k_proj", None), torch.nn.Linear):
        kv_heads = module.k_proj.out_features // head_dim
    elif model_type == "jetmoe":  # it copies its keys for each expert, in an order that is not that of grouped heads
        kv_heads = module.num_key_value_heads * module.top_k
    else:
        kv_heads = _first(module, "num_kv_heads", "kv_heads") or heads // getattr(module, "num_key_value_groups", 1)
    causal = model_type in _CAUSAL or any(getattr(module, name, False) for name in ("is_causal", "is_decoder"))
    softcap = (
        "attn_logit_softcapping" in inspect.unwrap(type(module).forward).__code__.co_names
        and module.attn_logit_softcapping
    )
    sinks = any("sink" in name for name, _ in module.named_parameters())
    window = _window(module, path, model)
    return Shape(
        heads, kv_heads, head_dim, value_dim, causal, window, softcap or 0, sinks, latent, _ADDED.get(model_type)
    )


def _window(module, path, model):
    config = getattr(module, "config", model.config)
    kinds, index = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    kind = kinds and index is not None and kinds[index]
    if kind in ("full_attention", "indexed_attention"):
        return None
    if hasattr(module, "sliding_window"):
        return module.sliding_window
    if kind:
        return config.sliding_window if "sliding" in kind else None
    if config.model_type == "gpt_neo":  # the last row of its own mask
        return config.window_size if model.get_submodule(path.rpartition(".")[0]).attention_type == "local" else None
    if model.config.model_type == "blt":  # the whole model makes the masks of its local parts
        return model.config.local_attention_window_len if "local_" in path else getattr(config, "sliding_window", None)
    slides = "create_sliding_window_causal_mask" in vars(inspect.getmodule(module))
    return config.sliding_window if slides else None
