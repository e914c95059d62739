"""The rows of an output that are compared with float64. The exact values are worked out once for all contestants."""

from collections.abc import Mapping

import numpy as np

from flashgen.checking.reference import Arithmetic, Expected, expected
from flashgen.checking.workload import Workload
from flashgen.kernels import Variant

ROWS = 8
LATENT_O = "latent o"  # in place of "o", from a contestant whose V is the first columns of K


class Samples:
    """There is no LSE here, because most peers give none. The workload samples gradients itself."""

    def __init__(self, workload: Workload) -> None:
        self._workload, problem = workload, workload.compact.problem
        first = max(-problem.diagonal - problem.reach[1], 0)  # no row before it sees a key
        self._rows = np.unique(np.linspace(first, problem.seqlen_q - 1, ROWS).astype(np.int64))
        # The first and the last head would not show query heads that are dealt out to KV heads in turn.
        self._heads = {(0, 0), (problem.batch // 2, min(1, problem.heads - 1)), (problem.batch - 1, problem.heads - 1)}
        self._exact = {} if problem.backward else {"o": self._expected("o")}

    def error_ratio(self, outputs: Mapping[str, int], variant: Variant | None = None) -> float:
        """The worst ratio of error to tolerance in the compact outputs at these addresses.

        Gradients with no variant are a peer's, which come from its own O and LSE.
        """
        if self._workload.compact.problem.backward:
            return self._workload.gradient_error(outputs, variant)
        worst, ((name, address),) = 0.0, outputs.items()
        if name not in self._exact:
            self._exact[name] = self._expected(name)
        for (batch, head), exact in self._exact[name].items():
            ratios = exact.error_ratios(self._workload.output_rows(address, batch, head, self._rows), exact.lse)
            # Libraries differ on a row that sees no key, and only such a row has no tolerance.
            worst = max(worst, float(ratios.max(initial=0, where=exact.out_tolerance.any(axis=1))))
        return worst

    def _expected(self, name: str) -> dict[tuple[int, int], Expected]:
        problem, found = self._workload.compact.problem, {}
        for pair in self._heads:
            head = self._workload.head(*pair, self._rows)
            values = head.k[:, : problem.value_dim] if name == LATENT_O else head.v
            found[pair] = expected(problem, head._replace(v=values), Arithmetic.of(problem.dtype))
        return found
