"""The problems of well-known models."""

import pytest

from flashgen.problem import Problem
from tests.models.configs import DEEPSEEK, GEMMA_3, GEMMA_4, LLAMA, config, problems, said


def layer(heads, kv_heads, head_dim, keys=None, **more):
    window = keys and (keys - 1, 0)
    return {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "window": window, "causal": True, **more}


def hybrid(*shape, keys, **more):
    return [layer(*shape, keys, **more), layer(*shape, **more)]


DECODERS = {
    "Llama-3-8B": (LLAMA, [layer(32, 8, 128)]),
    "Llama-3.1-70B": (config("llama", 64, 8, 8192), [layer(64, 8, 128)]),
    "Llama-3.2-1B": (config("llama", 32, 8, 2048, head_dim=64), [layer(32, 8, 64)]),
    "Llama-3.2-3B": (config("llama", 24, 8, 3072), [layer(24, 8, 128)]),
    "Mistral-7B-v0.1": (config("mistral", 32, 8, 4096, sliding_window=4096), [layer(32, 8, 128, 4096)]),
    "Mistral-7B-v0.3": (config("mistral", 32, 8, 4096, sliding_window=None), [layer(32, 8, 128)]),
    "Qwen2.5-7B": (config("qwen2", 28, 4, 3584, sliding_window=131072, use_sliding_window=False), [layer(28, 4, 128)]),
    "Qwen3-0.6B": (config("qwen3", 16, 8, 1024, head_dim=128), [layer(16, 8, 128)]),
    "Qwen3-8B": (config("qwen3", 32, 8, 4096, head_dim=128), [layer(32, 8, 128)]),
    "Qwen3-32B": (config("qwen3", 64, 8, 5120, head_dim=128), [layer(64, 8, 128)]),
    "Qwen3-Next-80B": (config("qwen3_next", 16, 2, 2048), [layer(16, 2, 256)]),
    "Gemma-2-9B": (config("gemma2", 16, 8, 3584), hybrid(16, 8, 256, keys=4096, softcap=50)),
    "Gemma-2-27B": (config("gemma2", 32, 16, 4608, head_dim=128), hybrid(32, 16, 128, keys=4096, softcap=50)),
    "Gemma-3-4B": (GEMMA_3 | {"vision_config": None}, hybrid(8, 4, 256, keys=1024)),
    "Gemma-3-27B": (
        config("gemma3_text", 32, 16, 5376, head_dim=128, sliding_window=1024),
        hybrid(32, 16, 128, keys=1024),
    ),
    "Gemma-4-31B": (
        GEMMA_4 | {"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True},
        [layer(32, 16, 256, 1024), layer(32, 4, 512)],
    ),
    "gpt-oss-20b": (config("gpt_oss", 64, 8, 2880), hybrid(64, 8, 64, keys=128, sinks=True)),
    "DeepSeek-V4-Flash": (config("deepseek_v4", 64, 1, 4096), [layer(64, 1, 512, 128, sinks=True)]),
    "Llama-4-Scout": (config("llama4_text", 40, 8, 5120), [layer(40, 8, 128)]),
    "Phi-3-mini-4k": (config("phi3", 32, 32, 3072, sliding_window=2047), [layer(32, 32, 96, 2047)]),
    "Falcon-7B": ({"model_type": "falcon", "num_attention_heads": 71, "hidden_size": 4544}, [layer(71, 1, 64)]),
    "GPT-2": ({"model_type": "gpt2", "n_head": 12, "n_embd": 768}, [layer(12, 12, 64)]),
}


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_gets_prefill_and_decode_for_each_kind_of_layer(read, name):
    file, layers = DECODERS[name]
    phases = {"seqlen_q": 8192}, {"seqlen_q": 1, "seqlen_k": 8192, "kvcache": True}
    expected = [Problem(**shape, **phase, dtype="bf16") for shape in layers for phase in phases]
    assert problems(read(file), seqlen_q=8192) == expected


def test_deepseek_v3_decodes_in_the_absorbed_form(read):
    common = {"heads": 128, "seqlen_k": 1024, "dtype": "bf16", "causal": True}
    assert problems(read(DEEPSEEK), seqlen_q=1024) == [
        Problem(**common, seqlen_q=1024, head_dim=192, value_dim=128),
        Problem(**common, seqlen_q=1, kv_heads=1, head_dim=576, value_dim=512, kvcache=True, shared_kv=True),
    ]


def test_modernbert_looks_both_ways_and_does_not_decode(read):
    found = problems(read(config("modernbert", 12, None, 768, local_attention=128)), seqlen_q=512)
    common = {"heads": 12, "seqlen_q": 512, "head_dim": 64, "dtype": "bf16"}
    assert found == [Problem(**common), Problem(**common, window=(64, 64))]


def test_chunks_are_not_a_window(read):
    found = problems(read(DECODERS["Llama-4-Scout"][0]), seqlen_q=32768)
    assert [(problem.seqlen_q, problem.seqlen_k) for problem in found] == [
        (8192, 8192),
        (1, 8192),
        (32768, 32768),
        (1, 32768),
    ]
    assert not any(problem.window for problem in found)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("Llama-4-Scout", "chunks of 8192 are not a window"),
        ("DeepSeek-V4-Flash", "compressed KV is not plain attention"),
        ("Qwen3-Next-80B", "36 of 48 layers are 'linear_attention'"),
    ],
)
def test_what_is_not_plain_attention_is_said(read, name, words):
    assert said(read(DECODERS[name][0]), words)
