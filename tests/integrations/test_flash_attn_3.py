"""FlashAttention-3's functions: their signatures, their returns, and what they refuse."""

import inspect

import pytest
import torch

from flashgen.errors import ArgumentError
from flashgen.integrations import common
from flashgen.integrations import flash_attn as fa2
from flashgen.integrations.flash_attn_modules import version3 as fa3
from tests.integrations.flash_rule import assert_passes, plain
from tests.integrations.test_flash_attn import int32, qkv, ragged
from tests.runtime.exact import rotary_tables

DESCALES = "q_descale=None k_descale=None v_descale=None"
MASKS = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
TRAINING = (
    f"softmax_scale=None causal=False qv=None {DESCALES} {MASKS} num_splits=1 pack_gqa=None deterministic=False "
    "sm_margin=0 return_attn_probs=False"
)
CACHE = (
    "k v qv rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad page_table cu_seqlens_q "
    "cu_seqlens_k_new max_seqlen_q rotary_seqlens "
)
SIGNATURES = {
    "flash_attn_func": f"q k v {TRAINING}",
    "flash_attn_qkvpacked_func": f"qkv softmax_scale=None causal=False {DESCALES} {MASKS} deterministic=False "
    "num_heads_q=None sm_margin=0 return_attn_probs=False",
    "flash_attn_varlen_func": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None "
    f"seqused_k=None {TRAINING}",
    "flash_attn_with_kvcache": f"q k_cache v_cache {CACHE.replace(' ', '=None ')}{DESCALES} softmax_scale=None "
    f"causal=False {MASKS} rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 "
    "return_softmax_lse=False",
}
VARLEN = int32(0, 4), int32(0, 4), 4, 4


@pytest.mark.parametrize("name", fa3.__all__)
def test_signature(name):
    parameters = inspect.signature(getattr(fa3, name)).parameters.values()
    assert [str(one.replace(annotation=one.empty)).replace(" ", "") for one in parameters] == SIGNATURES[name].split()


def test_the_lse_is_minus_infinity_where_no_key_is_seen():
    tensors = qkv(5, 2)
    out, lse = plain(*tensors, True)
    torch.testing.assert_close(fa3.flash_attn_func(*tensors, None, True), out)
    result = fa3.flash_attn_func(*tensors, causal=True, return_attn_probs=True)
    torch.testing.assert_close(result, (out, lse.masked_fill(lse.isinf(), -torch.inf)))


@pytest.mark.slow
def test_every_option_reaches_the_kernel(calls):
    packed, scores = torch.randn(1, 9, 4, 16), {"softmax_scale": 0.3, "window_size": (3, 1), "softcap": 2.0}
    unread = dict.fromkeys(("q_descale", "k_descale", "v_descale"), torch.full((1, 1), 3.0))
    options = scores | unread | {"deterministic": True, "sm_margin": 8}
    q, k, v = packed.split((2, 1, 1), 2)
    out = fa3.flash_attn_qkvpacked_func(packed, num_heads_q=2, **options)
    torch.testing.assert_close(out, plain(q, k, v, **scores)[0])

    offsets, used = int32(0, 4, 9), [0, 1, 2, 4, 5, 6, 7, 8]
    out = fa3.flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 5, 5, None, int32(3, 5), **options)
    torch.testing.assert_close(out, ragged(plain, [4], [3])(q, k[:, used], v[:, used], **scores)[0][0])
    assert [(call["deterministic"], call["sm_margin"]) for call in calls] == [(True, 8)] * 2


def test_training_with_sms_left_free():
    assert_passes(
        lambda *tensors, causal: fa3.flash_attn_func(*tensors, None, causal, sm_margin=8),
        qkv(20, 35, dtype=torch.bfloat16),
        causal=True,
    )


@pytest.mark.slow
def test_fp8_inputs_take_their_descales(monkeypatch):
    monkeypatch.setenv("FLASHGEN_DEVICE", "emu:h100")
    tensors, descales = qkv(9, 9, dim=64, dtype=torch.float8_e4m3fn), torch.tensor([0.5, 0.25, 2.0]).view(3, 1, 1)
    out = fa3.flash_attn_func(*tensors, None, False, None, *descales)
    exact = plain(*(tensor.float() * by for tensor, by in zip(tensors, descales, strict=True)))[0]
    assert out.dtype == torch.bfloat16 and (out - exact).norm() < 2**-4 * exact.norm()  # P is rounded to FP8


