"""The path of every call: describe the arrays, find the plan for their shapes and options, and run it.

Calls that come often skip all of that, through the fast paths that are traced from it.
"""

import ctypes
import dataclasses
import functools
import os
import sys
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

from flashgen.cache import Cache
from flashgen.cache.problem_files import ListedProblem
from flashgen.checking import Worker
from flashgen.devices import Device, default_device_name, device_name, open_device
from flashgen.errors import ArgumentError, warn
from flashgen.forks import fork_guard
from flashgen.kernels.splitting import as_mixed_batch
from flashgen.problem import AttentionSpec, Problem
from flashgen.runtime import selection
from flashgen.runtime.appending import APPEND_KV
from flashgen.runtime.arrays import Library
from flashgen.runtime.arrays.base import open_gpu
from flashgen.runtime.bind import BACKWARD, DENSE, KVCACHE, NO_ATTENTION, VARLEN, BoundCall, PublicFunction, bind_call
from flashgen.runtime.contents import check_contents
from flashgen.runtime.copy_check import require_checked_copies
from flashgen.runtime.execution import run_on_gpu, run_on_host, uploaded_form
from flashgen.runtime.fast_paths import FastPaths
from flashgen.runtime.gradients import as_gradients
from flashgen.runtime.merging import MERGE_STATES
from flashgen.runtime.overlap import Pair, check_apart, pairs_to_check
from flashgen.runtime.prepared import PreparedCall, prepare_call
from flashgen.runtime.problem_log import record
from flashgen.runtime.programmable import Unexpanded, expand
from flashgen.runtime.request import Request
from flashgen.runtime.selection import Choice
from flashgen.runtime.torch_internals import DYNAMO_MODULE, outside_dynamo
from flashgen.runtime.validation import check_sm_margin, check_workspace
from flashgen.scalars import shown
from flashgen.tracing import MISS, Traced, example

MAX_PLANS = 1024
# Every call reads a variable. `os.environ` passes each change on to the C library, and is over twice as slow to read.
_getenv = ctypes.PyDLL("ucrtbase" if os.name == "nt" else None).getenv
_getenv.restype = ctypes.c_char_p


@dataclasses.dataclass(slots=True)
class _PlanCacheEntry:
    """What is known about all the calls that have one key."""

    bound: BoundCall
    disjoint: list[Pair]  # the arrays that must not overlap
    plans: dict[tuple[int, int] | None, PreparedCall]  # by the lengths that the host sees, if it sees any


