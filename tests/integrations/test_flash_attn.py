"""flash-attn 2's functions: their signatures, their returns, and that project's tolerance."""

import inspect

import pytest
import torch

from flashgen.errors import ArgumentError
from flashgen.integrations import flash_attn as fa
from tests.integrations.flash_rule import assert_passes, plain
from tests.runtime.exact import rotary_tables, rotated

OPTIONS = {"softmax_scale": None, "causal": False, "window_size": (-1, -1), "softcap": 0.0}
TRAINING = {"dropout_p": 0.0, **OPTIONS, "alibi_slopes": None, "deterministic": False, "return_attn_probs": False}
RAGGED = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
CACHE = "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table"
SIGNATURES = {
    "flash_attn_func": ("q k v", TRAINING),
    "flash_attn_qkvpacked_func": ("qkv", TRAINING),
    "flash_attn_kvpacked_func": ("q kv", TRAINING),
    "flash_attn_varlen_func": (f"q k v {RAGGED}", TRAINING | {"block_table": None}),
    "flash_attn_varlen_qkvpacked_func": ("qkv cu_seqlens max_seqlen", TRAINING),
    "flash_attn_varlen_kvpacked_func": (f"q kv {RAGGED}", TRAINING),
    "flash_attn_with_kvcache": (
        "q k_cache v_cache",
        dict.fromkeys(CACHE.split())
        | OPTIONS
        | {"rotary_interleaved": True, "alibi_slopes": None, "num_splits": 0, "return_softmax_lse": False},
    ),
}
EVERY_FEATURE = {"softmax_scale": 0.3, "window_size": (3, -2), "softcap": 2.0, "alibi_slopes": torch.tensor([0.5, 0.1])}


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def qkv(queries, keys, batch=1, heads=(2, 1), dim=16, dtype=torch.float32):
    return torch.randn(batch, queries, heads[0], dim).to(dtype), *torch.randn(2, batch, keys, heads[1], dim).to(dtype)


def ragged(function, ends_q, ends_k):
    """The function on the sequences of a batch of one, with the results joined again."""

    def joined(q, k, v, **options):
        parts = q.tensor_split(ends_q, 1), k.tensor_split(ends_k, 1), v.tensor_split(ends_k, 1)
        outs, lses = zip(*(function(*sequence, **options) for sequence in zip(*parts, strict=True)), strict=True)
        return torch.cat(outs, 1), torch.cat(lses, 2)

    return joined


@pytest.mark.parametrize("name", sorted(set(fa.__all__) - {"install"}))
def test_signature(name):
    required, defaults = SIGNATURES[name]
    parameters = inspect.signature(getattr(fa, name)).parameters.values()
    expected = dict.fromkeys(required.split(), inspect.Parameter.empty) | defaults
    assert [(parameter.name, parameter.default) for parameter in parameters] == list(expected.items())
    assert all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)


def test_tolerance_in_half_precision():
    assert_passes(fa.flash_attn_func, qkv(20, 35, dtype=torch.bfloat16), causal=True)


@pytest.mark.parametrize("queries, keys", [(5, 2), (1, 7), (3, 0)])
def test_returns_have_an_infinite_lse_where_no_key_is_seen(queries, keys):
    tensors = qkv(queries, keys)
    out, lse, dropped = fa.flash_attn_func(*tensors, 0.0, None, True, return_attn_probs=True)
    torch.testing.assert_close((out, lse, dropped), (*plain(*tensors, True), torch.empty(0)))
    assert lse.isposinf().sum() == 2 * max(queries - keys, 0)


def test_the_longest_lengths_may_be_tensors(calls):
    """Transformers passes them so, on the GPU, for packed rows."""
    (q, k, v), offsets = qkv(9, 9), int32(0, 4, 9)
    out = fa.flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, offsets.diff().max(), int32(5), causal=True)
    torch.testing.assert_close(out, ragged(plain, [4], [4])(q, k, v, causal=True)[0][0])
    assert [(type(calls[0][name]), calls[0][name]) for name in ("max_seqlen_q", "max_seqlen_k")] == [(int, 5)] * 2


