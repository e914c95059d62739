"""`generate_batch` gives eager attention's tokens."""

import pytest
import torch
import transformers
from transformers.generation.continuous_batching import cache, initialization

from flashgen.errors import ArgumentError
from flashgen.integrations import transformers_batching
from flashgen.integrations.transformers import register
from tests.integrations.models import WINDOW, assert_batches_as_eager, generate_batch, tiny

register()

# Transformers pads each step for a compiled graph as it does for a CUDA graph.
PADDED = {"decode_compile_config": transformers.CompileConfig(fullgraph=False, mode=None, backend="aot_eager")}
PADDED |= {"q_padding_interval_size": 4, "kv_padding_interval_size": 16, "max_blocks_per_request": 4}
GREEDY = transformers.GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1)
slow = pytest.mark.slow


@pytest.mark.parametrize("name", ["llama", "mistral", *(pytest.param(n, marks=slow) for n in ("gemma2", "gpt_oss"))])
def test_chunks_and_decodes_run_as_ragged_batches(name, calls):
    assert_batches_as_eager(name)
    assert {call["function"] for call in calls[2:]} == {"attention_varlen"}  # the first two measure the cache
    assert ((WINDOW - 1, 0) in {call["window"] for call in calls[2:]}) == (name != "llama")


@pytest.mark.parametrize("name", ["llama", pytest.param("gemma2", marks=slow)])
def test_a_padded_batch(name, calls, monkeypatch):
    """It decodes in place, unless a sliding layer's cache, which has no block table, rules that out."""
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert_batches_as_eager(name, **PADDED, max_requests_per_batch=4)
    lengths = [call["cache_seqlens"] for call in calls[2:] if call["block_table"] is not None]
    assert any(one[-1] == -1 for one in lengths) if name == "llama" else not lengths  # -1 is an idle slot
    assert name == "llama" or any(call["cu_seqlens_q"][-1] < len(call["q"]) for call in calls[2:])


@slow
def test_a_compiled_step_decodes_in_place(calls):
    torch.compiler.reset()
    models = tiny("llama", num_hidden_layers=1), tiny("llama", "eager", num_hidden_layers=1)
    ours = generate_batch(models[0], [[5, 6, 7]], **PADDED)
    assert calls[-1]["function"] == "attention_with_kvcache"
    torch.testing.assert_close(ours, generate_batch(models[1], [[5, 6, 7]]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name, how, fast", [("llama", "fgen", True), ("mistral", "fgen", True), ("llama", "sdpa", False)]
)
def test_a_gpu_gets_the_defaults_of_flash_attn(name, how, fast, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(initialization, "get_accelerator_graph_name", lambda: "CUDAGraph")
    given = tiny(name, how).config, transformers.ContinuousBatchingConfig(), None, torch.device("cuda")
    config = initialization.resolve_continuous_batching_config(*given)
    assert (config.use_cuda_graph, config.use_async_batching) == ((fast, fast), fast)
    assert bool(config.max_blocks_per_request) == (fast and name == "llama")


@pytest.mark.parametrize("settings", [{}, {"use_cuda_graph": True, "use_async_batching": False}])
def test_a_model_on_the_host_is_never_captured(settings, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(initialization, "get_accelerator_graph_name", lambda: "CUDAGraph")
    given = transformers.ContinuousBatchingConfig(**settings)
    config = tiny("llama").init_continuous_batching(GREEDY, given).continuous_batching_config
    assert not (any(config.use_cuda_graph) or config.use_async_batching or config.max_blocks_per_request)
    assert given == transformers.ContinuousBatchingConfig(**settings)


def test_a_layer_that_changes_the_caches_values_does_not_decode_in_place():
    """The changed rows would be appended, and the old ones read unchanged."""
    settings = transformers.ContinuousBatchingConfig(num_blocks=8, page_size=4, max_blocks_per_request=2)
    settings.max_batch_tokens = 8
    [result] = tiny("diffllama").generate_batch([[5, 6]], GREEDY, settings).values()
    assert "max_blocks_per_request=0" in result.error
    assert_batches_as_eager("diffllama", max_blocks_per_request=0)


def test_the_text_models_implementation_decides():
    """With no mask, eager attention would mix the requests."""
    model = tiny("llama")
    model.config.text_config = tiny("llama", "eager").config
    with pytest.raises(ValueError, match="fgen is not supported"):
        model.init_continuous_batching(GREEDY)


@pytest.mark.parametrize("path", ["cache.PagedAttentionCache.update", "cache.Renamed.update", "moved.Cache.update"])
def test_another_version_of_transformers_is_refused_and_left_working(path, monkeypatch):
    def update(self, states, layer_idx):
        pass

    monkeypatch.setattr(cache.PagedAttentionCache, "update", update)
    monkeypatch.setattr(transformers_batching, "_changed", [])
    transformers_batching._wrap(path, transformers_batching._update_and_tell)
    assert cache.PagedAttentionCache.update is update
    with pytest.raises(ArgumentError, match=f"has changed {path}. Install Transformers 5.27"):
        tiny("llama").init_continuous_batching(GREEDY)


def test_other_implementations_are_unchanged(calls):
    model = tiny("llama", "eager")
    assert len(generate_batch(model, [[5, 6, 7]])[0][0]) == 3
    assert not calls and model.config._attn_implementation == "eager"
