"""Tiny random models, an engine that is small enough for the emulator, and the comparison of their tokens."""

import torch
import transformers
from vllm import SamplingParams
from vllm.model_executor.models import registry

registry._run_in_subprocess = lambda inspect: inspect()  # that process would import vLLM again, to keep CUDA out

SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 4096, "initializer_range": 0.3}
PREFIX = list(range(3, 36))  # two pages and a row
PROMPTS = [[5, 6, 7], [*PREFIX, 40, 41, 42, 43], [*PREFIX, 7, 7]]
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


def assert_same_tokens(llm, model, prompts=PROMPTS, tokens=5):
    """Returns vLLM's results."""
    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([prompt])
        for _ in range(tokens):
            ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
        assert list(result.outputs[0].token_ids) == ids[0, -tokens:].tolist()
    return results
