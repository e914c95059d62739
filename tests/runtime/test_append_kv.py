"""`append_kv`, and what `attention_with_kvcache` shares with it: quantising, rotary embedding and shared buffers."""

import numpy as np
import pytest

import flashgen
from flashgen.errors import ArgumentError
from tests.runtime.cases import EMULATED
from tests.runtime.exact import (
    BF16,
    FP8,
    Cache,
    assert_close,
    batched,
    normal,
    packed,
    quantised,
    rotary_tables,
    rotated,
)
from tests.standin import on_standin
from tests.standin.arrays import capturing, install_doubles, new_stream, read, upload, using
from tests.standin.machine import contexts

pytestmark = pytest.mark.usefixtures("unverified")

SLOTS = np.array([7, -1, 0, 11, 4])
OPTIONS = {"causal": True, "return_lse": True, "device": EMULATED}


def rows(dims=(16, 16), dtype=np.float16):
    return [normal(len(SLOTS), 2, dim, dtype=dtype, seed=seed) for seed, dim in enumerate(dims)]


def caches(dims=(16, 16), dtype=np.float16):
    return [np.full((4, 3, 2, dim), np.nan, dtype) for dim in dims]


def scattered(cache, new, slots=SLOTS):
    expected, kept = cache.copy(), (slots >= 0) & (slots < cache.shape[0] * cache.shape[1])
    expected[np.divmod(slots[kept], cache.shape[1])] = new[kept]
    return expected


def same_bits(actual, expected):
    return [array.tobytes() for array in actual] == [array.tobytes() for array in expected]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, FP8])
@pytest.mark.parametrize("dims", [(16, 8), (21, 3)])
def test_rows_go_to_their_slots_and_nothing_else_changes(dtype, dims):
    stores, new = caches(dims, dtype), rows(dims, dtype)
    expected = [*map(scattered, stores, new)]
    assert flashgen.append_kv(*stores, *new, SLOTS, device=EMULATED) is None
    flashgen.append_kv(*stores, *(x[:0] for x in new), [], device=EMULATED)
    assert same_bits(stores, expected)


