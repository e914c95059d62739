"""Choosing a problem's kernel: the look-up, the check before first use, and the fallback. No search is started."""

import contextlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from flashgen.cache import Cache, Winner, rank_winners
from flashgen.cache.problem_files import ListedProblem, helpers_entry
from flashgen.checking import CHECK_VERSION, Verdict, Worker, stored_verdict, verify
from flashgen.compiler import Binary
from flashgen.devices import Device
from flashgen.errors import ArgumentError, CacheError, DeviceError, KernelError, warn
from flashgen.gpus import Gpu
from flashgen.kernels import Variant, default_variant, families, stored_variant, variants
from flashgen.kernels.copy import COPY_NAME, copy_source
from flashgen.kernels.space import SKIP_VARIABLE
from flashgen.problem import AttentionSpec, Problem
from flashgen.runtime.strict import not_built
from flashgen.scalars import plain, shown
from flashgen.settings import switch

Pins = Mapping[str, object]
Records = Sequence[Winner] | None  # a class's records, if the caller has read them from the cache already


@dataclass(frozen=True)
class Choice:
    variant: Variant
    binary: Binary
    origin: Literal["measured", "estimated", "default", "pinned"]
    winner: Winner | None = None


Picker = Callable[[Problem], Choice | None]  # returns a preloaded kernel, if the problem's sizes were warmed up


@dataclass
class KernelRegistry:
    """All that a process remembers about kernels. Every key includes the device and the cache.

    The keys of the first three also include `Cache.generation`, so storing a winner outdates them.
    """

    choices: dict[Hashable, Choice] = field(default_factory=dict)  # by class, bucket and pins
    preloaded: dict[Hashable, tuple[Picker, ...]] = field(default_factory=dict)  # by class, the latest first
    tuned: dict[Hashable, bool] = field(default_factory=dict)  # by class and bucket
    copy_binaries: dict[Hashable, Binary] = field(default_factory=dict)
    # By binary. They stand in for a cache that cannot be written, and record hangs, which no cache stores.
    verdicts: dict[Hashable, Verdict] = field(default_factory=dict)
    choosing: threading.Lock = field(default_factory=threading.Lock)


REGISTRY = KernelRegistry()


def _place(device: Device, cache: Cache) -> Hashable:
    return device.name, cache.path, cache.strict


def choose(
    problem: Problem, device: Device, cache: Cache, config: Pins | None = None, capturing: bool = False
) -> Choice:
    """Returns the checked kernel for a problem's class and bucket, and remembers it."""
    config = None if config is None else parse_pins(config)
    pins = repr(sorted(config.items(), key=repr)) if config else None
    scope = Cache.generation, _place(device, cache), problem.spec
    for pick in () if pins else REGISTRY.preloaded.get(scope, ()):
        if choice := pick(problem):
            return choice
    key, choices = (scope, problem.bucket, pins), REGISTRY.choices
    if key not in choices:
        with REGISTRY.choosing, Worker(device.name) as worker:
            choice = choices.get(key) or first_to_pass(problem, device, cache, None if capturing else worker, config)
            if capturing:  # its check may have been skipped, so the next call must come back for that
                return choice
            choices[key] = choice
    return choices[key]


def choose_for_call(problem: Problem, device: Device, cache: Cache, capturing: bool) -> Choice:
    """Returns the kernel of the problem's class, or of another that is right for its calls too. One for a separate V
    serves a shared one, if only its class was warmed up, tuned or built."""
    if not problem.shared_kv:
        return _choose_for_mask(problem, device, cache, capturing)
    separate = replace(problem, shared_kv=False)
    ready = [_is_preloaded(one, device, cache) for one in (problem, separate)]
    if not any(ready):
        ready = [_was_tuned(one, device, cache) for one in (problem, separate)]
    in_order = (separate, problem) if ready == [False, True] else (problem, separate)
    return _first_built(*in_order, lambda one: _choose_for_mask(one, device, cache, capturing))


