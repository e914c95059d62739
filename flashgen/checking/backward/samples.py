"""The reference for sampled rows of each gradient of a problem at its full size.

One key's gradient needs the O and the LSE of every query, which would take the host hours. So the reference reads
them from the device, where a forward kernel made them, and is exact for those.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from flashgen.checking.backward.reference import Rows, Shares, Sum, finished, finite, row_sums, shares
from flashgen.checking.compact import BenchmarkInputs, sampled
from flashgen.checking.reference import UNIT, Arithmetic, Bounded, Expected, Head

CHUNK_ELEMENTS = 2**24  # the most elements of O that the host holds at a time
CHUNK_TOKENS = 2048


class SampleSource(Protocol):
    """The methods of `DeviceArrays` that sampling reads its arrays with."""

    compact: BenchmarkInputs

    def address(self, name: str) -> int: ...
    def pooled(self, name: str, places: NDArray[Any]) -> NDArray[Any]: ...
    def read(self, name: str, first: int, count: int) -> NDArray[Any]: ...
    def gather(self, name: str, at: int, places: NDArray[Any]) -> NDArray[Any]: ...
    def output_rows(self, at: int, batch: int, head: int, rows: NDArray[Any]) -> NDArray[Any]: ...
    def head(self, batch: int, head: int, rows: NDArray[Any], keys: NDArray[Any] | None) -> Head: ...
    def expected(self, batch: int, head: int, rows: NDArray[Any]) -> Expected: ...


class GradientSamples:
    """Holds the exact rows. With `any_library`, the tolerance allows for gradients from a library's own O and LSE."""

    def __init__(self, workload: SampleSource, arithmetic: Arithmetic, any_library: bool) -> None:
        self._workload, self._arithmetic, self._any_library = workload, arithmetic, any_library
        self._compact, self._problem = workload.compact, workload.compact.problem
        problem = self._problem
        self._lse = workload.read("lse", 0, self._compact.arrays["lse"].nbytes // 4)
        self._lse_tolerance = 0.0
        if any_library:
            self._lse_tolerance = float(workload.expected(0, 0, sampled(problem.seqlen_q)).lse_tolerance.max())
        self._samples: list[tuple[str, NDArray[Any], Bounded]] = []  # a gradient's name, row indices and values
        for batch, head in {(0, 0), (problem.batch - 1, problem.heads - 1)}:
            self._sample_queries(batch, head)
        for batch, kv_head in {(0, 0), (problem.batch - 1, problem.kv_heads - 1)}:
            self._sample_keys(batch, kv_head)
        if problem.sinks:
            self._sample_sink(problem.heads - 1)

    def error_ratio(self, addresses: Mapping[str, int]) -> float:
        worst = 0.0
        for name, places, expectation in self._samples:
            if name in addresses:
                dim = expectation.exact.shape[1]
                ratios = expectation.error_ratios(self._workload.gather(name, addresses[name], places)[:, :dim])
                # Libraries differ on a row that has no term, and only such a row has no tolerance.
                judged = expectation.tolerance.any(axis=1) | (not self._any_library)
                worst = max(worst, float(ratios.max(initial=0, where=judged)))
        return worst

    def _sample_queries(self, batch: int, head: int) -> None:
        rows = sampled(self._problem.seqlen_q)
        out = self._workload.output_rows(self._workload.address("out"), batch, head, rows)
        part = self._shares(batch * self._problem.seqlen_q + rows, head, out, None)
        self._add("dq", self._compact.query_rows(batch, head, rows), [part.dq])

    def _sample_keys(self, batch: int, kv_head: int) -> None:
        problem, group, keys = self._problem, self._problem.spec.group, sampled(self._problem.seqlen_k)
        parts = (
            self._shares(tokens, head, out[:, head], keys)
            for tokens, out in self._chunks(batch * problem.seqlen_q, (batch + 1) * problem.seqlen_q)
            for head in range(kv_head * group, (kv_head + 1) * group)
        )
        for name, sums in zip(("dk", "dv"), zip(*((part.dk, part.dv) for part in parts), strict=True), strict=True):
            self._add(name, self._compact.key_rows(batch, kv_head, keys), sums)

    def _sample_sink(self, head: int) -> None:
        chunks = self._chunks(0, self._problem.batch * self._problem.seqlen_q)
        sums = [self._shares(tokens, head, out[:, head], np.arange(0)).dsinks for tokens, out in chunks]
        self._add("dsinks", np.array([head]), sums)

    def _add(self, name: str, places: NDArray[Any], sums: Sequence[Sum]) -> None:
        self._samples.append((name, places, finished(name, sums, self._compact.scale, self._arithmetic)))

    def _chunks(self, first: int, end: int) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Yields chunks of token indices, counted through the batch, with their O as (tokens, heads, dim)."""
        heads, width = self._compact.arrays["out"].shape[-2:]
        step = min(max(CHUNK_ELEMENTS // (heads * width), 1), CHUNK_TOKENS)
        for start in range(first, end, step):
            tokens = np.arange(start, min(start + step, end))
            out = self._workload.read("out", start * heads * width, len(tokens) * heads * width)
            yield tokens, out.reshape(-1, heads, width)[..., : self._problem.value_dim]

    def _shares(self, tokens: NDArray[Any], head: int, out: NDArray[Any], keys: NDArray[Any] | None) -> Shares:
        """Returns these tokens' terms of each gradient. They may span several sequences only if `keys` is empty."""
        batch, rows = np.divmod(tokens, self._problem.seqlen_q)
        dout = self._workload.pooled("dout", self._compact.query_rows(batch, head, rows)).astype(np.float64)
        lse = finite(self._lse[self._compact.lse_places(batch, head, rows), None])
        delta, delta_error = row_sums(dout, out)
        if self._any_library:  # its weights are rounded, and V is standard normal, so a row of dP is about |dO| in size
            unit = UNIT[self._arithmetic.dtype] + self._lse_tolerance
            size = np.linalg.norm(dout, axis=1) + 2 * np.abs(dout * out.astype(np.float64)).sum(axis=1)
            delta_error += unit * size[:, None]
        known = Rows(dout, lse, np.zeros_like(lse), np.full_like(lse, 2 * self._lse_tolerance), delta, delta_error)
        return shares(self._problem, self._workload.head(int(batch[0]), head, rows, keys), known, self._arithmetic)
