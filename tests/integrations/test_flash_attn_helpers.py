"""flash-attn's `bert_padding` and rotary functions."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from flashgen.errors import ArgumentError
from flashgen.integrations.flash_attn_modules import padding, rotary
from tests.integrations.test_flash_attn import int32
from tests.runtime.exact import rotary_tables, rotated

TABLES = rotary_tables(9, 8, "float32")
COS, SIN = map(torch.from_numpy, TABLES)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_padding_is_removed_and_put_back(dtype):
    x, mask = torch.randn(3, 3, 2, 4, requires_grad=True), torch.tensor([[0, 1, 1], [0, 0, 0], [1, 0, 0]])
    rows, *rest = padding.unpad_input(x, mask.to(dtype))
    torch.testing.assert_close(rest, [torch.tensor([1, 2, 6]), int32(0, 2, 2, 3), 2, int32(2, 0, 1)])
    assert torch.equal(rows, x[mask.bool()]) and type(rest[2]) is int
    padded, kept = padding.pad_input(rows, rest[0].int(), 3, 3), mask[..., None, None]
    assert torch.equal(padded, x * kept) and torch.equal(torch.autograd.grad(padded, x, x)[0], x * kept)


def test_unused_rows_are_kept_and_not_counted():
    _, *rest = padding.unpad_input(torch.ones(2, 3, 1), int32([1, 0, 0], [1, 1, 0]), int32([0, 1, 0], [0, 0, 1]))
    torch.testing.assert_close(rest, [torch.tensor([0, 1, 3, 4, 5]), int32(0, 2, 5), 3, int32(1, 2)])


def test_concatenated_sequences():
    x, indices = torch.randn(2, 4, 1), torch.tensor([0, 1, 2, 4, 5, 6, 7])
    result = padding.unpad_input_for_concatenated_sequences(x, torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]]))
    torch.testing.assert_close(result, (x.view(8, 1)[indices], indices, int32(0, 1, 3, 7), 4))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("offsets", [2, int32(4, 1)], ids=str)
def test_rotary(offsets, interleaved):
    x = torch.randn(2, 5, 3, 12, requires_grad=True)
    positions = np.broadcast_to(offsets, 2)[:, None] + np.arange(5)
    expected = torch.from_numpy(rotated(x.detach().numpy(), positions, *TABLES, interleaved)).float()
    out = rotary.apply_rotary_emb(x, COS, SIN, interleaved, seqlen_offsets=offsets)
    torch.testing.assert_close(out, expected)
    turned_back = rotary.apply_rotary(x, COS, SIN, offsets, interleaved=interleaved, conjugate=True)
    torch.testing.assert_close(torch.autograd.grad(out, x, x)[0], turned_back)

    packed = torch.cat((x[0, :2], x[1])).detach()
    assert rotary.apply_rotary_emb(packed, COS, SIN, interleaved, True, offsets, int32(0, 2, 7), 5) is packed
    torch.testing.assert_close(packed, torch.cat((expected[0, :2], expected[1])))


def test_rotary_past_the_tables():
    x = torch.randn(1, 3, 1, 8).bfloat16()
    out = rotary.apply_rotary(x, COS, SIN, int32(8))
    assert out.dtype == x.dtype and torch.equal(out[:, 1:], x[:, 1:]) and not torch.equal(out, x)
    with pytest.raises(ArgumentError, match="it needs 11 positions"):
        rotary.apply_rotary(x, COS, SIN, 8)
    with pytest.raises(ArgumentError, match="x and cos have shapes"):
        rotary.apply_rotary(x[..., :6], COS, SIN)


def test_rearrange_is_that_of_einops(monkeypatch):
    monkeypatch.setitem(sys.modules, "einops", SimpleNamespace(rearrange=lambda *given, **lengths: (given, lengths)))
    assert "rearrange" in padding.__all__
    assert padding.rearrange("x", "(b s) -> b s", b=2) == (("x", "(b s) -> b s"), {"b": 2})
