"""`attention_backward` on host arrays: its results, its refusals, and loaded kernels."""

import dataclasses
import re

import numpy as np
import pytest

import flashgen
from flashgen.cache import store
from flashgen.compiler import compile_source
from flashgen.errors import ArgumentError, FlashgenWarning
from flashgen.runtime import dispatch, selection
from tests.runtime import exact
from tests.runtime.cases import (
    BACKWARD,
    EMULATED,
    SHAPE,
    assert_same,
    everything,
    exact_dense,
    exact_ragged,
    ragged,
    saved,
)

pytestmark = pytest.mark.usefixtures("unverified")
NAMES = "dout", "q", "k", "v", "out", "lse"
OTHERS = [pytest.param(f"emu:{gpu}", marks=pytest.mark.slow) for gpu in ("h100", "t4")]


def backward(*arrays, **options):
    return flashgen.attention_backward(*arrays, device=EMULATED, **options)


def assert_right(gradients, arrays):
    exact.assert_close(gradients, exact_dense(arrays[0], None, *arrays[1:4]))


def test_matches_float64_in_either_layout():
    *tensors, lse = arrays = saved()
    gradients = backward(*arrays)
    assert isinstance(gradients, flashgen.Gradients)
    assert [gradient.dtype for gradient in gradients[:3]] == [np.float16] * 3
    assert_right(gradients, arrays)
    heads_first = backward(*(tensor.swapaxes(1, 2) for tensor in tensors), lse, layout="bhsd", deterministic=True)
    for actual, expected in zip(heads_first[:3], gradients, strict=False):
        assert_same(actual.swapaxes(1, 2), expected)


@pytest.mark.parametrize("device", [EMULATED, *OTHERS])
@pytest.mark.parametrize(
    ("case", "forward", "reference"),
    [(everything, flashgen.attention, exact_dense), (ragged, flashgen.attention_varlen, exact_ragged)],
)
def test_every_option_reaches_the_kernel(case, forward, reference, device):
    arrays, options = case()
    out, lse = forward(**arrays, **options, return_lse=True, device=device)
    dout, dlse = exact.normal(*out.shape, seed=7), exact.normal(*lse.shape, dtype=np.float32)
    gradients = flashgen.attention_backward(dout, out=out, lse=lse, dlse=dlse, **arrays, **options, device=device)
    assert gradients.dsinks.dtype == np.float32
    exact.assert_close(gradients, reference(dout, dlse, **arrays, **options))


@pytest.mark.parametrize(("batch", "seqlen_q", "seqlen_k"), [(0, 3, 3), (2, 0, 3), (2, 70, 0)])
def test_empty_calls_give_zeros_and_the_sinks_still_get_the_lses_gradient(monkeypatch, batch, seqlen_q, seqlen_k):
    monkeypatch.delattr(selection, "choose")
    q, k = (np.ones((batch, length, 3, 7), np.float16) for length in (seqlen_q, seqlen_k))
    sinks = [0.5, -np.inf, 9]
    out, lse = flashgen.attention(q, k, k, sinks=sinks, return_lse=True, device=EMULATED)
    dlse = np.arange(lse.size, dtype=np.float32).reshape(lse.shape)
    for given, expected in ((None, np.zeros(3, np.float32)), (dlse, dlse.sum((0, 2)) * np.float32([1, 0, 1]))):
        gradients = backward(q, q, k, k, out, lse, sinks=sinks, dlse=given)
        for actual, wanted in zip(gradients, (0 * q, 0 * k, 0 * k, expected), strict=True):
            assert_same(actual, wanted)


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


PACKED = {**dict.fromkeys(NAMES, zeros(5, 2, 16)), "lse": zeros(2, 5, dtype=np.float32), "cu_seqlens_q": [0, 5]}
REFUSALS = {
    "dout is None": {"dout": None},
    "out is None": {"out": None},
    "lse is None": {"lse": None},
    "dout has shape (2, 5, 2, 8): it must be (2, 5, 2, 16)": {"dout": zeros(2, 5, 2, 8)},
    "out has shape (2, 2, 5, 16)": {"out": zeros(2, 2, 5, 16)},
    "q is float16 and dout is float32": {"dout": zeros(*SHAPE, dtype=np.float32)},
    "lse has shape (2, 5, 2): it must be (2, 2, 5)": {"lse": zeros(2, 5, 2, dtype=np.float32)},
    "lse has dtype float16": {"lse": zeros(2, 2, 5)},
    "dlse has dtype float64": {"dlse": zeros(2, 2, 5, dtype=float)},
    "dlse has shape (5,)": {"dlse": zeros(5, dtype=np.float32)},
    "dlse is a float": {"dlse": 1.0},
    "deterministic is 'yes'": {"deterministic": "yes"},
    "fp8 has no backward pass": dict.fromkeys("qkv", zeros(*SHAPE, dtype=exact.FP8)),
    "a head dim of 520 has no backward pass": dict.fromkeys("qk", zeros(2, 5, 2, 520)),
    "seqused_k describes a packed batch": {"seqused_k": [5, 5]},
    "max_seqlen_q describes a packed batch": {"max_seqlen_q": 5},
    "cu_seqlens_k is None": PACKED,
    "cu_seqlens_k[1] is 6": {**PACKED, "cu_seqlens_k": [0, 6]},
    "leave layout= out": {**PACKED, "cu_seqlens_k": [0, 5], "layout": "bhsd"},
    "a mask does not combine": {**PACKED, "cu_seqlens_k": [0, 5], "mask": zeros(5, 5, dtype=bool)},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_is_refused(monkeypatch, message):
    monkeypatch.delattr(dispatch, "open_device")
    arguments = {**dict.fromkeys(NAMES, zeros(*SHAPE)), "lse": zeros(2, 2, 5, dtype=np.float32), **REFUSALS[message]}
    with pytest.raises(ArgumentError, match=re.escape(message)):
        backward(**arguments)


def test_a_loaded_kernel_takes_the_same_arguments():
    kernel, arrays = flashgen.load(BACKWARD, device=EMULATED), saved()
    assert "attention_backward" in kernel.source
    assert_right(kernel(*arrays), arrays)
    assert kernel.workspace_bytes(*arrays, deterministic=True) > kernel.workspace_bytes(*arrays) > 4 * arrays[1].size
    with pytest.raises(ArgumentError, match="the call is fp16-d16-causal-g1-backward"):
        kernel(*arrays, causal=True)
    with pytest.raises(TypeError, match=r"return_lse=.*attention_backward\(dout, q, k, v, out, lse"):
        kernel(*arrays, return_lse=True)


@pytest.mark.slow
def test_a_wrong_kernel_fails_its_first_check_and_simt_takes_over(tmp_path, monkeypatch):
    def compile_badly(source, target):
        broken = re.sub(r"attention_backward\([^{]*\{", r"\g<0> return;", source) if "mma.sync" in source else source
        return dataclasses.replace(compile_source(broken, target), source=source)

    arrays = saved()
    monkeypatch.setattr(store, "compile_source", compile_badly)
    monkeypatch.setenv("FLASHGEN_VERIFY", "1")
    with pytest.warns(FlashgenWarning, match="`mma .*failed its check.*simt family takes over"):
        kernel = flashgen.load(BACKWARD, device=EMULATED, cache=tmp_path)
    assert kernel.config["family"] == "simt"
    assert_right(kernel(*arrays), arrays)
