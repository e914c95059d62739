"""Each bad feature, offset, length and page is refused with its cause, before any device is opened."""

import numpy as np
import pytest
import torch

import flashgen
from flashgen.errors import ArgumentError
from flashgen.runtime import dispatch
from tests.runtime.exact import BF16, FP8, normal

Q, K, V = normal(2, 3, 4, 16), normal(2, 6, 2, 16), normal(2, 6, 2, 16, seed=1)
IN_FP8 = {"q": Q.astype(FP8), "k": K.astype(FP8), "v": V.astype(FP8)}
ROW = normal(2, 1, 2, 16)
APPEND = {"k": ROW, "v": ROW, "cache_seqlens": 2}
TABLE = normal(4, 8)
ROTARY = {**APPEND, "rotary_cos": TABLE, "rotary_sin": TABLE}
FP8_CACHE = {"k_cache": IN_FP8["k"], "v_cache": IN_FP8["v"]}
LSE = np.zeros((2, 4, 3), np.float32)
PAGED = {"k": K, "v": V, "block_table": [[0], [1]]}

DENSE = {
    r"mask has shape \(2, 3, 6\).*broadcast": {"mask": np.ones((2, 3, 6), bool)},
    r"mask has shape \(1, 1, 1, 1, 1\)": {"mask": np.ones((1,) * 5, bool)},
    "mask has dtype int64": {"mask": np.ones(6, np.int64)},
    "mask has dtype bfloat16": {"mask": np.ones(6, BF16)},
    "mask has dtype float8": {**IN_FP8, "mask": np.ones(6, FP8)},
    "mask is a PyTorch array": {"mask": torch.ones(6)},
    "softcap is -1": {"softcap": -1.0},
    "window is 3": {"window": 3},
    "window is -2": {"window": (-2, 0)},
    r"alibi_slopes has shape \(2,\)": {"alibi_slopes": [1, 2]},
    r"alibi_slopes\[1\] is inf": {"alibi_slopes": [0, np.inf, 0, 0]},
    r"sinks has shape \(\)": {"sinks": 1.0},
    r"sinks\[3\] is nan": {"sinks": [0, 0, 0, np.nan]},
    "sinks has dtype bool": {"sinks": [True] * 4},
    "sinks has dtype torch.complex64": {"sinks": torch.zeros(4, dtype=torch.complex64)},
    "sinks is a str": {"sinks": "all"},
    "k_descale is for float8": {"k_descale": 1.0},
    "q_descale is nan": {**IN_FP8, "q_descale": np.nan},
    "scale times the descales": {**IN_FP8, "q_descale": 1e30, "k_descale": 1e30},
    r"v_descale has shape \(4,\)": {**IN_FP8, "v_descale": np.ones(4)},
    "out_dtype is 'float64'": {**IN_FP8, "out_dtype": "float64"},
    "q is float32 and k is float8": {**IN_FP8, "q": Q.astype(np.float32)},
    "k is float8_e4m3fn and v is float16": {"k": IN_FP8["k"]},
    "q is float16 and v is float8": {"v": IN_FP8["v"]},
    "q_descale is for float8": {**IN_FP8, "q": Q, "q_descale": 1.0},
    "dtype float16: it must be .* float32": {"out_dtype": "fp32", "out": Q.copy()},
    "batch_invariant is 'yes'": {"batch_invariant": "yes"},
    "out_dtype is 'bf16' and the arrays are float16": {"out_dtype": "bfloat16"},
    "dtype float16: it must be .* bfloat16": {**IN_FP8, "out_dtype": "bf16", "out": Q.copy()},
    "out overlaps mask": {"out": (out := Q.copy()), "mask": out[0, 0, 0, :6]},
}
VARLEN = {
    "q has shape .* three axes": {"q": Q},
    "k has shape .* four axes": {"block_table": [[0], [1]]},
    "cu_seqlens_q is None": {"cu_seqlens_q": None},
    r"cu_seqlens_q has shape \(0,\)": {"cu_seqlens_q": []},
    "cu_seqlens_k is None": {"cu_seqlens_k": None, "seqused_k": [1, 1]},
    r"cu_seqlens_k has shape \(2,\)": {"cu_seqlens_k": [0, 6]},
    "cu_seqlens_q has dtype float64": {"cu_seqlens_q": [0.0, 1.0, 3.0]},
    r"cu_seqlens_q\[0\] is 1": {"cu_seqlens_q": [1, 2, 3]},
    r"cu_seqlens_q\[2\] is 1, less than": {"cu_seqlens_q": np.uint8([0, 2, 1])},
    r"cu_seqlens_q\[2\] is 4, and q has 3 rows": {"cu_seqlens_q": torch.tensor([0, 2, 4])},
    r"cu_seqlens_k\[2\] is 4294967299, and k has 6": {"cu_seqlens_k": [0, 2, 2**32 + 3]},
    r"seqused_k\[0\] is 3, more than": {"seqused_k": [3, 1]},
    r"seqused_k\[1\] is 7, but .* holds 6": {**PAGED, "seqused_k": [3, 7]},
    r"the length from cu_seqlens_k\[0\] is 7": {**PAGED, "cu_seqlens_k": [0, 7, 8]},
    r"block_table\[1, 0\] is 2": {**PAGED, "block_table": [[0], [2]]},
    "max_seqlen_q is -1": {"max_seqlen_q": -1},
    "max_seqlen_k is 2.5": {"max_seqlen_k": 2.5},
}
KVCACHE = {
    "agree in batch": {"k_cache": K[:1], "v_cache": V[:1]},
    "cache_seqlens is 7, but .* holds 6": {"cache_seqlens": 7},
    r"cache_seqlens\[1\] is 6, and 1 more": {**APPEND, "cache_seqlens": [0, 6]},
    r"cache_seqlens\[0\] is 9223372036854775807": {**APPEND, "cache_seqlens": np.uint64([2**64 - 1, 0])},
    r"cache_seqlens has shape \(3,\)": {"cache_seqlens": [1, 2, 3]},
    r"block_table has shape \(2,\)": {"block_table": [0, 1]},
    "block_table is no regular list": {"block_table": [[0], [0, 1]]},
    r"block_table\[0, 1\] is -1": {**APPEND, "cache_seqlens": [6, 0], "block_table": [[0, -1], [1, -1]]},
    r"block_table\[1, 0\] is 5": {"block_table": [[0], [5]]},
    "v is None": {**APPEND, "v": None},
    "cache_seqlens is None": {**APPEND, "cache_seqlens": None},
    r"v has shape \(2, 1, 1, 16\)": {**APPEND, "v": ROW[:, :, :1]},
    "q is float16 and k is float32": {**APPEND, "k": ROW.astype(np.float32)},
    "k has 7 rows": {**APPEND, "k": normal(2, 7, 2, 16), "v": normal(2, 7, 2, 16)},
    "v_cache is read-only": {**APPEND, "v_cache": np.frombuffer(V.tobytes(), V.dtype).reshape(V.shape)},
    "k_cache overlaps v_cache": {**APPEND, "v_cache": K, "v": ROW.copy()},
    "k_cache overlaps k": {**APPEND, "k": K[:, :1]},
    "v_cache overlaps q": {**APPEND, "q": V[:, :1]},
    "out overlaps k_cache": {"q": Q[:, :, :2], "out": K[:, :3]},
    "k_cache overlaps v_cache in memory: k_cache": {**APPEND, "k_cache": K[:, :, :1], "v_cache": K[:, :, :1, ::-1]}
    | {"k": ROW[:, :, :1], "v": ROW[:, :, :1]},
    r"block_table\[0, 1\] is 9": {"window": (0, 0), "block_table": [[9, 9], [9, 1]]},
    "k is float16 and v is float8": {**APPEND, **FP8_CACHE, "v": ROW.astype(FP8)},
    "k_descale is 0": {**APPEND, **FP8_CACHE, "k_descale": 0},
    r"v_descale\[1\] is 0": {**APPEND, **FP8_CACHE, "v_descale": [1, 0]},
    "rotary_sin is None": {**ROTARY, "rotary_sin": None},
    "k is None: rotary": {**ROTARY, "k": None, "v": None},
    r"rotary_cos has shape \(4, 4\)": {**ROTARY, "rotary_cos": TABLE[:, :4]},
    r"rotary_cos has shape \(2, 16\)": {**ROTARY, "rotary_cos": TABLE.reshape(2, 16)},
    r"rotary_sin has shape \(3, 8\)": {**ROTARY, "rotary_sin": TABLE[:3]},
    "rotary_cos is float16 and rotary_sin is bfloat16": {**ROTARY, "rotary_sin": TABLE.astype(BF16)},
    "cache_seqlens is 2, and rotary_cos has 4 rows": {**ROTARY, "causal": True},
    r"rotary_seqlens\[1\] is -1": {**ROTARY, "rotary_seqlens": [0, -1]},
    "q is float8_e4m3fn, which rotary": {**ROTARY, **FP8_CACHE, "q": IN_FP8["q"]},
    "rotating K would rotate V": {**ROTARY, "v_cache": K[..., :8], "v": ROW[..., :8]},
}
APPEND_KV = {
    r"slots\[1\] is 12, and the cache has 12 slots": {"slots": [0, 12]},
    r"slots\[0\] is -2": {"slots": [-2, 0]},
    r"slots\[1\] is 4294967297": {"slots": torch.tensor([0, 2**32 + 1])},
    r"slots\[1\] is 3, as an earlier one is": {"slots": [3, 3]},
    "slots has dtype float64": {"slots": [0.0, 1.0]},
    r"slots has shape \(1, 2\)": {"slots": [[0, 1]]},
    "slots is None": {"slots": None},
    r"k has shape \(2, 2, 16\): it must be \(3, 2, 16\)": {"slots": [0, 1, 2]},
    "v is None": {"v": None},
    r"k_cache has shape \(6, 2, 16\)": {"k_cache": K[0]},
    "only the last axis may differ": {"v_cache": V[:1]},
    "k_cache is float16 and v_cache is float8": {"v_cache": IN_FP8["v"]},
    "k_cache is float16 and k is bfloat16": {"k": ROW[:, 0].astype(BF16)},
    "k_cache is a NumPy array and v is a PyTorch array": {"v": torch.zeros(2, 2, 16)},
    "k_descale is for a float8_e4m3fn cache": {"k_descale": 2},
    r"v_descale has shape \(3,\)": {**FP8_CACHE, "v_descale": [1, 2, 3]},
    "v_descale is 0": {**FP8_CACHE, "v_descale": 0},
    "v_cache is read-only": {"v_cache": np.frombuffer(V.tobytes(), V.dtype).reshape(V.shape)},
    "k_cache overlaps k": {"k": K[:, 0]},
    "k_cache overlaps v_cache": {"v_cache": K, "v": ROW[:, 0].copy()},
}
MERGE_STATES = {
    "outs is a ndarray": {"outs": Q},
    "outs has 0 arrays": {"outs": [], "lses": []},
    "outs has 2 arrays and lses has 1": {"lses": [LSE]},
    r"lses\[1\] is None": {"lses": [LSE, None]},
    r"outs\[0\] has shape \(4, 16\)": {"outs": [Q[0, 0]] * 2},
    r"outs\[1\] has shape \(1, 3, 4, 16\)": {"outs": [Q, Q[:1]]},
    r"outs\[0\] is float16 and outs\[1\] is float32": {"outs": [Q, Q.astype(np.float32)]},
    r"outs\[0\] has dtype float8": {"outs": [IN_FP8["q"]] * 2},
    r"lses\[0\] has shape \(2, 4, 3\): it must be \(2, 3, 4\)": {"layout": "bhsd"},
    r"lses\[1\] has dtype float16": {"lses": [LSE, LSE.astype(np.float16)]},
    "a packed batch is always": {"outs": [Q[0]], "lses": [LSE[0]], "layout": "bhsd"},
}
CALLS = {
    "attention": ({"q": Q, "k": K, "v": V}, DENSE),
    "attention_varlen": (
        {"q": Q[0], "k": K[0], "v": V[0], "cu_seqlens_q": [0, 1, 3], "cu_seqlens_k": [0, 2, 6]},
        VARLEN,
    ),
    "attention_with_kvcache": ({"q": Q, "k_cache": K, "v_cache": V}, KVCACHE),
    "append_kv": ({"k_cache": K, "v_cache": V, "k": ROW[:, 0], "v": ROW[:, 0], "slots": [0, 1]}, APPEND_KV),
    "merge_states": ({"outs": [Q, Q], "lses": [LSE, LSE]}, MERGE_STATES),
}


@pytest.mark.parametrize(("function", "message"), [(name, message) for name in CALLS for message in CALLS[name][1]])
def test_is_refused(monkeypatch, function, message):
    monkeypatch.delattr(dispatch, "open_device")
    good, cases = CALLS[function]
    with pytest.raises(ArgumentError, match=message) as refusal:
        getattr(flashgen, function)(**good | cases[message])
    assert ": " in str(refusal.value)  # a remedy follows the cause


def test_a_warm_call_still_checks_values_and_writes_nothing(unverified):
    k, v = K.copy(), V.copy()
    options = {"k": ROW, "v": ROW, "causal": True, "device": "emu:a100"}
    flashgen.attention_with_kvcache(Q, k, v, cache_seqlens=[-1, -1], **options)
    with pytest.raises(ArgumentError, match="holds 6"):
        flashgen.attention_with_kvcache(Q, k, v, cache_seqlens=[0, 6], **options)
    assert (k.tobytes(), v.tobytes()) == (K.tobytes(), V.tobytes())
