"""Features, offsets, lengths and tables beside GPU arrays, on the stand-in driver."""

import numpy as np
import pytest

import flashgen
from flashgen.errors import ArgumentError
from tests.runtime import test_features as dense
from tests.runtime.exact import BF16, Cache, assert_close, batched, normal, packed
from tests.runtime.test_ragged import K_OFFSETS, LENGTHS, NEW_K, NEW_V, PACKED, Q_OFFSETS, Q, packed_expected
from tests.runtime.test_streams import misaligned
from tests.standin import on_standin
from tests.standin.arrays import capturing, install_doubles, new_stream, read, upload, using
from tests.standin.machine import contexts

OPTIONS = {"causal": True, "return_lse": True}


def on_gpu(kind, options):
    return {name: kind.of(value) if isinstance(value, np.ndarray) else value for name, value in options.items()}


def decoding(cache, **changed):
    arrays = {"q": Q, "k_cache": cache.k, "v_cache": cache.v, "k": NEW_K, "v": NEW_V, "block_table": cache.table}
    return {**arrays, "cache_seqlens": cache.lengths, **OPTIONS, **changed}


def assert_stepped(cache, arguments, results):
    results = [*map(read, results)]
    cache.append_all(NEW_K, NEW_V)
    assert cache.holds(arguments["k_cache"].read(), arguments["v_cache"].read())
    assert_close(results, batched(Q, *cache.sequences(), causal=True))


@pytest.mark.parametrize(("library", "dtype"), [("torch", BF16), ("dlpack", np.float16)])
@on_standin()
def test_feature_arrays_of_any_strides_and_narrow_floats(library, dtype):
    kind, options = install_doubles()[library], dense.EVERYTHING | {"sinks": dense.SINKS.astype(dtype)}
    given = on_gpu(kind, options)
    given["mask"] = kind.allocate((360,), bool).view((2, 4, 5, 9), (1, 2, 8, 40)).assign(options["mask"])
    given["alibi_slopes"] = kind.allocate((8,), np.float32).view((2, 4), (1, 2)).assign(dense.SLOPES)
    results = flashgen.attention(*upload(kind, (dense.Q, dense.K, dense.V)), **given, return_lse=True)
    assert_close([*map(read, results)], batched(dense.Q, dense.K, dense.V, **options))
    for_the_mask = "pack_mask", "classify_tiles"
    assert contexts()[0].launched == [f"convert_{np.dtype(dtype).name}", *for_the_mask, "attention_forward"]


@pytest.mark.parametrize("library", ["torch", "dlpack"])
@on_standin(gpu="h100")
def test_fp8_with_descales_on_the_device(library):
    kind = install_doubles()[library]
    results = flashgen.attention(*misaligned(kind, dense.FP8_INPUTS), **on_gpu(kind, dense.DESCALES), return_lse=True)
    assert_close([*map(read, results)], dense.fp8_expected(**dense.DESCALES), 0.08)


@on_standin(gpu="h100")
def test_a_packed_graph_replays_on_new_offsets():
    tensor, (q, k, v) = install_doubles()["torch"], PACKED
    with using(new_stream()) as stream:
        arrays = upload(tensor, (*PACKED, np.int64(Q_OFFSETS), np.int32(K_OFFSETS)))
        with capturing(stream) as replay:
            results = flashgen.attention_varlen(*arrays, **OPTIONS)
        replay()
        assert_close([*map(read, results)], packed_expected())
        arrays[3].assign([0, 0, 7, 8, 9])
        arrays[4].assign([0, 1, 11, 11, 13])
        replay()
        expected = packed(q, [0, 0, 7, 8, 9], np.split(k, [1, 11, 11]), np.split(v, [1, 11, 11]), causal=True)
        assert_close([*map(read, results)], expected)


@pytest.mark.parametrize("library", ["torch", "cupy"])
@on_standin()
def test_a_decoding_graph_replays_as_lengths_and_pages_change(library):
    cache = Cache([1, 0, -1, 4], capacity=600, page_size=3)
    with using(new_stream()) as stream:
        arguments = on_gpu(install_doubles()[library], decoding(cache))
        with capturing(stream) as replay:
            results = flashgen.attention_with_kvcache(**arguments)
        assert contexts()[0].launched == ["append_kv", "attention_forward", "combine_splits"]
        for lengths in ([1, 0, -1, 4], [598, -1, 7, 200]):
            cache = Cache(lengths, capacity=600, page_size=3)
            if lengths[0] > 1:
                cache.k, cache.v, cache.pages = cache.k[::-1], cache.v[::-1], len(cache.k) - 1 - cache.pages
            for name in ("k_cache", "v_cache", "cache_seqlens", "block_table"):
                arguments[name].assign(decoding(cache, block_table=cache.pages)[name])
            replay()
            assert_stepped(cache, arguments, results)


