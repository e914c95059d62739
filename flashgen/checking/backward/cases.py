"""The cases that a backward variant must pass. A block owns a tile of keys, and loops over the tiles of queries."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from flashgen.arithmetic import ceil_div, round_up
from flashgen.checking.forward_cases import CaseGenerator
from flashgen.checking.functions import captured_gradients_repeat
from flashgen.checking.inputs import Backward, Case, Recipe
from flashgen.kernels import Variant

# One ulp of a score still overflows an exponential, and no gradient overflows fp16 whichever keys the rounding picks.
HUGE_SCALE, HUGE_GAIN = 4.0, 2.0**-13


class BackwardCaseGenerator(CaseGenerator):
    """Reuses the forward cases for features. The run-time options (splits, determinism, dLSE) rotate over the cases."""

    def __init__(self, variant: Variant) -> None:
        super().__init__(replace(variant, splits=1))
        self._count = 0
        # With this many queries, the tiles that need no mask wrap around the pipeline.
        self.wrapped = (variant.stages + 1) * self.m + (self.n if self.spec.causal else 0)

    def case(
        self, recipe: Recipe, seqlen_q: int, seqlen_k: int, *, backward: dict[str, Any] | None = None, **options: Any
    ) -> Case:
        turn, self._count = self._count, self._count + 1
        form = Backward(self.m, splits=(1, 2, 1, 3, 1)[turn % 5], deterministic=turn % 2 == 0, dlse=turn % 3 != 1)
        case = super().case(recipe, seqlen_q, seqlen_k, **options)
        form = form._replace(**backward or {})
        deterministic = form.deterministic and captured_gradients_repeat(self.spec)
        return replace(case, sm_margin=0, backward=form._replace(deterministic=deterministic))

    def short_numerics(self) -> Iterator[Case]:
        m, n = self.m, self.n
        yield self.case("varied", max(self.wrapped, n) + 1, n + 1, align="top_left")
        yield self.case("normal", m + 1, n + 2, sizes=(1, 2, 1), heads_first=True, backward={"splits": 3})
        yield self.case("shifted", 7, 5, sizes=(2, 4, 2), scale=0.07, align="top_left")
        yield self.case("far", 3, 5, scale=0.07)

    def more_numerics(self) -> Iterator[Case]:
        case, m, n, wrapped = self.case, self.m, self.n, self.wrapped
        yield case("peaked", 2 * m + 1, 2 * m + 2 * n - 1, backward={"splits": 2, "deterministic": True})
        yield case("offset", m + 1, n - 1, sizes=(1, 3, 1), backward={"splits": 4})
        yield case("huge", min(m, 8), 2 * n, scale=HUGE_SCALE, backward={"gain": HUGE_GAIN, "dlse": False})
        yield case("needle", m, 3 * n + 1, sizes=(1, 2, 2), backward={"deterministic": False})
        yield case("rising", wrapped - 1, n, sizes=(1, 2, 1), align="top_left", backward={"splits": 1})
        yield case("falling", m + n + 1, m + 1, heads_first=True)  # if causal, whole tiles of queries see no key
        yield case(
            "outlier", m - 1, m + n + 1, scale=-self.default_scale, align="top_left"
        )  # and here no query sees some keys
        yield case("normal", 1, 2 * n + 1, scale=0.0)
        yield case("normal", 3, n + 1, sizes=(2, 6, 2), backward={"gain": 2.0**-14})  # dS underflows in fp16
        yield case("normal", 1, 1)
        if self.spec.causal or self.spec.window:
            yield self._at_query_edges(0, -1, n - 1, 0)
            yield self._at_query_edges(n - 1, 1, 0, -2)
        if self.spec.sinks:  # their gradient is one sum over every tile of queries
            yield self.varied(5 * m + 1, 1, sizes=(2, 1, 1), align="top_left", mask_axes="q")

    def _at_query_edges(self, first_key: int, first_row: int, last_key: int, last_row: int) -> Case:
        """Returns a case where the first query that sees `first_key`, and the last that sees `last_key`, lie
        `first_row` and `last_row` rows from the start of a tile."""
        m, n = self.m, self.n
        right = 0 if self.spec.causal else 1
        diagonal = first_key - right - ((1 + ceil_div(first_key, m)) * m + first_row)
        if not self.spec.window:
            return self.case("varied", n + 2 - diagonal, n + 2)
        left = (last_row + diagonal - last_key) % m + (round_up(n, m) + m if last_key == 0 else m)
        keys = last_key + left + 3
        return self.varied(keys - diagonal, keys, window=(left, right), mask_axes="qk")
