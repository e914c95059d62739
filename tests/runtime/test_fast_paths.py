"""A fast path launches exactly what the ordinary path would, and leaves every other call to it."""

import gc
import os
import random
import weakref

import ml_dtypes
import numpy as np
import pytest

import flashgen
from flashgen.cache import Cache
from flashgen.errors import ArgumentError, DeviceError
from flashgen.runtime import fast_paths
from flashgen.runtime.dispatch import DISPATCHERS, BestKernel
from tests.runtime.cases import SHAPE, assert_same, emulated, inputs
from tests.runtime.recorded import Addresses, record_launches
from tests.runtime.test_streams import misaligned
from tests.standin import on_standin
from tests.standin.arrays import capturing, install_doubles, new_stream, upload, using
from tests.standin.machine import contexts

INT, FLOAT, FP8 = {"dtype": np.int32}, {"dtype": np.float32}, {"dtype": ml_dtypes.float8_e4m3fn}


def dense(new, batch, rows, keys):
    arrays = new(batch, rows, 8, 64), new(batch, keys, 2, 64), new(batch, keys, 2, 64)
    return "attention", arrays, {"causal": True, "return_lse": True}


def growing_cache(new, batch, rows, keys):
    k, v = (new(batch, 4096, 2, 64).view((batch, 8 * keys, 2, 64), (2**19, 128, 64, 1)) for _ in "kv")
    return "attention", (new(batch, 1, 8, 64), k, v), {"causal": True, "out": new(batch, 1, 8, 64)}


def staged_with_features(new, batch, rows, keys):
    arrays = new(batch, 2, rows, 20), new(batch, 2, keys, 20), new(batch, 2, keys, 20)
    options = {"mask": new(batch, 1, 1, keys, dtype=bool), "sinks": new(2), "window": [40, None], "softcap": 5.0}
    return "attention", arrays, {"layout": "bhsd", **options}


def paged_batch(new, batch, rows, keys):
    arrays = new(rows, 8, 64), new(99, 16, 2, 64, **FP8), new(99, 16, 2, 64, **FP8), new(batch + 1, **INT)
    state = {"block_table": new(batch, keys, **INT), "seqused_k": new(batch, **INT), "k_descale": 0.5}
    return "attention_varlen", arrays, {"max_seqlen_q": rows - 1, "max_seqlen_k": 15 * keys, "causal": True, **state}


def decoding_with_an_append(new, batch, rows, keys):
    both = new(99, 16, 2, 128)
    caches = (both.view((99, 16, 2, 64), both.steps, offset) for offset in (0, 64))
    state = {"block_table": new(batch, keys, **INT), "cache_seqlens": new(batch, dtype=np.int64)}
    rotary = {"rotary_cos": new(4096, 16), "rotary_sin": new(4096, 16)}
    rows = {"k": new(batch, 1, 2, 64), "v": new(batch, 1, 2, 64)}
    return "attention_with_kvcache", (new(batch, 1, 8, 64), *caches), state | rotary | rows


def backward(new, batch, rows, keys):
    _, (q, k, v), _ = dense(new, batch, rows, keys)
    return "attention_backward", (new(*q.shape), q, k, v, new(*q.shape), new(batch, 8, rows, **FLOAT)), {"causal": True}


def scatter(new, batch, rows, keys):
    arrays = new(99, 16, 2, 64, **FP8), new(99, 16, 2, 64, **FP8), new(rows, 2, 64), new(rows, 2, 64)
    return "append_kv", (*arrays, new(rows, dtype=np.int64)), {"k_descale": new(1, **FLOAT), "v_descale": 2.0}


def merge(new, batch, rows, keys):
    outs, lses = [new(batch, rows, 2, 64) for _ in range(3)], [new(batch, 2, rows, **FLOAT) for _ in range(3)]
    return "merge_states", (outs, lses), {}


SCENES = dense, growing_cache, staged_with_features, paged_batch, decoding_with_an_append, backward, scatter, merge


def forms_of(result):
    results = result if isinstance(result, tuple) else (result,)
    return type(result), [each and (each.shape, each.steps, each.dtype, each.address) for each in results]


class Comparison:
    """Makes each call on the dispatcher under test, and on one that has never been called."""

    def __init__(self):
        install_doubles()
        self.launches, self.new, self.plans = record_launches(), Addresses(), 0

    def outcome(self, function, arrays, options):
        self.new.restart()
        self.launches.clear()
        try:
            return forms_of(function(*arrays, **options)), [*self.launches]
        except ArgumentError as error:
            assert not self.launches
            return str(error)

    def __call__(self, name, arrays, options):
        warm, function = DISPATCHERS[name], getattr(flashgen, name)
        plans = warm.plans_made
        found = self.outcome(function, arrays, options)
        self.plans += warm.plans_made - plans
        DISPATCHERS[name] = BestKernel(warm.function)
        expected = self.outcome(function, arrays, options)
        DISPATCHERS[name] = warm
        assert found == expected
        return found


def compare_at_random_sizes(scenes):
    compare, choose, streams = Comparison(), random.Random(0).randint, [new_stream(), contexts()[0].default_stream]
    for scene in scenes:
        compare.plans = 0
        for _ in range(60):
            call = scene(compare.new, choose(5, 8), choose(140, 256), choose(140, 256))
            with using(streams[choose(0, 1)]):
                _, launches = compare(*call)
            assert launches
        assert compare.plans < 30, scene.__name__  # the others were at new lengths, and made no plan
        name, arrays, options = call
        prepared = flashgen.prepare(getattr(flashgen, name), *arrays, **options)
        assert compare.outcome(prepared, arrays, {}) == compare(*call)
        with using(streams[0]), capturing(streams[0]):
            assert compare.outcome(prepared, arrays, {}) == compare(*call)


