"""`flashgen.prepare`, on the emulator and on the stand-in driver."""

import re
import weakref

import numpy as np
import pytest

import flashgen
from flashgen import attention, prepare
from flashgen.errors import ArgumentError
from flashgen.runtime.dispatch import DISPATCHERS
from tests.runtime.cases import EMULATED, SHAPE, assert_same, emulated, inputs, saved
from tests.runtime.exact import normal
from tests.runtime.test_streams import misaligned
from tests.standin import on_standin
from tests.standin.arrays import capturing, install_doubles, new_stream, read, upload, using
from tests.standin.machine import contexts

pytestmark = pytest.mark.usefixtures("unverified")
Q, K, V = inputs()


def test_it_gives_what_the_function_gives_and_holds_no_positional_array():
    first = inputs(seed=1)[0].copy()
    held, call = weakref.ref(first), prepare(attention, first, K, V, return_lse=True, device=EMULATED)
    del first
    assert not held()
    for results in call(Q, K, V), call(Q, v=V, k=K, return_lse=True, causal=False):
        for result, expected in zip(results, emulated(Q, K, V, return_lse=True), strict=True):
            assert_same(result, expected)

    gradients = prepare(flashgen.attention_backward, *saved(1), device=EMULATED)(*saved())
    assert_same(gradients.dq, flashgen.attention_backward(*saved(), device=EMULATED).dq)
    outs, lses = zip(*(emulated(*inputs(seed=seed), return_lse=True) for seed in range(3)), strict=True)
    merge = prepare(flashgen.merge_states, outs[:2], lses[:2], device=EMULATED)
    assert_same(merge(outs[1:], lses[1:])[0], flashgen.merge_states(outs[1:], lses[1:], device=EMULATED)[0])
    with pytest.raises(ArgumentError, match=r"outs\[2\] is given, and this call was prepared without it"):
        merge(outs, lses)


def test_preparing_writes_nothing_and_values_on_the_host_are_checked_each_time():
    caches, row = np.zeros((2, 1, 4, 2, 16), np.float16), normal(1, 2, 16)
    append = prepare(flashgen.append_kv, *caches, row, row, slots=[1], device=EMULATED)
    with pytest.raises(ArgumentError, match=r"slots\[0\] is 4"):
        append(*caches, row, row, slots=[4])
    with pytest.raises(ArgumentError, match=r"slots has shape \(2,\)"):
        append(*caches, row, row, slots=[0, 1])
    assert not caches.any()
    assert append(*caches, row, row) is append(*caches, row, row, slots=[3]) is None
    assert caches.any((0, 1, 3, 4)).tolist() == [False, True, False, True]


REFUSALS = {
    "k has shape (2, 4, 2, 16), and this call was prepared for shape (2, 5, 2, 16)": ((Q, K[:, :4], V[:, :4]), {}),
    "v has strides (320, -64, 32, 2), and this call was prepared for strides (320, 64,": ((Q, K, V[:, ::-1]), {}),
    "q has dtype float32, and this call was prepared for dtype float16": ((Q.astype("f4"), K, V), {}),
    "v is a list, not an array": ((Q, K, V.tolist()), {}),
    "v is left out, and this call was prepared with it": ((Q, K, None), {}),
    "mask is given, and this call was prepared without it": ((Q, K, V), {"mask": np.ones(5, bool)}),
    "scale is 0.5, and this call was prepared for 0.25": ((Q, K, V), {"scale": 0.5}),
    "causal is given": ((Q, K, V), {"causal": True}),
    "out overlaps q": ((Q, K, V), {"out": Q}),
    "2 arrays came by position: this prepared call takes (q, k, v)": ((Q, K), {}),
    "4 arrays came by position": ((Q, K, V, V), {}),
    "q= is unknown or given twice": ((Q, K, V), {"q": Q}),
    "temperature= is unknown": ((Q, K, V), {"temperature": 0.1}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_other_arguments_are_refused_and_nothing_is_written(message):
    out, (arrays, options) = np.full(SHAPE, 7, np.float16), REFUSALS[message]
    call = prepare(attention, Q, K, V, scale=0.25, out=out, device=EMULATED)
    with pytest.raises(ArgumentError, match=re.escape(message)):
        call(*arrays, **options)
    assert (out == 7).all()


def test_a_bad_call_cannot_be_prepared():
    calls = {
        "pass flashgen's own attention or attention_varlen": lambda: prepare(emulated, Q, K, V),
        "attention cannot take these arguments: missing a required argument: 'v'": lambda: prepare(attention, Q, K),
        "only the last axis may differ": lambda: prepare(attention, Q, K, V[:, :4], device=EMULATED),
    }
    for message, call in calls.items():
        with pytest.raises(ArgumentError, match=message):
            call()


@pytest.mark.parametrize("library", ["torch", "cupy", "jax"])
@on_standin()
def test_arrays_on_a_gpu(library):
    kinds = install_doubles()
    kind, call = kinds[library], prepare(attention, *upload(kinds[library], inputs(seed=1)))
    q, k, v = upload(kind, (Q, K, V))
    refusals = {
        "k has device cuda:1, and this call was prepared for device cuda:0": kind.of(K, gpu=1),
        "k is a NumPy array, and this call was prepared for a ": K,
        "k has strides": k.view(SHAPE, (80, 16, 160, 1)),
        "k has dtype float32": kind.of(K.astype("f4")),
    }
    for message, other in refusals.items():
        with pytest.raises(ArgumentError, match=message):
            call(q, other, v)
    assert not contexts()[0].launched

    expected, side = emulated(Q, K, V), new_stream()
    assert_same(read(call(*misaligned(kind, (Q, K, V)))), expected)  # only the addresses are new, so it is served
    out = call(q, k, v, stream=side.handle)
    assert_same(read(out) if library == "jax" else out.read(side), expected)
    if library != "jax":
        call(q, k, v)  # it lets go of the arrays that the other stream had
        DISPATCHERS.clear()
        with using(side):
            with capturing(side) as replay:
                out = call(q, k, v)
            replay()
            assert_same(out.read(), expected)
