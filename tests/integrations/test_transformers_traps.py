"""The ways in which an attention implementation can lose a mask without a word, or fail to be used at all."""

import itertools
import types

import pytest
import torch
import transformers
from transformers import masking_utils as masking

from flashgen import FlashgenWarning
from flashgen.integrations.transformers import NAME, register
from tests.integrations.models import BOTH, assert_close, assert_matches_eager, padding, tiny, tokens

register()

attention = transformers.AttentionInterface()[NAME]
make_mask = transformers.AttentionMaskInterface()[NAME]
LAYER = types.SimpleNamespace(is_causal=True)


def assert_attends_under(mask, expected, **keywords):
    """`expected` is a bool mask. Its rows that see nothing give zeros."""
    batch, _, queries, keys = expected.shape
    q, (k, v) = torch.randn(batch, 2, queries, 16), torch.randn(2, batch, 1, keys, 16)
    out, weights = attention(LAYER, q, k, v, mask, **keywords)
    assert weights is None
    assert out.is_contiguous()
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v, expected).transpose(1, 2))


def test_the_name_is_not_taken_for_flash_attn(monkeypatch):
    assert tiny("gpt_oss").config._attn_implementation == NAME
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flashgen", attention)
    with pytest.raises(ValueError, match="flash"):
        tiny("llama", "flashgen")


def test_padding_is_not_dropped():
    model, mask = tiny("llama").requires_grad_(False), padding("left")
    padded = model(tokens(), attention_mask=mask).logits[1, 3:]
    assert_close(padded, model(tokens()[1:, 3:]).logits[0])
    assert (padded - model(tokens()).logits[1, 3:]).abs().max() > 0.1


@pytest.mark.parametrize("early", [False, True])
def test_the_unused_slots_of_a_static_cache_are_not_read(early, calls):
    """A cache that is allocated early keeps even its first length on the device."""
    model = tiny("llama").requires_grad_(False)
    cache = transformers.StaticCache(config=model.config, max_cache_len=20)
    if early:
        cache.early_initialization(2, 1, 16, torch.float32, "cpu")
        for layer in cache.layers:
            layer.values.fill_(torch.nan)
    steps = [model(part, cache=cache).logits for part in tokens().split(8, 1)]
    assert_close(torch.cat(steps, 1), tiny("llama", "eager")(tokens()).logits)
    assert all(call.get("mask") is None for call in calls)


def test_a_static_cache_under_autograd():
    model = tiny("llama")
    cache = transformers.StaticCache(config=model.config, max_cache_len=20)
    steps = [model(part, cache=cache).logits for part in tokens().split(6, 1)]
    assert_close(torch.cat(steps, 1), tiny("llama", "eager")(tokens()).logits)


@pytest.mark.parametrize("side", [None, "left"])
def test_chunked_attention(side, calls):
    assert_matches_eager("llama4", padding(side), input_ids=tokens(), attention_mask=padding(side))
    assert calls[0]["causal"] and calls[0]["mask"].shape == (2, 1, 9, 9)


@pytest.mark.parametrize(
    "overlay",
    [
        {"or_mask_function": lambda batch, head, q, kv: kv < 4},
        {"and_mask_function": lambda batch, head, q, kv: (q - kv) % 2 == 0},
        {"block_sequence_ids": torch.tensor([[-1, 0, 0, 0, -1, 1, 1, -1, -1]] * 2)},
    ],
    ids=list,
)
@pytest.mark.parametrize("positions", [None, torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3]])], ids=["whole", "packed"])
def test_mask_overlays(overlay, positions):
    ours, eager = (
        masking.create_causal_mask(
            transformers.LlamaConfig(attn_implementation=how), torch.empty(2, 9, 0), None, None, positions, **overlay
        )
        for how in BOTH
    )
    assert_attends_under(ours, eager == 0)


@pytest.mark.parametrize(
    "function",
    [
        masking.causal_mask_function,
        masking.sliding_window_causal_mask_function(3),
        masking.bidirectional_mask_function,
        pytest.param(masking.sliding_window_bidirectional_mask_function(2), marks=pytest.mark.slow),
    ],
    ids=["causal", "window", "full", "near"],
)
def test_every_alignment_of_queries_and_keys(function):
    for q_length, (q_offset, kv_offset), side in itertools.product((1, 4), [(0, 0), (5, 2), (8, 0), (0, 2)], (0, 1)):
        for offset in (q_offset, torch.tensor(q_offset))[: 1 + (q_offset == 5)]:
            where = 1, q_length, 7, offset, kv_offset, function, padding("left", 1).bool() if side else None
            assert_attends_under(make_mask(*where), masking.sdpa_mask(*where, allow_is_causal_skip=False))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_users_own_mask_replaces_the_causal_mask_and_the_window(dtype):
    keep = (torch.rand(2, 1, 9, 9) < 0.5) | torch.eye(9, dtype=torch.bool)
    added = torch.where(keep, 0, torch.finfo(torch.float32).min)
    with torch.no_grad():
        ours = tiny("mistral")(tokens(), attention_mask=keep if dtype == torch.bool else added)
        assert_close(ours.logits, tiny("mistral", "eager")(tokens(), attention_mask=added).logits)


def test_a_mask_that_the_model_reads_or_edits_has_eager_values():
    expected = masking.eager_mask(1, 5, 5)
    assert torch.equal(make_mask(1, 5, 5), expected)
    assert_attends_under(make_mask(1, 5, 5)[:, :, 3:], expected[:, :, 3:] == 0)
    assert_attends_under(torch.cat([make_mask(1, 5, 5)] * 2, -1), expected.repeat(1, 1, 1, 2) == 0)
    edited = make_mask(1, 5, 5)
    for mask in (edited, expected):
        mask[0, 0].narrow(1, 0, 3).fill_(0)
    assert_attends_under(edited, expected == 0)


def test_a_mask_is_not_built_to_be_inspected_or_moved():
    mask = make_mask(8, 2**20, 2**20, attention_mask=torch.ones(8, 2**20, dtype=torch.bool))  # 32 TB
    moved = mask.contiguous().detach().to("cpu").to(torch.float16).to("meta")
    assert (moved.shape, moved.ndim, moved.dtype) == ((8, 1, 2**20, 2**20), 4, torch.float16)
    assert moved.pattern.visible.is_meta


@pytest.mark.parametrize("name", ["bloom", "mpt"])
def test_a_model_with_its_own_attention_says_so_and_stays_right(name, calls):
    with pytest.warns(FlashgenWarning, match=f"no effect on {name}"):
        assert_matches_eager(name, padding("left"), input_ids=tokens(), attention_mask=padding("left"))
    assert not calls
