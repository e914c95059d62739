"""What a call's arrays and options say about its class: an FP8 cache, an fp32 output, a shared V, batch invariance."""

import numpy as np
import pytest

import flashgen
from flashgen.errors import ArgumentError
from flashgen.runtime import selection
from tests.runtime.cases import EMULATED
from tests.runtime.exact import FP8, assert_close, batched, normal

Q, K, V = normal(1, 2, 2, 32), normal(1, 6, 1, 32), normal(1, 6, 1, 32, seed=1)
LATENT = {"heads": 2, "kv_heads": 1, "seqlen_q": 2, "seqlen_k": 6, "head_dim": 32, "value_dim": 16}
CALLS = {
    "dense": flashgen.attention,
    "varlen": lambda q, k, v, **options: flashgen.attention_varlen(q[0], k[0], v[0], [0, 2], [0, 6], **options),
    "kvcache": flashgen.attention_with_kvcache,
}


class Chosen(Exception):
    pass


@pytest.mark.parametrize("call", CALLS)
def test_arrays_and_options_become_fields_of_the_problem(call, monkeypatch):
    def stop(problem, *_, **__):
        raise Chosen(problem)

    def fields(*arrays, **options):
        with pytest.raises(Chosen) as caught:
            CALLS[call](*arrays, device=EMULATED, **options)
        (problem,) = caught.value.args
        names = "kv_dtype", "out_dtype", "shared_kv", "batch_invariant"
        return {name: getattr(problem, name) for name in names if getattr(problem, name)}

    monkeypatch.setattr(selection, "choose", stop)
    assert fields(Q, K.astype(FP8), V.astype(FP8), k_descale=0.5, v_descale=[2]) == {"kv_dtype": "fp8"}
    assert fields(Q, K, V, out_dtype=np.float32) == {"out_dtype": "fp32"}
    assert fields(Q, K, V, batch_invariant=True) == {"batch_invariant": True}
    assert fields(Q, K, K[..., :16]) == fields(Q, K, K[..., :1]) == {"shared_kv": True}
    for v in V[..., :16], K[..., 16:], K[..., ::2], K:  # the first has the shape and the strides of a shared V
        assert fields(Q, K, v) == {}


def test_a_kernel_for_a_separate_v_serves_a_shared_one_and_not_the_reverse(unverified):
    separate, shared = (flashgen.load(flashgen.Problem(**LATENT, shared_kv=on), device=EMULATED) for on in (0, 1))
    for kernel in separate, shared:
        assert_close(kernel(Q, K, K[..., :16], return_lse=True), batched(Q, K, K[..., :16]))
    with pytest.raises(ArgumentError, match=r"this kernel serves \S+-sharedkv and the call is \S+-g2 "):
        shared(Q, K, V[..., :16])


def test_a_strict_cache_with_only_the_separate_class_serves_a_shared_v(unverified, tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHGEN_CACHE", str(tmp_path))
    flashgen.load(flashgen.Problem(**LATENT), device=EMULATED)
    monkeypatch.setenv("FLASHGEN_STRICT", "1")
    assert_close(flashgen.attention(Q, K, K[..., :16], return_lse=True, device=EMULATED), batched(Q, K, K[..., :16]))
