"""One loaded kernel, for callers who want to see it or to pin it."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any

from flashgen.cache import Cache
from flashgen.devices import Device
from flashgen.errors import ArgumentError
from flashgen.kernels.variant import Config
from flashgen.problem import Problem
from flashgen.runtime.bind import function_for
from flashgen.runtime.dispatch import Dispatcher
from flashgen.runtime.programmable import KEYWORDS, Unexpanded, expand, for_planning, own_mask_mod
from flashgen.runtime.request import Request
from flashgen.runtime.selection import Choice
from flashgen.spec.features import OPTIONS


class _WrongCall(ArgumentError, TypeError):
    """The arguments do not fit the function that serves the kernel's problem."""


class _FixedKernel(Dispatcher):
    """Runs every call on one kernel, and refuses the calls that it does not serve."""

    def __init__(self, problem: Problem, choice: Choice, device: Device, cache: Cache) -> None:
        super().__init__(function_for(problem))
        self.served, self._choice, self._device, self._cache = problem.spec, choice, device, cache

    def state(self, gpu: int | None) -> Hashable:
        return None

    def open(self, problem: Problem, gpu: int | None, device: str | None) -> tuple[Device, Cache]:
        if problem.spec != self.served:
            raise ArgumentError(
                f"this kernel serves {self.served} and the call is {problem.spec} (precision, head dim, causal or not, "
                f"query heads for each KV head, features): load a kernel for that, or use flashgen.{self.function.name}"
            )
        if gpu is not None and self._device.name != f"cuda:{gpu}":
            raise ArgumentError(
                f"this kernel is on {self._device.name} and the arrays are on cuda:{gpu}: "
                f'load it with device="cuda:{gpu}"'
            )
        return self._device, self._cache

    def choose(self, problem: Problem, device: Device, cache: Cache, capturing: bool) -> Choice:
        return self._choice


class Kernel:
    """A loaded kernel, from `flashgen.load`. It takes any batch, head counts and lengths of its problem's class.

    `origin` says how it was chosen: "measured", "estimated", "default" or "pinned".
    """

    def __init__(
        self, problem: Problem, choice: Choice, device: Device, cache: Cache, parameters: Iterable[str]
    ) -> None:
        """`parameters` are those of the public function that serves the problem."""
        self.problem = problem
        self.device = device.name
        self.origin: str = choice.origin
        self.source: str = choice.binary.source
        self.ptx: str = choice.binary.ptx
        self.cubin: bytes = choice.binary.cubin
        self._variant = choice.variant
        self._dispatcher = _FixedKernel(problem, choice, device, cache)
        self._defaults = {
            "causal": problem.causal,
            **{name: getattr(problem, name) or None for name in ("window", "out_dtype", "batch_invariant", *OPTIONS)},
        }
        self._defaults |= {name: True for name in ("bias_grad", "alibi_grad") if getattr(problem, name)}
        self._programmable = bool(problem.spec.functions or problem.block_mask or problem.dropout)
        self._names = set(parameters) - {"device"}

    @property
    def config(self) -> Config:
        return dict(self._variant.config)

    def __call__(self, *tensors: Any, **options: Any) -> Any:
        """Takes the arguments of `attention`, `attention_varlen`, `attention_with_kvcache` or `attention_backward`,
        whichever serves its problem, except `device`. Options that a `Problem` has, such as `causal`, default to the
        problem's, and its functions are traced again for their present values. It records no gradients, and refuses a
        tensor that requires them."""
        return self._dispatcher.call(self._arguments(tensors, options))

    def workspace_bytes(self, *tensors: Any, **options: Any) -> int:
        """Returns the scratch memory that the same call needs: for split-KV, a tile counter, a mask's summary, the
        sums of a backward pass, host arrays, and copies of the arrays that the kernel cannot address."""
        return self._dispatcher.plan(Request(expand(for_planning(self._arguments(tensors, options))))).scratch_bytes

    def _arguments(self, tensors: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
        function = self._dispatcher.function
        arguments = dict(zip(function.tensors, tensors, strict=False), **options)
        if len(arguments) != len(tensors) + len(options) or not options.keys() <= self._names:
            extra = ", ".join(f"{name}=" for name in options if name not in self._names) or "that many tensors"
            raise _WrongCall(
                f"this kernel serves {self.problem.spec} and does not take {extra}: "
                f"call it as {function.name}({', '.join(function.tensors)}, ...), with options by keyword"
            )
        for name, default in self._defaults.items():
            if arguments.get(name) is None:
                arguments[name] = default
        if self._programmable or (options and not KEYWORDS.isdisjoint(options)):
            return self._with_functions(arguments)
        return arguments

    def _with_functions(self, arguments: dict[str, Any]) -> Unexpanded:
        problem, has_mask_mod = self.problem, own_mask_mod(arguments.get("block_mask")) is not None
        for name in ("score_mod",) if has_mask_mod else ("score_mod", "mask_mod"):
            if arguments.get(name) is None:
                arguments[name] = problem.callables.get(name, getattr(problem, name))
        if problem.backward and problem.score_mod:
            arguments.setdefault("captured_grad", problem.score_mod)
        return Unexpanded(arguments)

    def __repr__(self) -> str:
        return f"<Kernel {self.problem.spec} on {self.device}: {self._variant} ({self.origin})>"


def not_empty(problem: Problem) -> Problem:
    """Returns the problem with each size of 0 raised to 1, so that a kernel can be chosen for it."""
    sizes: dict[str, Any] = {name: getattr(problem, name) or 1 for name in ("batch", "seqlen_q", "seqlen_k")}
    return dataclasses.replace(problem, **sizes)