@on_standin(gpu="a100")
def test_every_function_launches_the_same_bytes_at_new_sizes():
    compare_at_random_sizes(SCENES)


@pytest.mark.parametrize("scenes", [SCENES[:2], pytest.param(SCENES[2:], marks=pytest.mark.slow)])
@on_standin(gpu="h100")
def test_so_they_do_with_tensor_maps_and_counters(scenes):
    compare_at_random_sizes(scenes)


@on_standin()
def test_no_check_is_lost():
    compare = Comparison()
    new = compare.new

    def call(keys, **changes):
        arrays = {"q": new(2, 9, 4, 16), "k": new(2, keys, 2, 16), "v": new(2, keys, 2, 16), "out": new(2, 9, 4, 16)}
        options = {"mask": new(keys, dtype=bool), "window": (3, 0), "scale": 1.0, "sm_margin": 1}
        return compare("attention", (), arrays | options | changes)

    for keys in range(33, 40):
        call(keys)
    assert compare.plans == 5  # four calls, and their trace
    q, huge = new(2, 9, 4, 16), 2**31 + 40
    refusals = {
        "only the last axis may differ": {"v": new(2, 41, 2, 16)},
        "agree in batch": {"k": new(1, 40, 2, 16)},
        "four axes": {"k": new(40, 2, 16)},
        "one dtype": {"k": new(2, 40, 2, 16, **FLOAT)},
        "k is on cuda:1": {"k": new(2, 40, 2, 16, gpu=1)},
        "not an array": {"k": "keys"},
        "must broadcast": {"mask": new(39, dtype=bool)},
        "out overlaps q": {"q": q, "out": q.view(q.shape, None, 64)},
        "share memory": {"out": q.view(q.shape, (0, 64, 16, 1))},
        "seqlen_k is": {"k": new(2, huge, 2, 16), "v": new(2, huge, 2, 16), "mask": new(1, dtype=bool)},
        "whole number": {"window": (3.0, 0)},
        "must be a number": {"scale": True},
        "sm_margin is": {"sm_margin": True},
        "device is cuda:1": {"device": "cuda:1"},
    }
    for message, changes in refusals.items():
        assert message in call(40, **changes)
    for changes in {"q": q.view(q.shape, None, 1)}, {"scale": 2.0}, {"window": (4, 0)}, {"return_lse": True}:
        assert call(40, **changes)[1]
    assert [call(keys)[1] != [] for keys in (1, 32, 65)] == [True] * 3


def is_fast(call, name="attention"):
    """Makes the call, and returns whether it skipped the ordinary path."""
    dispatcher, asked = DISPATCHERS[name], []
    dispatcher.plan = lambda request: asked.append(request) or BestKernel.plan(dispatcher, request)
    call()
    del dispatcher.plan
    return not asked


@on_standin()
def test_a_new_winner_or_cache_ends_a_fast_path_and_groups_are_evicted_one_by_one(tmp_path):
    fast_paths.MAX_GROUPS, new = 2, Comparison().new
    arrays = [new(*SHAPE) for _ in "qkv"]

    def warm(**options):
        return [is_fast(lambda: flashgen.attention(*arrays, **options)) for _ in range(200)]

    assert warm().index(True) == 1 + 2 * fast_paths.CALLS_FOR_A_SAMPLE
    Cache.generation += 1
    assert warm()[::199] == [False, True]
    os.environ["FLASHGEN_CACHE"] = str(tmp_path)
    assert warm()[::199] == [False, True]
    firsts = [warm(scale=scale)[0] for scale in (1.0, 2.0, 1.0, 3.0, 2.0, 1.0)]
    assert firsts == [False, False, True, False, True, False]


@pytest.mark.parametrize("library", ["torch", "cupy"])
@on_standin()
def test_results_are_right_on_any_stream_and_in_a_graph(library):
    fast_paths.CALLS_BEFORE_TRACING = 2 * fast_paths.CALLS_FOR_A_PLAN
    kind, outs = install_doubles()[library], []

    def call(keys, **options):
        (q, _, _), (_, k, v) = inputs(seed=keys), inputs((2, keys, *SHAPE[2:]))
        arrays = [*misaligned(kind, [q]), *upload(kind, (k, v))]
        return (lambda: outs.append(flashgen.attention(*arrays, **options))), emulated(q, k, v)

    for keys, fast in (5, False), (6, False), (7, True):
        with using(new_stream()):
            attend, expected = call(keys)
            assert is_fast(attend) == fast
            assert_same(outs[-1].read(), expected)
    with using(new_stream()) as stream:
        attend, expected = call(8)
        with capturing(stream) as replay:
            assert is_fast(attend) == (library == "torch")  # a graph must own CuPy's scratch
        replay()
        assert_same(outs[-1].read(), expected)
        side = new_stream()
        attend, expected = call(8, stream=side.handle)
        assert not is_fast(attend)
        assert_same(outs[-1].read(side), expected)


@on_standin()
def test_a_fast_path_keeps_no_array_marks_its_output_and_notices_a_fork():
    new = Comparison().new
    gc.disable()
    arrays = [new(*SHAPE) for _ in range(4)]
    for _ in range(40):
        flashgen.attention(*arrays[:3], out=arrays[3])
    assert arrays[3].version == 40
    held, arrays = [*map(weakref.ref, arrays)], [new(*SHAPE) for _ in range(4)]
    assert [array() for array in held] == [None] * 4
    assert is_fast(lambda: flashgen.attention(*arrays[:3], out=arrays[3]))
    if not (child := os.fork()):
        try:
            with pytest.raises(DeviceError, match="forked"):
                flashgen.attention(*arrays[:3], out=arrays[3])
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