def test_autocast_leaves_the_fp8_keys_of_a_decoding_step(monkeypatch):
    monkeypatch.setattr(common, "attention_with_kvcache", lambda *tensors, **_: [tensor.dtype for tensor in tensors])
    q, k, v = qkv(1, 9, dtype=torch.float8_e4m3fn)
    with torch.autocast("cpu", torch.bfloat16):
        dtypes = fa3.flash_attn_func(q.float(), k, v, k_descale=torch.full((1, 1), 0.5))
    assert dtypes == [torch.bfloat16, k.dtype, v.dtype]


@pytest.mark.parametrize(
    "addressing",
    [{}, {"cache_leftpad": int32(3, 1)}, {"cache_batch_idx": int32(1, 0)}, {"page_table": int32([1], [0])}],
    ids=str,
)
def test_a_cache_is_addressed_and_rotated_as_in_version_2(addressing):
    (q, k, v), caches = qkv(3, 3, batch=2), torch.randn(2, 2, 8, 1, 16).repeat(2, 1, 1, 1, 1, 1)
    cos, sin = map(torch.from_numpy, rotary_tables(8, 16, "float32"))
    options = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": False, "cache_seqlens": int32(5, 2)}
    options |= {"causal": True, "return_softmax_lse": True}
    renamed = {name.replace("page_", "block_"): value for name, value in addressing.items()}
    result = fa3.flash_attn_with_kvcache(q, *caches[0], k, v, **options, **addressing)
    expected = fa2.flash_attn_with_kvcache(q, *caches[1], k, v, **options, **renamed)
    torch.testing.assert_close((*result, caches[0]), (*expected, torch.empty(0), torch.empty(0), caches[1]))


@pytest.mark.parametrize(
    ("options", "rows", "lengths"),
    [
        ({}, (0, 1), (4, 4)),
        ({"cache_seqlens": 3}, (0, 1), (3, 3)),
        ({"cache_seqlens": int32(4, 2), "cache_batch_idx": int32(2, 0)}, (2, 0), (4, 2)),
        ({"cache_seqlens": int32(4, 2), "page_table": int32([2], [1])}, (2, 1), (4, 2)),
        ({"page_table": int32([2], [1], [0]), "cache_batch_idx": int32(2, 0)}, (0, 2), (4, 4)),
    ],
    ids=str,
)
def test_ragged_queries_over_a_cache(options, rows, lengths):
    q, cache = torch.randn(5, 2, 16), torch.randn(2, 3, 4, 1, 16)
    out = fa3.flash_attn_with_kvcache(q, *cache, cu_seqlens_q=int32(0, 3, 5), max_seqlen_q=3, causal=True, **options)
    used = torch.cat([cache[:, None, row, :length] for row, length in zip(rows, lengths, strict=True)], 2)
    torch.testing.assert_close(out, ragged(plain, [3], lengths[:1])(q[None], *used, causal=True)[0][0])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            (name, options)
            for name in ("func", "varlen_func", "with_kvcache")
            for options in ({"qv": torch.ones(1)}, {"attention_chunk": 4})
        ),
        ("varlen_func", {"seqused_q": int32(2)}),
        ("with_kvcache", {"cu_seqlens_k_new": int32(0, 1)}),
        ("with_kvcache", {"cu_seqlens_q": int32(0, 1), "k": torch.ones(1)}),
    ],
    ids=str,
)
def test_what_is_not_served_is_refused_by_name(name, options):
    with pytest.raises(ArgumentError, match=f"^{next(iter(options))} "):
        getattr(fa3, f"flash_attn_{name}")(*qkv(4, 4), *VARLEN * (name == "varlen_func"), **options)


def test_a_count_of_splits_changes_no_result(calls):
    q, k, v = qkv(4, 4)
    for function in fa3.flash_attn_func, fa3.flash_attn_with_kvcache:
        torch.testing.assert_close(function(q, k, v, num_splits=8), plain(q, k, v)[0])
    assert not any(call.get("batch_invariant") for call in calls)


def test_heads_that_k_and_v_cannot_share():
    with pytest.raises(ArgumentError, match="num_heads_q is 2, of 5"):
        fa3.flash_attn_qkvpacked_func(torch.ones(1, 4, 5, 16), num_heads_q=2)