def test_every_option_by_position_in_every_form(calls):
    packed = torch.randn(1, 9, 3, 2, 16)
    q, k, v = packed.unbind(2)
    options = (TRAINING | EVERY_FEATURE | {"deterministic": True, "return_attn_probs": True}).values()
    expected = plain(q, k, v, **EVERY_FEATURE)
    torch.testing.assert_close(fa.flash_attn_func(q, k, v, *options)[:2], expected)
    torch.testing.assert_close(fa.flash_attn_qkvpacked_func(packed, *options)[:2], expected)
    torch.testing.assert_close(fa.flash_attn_kvpacked_func(q, packed[:, :, 1:], *options)[:2], expected)

    expected = [result[0] for result in ragged(plain, [4], [4])(q, k, v, **EVERY_FEATURE)]
    offsets = int32(0, 4, 9)
    rest = offsets, offsets, 5, 5, *options
    torch.testing.assert_close(fa.flash_attn_varlen_func(q[0], k[0], v[0], *rest)[:2], expected)
    torch.testing.assert_close(fa.flash_attn_varlen_qkvpacked_func(packed[0], offsets, 5, *options)[:2], expected)
    torch.testing.assert_close(fa.flash_attn_varlen_kvpacked_func(q[0], packed[0, :, 1:], *rest)[:2], expected)
    assert [call["deterministic"] for call in calls] == [True] * 6


def test_varlen_over_pages():
    q, k, v = qkv(5, 12)
    pages = [tensor.view(3, 4, 1, 16).flip(0) for tensor in (k, v)]
    table = int32([2, 1], [0, -1])
    out = fa.flash_attn_varlen_func(q[0], *pages, int32(0, 3, 5), int32(0, 8, 12), 3, 8, causal=True, block_table=table)
    torch.testing.assert_close(out, ragged(plain, [3], [8])(q, k, v, causal=True)[0][0])


@pytest.mark.parametrize("num_splits", [0, 1])
@pytest.mark.parametrize("rows, starts", [(None, None), ((2, 0), None), (None, (3, 0)), ((2, 0), (1, 2))])
@pytest.mark.parametrize("lengths, appended", [((5, 2), 2), (4, 1), (None, 0)])
def test_kvcache(lengths, appended, rows, starts, num_splits):
    """The cache has a spare row, and K and V share its storage."""
    cache, q, new = torch.randn(3, 8, 2, 1, 16), torch.randn(2, 3, 2, 16), torch.randn(2, appended, 2, 1, 16)
    expected_cache, expected = cache.clone(), []
    for sequence, length in enumerate(lengths if isinstance(lengths, tuple) else [lengths or 8] * 2):
        row, start = rows[sequence] if rows else sequence, starts[sequence] if starts else 0
        expected_cache[row, length : length + appended] = new[sequence]
        keys, values = expected_cache[None, row, start : length + appended].unbind(2)
        expected.append(plain(q[None, sequence], keys, values, causal=True))

    result = fa.flash_attn_with_kvcache(
        q,
        *cache.unbind(2),
        *new.unbind(2) if appended else (),
        cache_seqlens=int32(*lengths) if isinstance(lengths, tuple) else lengths,
        cache_batch_idx=rows and int32(*rows),
        cache_leftpad=starts and int32(*starts),
        causal=True,
        num_splits=num_splits,
        return_softmax_lse=True,
    )
    torch.testing.assert_close(result, tuple(map(torch.cat, zip(*expected, strict=True))))
    assert torch.equal(cache, expected_cache)


def test_a_full_sequence_with_left_padding_does_not_append_to_the_next():
    (q, k, v), cache = qkv(1, 1, batch=2), torch.zeros(2, 2, 8, 1, 16)
    with pytest.raises(ArgumentError, match=r"block_table\[0, 6\] is -1"):
        fa.flash_attn_with_kvcache(q, *cache, k, v, cache_seqlens=int32(8, 3), cache_leftpad=int32(2, 0))
    assert not cache.any()


@pytest.mark.parametrize("starts", [None, (3, 1)])
def test_rotary_positions_count_the_left_padding(starts):
    (q, k, v), cache, lengths = qkv(3, 3, batch=2), torch.randn(2, 2, 8, 1, 16), int32(5, 2)
    tables, positions = rotary_tables(8, 16, "float32"), lengths.numpy()[:, None] + [0, 1, 2]
    turned = [torch.from_numpy(rotated(x.numpy(), positions, *tables, False)).float() for x in (q, k)]
    options = {"cache_seqlens": lengths, "cache_leftpad": starts and int32(*starts), "causal": True}
    expected_cache = cache.clone()
    expected = fa.flash_attn_with_kvcache(turned[0], *expected_cache, turned[1], v, **options)
    rotary = map(torch.from_numpy, tables)
    out = fa.flash_attn_with_kvcache(q, *cache, k, v, *rotary, rotary_interleaved=False, **options)
    torch.testing.assert_close((out, cache), (expected, expected_cache))