@on_standin()
def test_the_append_goes_to_the_real_cache_when_it_is_staged_and_nothing_waits():
    cache, tensor = Cache(LENGTHS, page_size=3), install_doubles()["torch"]
    with using(new_stream()) as stream:
        arguments = on_gpu(tensor, decoding(cache, cache_seqlens=np.int64(LENGTHS)))
        arguments["k_cache"], arguments["v_cache"] = misaligned(tensor, (cache.k, cache.v))
        arguments["block_table"] = tensor.allocate((16,), np.int32).view((4, 4), (1, 4)).assign(cache.table)
        results = flashgen.attention_with_kvcache(**arguments)
        assert stream.done == 0
        assert_stepped(cache, arguments, results)
    assert (arguments["k_cache"].version, arguments["k"].version) == (1, 0)


@pytest.mark.parametrize("page_size", [None, 3])
@on_standin()
def test_bad_values_on_the_device_stay_inside_the_cache(page_size):
    cache = Cache([11, 12, 12, 3], page_size=page_size)
    arguments = decoding(cache, cache_seqlens=np.int64([11, 2**32 + 1, 12, -(2**32) + 1]))
    if page_size:
        arguments["cache_seqlens"][3], arguments["block_table"][3, :2] = 2, (-1, len(cache.k))
    arguments = on_gpu(install_doubles()["torch"], arguments)
    out, _ = map(read, flashgen.attention_with_kvcache(**arguments))
    cache.append(0, NEW_K[0, :1], NEW_V[0, :1])
    assert cache.holds(arguments["k_cache"].read(), arguments["v_cache"].read())
    assert_close([out[:3]], [batched(Q, *cache.sequences(), causal=True)[0][:3]])
    assert not out[3].any()


@on_standin()
def test_host_values_beside_gpu_arrays():
    cache, tensor = Cache(LENGTHS, page_size=3), install_doubles()["torch"]
    with using(new_stream()) as stream:
        arguments = on_gpu(tensor, decoding(cache)) | {"cache_seqlens": LENGTHS, "block_table": cache.table.T.copy().T}
        assert_stepped(cache, arguments, flashgen.attention_with_kvcache(**arguments))
        with capturing(stream), pytest.raises(ArgumentError, match="block_table is on the host, which a captured"):
            flashgen.attention_with_kvcache(**arguments | {"cache_seqlens": 1})


@pytest.mark.parametrize("on_device", [False, True])
@on_standin()
def test_one_length_for_all_can_be_captured(on_device):
    cache = Cache([5] * 4)
    with using(new_stream()) as stream:
        length = np.array(5, np.int32) if on_device else 5
        arguments = on_gpu(install_doubles()["torch"], decoding(cache, cache_seqlens=length))
        with capturing(stream) as replay:
            results = flashgen.attention_with_kvcache(**arguments)
        replay()
        assert_stepped(cache, arguments, results)


@on_standin()
def test_a_workspace_holds_all_the_scratch():
    cache, tensor = Cache([500, 0, -1, 4], capacity=600, page_size=3), install_doubles()["torch"]
    sizes = {"batch": 4, "heads": 4, "kv_heads": 2, "seqlen_q": 2, "seqlen_k": 600, "head_dim": 16}
    kernel = flashgen.load(flashgen.Problem(**sizes, causal=True, kvcache=True, page_size=3))
    arguments = on_gpu(tensor, decoding(cache, out=np.empty_like(Q), return_lse=False)) | {"block_table": cache.table}
    arguments["q"] = misaligned(tensor, [Q])[0]
    needed = kernel.workspace_bytes(**arguments)
    workspace = tensor.allocate((needed + 1,), np.uint8).view((needed,), None, 1)
    del tensor.new_empty, type(contexts()[0]).allocate
    out = kernel(**arguments, workspace=workspace).read()
    assert "combine_splits" in contexts()[0].launched
    cache.append_all(NEW_K, NEW_V)
    assert_close([out], batched(Q, *cache.sequences(), causal=True)[:1])


@on_standin()
def test_what_is_refused_on_a_gpu():
    kinds, cache = install_doubles(), Cache(LENGTHS)
    tensor = kinds["torch"]
    good = on_gpu(tensor, decoding(cache))
    calls = {
        "k_cache is read-only, as JAX": on_gpu(kinds["jax"], decoding(cache)),
        "cache_seqlens is on cuda:1": good | {"cache_seqlens": tensor.of(cache.lengths, gpu=1)},
        "cache_seqlens is a CuPy array": good | {"cache_seqlens": kinds["cupy"].of(cache.lengths)},
        "cache_seqlens has dtype float32": good | {"cache_seqlens": tensor.of(np.float32(LENGTHS))},
        "sinks has dtype float64": good | {"sinks": tensor.of(normal(4, dtype=np.float64))},
        "holds 12 rows": good | {"cache_seqlens": [0, 0, 0, 11]},
    }
    for message, arguments in calls.items():
        with pytest.raises(ArgumentError, match=message):
            flashgen.attention_with_kvcache(**arguments)
    assert contexts()[0].launched == []
