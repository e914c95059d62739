"""A call that is prepared from an earlier trace is the same as one that had its own, and traces stay few."""

import functools
import gc
import os
import random
import weakref

import pytest

import flashgen
from flashgen.cache import Cache
from flashgen.errors import ArgumentError
from flashgen.runtime import fast_paths
from flashgen.runtime.dispatch import DISPATCHERS, BestKernel
from tests.runtime.test_fast_paths import INT, SCENES, Comparison, is_fast, paged_batch
from tests.standin import on_standin
from tests.standin.arrays import capturing, new_stream, using


def count_traces():
    traces, trace_once = [], fast_paths._trace_once
    fast_paths._trace_once = lambda *given: traces.append(1) or trace_once(*given)
    return traces


def prepared_and_compared(compare, scene, *sizes):
    """Prepares a call on some arrays, and has its fast path launch on others what the ordinary path does."""
    name, arrays, options = scene(compare.new, *sizes)
    function, warm = getattr(flashgen, name), DISPATCHERS[name]
    call = flashgen.prepare(function, *arrays, **options)
    _, others, named = scene(compare.new, *sizes)
    changed = {name: value for name, value in named.items() if hasattr(value, "shape")}
    DISPATCHERS[name] = None  # so only a fast path can serve
    found = compare.outcome(call, others, changed), compare.outcome(call, others, {})
    DISPATCHERS[name] = BestKernel(warm.function)
    assert found == (compare.outcome(function, others, named), compare.outcome(function, others, options))
    assert found[0][1]
    DISPATCHERS[name] = warm
    return call


def compare_at_random_sizes(scenes):
    compare, choose, traces = Comparison(), random.Random(0).randint, count_traces()
    for scene in scenes:
        traces.clear()
        for _ in range(40):
            sizes = choose(5, 8), choose(140, 256), choose(140, 256)
            call = prepared_and_compared(compare, scene, *sizes)
            _, others, _ = scene(compare.new, sizes[0] + 1, sizes[1] - 1, sizes[2])
            assert "this call was prepared for" in compare.outcome(call, others, {})
        assert len(traces) <= 8, scene.__name__


@pytest.mark.slow
@on_standin(gpu="a100")
def test_every_function_launches_the_same_bytes_at_new_sizes():
    compare_at_random_sizes(SCENES)


@pytest.mark.parametrize("scenes", [[paged_batch], pytest.param(SCENES, marks=pytest.mark.slow)])
@on_standin(gpu="h100")
def test_so_they_do_with_tensor_maps_and_counters(scenes):
    compare_at_random_sizes(scenes)


def step(new, requests, tokens, longest=None, keys=4096):
    arrays = new(tokens, 8, 64), new(99, 16, 2, 64), new(99, 16, 2, 64), new(requests + 1, **INT)
    state = {"block_table": new(requests, 256, **INT), "seqused_k": new(requests, **INT), "out": new(tokens, 8, 64)}
    return "attention_varlen", arrays, {"max_seqlen_q": longest or 256, "max_seqlen_k": keys, "causal": True, **state}


@pytest.mark.slow
@on_standin(gpu="h100")
def test_the_steps_of_a_server_stop_tracing():
    compare, choose, traces = Comparison(), random.Random(0).randint, count_traces()
    counts = []
    for _ in range(2):
        for _ in range(500):
            requests, chunk = choose(1, 64), choose(1, 2048)
            prepared_and_compared(compare, step, requests, requests - 1 + chunk, 1 << (chunk - 1).bit_length())
        counts.append(len(traces))
    assert counts[0] < 100 and counts[1] - counts[0] < 30


def prepare_step(new, tokens, **changes):
    _, arrays, options = step(new, 5, tokens)
    return flashgen.prepare(flashgen.attention_varlen, *arrays, **options | changes), arrays


@on_standin()
def test_a_length_that_the_first_call_left_out_becomes_a_variable():
    new, traces = Comparison().new, count_traces()
    for keys in None, *range(3000, 3010):
        prepare_step(new, 300, max_seqlen_k=keys)
    assert len(traces) == 3


@on_standin()
def test_no_check_is_lost():
    new, traces = Comparison().new, count_traces()
    for tokens in 300, 301:
        prepare_step(new, tokens, max_seqlen_k=3000 + tokens)
    call, (q, *others) = prepare_step(new, 302, max_seqlen_k=3302)
    assert len(traces) == 2

    lengths = new(5, **INT)
    refusals = {
        "out has shape": {"out": new(303, 8, 64)},
        "out overlaps seqused_k": {"out": new._at(lengths.address, q.shape, "float16", 0), "seqused_k": lengths},
        "block_table": {"block_table": new(6, 256, **INT)},
        "out is on cuda:1": {"out": new(302, 8, 64, gpu=1)},
    }
    for message, changes in refusals.items():
        with pytest.raises(ArgumentError, match=message):
            prepare_step(new, 302, **{"max_seqlen_k": 3302} | changes)
    with pytest.raises(ArgumentError, match="max_seqlen_k is 3301, and this call was prepared for 3302"):
        call(q, *others, max_seqlen_k=3301)
    with pytest.raises(ArgumentError, match=r"q has shape \(301, 8, 64\), and this call was prepared for"):
        call(new(301, 8, 64), *others, out=new(301, 8, 64))
    with pytest.raises(ArgumentError, match="out overlaps q"):
        call(q, *others, out=q)


@on_standin()
def test_a_trace_ends_with_the_state_that_chose_its_kernel_and_keeps_no_array(tmp_path):
    new, traces = Comparison().new, count_traces()
    changes = (
        lambda: prepare_step(new, 299),
        lambda: setattr(Cache, "generation", Cache.generation + 1),
        lambda: os.environ.update(FLASHGEN_CACHE=str(tmp_path)),
        lambda: os.environ.update(FLASHGEN_RECORD=str(tmp_path / "calls")),
    )
    for change in changes:
        change()
        traces.clear()
        prepare_step(new, 300)
        assert traces
    assert (tmp_path / "calls").read_text()

    gc.disable()
    call, arrays = prepare_step(new, 301, out=(out := new(301, 8, 64)))
    held = [*map(weakref.ref, (*arrays, out))]
    del arrays, out
    assert [array() is None for array in held] == [True] * 4 + [False]
    del call
    assert held[-1]() is None


@on_standin()
def test_a_capture_uses_an_earlier_trace_and_makes_none():
    new, traces, stream = Comparison().new, count_traces(), new_stream()

    def is_fast_if_prepared_in_a_capture(tokens):
        with using(stream), capturing(stream):
            call, arrays = prepare_step(new, tokens)
            return is_fast(functools.partial(call, *arrays), "attention_varlen")

    assert not is_fast_if_prepared_in_a_capture(300) and not traces
    for tokens in 301, 302:
        prepare_step(new, tokens)
    assert is_fast_if_prepared_in_a_capture(303) and len(traces) == 2