def _choose_for_mask(problem: Problem, device: Device, cache: Cache, capturing: bool) -> Choice:
    """A kernel reads any mask, with `dense_mask` or without. The other class serves if only it was warmed up or
    built."""
    if not problem.mask:
        return choose(problem, device, cache, capturing=capturing)
    both = problem, replace(problem, dense_mask=not problem.dense_mask)
    first, second = sorted(both, key=lambda one: not _is_preloaded(one, device, cache))
    return _first_built(first, second, lambda one: choose(one, device, cache, capturing=capturing))


def _first_built(first: Problem, second: Problem, choose_one: Callable[[Problem], Choice]) -> Choice:
    try:
        return choose_one(first)
    except CacheError:
        with contextlib.suppress(CacheError):
            return choose_one(second)
        raise


def _is_preloaded(problem: Problem, device: Device, cache: Cache) -> bool:
    return (Cache.generation, _place(device, cache), problem.spec) in REGISTRY.preloaded


def _was_tuned(problem: Problem, device: Device, cache: Cache) -> bool:
    """Returns whether a record serves the problem, other than a shipped estimate."""
    key = Cache.generation, _place(device, cache), problem.spec, problem.bucket
    if key not in REGISTRY.tuned:
        found = cache.winners(f"{device.gpu.model}/{problem.spec}_*")
        records = (winner for path, winner in found if cache.owns(path) or winner.origin == "measured")
        REGISTRY.tuned[key] = bool(rank_winners(records, problem, device.gpu))
    return REGISTRY.tuned[key]


def parse_pins(config: object) -> Pins:
    if not isinstance(config, Mapping):
        raise ArgumentError(f"config is {shown(config)}: it must be a dict of knobs, such as {{'block_m': 64}}")
    pins = {knob: plain(f"the knob {shown(knob)}", value) for knob, value in config.items()}
    for knob, value in pins.items():
        if not isinstance(value, str | int | float | None):
            raise ArgumentError(f"the knob {shown(knob)} is {shown(value)}: pin one number, name or bool")
    return pins


def register_preloaded(spec: AttentionSpec, pick: Picker, device: Device, source: Cache, default: Cache) -> None:
    """Serves a class from the kernels that came from `source`, to calls that use either of the two caches."""
    for place in {_place(device, source), _place(device, default)}:
        scope = Cache.generation, place, spec
        REGISTRY.preloaded[scope] = pick, *REGISTRY.preloaded.get(scope, ())
        REGISTRY.copy_binaries[place] = copy_binary(device, source)


def copy_binary(device: Device, cache: Cache) -> Binary:
    """Returns the binary that holds the copy and append kernels."""
    place = _place(device, cache)
    if place not in REGISTRY.copy_binaries:
        try:
            REGISTRY.copy_binaries[place] = cache.build(copy_source(), device.gpu.target, COPY_NAME)
        except CacheError:
            raise not_built("built kernel to copy, append or merge", helpers_entry(), device.gpu, cache) from None
    return REGISTRY.copy_binaries[place]


def look_up(problem: Problem, gpu: Gpu, cache: Cache, pins: Pins | None = None, records: Records = None) -> Choice:
    """Returns the kernel that would be tried first. This needs no device, and checks nothing."""
    if not pins:
        for winner in cache.winners_for(problem, gpu) if records is None else rank_winners(records, problem, gpu):
            if variant := stored_variant(problem, gpu, winner.config):
                with contextlib.suppress(CacheError):
                    return Choice(variant, cache.build_kernel(variant), winner.origin, winner)
    origin: Literal["pinned", "default"] = "pinned" if pins else "default"
    try:
        return Choice(*default_variant(problem, gpu, cache.build_kernel, pins), origin)
    except CacheError:
        for variant in _built_variants(problem, gpu, cache, pins or {}):
            with contextlib.suppress(CacheError):  # the same config, built for another class
                return Choice(variant, cache.build_kernel(variant), origin)
    pinned = f" with {dict(pins)}" if pins else ""
    if os.environ.get(SKIP_VARIABLE):  # the shell that builds the kernel may not have that variable
        pins = {**(pins or {}), "family": variants(problem, gpu, pins)[0].family}
    raise not_built(f"built kernel for {problem.spec}{pinned}", ListedProblem(problem, pins), gpu, cache)


