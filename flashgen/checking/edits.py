"""What an edited kernel must return, when the user's `reference(scores, v)` takes the place of softmax attention.

The function runs only in the caller's process. The worker gets its results, and the verdict is stored under their hash.
"""

import dataclasses
import hashlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flashgen.checking.cases import cases
from flashgen.checking.inputs import Case, Inputs
from flashgen.checking.reference import (
    FP8_SUM_ULP,
    NUMPY_TYPES,
    TELLING,
    TINY,
    UNIT,
    Arithmetic,
    Bounded,
    Floats,
    largest,
    logits_of,
    sum_error,
)
from flashgen.compiler import Binary
from flashgen.errors import ArgumentError
from flashgen.kernels import Variant
from flashgen.spec.expr.float64 import FP32_ULP

Outputs = dict[tuple[int, int], Bounded]  # O, by sequence and head

SIGNATURE = "reference(scores, v) takes one head's (queries, keys) scores and (keys, dim) V, and returns its output"
EXTRAS = "q", "k", "batch", "head"  # a reference also gets those of these that it names
EDIT_ULPS = 8  # the fp32 error allowed to the edit's own arithmetic, both before its function and after it


@dataclasses.dataclass(frozen=True, repr=False)
class ReferencedBinary(Binary):
    """An edit's binary, with the inputs and the reference's results for each case of the full check."""

    outputs: Mapping[Case, tuple[Inputs, Outputs]] = dataclasses.field(compare=False)
    reference_digest: str

    @property
    def checksum(self) -> str:
        """Verdicts are stored by this, so a reference that gives other results is checked again."""
        return hashlib.sha256(self.cubin + (self.source + self.reference_digest).encode()).hexdigest()

    def expected(self, case: Case) -> tuple[Inputs, Outputs]:
        return self.outputs[dataclasses.replace(case, sm_margin=0)]


def with_reference(binary: Binary, variant: Variant, reference: Callable[..., Any]) -> ReferencedBinary:
    """Runs the reference on the variant's cases. Raises ArgumentError if it cannot judge a kernel."""
    if kind := next((name for name in ("backward", "sinks", "dropout") if getattr(variant.spec, name)), None):
        raise ArgumentError(f"a reference describes a forward pass without sinks or dropout, and this class has {kind}")
    extras, digest, outputs = _extras_of(reference), hashlib.sha256(), {}
    for case in cases(variant, "full"):
        inputs, arithmetic = case.inputs(), Arithmetic.of(case.problem.dtype, variant, case.features.fp8_out)
        pairs = [(b, h) for b, h in np.ndindex(len(inputs.q), case.problem.heads) if len(inputs.q[b])]
        found = {(b, h): _expected(reference, extras, inputs, b, h, arithmetic) for b, h in pairs}
        outputs[dataclasses.replace(case, sm_margin=0)] = inputs, found
        for exact, tolerance in found.values():
            digest.update(exact.tobytes() + tolerance.tobytes())
    if not any(
        (np.abs(exact) > TELLING * bound).any() for _, found in outputs.values() for exact, bound in found.values()
    ):
        raise ArgumentError(f"the reference returns only zeros and values that are not finite: {SIGNATURE}")
    return ReferencedBinary(**dataclasses.asdict(binary), outputs=outputs, reference_digest=digest.hexdigest())


def _extras_of(reference: Callable[..., Any]) -> list[str]:
    try:
        signature = inspect.signature(reference)
        extras = [name for name in EXTRAS if name in signature.parameters]
        signature.bind(None, None, **dict.fromkeys(extras))
    except (TypeError, ValueError):
        raise ArgumentError(
            f"the reference cannot be called: {SIGNATURE}. After those two it may name {', '.join(EXTRAS)}"
        ) from None
    return extras


def _expected(
    reference: Callable[..., Any], extras: list[str], inputs: Inputs, batch: int, head: int, arithmetic: Arithmetic
) -> Bounded:
    """Returns one head's O. The tolerance is that of softmax attention, for the weights that the reference gives V.

    The weights are its result for an identity matrix. Their error is how far they move with the scores' errors.
    """
    one = inputs.head(batch, head)
    logits = logits_of(inputs.problem, one, arithmetic.dtype)
    scores, v = logits.values[:, :-1], one.value_scale * one.v.astype(np.float64)
    visible, keys = scores > -np.inf, len(v)
    if not keys:
        return Bounded(*np.zeros((2, len(scores), v.shape[1])))
    known: dict[str, Any] = {"q": one.q.astype(np.float64), "k": one.k.astype(np.float64), "batch": batch, "head": head}

    def call(scores: Floats, v: Floats) -> Floats:
        return _call(reference, scores.copy(), v.copy(), {name: np.copy(known[name])[()] for name in extras})

    with np.errstate(all="ignore"):
        out, identity = call(scores, v), np.eye(keys)
        weights = call(scores, identity)
        size, magnitude = np.abs(weights), np.abs(weights) @ np.abs(v)
        if (np.abs(weights @ v - out) > 2.0**-16 * magnitude + TINY["fp32"]).any():
            raise ArgumentError("the reference must return a weighted sum of the rows of v, whose rounding is known")

        # Equal signs move a function of one score most, and mixed signs one that is normalised over the row.
        error = logits.error[:, :-1] + EDIT_ULPS * FP32_ULP * np.abs(np.where(visible, scores, 0))
        mixed = np.where(np.random.default_rng(0).random(scores.shape) < 0.5, 1, -1)
        aimed = np.where(size == size.max(axis=1, keepdims=True), 1, -1)
        shifts = (sign * signs * error for signs in (1, mixed, aimed) for sign in (1, -1))
        moved = np.max([np.abs(call(scores + shift, identity) - weights) for shift in shifts], axis=0)

        rounding = UNIT[arithmetic.dtype] + UNIT[arithmetic.out_dtype] + sum_error(np.array(keys), arithmetic.dtype)
        rounding += 2 * FP8_SUM_ULP * arithmetic.flush * (arithmetic.dtype == "fp8")
        peak = size.max(axis=1, keepdims=True)
        least = EDIT_ULPS * FP32_ULP * peak + TINY[arithmetic.dtype] * np.maximum(peak, 1)
        weight_error = 2 * moved + rounding * size + least * (visible | (size > 0))
        tolerance = weight_error @ np.abs(v) + TINY[arithmetic.out_dtype]
        # A row is not judged where the reference has no answer, or one that the kernel's types cannot hold.
        fits = (peak < largest(NUMPY_TYPES[arithmetic.dtype])) & np.isfinite(tolerance) & np.isfinite(out)
        fits &= magnitude + tolerance < largest(NUMPY_TYPES[arithmetic.out_dtype])
        fits &= logits.judged & ~np.broadcast_to(logits.doubtful, logits.values.shape).any(axis=1, keepdims=True)
    return Bounded(np.where(fits, out, 0), np.where(fits, tolerance, np.inf))


def _call(reference: Callable[..., Any], scores: Floats, v: Floats, extras: dict[str, Any]) -> Floats:
    shapes, wanted = f"scores of shape {scores.shape} and v of shape {v.shape}", (len(scores), v.shape[1])
    try:
        out = np.asarray(reference(scores, v, **extras), np.float64)
    except Exception as error:
        raise ArgumentError(f"the reference raised {error!r} on {shapes}: {SIGNATURE}") from error
    if out.shape != wanted:
        raise ArgumentError(f"the reference returned shape {out.shape}, not {wanted}, for {shapes}: {SIGNATURE}")
    return out
