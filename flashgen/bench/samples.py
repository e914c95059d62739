"""Compares sampled output rows with the float64 reference, which is computed once for all candidates."""

from collections.abc import Mapping

import numpy as np

from flashgen.checking.reference import Arithmetic, Expected, expected
from flashgen.checking.workload import DeviceArrays
from flashgen.kernels import Variant

ROWS = 8
LATENT_O = "latent out"  # replaces "out" for a candidate whose V is the first columns of K


class Samples:
    """Checks sampled rows of O, but not the LSE, which most peers do not return. The workload checks gradients."""

    def __init__(self, workload: DeviceArrays) -> None:
        self._workload, problem = workload, workload.compact.problem
        first = max(-problem.diagonal - problem.reach[1], 0)  # earlier rows attend to no key
        self._rows = np.unique(np.linspace(first, problem.seqlen_q - 1, ROWS).astype(np.int64))
        # The first and last heads alone would not catch query heads that are mapped to KV heads round-robin.
        self._heads = {(0, 0), (problem.batch // 2, min(1, problem.heads - 1)), (problem.batch - 1, problem.heads - 1)}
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
        for (batch, head), exact in self._exact[name].items():
            ratios = exact.error_ratios(self._workload.output_rows(address, batch, head, self._rows), exact.lse)
            # Libraries differ on a fully masked row, so it is skipped. Only such a row has a tolerance of zero.
            worst = max(worst, float(ratios.max(initial=0, where=exact.out_tolerance.any(axis=1))))
        return worst

    def _expected(self, name: str) -> dict[tuple[int, int], Expected]:
        problem, found = self._workload.compact.problem, {}
        for pair in self._heads:
            head = self._workload.head(*pair, self._rows)
            values = head.k[:, : problem.value_dim] if name == LATENT_O else head.v
            found[pair] = expected(problem, head._replace(v=values), Arithmetic.of(problem.dtype))
        return found
