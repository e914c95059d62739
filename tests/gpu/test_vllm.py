"""vLLM on real hardware, with its compiler and its CUDA graphs. flashgen must be installed, for its entry point."""

import pytest

vllm = pytest.importorskip("vllm", minversion="0.36")
torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")]


@pytest.mark.parametrize("graphs", ["FULL_AND_PIECEWISE", "FULL"])
def test_graphs_give_the_tokens_of_transformers(tmp_path, monkeypatch, graphs):
    from tests.integrations.vllm.models import ENGINE, assert_same_tokens, saved

    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # this process has started CUDA
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "1")
    model = saved(tmp_path, "mistral", num_key_value_heads=2, sliding_window=20)
    options = {"enforce_eager": False, "compilation_config": {"cudagraph_mode": graphs}, "gpu_memory_utilization": 0.2}
    llm = vllm.LLM(str(tmp_path), **ENGINE | options)
    try:
        assert_same_tokens(llm, model, tokens=20)
    finally:
        llm.llm_engine.engine_core.shutdown()
