"""Decoding, appending and merging in a graph, and FP8, on real hardware."""

import numpy as np
import pytest

import flashgen
from tests.runtime.exact import FP8, Cache, assert_close, batched, normal, packed, quantised, rotary_tables, rotated

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")]


def on_gpu(*arrays):
    return [torch.from_numpy(array).cuda() for array in arrays]


def on_host(tensors):
    return [tensor.cpu().numpy() for tensor in tensors]


@pytest.mark.parametrize("page_size", [None, 5, 256])
def test_a_decoding_graph_replays_as_the_lengths_grow(page_size):
    sizes = {"capacity": 25600, "page_size": page_size, "dims": (64, 64)}
    cache, graph = Cache([0, 0, -1], **sizes), torch.cuda.CUDAGraph()
    q, k, v = normal(3, 1, 8, 64), normal(3, 1, 2, 64), normal(3, 1, 2, 64, seed=1)
    q_gpu, k_gpu, v_gpu, table, *state = on_gpu(q, k, v, cache.pages, cache.k, cache.v, cache.lengths)
    layer = {"heads": 8, "kv_heads": 2, "head_dim": 64, "causal": True, "kvcache": True, "page_size": page_size}
    flashgen.warmup(flashgen.Problem(batch=3, seqlen_q=1, seqlen_k=25600, **layer))
    options = {"block_table": table if page_size else None, "causal": True, "return_lse": True}
    with torch.cuda.graph(graph):
        results = flashgen.attention_with_kvcache(
            q_gpu, *state[:2], cache_seqlens=state[2], k=k_gpu, v=v_gpu, **options
        )

    for lengths in ([0, 0, -1], [1, 255, 64], [25599, -1, 9000]):
        cache = Cache(lengths, **sizes)
        for tensor, values in zip(state, on_gpu(cache.k, cache.v, cache.lengths), strict=True):
            tensor.copy_(values)
        graph.replay()
        cache.append_all(k, v)
        assert cache.holds(*on_host(state[:2]))
        assert_close(on_host(results), batched(q, *cache.sequences(), causal=True))


def test_a_packed_graph_replays_on_new_offsets():
    q, k, v = normal(900, 4, 64), normal(900, 2, 64), normal(900, 2, 64, seed=1)
    *tensors, offsets = on_gpu(q, k, v, np.int64([0, 300, 600, 900]))
    graph, options = torch.cuda.CUDAGraph(), {"causal": True, "window": (200, 0)}
    flashgen.attention_varlen(*tensors, offsets, offsets, **options)
    with torch.cuda.graph(graph):
        results = flashgen.attention_varlen(*tensors, offsets, offsets, **options, return_lse=True)
    for ends in ([0, 1, 1, 900], [0, 770, 899, 900]):
        offsets.copy_(torch.tensor(ends))
        graph.replay()
        assert_close(on_host(results), packed(q, ends, np.split(k, ends[1:-1]), np.split(v, ends[1:-1]), **options))


@pytest.mark.parametrize("call", [flashgen.attention, flashgen.attention_with_kvcache])
def test_an_fp8_row_of_128k_keys_keeps_its_sum(call):
    """Equal weights on equal values: a sum that is kept in the tensor cores' few bits stops growing long before."""
    ones = np.ones((1, 2**17, 1, 128), FP8)
    out, lse = call(np.zeros((1, 2, 1, 128), FP8), ones, ones, out_dtype="fp16", return_lse=True)
    np.testing.assert_allclose(out, 1, 2e-3)
    np.testing.assert_allclose(lse, np.log(2**17), 1e-4)


def test_every_half_is_quantised_as_on_the_host():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(64, 2, 512)
    rows, slots, descale = on_gpu(every, np.arange(64), np.float32([0.3, 7]))
    caches = torch.zeros(2, 64, 1, 2, 512, device="cuda").to(torch.float8_e4m3fn)
    flashgen.append_kv(*caches, rows, rows, slots, v_descale=descale)
    for cache, factor in zip(on_host(caches.float()), (1, [[0.3], [7]]), strict=True):
        np.testing.assert_array_equal(cache[:, 0], quantised(every, factor).astype(np.float32))


