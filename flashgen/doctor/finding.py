"""The result of one of the doctor's checks."""

import math
from dataclasses import dataclass
from typing import Literal, Self


@dataclass(frozen=True)
class Finding:
    """Holds one line of the doctor's report. With its seed and source, a probe can be repeated elsewhere."""

    name: str
    status: Literal["ok", "failed", "warning", "skipped"]
    detail: str
    error_ratio: float | None = None  # the worst error over its tolerance; None if there is no finite one
    seed: int | None = None
    source: str | None = None

    @classmethod
    def of_ratio(cls, name: str, ratio: float, seed: int, where: str = "") -> Self:
        """Returns the finding for a comparison. `where` is appended to the detail if it failed."""
        finite = math.isfinite(ratio)
        detail = f"the worst error is {ratio:.3g} times the tolerance" if finite else "a result is not finite"
        if ratio <= 1:
            return cls(name, "ok", f"right results (worst error: {ratio:.0%} of the tolerance)", ratio, seed)
        return cls(name, "failed", detail + where, ratio if finite else None, seed)
