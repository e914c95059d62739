"""`append_kv`, `merge_states` and the options for engines, under autograd and torch.compile."""

import pytest
import torch

import flashgen
from flashgen.errors import ArgumentError


def attend(q, k, v):
    """Returns float64 attention and its LSE, for (..., rows, heads, dim) tensors."""
    scores = torch.einsum("...qhd,...khd->...hqk", q.double(), k.double()) / q.shape[-1] ** 0.5
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1), v.double()), scores.logsumexp(-1)


def gradients(results, leaves):
    torch.manual_seed(1)
    return torch.autograd.grad(sum((x * torch.randn(x.shape)).sum() for x in results), leaves)


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(("layout", "wrap"), [("bshd", compiled), ("bhsd", None), ("packed", None)])
def test_gradients_pass_through_a_merge(layout, wrap):
    leaves = q, k, v = [torch.randn(2, 5, 3, 4)[0 if layout == "packed" else ...].requires_grad_() for _ in "qkv"]
    states = [attend(q, k[..., keys, :, :], v[..., keys, :, :]) for keys in (slice(2), slice(2, 5))]
    outs, lses = ([x.float() for x in results] for results in zip(*states, strict=True))
    outs.append(torch.full_like(outs[0], torch.nan))
    lses.append(torch.full_like(lses[0], -torch.inf))

    def merge(outs, lses):
        if layout != "bhsd":
            return flashgen.merge_states(outs, lses)
        out, lse = flashgen.merge_states([x.transpose(1, 2) for x in outs], lses, layout=layout)
        return out.transpose(1, 2), lse

    merged, expected = (wrap(merge) if wrap else merge)(outs, lses), attend(q, k, v)
    torch.testing.assert_close(merged, expected, check_dtype=False)
    torch.testing.assert_close(gradients(merged, leaves), gradients(expected, leaves))


def test_a_row_with_no_key_has_zero_gradients():
    leaves = torch.full((1, 1, 4), torch.nan, requires_grad=True), torch.full((1, 1), -torch.inf, requires_grad=True)
    out, lse = flashgen.merge_states(*([x, x] for x in leaves))
    found = torch.autograd.grad((out, lse), leaves, (torch.ones_like(out), torch.ones_like(lse)))
    assert not any(x.any() for x in (out, *found))


def test_a_compiled_append_writes_the_views_of_one_buffer():
    def step(cache, k, v, slots):
        flashgen.append_kv(*cache.transpose(1, 2).split(8, -1), k, v, slots, k_descale=0.5)
        return cache.float().sum()

    cache, (k, v) = torch.zeros(2, 1, 4, 16).to(torch.float8_e4m3fn), torch.randn(2, 3, 1, 8)
    total, expected = compiled(step)(cache, k, v, torch.tensor([6, -1, 1])), torch.zeros(8, 16)
    expected[[6, 1]] = torch.cat([2 * k, v], -1)[[0, 2], 0].to(cache.dtype).float()
    torch.testing.assert_close((cache.float().view(8, 16), total), (expected, expected.sum()), rtol=0, atol=0)


def test_an_append_records_no_gradients():
    k_cache, v_cache, k = torch.zeros(1, 2, 1, 8), torch.zeros(1, 2, 1, 8), torch.ones(1, 1, 8, requires_grad=True)
    with pytest.raises(ArgumentError, match="k requires gradients, and a call with k_cache has no backward pass"):
        flashgen.append_kv(k_cache, v_cache, k, k, [1])
    with torch.no_grad():
        flashgen.append_kv(k_cache, v_cache, k, k, [1])
    assert k_cache[0, :, 0, 0].tolist() == [0, 1]


def test_compiled_rotary_embedding_is_that_of_an_eager_call():
    def step(k_cache, v_cache):
        rotary = {"rotary_cos": tables[0], "rotary_sin": tables[1], "rotary_interleaved": False}
        return flashgen.attention_with_kvcache(q, k_cache, v_cache, k=k, v=v, cache_seqlens=2, causal=True, **rotary)

    q, (k, v), tables = torch.randn(1, 2, 2, 16), torch.randn(2, 1, 2, 1, 16), torch.randn(2, 4, 8)
    eager = [torch.randn(1, 4, 1, 16) for _ in "kv"]
    traced = [cache.clone() for cache in eager]
    torch.testing.assert_close((compiled(step)(*traced), traced), (step(*eager), eager), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [None, pytest.param(compiled, marks=pytest.mark.slow)])
def test_fp32_results_of_16_bit_inputs_merge_and_have_gradients(wrap):
    def in_halves(q, k, v):
        halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
        states = [flashgen.attention(q, *half, out_dtype="fp32", return_lse=True) for half in halves]
        return flashgen.merge_states([out for out, _ in states], [lse for _, lse in states])

    leaves = [torch.randn(1, 6, 2, 16).half().requires_grad_() for _ in "qkv"]
    merged, expected = (wrap(in_halves) if wrap else in_halves)(*leaves), attend(*leaves)
    assert merged[0].dtype == torch.float32 and not torch.equal(merged[0], merged[0].half().float())
    torch.testing.assert_close(merged, expected, check_dtype=False, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(gradients(merged, leaves), gradients(expected, leaves), rtol=4e-3, atol=4e-3)


def test_an_fp8_cache_has_no_gradients():
    q, k = torch.ones(1, 1, 1, 16).half().requires_grad_(), torch.ones(1, 1, 1, 16).to(torch.float8_e4m3fn)
    with pytest.raises(ArgumentError, match="FP8 has no backward pass"):
        flashgen.attention(q, k, k)
