"""Mixed batches, whose sequences differ in length as they do in one step of a server."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.compact import BenchmarkInputs, Index
from flashgen.problem import Problem


class Sequences(NamedTuple):
    """Some sequences of a batch that have the same lengths."""

    batch: int
    seqlen_q: int
    seqlen_k: int

    def __str__(self) -> str:
        return f"{self.batch} of {self.seqlen_q}x{self.seqlen_k}"


Mix = tuple[Sequences, ...]  # empty where every sequence is as long as the problem's bound


def bounds(mix: Mix) -> dict[str, Any]:
    """Returns the sizes of the batch's Problem, which are all that the host knows of it."""
    batches, queries, keys = zip(*mix, strict=True)
    return {"batch": sum(batches), "seqlen_q": max(queries), "seqlen_k": max(keys)}


def parts(problem: Problem, mix: Mix) -> list[Problem]:
    """Returns problems of one length each, which together do the batch's work."""
    return [replace(problem, **sequences._asdict()) for sequences in mix] or [problem]


def describe(problem: Problem, mix: Mix) -> list[str]:
    """Returns the parts of `str(problem)`, with a mixed batch's own lengths in place of its bounds."""
    batch, heads, length, *others = str(problem).split(", ")
    return [batch, heads, f"length {' + '.join(map(str, mix))}" if mix else length, *others]


class MixedInputs(BenchmarkInputs):
    """The buffers of a mixed batch: packed queries, and only as many pages as the sequences fill."""

    def __init__(self, problem: Problem, mix: Mix) -> None:
        super().__init__(problem)
        assert problem.varlen and problem.page_size
        batches, queries, keys = zip(*mix, strict=True)
        offsets, lengths = np.cumsum([0, *np.repeat(queries, batches)]), np.repeat(keys, batches)
        table = self.small["block_table"]
        used = np.arange(table.shape[1]) * problem.page_size < lengths[:, None]
        total_q, pages = int(offsets[-1]), int(used.sum())
        table[~used], table[used] = 0, np.random.default_rng(0).permutation(pages)
        self.small["cu_seqlens_q"][:], self.small["seqused_k"][:] = offsets, lengths
        for name, size in ("q", total_q), ("out", total_q), ("k", pages), ("v", pages):
            self.arrays[name] = self.arrays[name]._replace(shape=(size, *self.arrays[name].shape[1:]))
        self.arrays["lse"] = self.arrays["lse"]._replace(shape=(problem.heads, total_q))
        self.call = replace(self.call, total_q=total_q, pages=pages)

    def query_rows(self, batch: Index, head: int, rows: NDArray[Any]) -> NDArray[Any]:
        return np.asarray((self.small["cu_seqlens_q"][batch].astype(np.int64) + rows) * self.problem.heads + head)

    def key_rows(self, batch: int, kv_head: int, keys: NDArray[Any] | None = None) -> NDArray[Any]:
        return super().key_rows(batch, kv_head, np.arange(self.small["seqused_k"][batch]) if keys is None else keys)

    def lse_places(self, batch: Index, head: int, rows: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(head * self.call.total_q + self.small["cu_seqlens_q"][batch] + rows)