@pytest.mark.parametrize("device", ["emu:a100", "emu:h100"])  # one rounds in software, and one has an instruction
@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_every_16_bit_value_is_quantised_to_the_nearest_and_saturates(device, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(64, 2, 512)
    k, v = np.zeros((2, 64, 1, 2, 512), FP8)
    flashgen.append_kv(k, v, every, every, range(64), k_descale=1, v_descale=[0.3, -7], device=device)
    for cache, descale in (k, 1), (v, [[0.3], [-7]]):
        np.testing.assert_array_equal(cache[:, 0].astype(np.float32), quantised(every, descale).astype(np.float32))


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (3, 2, 0, 1)])
@on_standin()
def test_one_buffer_in_any_stride_order_in_a_graph_with_bad_slots(order):
    tensor, shape = install_doubles()["torch"], (4, 3, 2, 32)
    both = np.full([shape[axis] for axis in order], np.nan, np.float16).transpose(np.argsort(order))
    strides, buffer = [stride // 2 for stride in both.strides], tensor.allocate((both.size,), np.float16)
    views = [buffer.view((4, 3, 2, 16), strides, 16 * strides[3] * half) for half in (0, 1)]
    with using(new_stream()) as stream:
        expected = [view.assign(cache).read() for view, cache in zip(views, caches(), strict=True)]
        slots = tensor.allocate((10,), np.int64).view((5,), (2,)).assign(SLOTS)
        arguments = *views, *upload(tensor, rows()), slots
        with capturing(stream) as replay:
            flashgen.append_kv(*arguments)
        assert contexts()[0].launched == ["append_kv"]
        for values in SLOTS, np.array([12, 2**32 + 1, -(2**32) + 2, -2, 3]):
            slots.assign(values)
            replay()
            expected = [scattered(cache, new, values) for cache, new in zip(expected, rows(), strict=True)]
            assert same_bits([view.read() for view in views], expected)


@on_standin()
def test_a_latent_fp8_cache_with_its_descale_on_the_device():
    tensor, (cache, _), (new, _) = install_doubles()["torch"], caches((32, 1), FP8), rows((32, 1))
    k_cache, k, slots, descale = upload(tensor, (cache, new, np.int32(SLOTS), np.float32([0.01])))
    v_cache, v = k_cache.view((4, 3, 2, 16), (192, 64, 32, 1)), k.view((5, 2, 16), (64, 32, 1))
    flashgen.append_kv(k_cache, v_cache, k, v, slots, k_descale=descale, v_descale=descale)
    assert same_bits([read(k_cache)], [scattered(cache, quantised(new, 0.01))])


def test_a_latent_cache_on_the_host_is_quantised_with_the_descale_of_k():
    (cache, _), (new, _) = caches((32, 1), FP8), rows((32, 1))
    expected = scattered(cache, quantised(new, 0.01))
    flashgen.append_kv(cache, cache[..., :16], new, new[..., :16], SLOTS, k_descale=[0.01], device=EMULATED)
    assert same_bits([cache], [expected])


def test_v_may_be_k_shifted_by_a_page_until_their_rows_collide():
    cache, (q, k, v) = Cache([4, 2], capacity=6, page_size=3), (normal(2, 1, 2, 16, seed=seed) for seed in range(3))
    both = np.stack([cache.k, cache.v], 1).reshape(8, 3, 2, 16)
    given = {"k": k, "v": v, "cache_seqlens": [4, 2], **OPTIONS}
    result = flashgen.attention_with_kvcache(q, both[:-1], both[1:], block_table=2 * cache.table, **given)
    cache.append_all(k, v)
    assert_close(result, batched(q, *cache.sequences(), causal=True))

    with pytest.raises(ArgumentError, match="a new row of K would land on one of V"):
        flashgen.append_kv(both[:-1], both[1:], k[:, 0], v[:, 0], [1, 4], device=EMULATED)
    with pytest.raises(ArgumentError, match="a new row of K would land on one of V"):
        given["cache_seqlens"] = [4, 1]
        flashgen.attention_with_kvcache(q, both[:-1], both[1:], block_table=[[0, 2], [3, 0]], **given)
    assert cache.holds(both[0::2], both[1::2])


def test_a_step_quantises_its_rows_with_each_sequence_s_descales():
    cache, q = Cache([5, -1, 0], page_size=3, dtype=FP8), normal(3, 2, 4, 16)
    stores, new = (cache.k.copy(), cache.v.copy()), (normal(3, 2, 2, 16), normal(3, 2, 2, 16, seed=1))
    descales = {"k_descale": np.float32([[0.5, 2], [1, 1], [0.25, 1]]), "v_descale": 0.125}
    given = {"cache_seqlens": [5, -1, 0], "block_table": cache.table, **descales, **OPTIONS}
    result = flashgen.attention_with_kvcache(q, *stores, k=new[0], v=new[1], **given)
    cache.append_all(quantised(new[0], descales["k_descale"][:, None, :, None]), quantised(new[1], 0.125))
    assert cache.holds(*stores)
    keys, values = cache.sequences()
    keys = [x.astype(float) * descale[:, None] for x, descale in zip(keys, descales["k_descale"], strict=True)]
    assert_close(result, batched(q, keys, [x.astype(float) / 8 for x in values], causal=True))


@pytest.mark.parametrize(
    ("options", "interleaved", "dim", "rotary_dim"),
    [({"causal": True}, True, 16, 16), ({}, False, 16, 16), ({"window": (3, 1)}, False, 43, 32)],
    ids=str,
)
def test_rotary_embedding_of_the_queries_and_the_new_keys(options, interleaved, dim, rotary_dim):
    lengths, (cos, sin) = np.array([5, -1, 0]), rotary_tables(8, rotary_dim)
    cache, q, k, v = Cache(lengths, dims=(dim, 16)), normal(3, 3, 4, dim), normal(3, 2, 2, dim), normal(3, 2, 2, 16)
    stores, given = (cache.k.copy(), cache.v.copy()), {**OPTIONS, "causal": False, **options}
    rotary = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
    result = flashgen.attention_with_kvcache(q, *stores, k=k, v=v, cache_seqlens=lengths, **rotary, **given)
    cache.append_all(rotated(k, lengths[:, None] + np.arange(2), cos, sin, interleaved), v)
    np.testing.assert_allclose(stores[0], cache.k, 1e-3, 1e-6)
    assert stores[1].tobytes() == cache.v.tobytes()
    q = rotated(q, lengths[:, None] + np.arange(3) * bool(options), cos, sin, interleaved)
    assert_close(result, batched(q, *cache.sequences(), **options))


@on_standin()
def test_rotary_embedding_adds_no_launch_and_clamps_a_position_on_the_device():
    tensor, cache, (cos, sin) = install_doubles()["torch"], Cache([5, 2]), rotary_tables(8, 16, np.float32)
    q, k, v = normal(2, 1, 4, 16), normal(2, 1, 2, 16), normal(2, 1, 2, 16, seed=1)
    arrays = {"k": k, "v": v, "rotary_cos": cos, "rotary_sin": sin, "cache_seqlens": cache.lengths}
    given = {name: tensor.of(x) for name, x in (arrays | {"rotary_seqlens": np.int64([2**32, 3])}).items()}
    result = flashgen.attention_with_kvcache(*upload(tensor, (q, cache.k, cache.v)), **given, causal=True)
    q, k = (rotated(x, np.array([[7], [3]]), cos, sin, True) for x in (q, k))
    cache.append_all(k, v)
    assert_close([read(result)], batched(q, *cache.sequences(), causal=True)[:1])
    assert contexts()[0].launched[:2] == ["append_kv", "attention_forward"]


@pytest.mark.parametrize("device", [EMULATED, pytest.param("emu:h100", marks=pytest.mark.slow)])
@pytest.mark.parametrize("garbage", [-1, 2**40, 8])  # the last is a page of NaN
def test_pages_behind_the_window_may_hold_anything(garbage, device):
    cache, q = Cache([11, 7], page_size=3), normal(2, 2, 4, 16)
    k, v = (np.concatenate([x, np.full_like(x[:1], np.nan)]) for x in (cache.k, cache.v))
    table, options = cache.table.astype(np.int64), {"window": (3, 0), **OPTIONS, "device": device}
    table[0, :2] = garbage  # the first query sees the keys from 6 on
    result = flashgen.attention_with_kvcache(q, k, v, cache_seqlens=[11, 7], block_table=table, **options)
    assert_close(result, batched(q, *cache.sequences(), causal=True, window=(3, 0)))

    q, lengths = q.reshape(4, 4, 16), {"seqused_k": [11, 7]}
    table[1, 0] = garbage  # with one query, that sequence sees the keys from 3 on
    result = flashgen.attention_varlen(q[:3], k, v, [0, 2, 3], block_table=table, **lengths, **options)
    assert_close(result, packed(q[:3], [0, 2, 3], *cache.sequences(), causal=True, window=(3, 0)))
    if garbage != 8:
        with pytest.raises(ArgumentError, match=r"block_table\[1, 0\] is"):
            flashgen.attention_varlen(q, k, v, [0, 2, 4], block_table=table, **lengths, **options)
