"""The drop-ins trace into one graph, which gives what they give uncompiled."""

import pytest
import torch
import transformers

from flashgen.integrations import flash_attn as fa
from flashgen.integrations.sdpa import scaled_dot_product_attention as sdpa
from flashgen.integrations.transformers import register
from tests.integrations.models import assert_close, generate, padding, tiny, tokens

register()


def compiled(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def masked_sdpa(q, kv):
    return sdpa(q.transpose(1, 2), *kv.transpose(1, 3).unbind(2), q[0, :, 0, 0] > 0, enable_gqa=True)


def broadcast_sdpa(q, kv):
    return sdpa(q.movedim(1, -2)[None], kv[0, :, 0, 0], kv[0, :, 1, 0], is_causal=True)


def dense(q, kv):
    out, lse, _ = fa.flash_attn_kvpacked_func(q, kv, causal=True, return_attn_probs=True)
    return out * lse.mean()


def varlen(q, kv):
    offsets = torch.arange(3, dtype=torch.int32) * q.shape[1]
    lengths = offsets, offsets, q.shape[1], q.shape[1]
    return fa.flash_attn_varlen_kvpacked_func(q.flatten(0, 1), kv.flatten(0, 1), *lengths, causal=True)


@pytest.mark.parametrize(
    "function", [masked_sdpa, *(pytest.param(f, marks=pytest.mark.slow) for f in (broadcast_sdpa, dense, varlen))]
)
def test_one_graph_serves_every_length(function):
    graph = compiled(function, dynamic=True)
    for length, stance in ((5, "default"), (11, "fail_on_recompile")):
        tensors = (
            torch.randn(2, length, 2, 16, requires_grad=True),
            torch.randn(2, length, 2, 1, 16, requires_grad=True),
        )
        with torch.compiler.set_stance(stance):
            outs = graph(*tensors), function(*tensors)
        torch.testing.assert_close(*((out, *torch.autograd.grad(out.square().sum(), tensors)) for out in outs))


@pytest.mark.slow
@pytest.mark.parametrize("num_splits", [0, 1])
def test_appending_to_a_cache(num_splits):
    def step(q, cache, new):
        rows = torch.tensor([2, 0])
        options = {"cache_seqlens": rows + 3, "cache_batch_idx": rows, "cache_leftpad": rows, "num_splits": num_splits}
        return fa.flash_attn_with_kvcache(q, *cache, *new, causal=True, **options), cache

    q, cache, new = torch.randn(2, 1, 2, 16), list(torch.randn(2, 3, 8, 1, 16)), torch.randn(2, 2, 1, 1, 16)
    torch.testing.assert_close(*(run(q, [part.clone() for part in cache], new) for run in (compiled(step), step)))


@pytest.mark.parametrize(
    "name, side, dynamic",
    [("mistral", "left", False)]
    + [
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            ("llama", None, True),
            ("gemma2", "left", True),
            ("bert", "right", True),
            ("modernbert", None, False),
        ]
    ],
)
def test_a_model_keeps_the_fast_forms(name, side, dynamic, calls):
    model = tiny(name).requires_grad_(False)
    out = compiled(model, dynamic=dynamic)(tokens(), attention_mask=padding(side)).logits
    assert_close(out, tiny(name, "eager")(tokens(), attention_mask=padding(side)).logits, padding(side))
    assert len(calls) == 2
    assert all(call.get("mask") is None or call["mask"].shape == (2, 1, 1, 9) for call in calls)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "llama4", "bloom"])
@pytest.mark.filterwarnings("ignore::flashgen.FlashgenWarning")
def test_masks_that_the_compiler_cannot_look_into(name):
    inputs = {"input_ids": tokens(), "use_cache": False}
    if name == "llama":
        inputs["position_ids"] = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])
    with torch.no_grad():
        assert_close(compiled(tiny(name))(**inputs).logits, tiny(name, "eager")(**inputs).logits)


@pytest.mark.slow
def test_compiled_layers_train_on_packed_rows_as_a_ragged_batch(calls):
    inputs = {"input_ids": tokens(1), "labels": tokens(1), "use_cache": False}
    inputs["position_ids"] = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])
    ours, eager = tiny("llama"), tiny("llama", "eager")
    for layer in ours.model.layers:
        layer.forward = compiled(layer.forward)
    torch.testing.assert_close(
        *(torch.autograd.grad(model(**inputs).loss, model.parameters()) for model in (ours, eager))
    )
    assert all(call["cu_seqlens_q"] is not None for call in calls)


@pytest.mark.slow
@pytest.mark.parametrize("name, side", [("llama", None), ("llama", "left"), ("gemma2", None)])
def test_decoding_from_a_static_cache_is_not_compiled_for_each_step(name, side, calls):
    torch.compiler.reset()
    graphs = []
    config = transformers.CompileConfig(
        fullgraph=True, mode=None, backend=lambda graph, _: graphs.append(graph) or graph
    )
    config._compile_all_devices = True
    options = {"attention_mask": padding(side), "cache_implementation": "static"}
    logits = generate(tiny(name), tokens(), 5, compile_config=config, **options)[1]
    assert_close(logits, generate(tiny(name, "eager"), tokens(), 5, **options)[1])
    assert len(graphs) == (1 if name == "llama" else 2)  # a sliding cache counts in an int, which then turns dynamic
    assert calls[-1]["function"] == ("attention" if side else "attention_with_kvcache")


@pytest.mark.slow
def test_a_step_over_a_static_cache_under_inductor(calls):
    model = tiny("llama", num_hidden_layers=1).requires_grad_(False)
    cache = transformers.StaticCache(config=model.config, max_cache_len=20)
    prompt, *steps = tokens().split([7, 1, 1], 1)
    logits = [model(prompt, cache=cache).logits]
    step = compiled(model, "inductor")
    logits += [step(token, cache=cache).logits for token in steps]
    assert_close(torch.cat(logits, 1), tiny("llama", "eager", num_hidden_layers=1)(tokens()).logits)
    assert calls[-1]["function"] == "attention_with_kvcache"
