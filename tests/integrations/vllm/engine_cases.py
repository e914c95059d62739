"""vLLM's own engine, scheduler, page manager, models and GPU model runner, with flashgen on the emulator."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
import transformers
from vllm import LLM
from vllm.distributed import cleanup_dist_env_and_memory

from flashgen.cache import Cache
from flashgen.integrations.vllm.backend import FlashgenMetadataBuilder
from tests.integrations.vllm.models import ENGINE, PROMPTS, assert_same_tokens, saved

slow = pytest.mark.slow
GROUPED = {"num_key_value_heads": 2}


@contextlib.contextmanager
def engine(model, **changes):
    """Yields an engine whose traffic may not build a kernel."""
    llm = LLM(str(model), **ENGINE | changes)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(Cache, "build")
            patch.delattr(Cache, "build_kernel")
            yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


@pytest.fixture
def steps(monkeypatch):
    """The queries and the keys of each request, for each step."""
    seen, build = [], FlashgenMetadataBuilder.build

    def watched(self, prefix, step, *rest):
        seen.append(list(zip(step.query_start_loc.diff().tolist(), step.seq_lens.tolist(), strict=True)))
        return build(self, prefix, step, *rest)

    monkeypatch.setattr(FlashgenMetadataBuilder, "build", watched)
    return seen


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", GROUPED),
        pytest.param("mistral", {**GROUPED, "sliding_window": 20}, marks=slow),
        # It has two groups of layers, of which one has a window.
        pytest.param("gemma2", {"head_dim": 16, "sliding_window": 20, "attn_logit_softcapping": 2.0}, marks=slow),
    ],
)
def test_chunked_prefill_mixed_batches_and_a_shared_prefix(tmp_path, steps, kind, config):
    model = saved(tmp_path, kind, **config)
    with engine(tmp_path) as llm:
        results = assert_same_tokens(llm, model)
    assert results[2].num_cached_tokens == 32
    assert any(1 < queries < keys for step in steps for queries, keys in step)
    assert any(min(step)[0] == 1 < max(step)[0] for step in steps)


@slow
def test_a_compiled_model(tmp_path):
    model = saved(tmp_path, "llama", **GROUPED)
    compiled = {"mode": "DYNAMO_TRACE_ONCE", "backend": "aot_eager", "cudagraph_mode": "NONE"}
    with engine(tmp_path, enforce_eager=False, compilation_config=compiled) as llm:
        assert_same_tokens(llm, model)


@slow
def test_speculation_by_n_grams(tmp_path, steps):
    model = saved(tmp_path, "llama", **GROUPED, vocab_size=8, pad_token_id=0)
    speculation = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    with engine(tmp_path, speculative_config=speculation) as llm:
        assert_same_tokens(llm, model, [[*range(8), 1, 2], [3, 4, 5, 3, 4]], tokens=12)
    assert any(queries == 4 and keys > 10 for step in steps for queries, keys in step)


@slow
def test_latent_attention(tmp_path):
    dims = {"kv_lora_rank": 256, "qk_rope_head_dim": 64, "qk_nope_head_dim": 16, "v_head_dim": 24, "q_lora_rank": 16}
    model = saved(tmp_path, "deepseek_v3", **dims, num_key_value_heads=4, first_k_dense_replace=2)
    names = {"attention_backend": "FLASHGEN_MLA", "attention_config": {"mla_prefill_backend": "FLASHGEN"}}
    with engine(tmp_path, **names, kv_cache_memory_bytes=2**19) as llm:
        assert assert_same_tokens(llm, model)[2].num_cached_tokens == 32


@slow
def test_an_encoder(tmp_path):
    model = saved(tmp_path, "bert", transformers.AutoModel)
    transformers.BertTokenizer(vocab={f"{token}": token for token in range(100)}).save_pretrained(tmp_path)
    with engine(tmp_path, runner="pooling", skip_tokenizer_init=False, max_num_batched_tokens=64) as llm:
        results = llm.embed([{"prompt_token_ids": prompt} for prompt in PROMPTS], use_tqdm=False)
    for prompt, result in zip(PROMPTS, results, strict=True):
        expected = torch.nn.functional.normalize(model(torch.tensor([prompt])).last_hidden_state[0, 0], dim=0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), expected, atol=1e-4, rtol=0)


@slow
def test_a_trained_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)
    prefix = "You are a helpful assistant, and you answer each question in one short sentence.\n"
    questions = "The capital of France is", "The largest planet is"
    prompts = transformers.AutoTokenizer.from_pretrained(name)([prefix + text for text in questions]).input_ids
    with engine(name, dtype="float16", max_model_len=32, max_num_batched_tokens=16, kv_cache_memory_bytes=2**21) as llm:
        assert assert_same_tokens(llm, model, prompts, tokens=3)[1].num_cached_tokens == 16


@slow
def test_a_spawned_server_is_recorded_and_tuned_and_then_runs_strictly(tmp_path):
    saved(tmp_path, "llama", **GROUPED)
    serve = [sys.executable, "-m", __name__, tmp_path]
    spawned = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    subprocess.run(serve, env=os.environ | spawned | {"FLASHGEN_RECORD": str(tmp_path / "log")}, check=True)

    new_cache = os.environ | {"FLASHGEN_CACHE": str(tmp_path / "cache")}
    tune = [sys.executable, "-m", "flashgen", "tune", "--problems", tmp_path / "log", "--trials", "1"]
    subprocess.run(tune, env=new_cache, check=True)
    subprocess.run(serve, env=new_cache | {"FLASHGEN_STRICT": "1"}, check=True)


if __name__ == "__main__":
    with engine(sys.argv[1]) as served:
        assert_same_tokens(served, transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]))
