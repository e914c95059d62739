"""Expressing flash-attn's ways to address a KV cache as block tables over views of it. The cache is never copied."""

from typing import NamedTuple

import torch

from flashgen.errors import ArgumentError
from flashgen.integrations.common import Tensor


class KVCacheView(NamedTuple):
    keys: Tensor
    values: Tensor
    lengths: int | Tensor | None
    table: Tensor | None

    def select(self, batch: int, rows: Tensor | None, starts: Tensor | None) -> "KVCacheView":
        """Returns the part that a batch uses, given `cache_batch_idx` and `cache_leftpad`."""
        keys, values, lengths, table = self
        for name, cache in (("k_cache", keys), ("v_cache", values)):
            if cache.ndim != 4:
                raise ArgumentError(f"{name} has shape {tuple(cache.shape)}: it needs (batch, capacity, heads, dim)")
        for name, indices in (("cache_batch_idx", rows), ("cache_leftpad", starts)):
            if indices is not None and table is not None:
                raise ArgumentError(f"{name} does not combine with block_table: let the table say where the keys are")
            if indices is not None and (indices.shape != (batch,) or indices.dtype not in (torch.int32, torch.int64)):
                raise ArgumentError(f"{name} is {indices.dtype} of shape {tuple(indices.shape)}: pass {batch} int32s")

        if starts is not None:  # each token is a page, so that a sequence can start anywhere
            capacity = keys.shape[1]
            first = (_arange(batch, starts) if rows is None else rows) * capacity
            lengths = (capacity if lengths is None else lengths) - starts
            tokens = starts[:, None] + _arange(capacity, starts)
            table = torch.where(tokens < capacity, first[:, None] + tokens, -1)  # the next row is another sequence's
            return KVCacheView(_token_pages("k_cache", keys), _token_pages("v_cache", values), lengths, table)
        if rows is not None:  # each row of the cache is a page
            return KVCacheView(keys, values, lengths, rows[:, None])
        if table is None and keys.shape[0] > batch:
            return KVCacheView(keys[:batch], values[:batch], lengths, None)
        return self

    def as_pages(self, batch: int) -> tuple[Tensor, Tensor]:
        """Returns a block table and a length for each sequence, even where the cache needs neither."""
        table = _arange(batch, self.keys)[:, None] if self.table is None else self.table
        lengths = table.shape[-1] * self.keys.shape[1] if self.lengths is None else self.lengths
        return table, table.new_full((batch,), lengths) if isinstance(lengths, int) else lengths


def _arange(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, dtype=torch.int32, device=like.device)


def _token_pages(name: str, cache: Tensor) -> Tensor:
    batch, capacity = cache.shape[:2]
    if min(batch, capacity) > 1 and cache.stride(0) != capacity * cache.stride(1):
        raise ArgumentError(
            f"cache_leftpad needs each sequence of {name} to follow the one before in memory: pass a contiguous cache"
        )
    return cache.view(batch * capacity, 1, *cache.shape[2:])
