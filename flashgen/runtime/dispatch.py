"""The path of every call: borrow the arrays, find the plan that was made for their forms, and run it."""

import dataclasses
import functools
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from flashgen.cache import Cache
from flashgen.devices import Device, default_device_name, device_name, open_device
from flashgen.errors import ArgumentError
from flashgen.forks import fork_guard
from flashgen.problem import Problem
from flashgen.runtime import selection
from flashgen.runtime.contents import check_contents
from flashgen.runtime.execution import run_on_gpu, run_on_host, uploaded_form
from flashgen.runtime.overlap import Pair, check_apart, pairs_to_check
from flashgen.runtime.plan import Plan, make_plan
from flashgen.runtime.request import Request
from flashgen.runtime.selection import Choice
from flashgen.runtime.signature import BACKWARD, Function, Signature, describe
from flashgen.runtime.validation import check_sm_margin, check_workspace
from flashgen.scalars import shown

MAX_PLANS = 1024  # decoding over a growing tensor makes a new one for each length
_CACHE_SETTINGS = "FLASHGEN_CACHE", "FLASHGEN_STRICT"
# Every call looks, and `os.environ.get` takes over a microsecond to decode a value or to find none.
_raw_environment = getattr(os.environ, "_data", os.environ)
_RAW_CACHE_NAME = getattr(os.environ, "encodekey", str)("FLASHGEN_CACHE")


class Gradients(NamedTuple):
    """Each has the shape of its input. `dsinks` is float32, or None for a call without sinks."""

    dq: Any
    dk: Any
    dv: Any
    dsinks: Any = None


class _Known(NamedTuple):
    signature: Signature
    apart: list[Pair]
    plans: dict[tuple[int, int] | None, Plan]  # by the lengths that the host sees, if it sees any


class Dispatcher(ABC):
    """Keeps the plans of one function's recent calls. Threads need no lock: at worst two make the same plan."""

    fp32_as = "fp32"

    def __init__(self, function: Function) -> None:
        self.function = function
        self._known: dict[Hashable, _Known] = {}

    @abstractmethod
    def state(self, gpu: int | None) -> Hashable:
        """Whatever else the choice of kernel depends on, given the arrays' GPU."""

    @abstractmethod
    def open(self, problem: Problem, gpu: int | None, device: str | None) -> tuple[Device, Cache]:
        """Where the problem runs, given the arrays' GPU and the device that the call named."""

    @abstractmethod
    def choose(self, problem: Problem, device: Device, cache: Cache, capturing: bool) -> Choice: ...

    def call(self, arguments: Mapping[str, Any]) -> Any:
        """An argument that is None counts as left out."""
        if "torch._dynamo" in sys.modules and (compiler := sys.modules["torch"].compiler).is_dynamo_compiling():
            return compiler.disable(self.call)(arguments)  # a break in the graph: nothing below here can be traced
        try:
            return_lse = bool(arguments.get("return_lse"))
        except (RuntimeError, ValueError):  # an array is neither true nor false
            raise ArgumentError(f"return_lse is {shown(arguments['return_lse'])}: pass True or False") from None
        request = Request(arguments)
        run = run_on_host if request.gpu is None else run_on_gpu
        results = run(self.plan(request), request, arguments, return_lse)
        if self.function is BACKWARD:
            return Gradients(*results)
        return tuple(results) if return_lse else results[0]

    def plan(self, request: Request) -> Plan:
        """Every refusal comes before a device is opened, unless it depends on the device."""
        key = request.key, self.state(request.gpu)
        signature, apart, plans = known = self._known.get(key) or self._learn(key, request)
        if apart:
            check_apart(apart, request.arrays)
        lengths = check_contents(signature, request.held) if request.held else None
        return plans.get(lengths) or self._make_plan(request, known, lengths)

    @fork_guard()
    def _make_plan(self, request: Request, known: _Known, lengths: tuple[int, int] | None) -> Plan:
        signature, _, plans = known
        problem = signature.problem
        if lengths:
            problem = dataclasses.replace(problem, seqlen_q=lengths[0], seqlen_k=lengths[1])
        device, cache = self.open(problem, request.gpu, request.options.get("device"))
        check_sm_margin(request.options.get("sm_margin", 0), device.gpu)
        capturing = device.is_capturing(request.stream)
        choice = None if problem.empty else self.choose(problem, device, cache, capturing)
        plan = make_plan(signature._replace(problem=problem), choice, device, cache)
        if not capturing:  # no kernel can be checked during capture, so the next call chooses again
            plans[lengths] = plan
        return plan

    @fork_guard()
    def _learn(self, key: Hashable, request: Request) -> _Known:
        signature = describe(self.function, request.forms, request.options, request.held, self.fp32_as)
        if "workspace" in request.arrays:
            check_workspace(request.arrays["workspace"].form, on_host=request.gpu is None)
        if request.gpu is None:
            signature = signature._replace(
                forms={name: uploaded_form(name, form) for name, form in signature.forms.items()}
            )
        if len(self._known) >= MAX_PLANS:
            self._known.clear()
        known = self._known[key] = _Known(
            signature, pairs_to_check(request.arrays, (*signature.written, "workspace")), {}
        )
        return known


def default_cache() -> Cache:
    return _cache_for(*map(os.environ.get, _CACHE_SETTINGS))


@functools.lru_cache(maxsize=1)
def _cache_for(*settings: str | None) -> Cache:
    """Finding the folder takes longer than the rest of a plan, so it is done again only when a setting changes."""
    return Cache()


class BestKernel(Dispatcher):
    """Gives each call the best kernel on hand for its problem."""

    def state(self, gpu: int | None) -> Hashable:
        return selection.generation(), _raw_environment.get(_RAW_CACHE_NAME), gpu is None and default_device_name()

    def open(self, problem: Problem, gpu: int | None, device: str | None) -> tuple[Device, Cache]:
        if gpu is None:
            name = device_name(default_device_name() if device is None else device)
        else:
            name = f"cuda:{gpu}"
            if device not in (None, "cuda") and device_name(device) != name:  # a bare "cuda" agrees with any GPU
                raise ArgumentError(f"device is {device} and the arrays are on {name}: move them, or leave device= out")
        return open_device(name), default_cache()

    def choose(self, problem: Problem, device: Device, cache: Cache, capturing: bool) -> Choice:
        return selection.choose(problem, device, cache, capturing=capturing)