@pytest.mark.parametrize("fp8", [False, True])
def test_a_graph_appends_by_slot_to_one_buffer_and_attends(fp8):
    q, k, v = normal(4, 8, 64), normal(300, 2, 64), normal(300, 2, 64, seed=1)
    table = np.random.default_rng(0).permutation(20).astype(np.int32)[None]
    slots = (16 * table[0, :, None].astype(np.int64) + np.arange(16)).ravel()[:300]
    q_gpu, *new, slots_gpu, offsets, table, used = on_gpu(q, k, v, slots, np.int32([0, 4]), table, np.int32([300]))
    both = torch.full((20, 2, 16, 128), torch.nan, device="cuda").to(torch.float8_e4m3fn if fp8 else torch.float16)
    caches, descales = both.transpose(1, 2).split(64, -1), {"k_descale": 0.5, "v_descale": 0.5} if fp8 else {}
    options = {"block_table": table, "seqused_k": used, "causal": True, "return_lse": True, **descales}

    def step():
        flashgen.append_kv(*caches, *new, slots_gpu, **descales)
        return flashgen.attention_varlen(q_gpu, *caches, offsets, **options)

    slots_gpu.fill_(-1)
    slots_gpu[:3] = torch.tensor([320, 2**32, -2])
    step()
    assert both.float().isnan().all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    slots_gpu.copy_(torch.from_numpy(slots))
    graph.replay()
    k, v = (quantised(x, 0.5).astype(float) / 2 if fp8 else x for x in (k, v))
    assert_close(on_host(results), packed(q, [0, 4], [k], [v], causal=True))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_on_append(interleaved):
    cache, (cos, sin) = Cache([200, 0], capacity=256, dims=(64, 64)), rotary_tables(256, 32)
    q, k, v = normal(2, 3, 8, 64), normal(2, 3, 2, 64), normal(2, 3, 2, 64, seed=1)
    names = "q", "k_cache", "v_cache", "k", "v", "cache_seqlens", "rotary_cos", "rotary_sin"
    arrays = dict(zip(names, on_gpu(q, cache.k, cache.v, k, v, cache.lengths, cos, sin), strict=True))
    results = flashgen.attention_with_kvcache(**arrays, rotary_interleaved=interleaved, causal=True, return_lse=True)
    q, k = (rotated(x, cache.lengths[:, None] + np.arange(3), cos, sin, interleaved) for x in (q, k))
    cache.append_all(k, v)
    assert_close(on_host(results), batched(q, *cache.sequences(), causal=True))


def test_a_graph_merges_fp32_results():
    arrays = normal(2, 5, 8, 64), normal(2, 1000, 2, 64), normal(2, 1000, 2, 64, seed=1)
    q, k, v = on_gpu(*arrays)

    def merged():
        parts = zip(k.split(100, 1), v.split(100, 1), strict=True)
        states = [flashgen.attention(q, *part, out_dtype="fp32", return_lse=True) for part in parts]
        return flashgen.merge_states(*zip(*states, strict=True))

    merged()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = merged()
    q.neg_()
    graph.replay()
    assert results[0].dtype == torch.float32
    assert_close(on_host(results), batched(-arrays[0], *arrays[1:]))


def test_a_batch_invariant_sequence_has_the_same_bits_alone():
    q, k, v = on_gpu(normal(40, 1, 8, 64), normal(40, 3000, 2, 64), normal(40, 3000, 2, 64, seed=1))
    together = flashgen.attention_with_kvcache(q, k, v, causal=True, batch_invariant=True)
    alone = flashgen.attention_with_kvcache(q[7:8], k[7:8], v[7:8], causal=True, batch_invariant=True)
    assert torch.equal(together[7:8], alone)
