"""Compares sampled output rows with the float64 reference, which is computed once for all candidates."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from flashgen.bench.mixed import Mix, parts
from flashgen.checking.reference import Arithmetic, Expected, expected
from flashgen.checking.workload import DeviceArrays
from flashgen.kernels import Variant
from flashgen.problem import Problem

ROWS = 8
LATENT_O = "latent out"  # replaces "out" for a candidate whose V is the first columns of K


class Samples:
    """Checks sampled rows of O, but not the LSE, which most peers do not return. The workload checks gradients."""

    def __init__(self, workload: DeviceArrays, mix: Mix = ()) -> None:
        self._workload, problem = workload, workload.compact.problem
        self._heads: dict[tuple[int, int], tuple[Problem, NDArray[np.int64]]] = {}  # keyed by sequence and head
        start = 0
        for part in parts(problem, mix):
            first = max(-part.diagonal - part.reach[1], 0)  # earlier rows attend to no key
            rows = np.unique(np.linspace(first, part.seqlen_q - 1, ROWS).astype(np.int64))
            # The first and last heads alone would not catch query heads that are mapped to KV heads round-robin.
            for batch, head in (0, 0), (part.batch // 2, min(1, part.heads - 1)), (part.batch - 1, part.heads - 1):
                self._heads[start + batch, head] = part, rows
            start += part.batch
        self._exact = {} if problem.backward else {"out": self._expected("out")}

    def error_ratio(self, outputs: Mapping[str, int], variant: Variant | None = None) -> float:
        """Returns the worst ratio of error to tolerance in the contiguous outputs at these addresses.

        With no variant, the gradients are a peer's, computed from its own O and LSE.
        """
        if self._workload.compact.problem.backward:
            return self._workload.gradient_error(outputs, variant)
        worst, ((name, address),) = 0.0, outputs.items()
        if name not in self._exact:
            self._exact[name] = self._expected(name)
        for pair, exact in self._exact[name].items():
            _, rows = self._heads[pair]
            ratios = exact.error_ratios(self._workload.output_rows(address, *pair, rows), exact.lse)
            # Libraries differ on a fully masked row, so it is skipped. Only such a row has a tolerance of zero.
            worst = max(worst, float(ratios.max(initial=0, where=exact.out_tolerance.any(axis=1))))
        return worst

    def _expected(self, name: str) -> dict[tuple[int, int], Expected]:
        found = {}
        for pair, (problem, rows) in self._heads.items():
            head = self._workload.head(*pair, rows)._replace(seqlen_q=problem.seqlen_q)
            values = head.k[:, : problem.value_dim] if name == LATENT_O else head.v
            found[pair] = expected(problem, head._replace(v=values), Arithmetic.of(problem.dtype))
        return found
