"""The correctness check: the float64 reference, the hard inputs, and the worker process that runs a kernel on them."""

from flashgen.checking.verdicts import (
    CHECK_VERSION,
    Verdict,
    blames_kernel,
    deadline,
    function_seconds,
    record_failure,
    run_check,
    sampling_seconds,
    stored_failure,
    stored_verdict,
    verify,
    verify_builder,
    verify_copies,
    with_keys_split,
)
from flashgen.checking.worker import Hang, Worker, WorkerDied

__all__ = [
    "CHECK_VERSION",
    "Hang",
    "Verdict",
    "Worker",
    "WorkerDied",
    "blames_kernel",
    "deadline",
    "function_seconds",
    "record_failure",
    "run_check",
    "sampling_seconds",
    "stored_failure",
    "stored_verdict",
    "verify",
    "verify_builder",
    "verify_copies",
    "with_keys_split",
]