@pytest.mark.parametrize("num_splits", [0, 1, 4])
def test_a_paged_cache(num_splits, calls):
    q, k, v = qkv(2, 12)
    pages = [tensor.view(3, 4, 1, 16).flip(0) for tensor in (k, v)]
    options = {"cache_seqlens": int32(10), "block_table": int32([2, 1, 0]), "causal": True, "num_splits": num_splits}
    torch.testing.assert_close(
        fa.flash_attn_with_kvcache(q, *pages, **options), plain(q, k[:, :10], v[:, :10], True)[0]
    )
    assert calls[0]["batch_invariant"] == (num_splits == 1)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"cache_batch_idx": int32(0), "block_table": int32([0])}, "cache_batch_idx does not combine with block_table"),
        ({"cache_leftpad": int32(0), "block_table": int32([0])}, "cache_leftpad does not combine with block_table"),
        ({"cache_batch_idx": int32(0, 0)}, r"cache_batch_idx is torch.int32 of shape \(2,\)"),
        ({"cache_leftpad": torch.zeros(1)}, "cache_leftpad is torch.float32"),
    ],
)
def test_a_badly_addressed_cache(options, message):
    with pytest.raises(ArgumentError, match=message):
        fa.flash_attn_with_kvcache(*qkv(1, 8), **options)


def test_a_badly_packed_tensor():
    with pytest.raises(ArgumentError, match=r"qkv has shape .* \(batch, seqlen, 3, heads, head_dim\)"):
        fa.flash_attn_qkvpacked_func(torch.ones(1, 4, 2, 3, 16))


GENERAL_SHAPES = [(113, 203), (128, 217), (113, 211), (108, 256), (256, 512), (512, 256)]
CAUSAL_SHAPES = [(1, 239), (3, 799), (127, 512), (127, 513), *GENERAL_SHAPES[:4]]
FA3_SHAPES = [(1, 1), (64, 128), (128, 192), (256, 256), (113, 128), (384, 256), (640, 128)]
DIMS = 32, 40, 59, 64, 80, 96, 111, 128, 160, 192, 224, 256


def sweep():
    """Every shape of that project's tests up to 512 x 256, with the other choices spread over them."""
    cases = [(shape, False) for shape in GENERAL_SHAPES + FA3_SHAPES[1:]] + [
        (shape, True) for shape in GENERAL_SHAPES[4:]
    ]
    cases += [(shape[::step], True) for shape in CAUSAL_SHAPES for step in (1, -1)] + [(FA3_SHAPES[0], True)]
    # The widest heads get the fewest scores. A head dim keeps its dtype, so that its cases share kernels.
    cases.sort(key=lambda case: -case[0][0] * case[0][1])
    for index, ((queries, keys), causal) in enumerate(cases):
        dim = index * len(DIMS) // len(cases)
        dtype = (torch.float16, torch.bfloat16)[dim % 2]
        yield queries, keys, causal, DIMS[dim], (6, 2, 1)[index % 3], dtype


@pytest.mark.slow
@pytest.mark.parametrize("queries, keys, causal, dim, kv_heads, dtype", list(sweep()), ids=str)
def test_tolerance_sweep(queries, keys, causal, dim, kv_heads, dtype, monkeypatch):
    monkeypatch.setenv("FLASHGEN_DEVICE", "emu:h100")
    assert_passes(fa.flash_attn_func, qkv(queries, keys, 1, (6, kv_heads), dim, dtype), causal=causal)


@pytest.mark.slow
@pytest.mark.parametrize("device, options", [("emu:h100", {"causal": True}), ("emu:a100", EVERY_FEATURE)])
def test_tolerance_of_varlen(device, options, monkeypatch):
    def varlen(q, k, v, **options):
        offsets = int32(0, 50, 50, 113), int32(0, 130, 170, 203)
        return fa.flash_attn_varlen_kvpacked_func(q[0], torch.stack((k[0], v[0]), 1), *offsets, 63, 130, **options)[
            None
        ]

    def reference(*tensors, **options):
        return ragged(plain, [50, 50], [130, 170])(*tensors, **options)[0]

    monkeypatch.setenv("FLASHGEN_DEVICE", device)
    assert_passes(varlen, qkv(113, 203, dim=64, dtype=torch.float16), reference, **options)


@pytest.mark.slow
@pytest.mark.parametrize("queries, keys", CAUSAL_SHAPES[:2])
def test_tolerance_of_decoding(queries, keys):
    q, k, v = qkv(queries, keys, 1, (6, 2), 64, torch.float16)
    exact = plain(q.float(), k.float(), v.float(), True)[0].half()
    out = fa.flash_attn_with_kvcache(q, k, v, causal=True)
    assert (out - exact).abs().max() <= 3 * (plain(q, k, v, True)[0] - exact).abs().max() + 1e-5
