"""Whether a kernel is right: the float64 reference, the hard inputs, the gate, and the process that runs them."""

from flashgen.checking.verdicts import (
    GATE_VERSION,
    Verdict,
    deadline,
    run_gate,
    sampling_seconds,
    stored_verdict,
    verify,
)
from flashgen.checking.worker import Hang, Worker

__all__ = [
    "GATE_VERSION",
    "Hang",
    "Verdict",
    "Worker",
    "deadline",
    "run_gate",
    "sampling_seconds",
    "stored_verdict",
    "verify",
]
