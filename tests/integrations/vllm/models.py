"""Tiny random models, and the arguments of an engine that is small enough for the emulator."""

import torch
import transformers
from vllm.model_executor.models import registry

registry._run_in_subprocess = lambda inspect: inspect()  # that process would import vLLM again, to keep CUDA out

SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 4096, "initializer_range": 0.3}
ENGINE = {
    "attention_backend": "FLASHGEN",
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 2**18,
    "block_size": 16,
    "max_model_len": 64,
    "max_num_batched_tokens": 24,
    "max_num_seqs": 4,
}


def saved(folder, kind, auto=transformers.AutoModelForCausalLM, **changes):
    """Returns the model, with eager attention."""
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **SIZES | changes), attn_implementation="eager")
    model.save_pretrained(folder)
    return model.eval()