class Dispatcher(ABC):
    """Keeps the plans of one function's recent calls. Threads need no lock: at worst two make the same plan."""

    served: AttentionSpec | None = None  # the class of its kernel, if it has only one

    def __init__(self, function: PublicFunction) -> None:
        self.function = function
        self._entries: OrderedDict[Hashable, _PlanCacheEntry] = OrderedDict()
        self.plans_made = 0
        self._fast_paths = FastPaths(function.leader)

    @abstractmethod
    def state(self, gpu: int | None) -> Hashable:
        """Returns whatever else the choice of kernel depends on, given the arrays' GPU."""

    @abstractmethod
    def open(self, problem: Problem, gpu: int | None, device: str | None) -> tuple[Device, Cache]:
        """Returns the device and the cache to use, given the arrays' GPU and the device that the call named."""

    @abstractmethod
    def choose(self, problem: Problem, device: Device, cache: Cache, capturing: bool) -> Choice: ...

    def call(self, arguments: Mapping[str, Any]) -> Any:
        """Runs the function on arguments that are given by name. One that is None counts as left out."""
        if DYNAMO_MODULE in sys.modules and (compiler := sys.modules["torch"].compiler).is_dynamo_compiling():
            return compiler.disable(self.call)(arguments)  # a break in the graph: nothing below here can be traced
        if type(arguments) is Unexpanded:
            return outside_dynamo(Dispatcher._expand_and_call)(self, arguments)
        fast_paths = self._fast_paths
        if (result := fast_paths.latest(arguments)) is MISS and (result := fast_paths.call(arguments)) is MISS:
            return_lse, plans = "return_lse" in arguments and _wants_lse(arguments), self.plans_made
            request = Request(arguments, self.function.leader)
            result = self._run(self.plan(request), request, arguments, return_lse)
            if calls := fast_paths.weight(self.plans_made != plans):
                fast_paths.count(self.repeat_in_this_state, request, arguments, calls)
        return result

    def _expand_and_call(self, arguments: Unexpanded) -> Any:
        return self.call(expand(arguments))

    def plan(self, request: Request) -> PreparedCall:
        """Returns the call's plan. Bad arguments are refused before a device is opened, unless they depend on it."""
        key = request.key, self.state(request.gpu)
        if (entry := self._entries.get(key)) is None:
            entry = self._entries[key] = self._new_entry(request)
            if len(self._entries) > MAX_PLANS:
                self._entries.popitem(last=False)  # evicts the oldest
        return self._plan_from(entry, request)

    def repeat(self, arguments: Mapping[str, Any], library: Library) -> Any:
        """Takes every step of a call and reuses no plan, so that a trace sees them all."""
        request = Request(arguments, self.function.leader, library)
        return self._run(self._plan_from(self._new_entry(request), request), request, arguments, _wants_lse(arguments))

    def repeat_in_this_state(self, arguments: Mapping[str, Any], library: Library) -> Any:
        """Also has the trace require that the kernel is still the one to choose."""
        leader = arguments[self.function.leader]
        gpu, trace = library.gpu(self.function.leader, leader), leader.trace
        trace.require(f"{trace.text(self.state)}({gpu}) == {trace.text(self.state(gpu))}")
        return self.repeat(arguments, library)

    def _run(self, plan: PreparedCall, request: Request, arguments: Mapping[str, Any], return_lse: bool) -> Any:
        results = (run_on_host if request.gpu is None else run_on_gpu)(plan, request, arguments, return_lse)
        if self.function is BACKWARD:
            return as_gradients(plan.allocated, results)
        return tuple(results) if return_lse else results[0] if results else None

    @fork_guard()
    def _new_entry(self, request: Request) -> _PlanCacheEntry:
        given = request.forms, request.options, request.host_arrays, request.kv_at_one_address
        bound = bind_call(self.function, *given, self.served)
        if "workspace" in request.arrays:
            check_workspace(request.arrays["workspace"].form, on_host=request.gpu is None)
        if request.gpu is None:
            uploaded = {name: uploaded_form(name, bound.forms[name]) for name in request.arrays}
            bound = bound._replace(forms={**bound.forms, **uploaded})
        return _PlanCacheEntry(bound, pairs_to_check(request.arrays, (*bound.written, "workspace")), {})

    def _plan_from(self, entry: _PlanCacheEntry, request: Request) -> PreparedCall:
        if entry.disjoint:
            check_apart(entry.disjoint, request.arrays)
        lengths = check_contents(entry.bound, request.host_arrays, request.arrays) if request.host_arrays else None
        return entry.plans.get(lengths) or self._make_plan(request, entry, lengths)

    @fork_guard()
    def _make_plan(self, request: Request, entry: _PlanCacheEntry, lengths: tuple[int, int] | None) -> PreparedCall:
        bound = entry.bound
        problem = bound.problem
        if lengths:
            problem = dataclasses.replace(problem, seqlen_q=lengths[0], seqlen_k=lengths[1])
        device, cache = self.open(problem, request.gpu, request.options.get("device"))
        check_sm_margin(request.options.get("sm_margin", 0), device.gpu)
        capturing = example(device.is_capturing(request.stream))
        # A workspace was sized by the kernel that `load` gives for the problem, and a balanced one may need more.
        may_be_mixed = bound.function is VARLEN and "workspace" not in request.arrays
        typical = as_mixed_batch(problem, bound.sizes) if may_be_mixed else problem
        typical = NO_ATTENTION if problem.empty else _for_choosing(typical)
        choice = None if typical is NO_ATTENTION else self.choose(typical, device, cache, capturing)
        if choice and choice.variant.spec.dense_mask != problem.dense_mask:
            problem = dataclasses.replace(problem, dense_mask=not problem.dense_mask)
        if bound.appends_or_merges:
            with Worker(device.name) as worker:
                require_checked_copies(device, cache, None if capturing else worker)
        bound = bound if problem is bound.problem else bound._replace(problem=problem)
        try:
            plan = prepare_call(bound, choice, device, cache)
        except ArgumentError as refusal:
            if request.determinism != "warn":
                raise
            unordered = bound._replace(options={**bound.options, "deterministic": False})
            plan = prepare_call(unordered, choice, device, cache)  # any other refusal comes again
            warn(f"this backward pass is not deterministic, because {refusal}")
        if _getenv(b"FLASHGEN_RECORD"):
            record(ListedProblem(typical), bound.forms, bound.options)
        self.plans_made += 1
        if not capturing:  # no kernel can be checked during capture, so the next call chooses again
            entry.plans[lengths] = plan
        return plan


def _wants_lse(arguments: Mapping[str, Any]) -> bool:
    try:
        return bool(arguments.get("return_lse"))
    except (RuntimeError, TypeError, ValueError):  # an array is neither true nor false
        raise ArgumentError(f"return_lse is {shown(arguments['return_lse'])}: pass True or False") from None


def _for_choosing(problem: Problem) -> Problem:
    """Returns the problem with plain numbers. The choice of kernel depends only on its class and its bucket."""
    if Traced not in map(type, vars(problem).values()):
        return problem
    _ = problem.spec, problem.bucket  # working them out leaves the guards for both
    traced = {name: value.example for name, value in vars(problem).items() if isinstance(value, Traced)}
    return dataclasses.replace(problem, **traced)


def device_for(gpu: int | None, device: str | None) -> Device:
    """Returns where a call runs, given the arrays' GPU and the device that the call named."""
    if gpu is None:
        return open_device(default_device_name() if device is None else device)
    if device not in (None, "cuda") and device_name(device) != f"cuda:{gpu}":  # a bare "cuda" agrees with any GPU
        raise ArgumentError(f"device is {device} and the arrays are on cuda:{gpu}: move them, or leave device= out")
    return open_gpu(gpu)


def default_cache() -> Cache:
    return _cache_for(_getenv(b"FLASHGEN_CACHE"), _getenv(b"FLASHGEN_STRICT"))


@functools.lru_cache(maxsize=1)
def _cache_for(*settings: bytes | None) -> Cache:
    """Returns the cache. Finding its folder takes longer than a plan, so that is redone only when a setting changes."""
    return Cache()


class BestKernel(Dispatcher):
    """Gives each call the best kernel on hand for its problem."""

    def state(self, gpu: int | None) -> Hashable:
        return Cache.generation, _getenv(b"FLASHGEN_CACHE"), gpu is None and default_device_name()

    def open(self, problem: Problem, gpu: int | None, device: str | None) -> tuple[Device, Cache]:
        return device_for(gpu, device), default_cache()

    def choose(self, problem: Problem, device: Device, cache: Cache, capturing: bool) -> Choice:
        return selection.choose_for_call(problem, device, cache, capturing)


DISPATCHERS = {
    function.name: BestKernel(function) for function in (DENSE, VARLEN, KVCACHE, BACKWARD, APPEND_KV, MERGE_STATES)
}