def _built_variants(problem: Problem, gpu: Gpu, cache: Cache, pins: Pins) -> list[Variant]:
    configs = [config for config in cache.built_configs(gpu.target) if pins.items() <= config.items()]
    if "splits" not in pins and not problem.batch_invariant:  # one binary serves several counts, and names only one
        configs += [{knob: value for knob, value in config.items() if knob != "splits"} for config in configs]
    found = {variant for config in configs if (variant := stored_variant(problem, gpu, config))}
    typical = problem.rounded_up()  # so that a bucket has one kernel, as batch invariance needs
    return sorted(found, key=lambda variant: (variant.estimate(typical).ms, str(variant)))


def _candidates(problem: Problem, gpu: Gpu, cache: Cache, pins: Pins | None, records: Records) -> Iterator[Choice]:
    first = look_up(problem, gpu, cache, pins, records)
    yield first
    serving = families(problem.spec, gpu)
    for family in serving[serving.index(first.variant.family) + 1 :]:
        with contextlib.suppress(CacheError):
            fallback = look_up(problem, gpu, cache, {"family": family})
            yield Choice(fallback.variant, fallback.binary, "default")


def first_to_pass(
    problem: Problem,
    device: Device,
    cache: Cache,
    worker: Worker | None,
    pins: Pins | None = None,
    records: Records = None,
) -> Choice:
    """Returns the first candidate that passes the correctness check.

    During graph capture there is no `worker`, and a kernel that has no verdict yet goes unchecked.
    """
    failures: list[str] = []
    remedy = "Please report this, with the file from `flashgen doctor --report FILE`"
    for choice in _candidates(problem, device.gpu, cache, pins, records):
        reason = verification_error(choice, device, cache, worker)
        if reason is None:
            if failures:
                warn(f"{'; '.join(failures)}. The slower {choice.variant.family} family takes over. {remedy}")
            return choice
        failures.append(f"the kernel `{choice.variant}` failed its check on {device.gpu.name}: {reason}")
    raise KernelError(f"{'; '.join(failures)}. No other kernel is left for {problem.spec}. {remedy}")


def verification_error(choice: Choice, device: Device, cache: Cache, worker: Worker | None) -> str | None:
    """Returns why the kernel must not be used, or None. A known failure counts even when no new check is made."""
    may_check = switch("FLASHGEN_VERIFY", default=True)
    key = _place(device, cache), choice.binary.checksum
    verdict = stored_verdict(cache, device, choice.binary) or REGISTRY.verdicts.get(key)
    if verdict is None:
        if not may_check or _already_verified(choice.winner, choice.binary, device):
            return None
        try:
            if worker is None:
                raise DeviceError("a graph is being captured; call flashgen.warmup, or make one call, before that")
            verdict = REGISTRY.verdicts[key] = verify(worker, cache, device, choice.variant, choice.binary, "short")
        except DeviceError as error:
            warn(f"the kernel `{choice.variant}` runs without its first check on {device.gpu.name}: {error}")
            return None
    return None if verdict.passed else verdict.reason


def _already_verified(winner: Winner | None, binary: Binary, device: Device) -> bool:
    """Whether a record says that this exact cubin passed here. A pass on the emulator never counts for hardware."""
    if winner is None or winner.cubin_sha256 != binary.checksum:
        return False
    return (winner.check["on"], winner.check.get("gate")) == (device.executor, CHECK_VERSION)
