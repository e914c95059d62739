"""This module lists the families, and finds their variants that are feasible for a problem."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from flashgen.compiler import Binary
from flashgen.errors import ArgumentError
from flashgen.gpus import Gpu
from flashgen.kernels.backward import MmaBackward, SimtBackward, Tcgen05Backward, WgmmaBackward
from flashgen.kernels.mma import MAX_WARP_COLUMNS, Mma, UnwidenedMma
from flashgen.kernels.simt import Simt
from flashgen.kernels.splitting import is_decoding
from flashgen.kernels.tcgen05 import Tcgen05
from flashgen.kernels.variant import Variant
from flashgen.kernels.wgmma import Wgmma
from flashgen.kernels.wgmma_latent import WgmmaLatent
from flashgen.problem import AttentionSpec, Problem
from flashgen.scalars import shown

# The fastest is first. The first that serves a problem is used, and the next takes over if its kernel fails.
FAMILIES: dict[str, type[Variant]] = {family.family: family for family in (Tcgen05, Wgmma, Mma, Simt)}
BACKWARD_FAMILIES: dict[str, type[Variant]] = {
    family.family: family for family in (Tcgen05Backward, WgmmaBackward, MmaBackward, SimtBackward)
}
_Choices = Mapping[str, tuple[object, ...]]  # the values that some knobs are held to
_PLAIN: _Choices = {"pack_gqa": (False,), "splits": (1,)}
SPILL_ATTEMPTS = 12
SKIP_VARIABLE = "FLASHGEN_SKIP_FAMILIES"


def family_table(spec: AttentionSpec) -> Mapping[str, type[Variant]]:
    """Returns the subclass of Variant that each family has for a class of problems, fastest first."""
    if spec.backward:
        return BACKWARD_FAMILIES
    return FAMILIES | {WgmmaLatent.family: WgmmaLatent} if spec.value_dim > MAX_WARP_COLUMNS else FAMILIES


def families(spec: AttentionSpec, gpu: Gpu) -> list[str]:
    """Returns the families that serve a class on a GPU, fastest first."""
    return [name for name, reason in unsupported_reasons(spec, gpu).items() if reason is None]


def unsupported_reasons(spec: AttentionSpec, gpu: Gpu) -> dict[str, str | None]:
    """Returns every family, fastest first, with why it does not serve a class on a GPU, or None if it does."""
    return {name: _unsupported_reason(family, spec, gpu) for name, family in family_table(spec).items()}


def searched_families(spec: AttentionSpec, gpu: Gpu) -> list[str]:
    """Returns the families that a search covers: those on the tensor cores, or `simt` where none of them serves."""
    return [name for name in families(spec, gpu) if FAMILIES[name].tensor_cores] or [Simt.family]


def variants(problem: Problem, gpu: Gpu, pins: Mapping[str, object] | None = None) -> list[Variant]:
    """Returns one family's feasible variants with the pinned knobs, by estimated time. There is at least one.

    The family is the pinned one, or else the first that takes the pins. Unless they are pinned, `pack_gqa` and `splits`
    take only the values that suit the problem.
    """
    pins, errors = pins or {}, []
    knobs = {knob: value for knob, value in pins.items() if knob != "family"}
    for name in _candidate_families(problem.spec, gpu, pins):
        try:
            return _ranked(_family(problem.spec, gpu, name), problem, gpu, knobs)
        except ArgumentError as error:
            errors.append(error)
    raise errors[0]


def _candidate_families(spec: AttentionSpec, gpu: Gpu, pins: Mapping[str, object]) -> Sequence[object]:
    return searched_families(spec, gpu) if pins.get("family") is None else [pins["family"]]


def _ranked(family: type[Variant], problem: Problem, gpu: Gpu, pins: Mapping[str, object]) -> list[Variant]:
    if problem.batch_invariant:  # the order must not depend on the sizes that its bucket leaves out
        problem = problem.rounded_up()
    for knob, value in pins.items():
        _check_pin(family, problem.spec, knob, value)
    suited = {knob: tuple(values) for knob, values in family.suited_knobs(problem, gpu).items()}
    pinned = {knob: (value,) for knob, value in pins.items()}
    for kept, others in itertools.product(_with_stand_ins(family, problem.spec, gpu, pinned), (suited, _PLAIN)):
        if feasible := _feasible(family, problem.spec, gpu, **{**others, **kept}):
            return sorted(feasible, key=lambda variant: variant.estimate(problem).ms)
    raise ArgumentError(_why_infeasible(family, problem.spec, gpu, pins))


def _with_stand_ins(family: type[Variant], spec: AttentionSpec, gpu: Gpu, pinned: _Choices) -> list[_Choices]:
    """Returns the pins, and then what stands in for FP8 pins that fitted until Q was widened: Q stays in shared memory,
    and then the stages are free. Neither changes a result."""
    if family is not Mma or spec.dtype != "fp8" or not _feasible(UnwidenedMma, spec, gpu, **{**_PLAIN, **pinned}):
        return [pinned]
    in_shared = {**pinned, "q_in_registers": (False,)}
    return [pinned, in_shared, {knob: values for knob, values in in_shared.items() if knob != "stages"}]


def default_variant(
    problem: Problem, gpu: Gpu, build: Callable[[Variant], Binary], pins: Mapping[str, object] | None = None
) -> tuple[Variant, Binary]:
    """Returns the estimator's best for the problem's bucket, among those that compile with no spill or warning."""
    tried: list[tuple[Variant, Binary]] = []
    for variant in _defaults_first(problem.rounded_up(), gpu, dict(pins or {})):
        if len(tried) == SPILL_ATTEMPTS:
            break
        if any(
            other.tile_shape == variant.tile_shape and other.registers <= variant.registers for other, _ in tried[:-1]
        ):
            continue  # it needs no fewer registers than one that spilled, and that one has had a second chance
        tried.append((variant, build(variant)))
        if tried[-1][1].ptxas_warning is None:
            return tried[-1]
    return min(tried, key=lambda built: built[1].spill_bytes)


def default_family(problem: Problem, gpu: Gpu, pins: Mapping[str, object]) -> str:
    """Returns the family of the first kernel that `default_variant` tries. It compiles nothing."""
    typical, (first, *others) = problem.rounded_up(), searched_families(problem.spec, gpu)
    if pins or (others and _compares_families(typical)):
        return next(_defaults_first(typical, gpu, dict(pins))).family
    return first


def _compares_families(problem: Problem) -> bool:
    return is_decoding(problem) and problem.value_dim <= MAX_WARP_COLUMNS


def _defaults_first(problem: Problem, gpu: Gpu, pins: dict[str, object]) -> Iterator[Variant]:
    """The first family that takes the pins is the fastest, except in decoding, where the estimator compares them.
    Over a wide V it does not, since `mma` computes those scores twice."""
    defaults: list[Variant] = []
    for name in _candidate_families(problem.spec, gpu, pins):
        with contextlib.suppress(ArgumentError):  # whatever is wrong with the pins is said below, without these
            family = _family(problem.spec, gpu, name)
            space = family.space_for(problem.spec)
            usual = {knob: value for knob, value in family.default_knobs.items() if value in space[knob]}
            defaults += variants(problem, gpu, usual | pins | {"family": name})
        if defaults and not _compares_families(problem):
            break
    if len({variant.family for variant in defaults}) > 1:
        defaults.sort(key=lambda variant: variant.estimate(problem).ms)
    yield from defaults
    yield from (variant for variant in variants(problem, gpu, pins) if variant not in defaults)


def stored_variant(problem: Problem, gpu: Gpu, config: Mapping[str, object]) -> Variant | None:
    """Returns the variant that a stored config names, if today's templates have it.

    Knobs that are gone are ignored, and the estimator sets those that the config lacks.
    """
    family = family_table(problem.spec).get(str(config.get("family")))
    if family is None:
        return None
    try:
        knobs = ("family", *family.space_for(problem.spec))
        return variants(problem, gpu, {knob: config[knob] for knob in knobs if knob in config})[0]
    except ArgumentError:
        return None


def _family(spec: AttentionSpec, gpu: Gpu, name: object) -> type[Variant]:
    table = family_table(spec)
    if not isinstance(name, str) or name not in table:
        raise ArgumentError(f"there is no kernel family {shown(name)}: use one of {', '.join(table)}")
    if reason := _unsupported_reason(table[name], spec, gpu):
        raise ArgumentError(f"the {name} family does not serve {spec} here: {reason}")
    return table[name]


def _unsupported_reason(family: type[Variant], spec: AttentionSpec, gpu: Gpu) -> str | None:
    skipped = set(os.environ.get(SKIP_VARIABLE, "").lower().replace(",", " ").split())
    optional = [name for name in FAMILIES if name != Simt.family]  # simt is the last fallback
    if unknown := skipped.difference(optional):
        names = f"{', '.join(optional[:-1])} and {optional[-1]}"
        raise ArgumentError(f"{SKIP_VARIABLE} names {shown(min(unknown))}: it can leave out {names}")
    return f"{SKIP_VARIABLE} leaves it out" if family.family in skipped else _own_reason(family, spec, gpu)


@functools.lru_cache(maxsize=1024)
def _own_reason(family: type[Variant], spec: AttentionSpec, gpu: Gpu) -> str | None:
    if reason := family.unsupported_reason(spec, gpu):
        return reason
    if all(variant.infeasible_reason() for variant in _every(family, spec, gpu, _PLAIN)):
        return f"its smallest tile is too large for {gpu.name}; use the simt family"
    return None


def _check_pin(family: type[Variant], spec: AttentionSpec, knob: str, value: object) -> None:
    space = family.space_for(spec)
    if knob not in space:
        knobs = ", ".join(("family", *space))
        raise ArgumentError(f"the {family.family} family has no knob {shown(knob)}: its knobs are {knobs}")
    values = space[knob]
    if value not in values or (isinstance(value, bool) and not isinstance(values[0], bool)):
        allowed = ", ".join(str(choice).lower() for choice in values)
        raise ArgumentError(f"{knob}={shown(value)} is not a value of the {family.family} family: use one of {allowed}")


def _every(
    family: type[Variant], spec: AttentionSpec, gpu: Gpu, only: Mapping[str, Collection[object]]
) -> Iterator[Variant]:
    space = family.space_for(spec)
    choices = ([value for value in values if value in only.get(knob, values)] for knob, values in space.items())
    for values in itertools.product(*choices):
        knobs: dict[str, Any] = dict(zip(space, values, strict=True))
        yield family(gpu=gpu, spec=spec, **knobs)


@functools.lru_cache(maxsize=32)
def _feasible(family: type[Variant], spec: AttentionSpec, gpu: Gpu, **only: tuple[object, ...]) -> list[Variant]:
    return [variant for variant in _every(family, spec, gpu, only) if variant.infeasible_reason() is None]


def _why_infeasible(family: type[Variant], spec: AttentionSpec, gpu: Gpu, pins: Mapping[str, object]) -> str:
    """Explains what is wrong with the pins, by way of the smallest variant that would be feasible without them."""
    pinned = (dataclasses.replace(variant, **pins) for variant in _feasible(family, spec, gpu, **_PLAIN))  # type: ignore[arg-type]
    # A rule between two knobs can often be met by moving the other, so a limit of the GPU is the better reason.
    smallest = min(
        pinned, key=lambda v: (v.infeasible_reason() != Variant.infeasible_reason(v), v.shared_bytes, v.registers)
    )
    asked = ", ".join(f"{knob}={str(value).lower()}" for knob, value in pins.items())
    return (
        f"no {family.family} kernel for {spec.dtype} at head dim {spec.head_dim} has {asked}: "
        f"{smallest.infeasible_reason()}. Pin smaller values, or fewer knobs"
    )
