"""Skips the trace of a function that would give the same graph and numbers as an earlier one.

That is certain only for a function that reaches nothing but numbers, plain containers, other such functions, the
operations that can be traced, and tensors whose elements only the kernel reads. Any other is traced on every call.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from flashgen.runtime.watch_writer import TENSOR_FORM, Arguments, Watch, WatchWriter
from flashgen.spec.features import FUNCTION_FIELDS
from flashgen.spec.functions import UserFunction
from flashgen.spec.tracer import trace
from flashgen.spec.tracer.operands import Symbolic
from flashgen.spec.tracer.variables import AnyNumber, Variable, trace_for_any
from flashgen.tracing import MISS

_MOST_CODES = 256
_MOST_WATCHES = 8  # of one code object
_MOST_MISSES = 4096  # between two tries at a new watch
_METADATA = frozenset((*TENSOR_FORM, "ndim", "is_cpu"))


class Watches:
    """The watches for one code object, as a `score_mod` or as a `mask_mod`."""

    def __init__(self, name: str) -> None:
        self._name, self._misses = name, 0
        self.newest_first: tuple[Watch, ...] = ()
        self._served = False  # whether any has served a call since the newest was made
        self._first_numbers: dict[Variable, int | float] = {}

    def arguments(self, function: Any, device: Any) -> Arguments:
        """Returns a new dict with the function's graph, and its present arrays and numbers."""
        for watch, _ in self.newest_first:
            if (found := watch(function, device)) is not MISS:
                self._served = True
                return found  # type: ignore[no-any-return]
        # A new watch takes as long as several traces, so it is made ever more rarely.
        self._misses += 1
        name, is_due = self._name, self._misses.bit_count() == 1 or self._misses % _MOST_MISSES == 0
        if may_watch := is_due and (writer := WatchWriter()).add(function):
            (graph, values), on_host = _computes_on_the_host(lambda: trace(function, FUNCTION_FIELDS[name], device))
            may_watch = not on_host
        else:
            graph, values = trace(function, FUNCTION_FIELDS[name], device)
        arguments = {name: with_gradients(graph, ()), **values}
        if may_watch:
            general = arguments | self._for_any_numbers(function, graph, writer, device)
            if (new := writer.finish(name, general, device)) and new.arguments(function, device) is not MISS:
                kept = self.newest_first[: _MOST_WATCHES - 1] if self._served else ()  # each one slows a miss
                self.newest_first, self._served = (new, *kept), False
        if name == "mask_mod":  # a mask has no gradient
            arguments |= {key: x.detach() for key, x in arguments.items() if getattr(x, "requires_grad", False)}
        return arguments

    def snapshot(self, function: Any, device: Any) -> Callable[[], Any] | None:
        """Returns a callable that gives the present arguments until the function reaches another object, and then MISS.

        It is quicker than `arguments`, but its caller must guard the tensors' shapes, dtypes and devices.
        """
        snapshots = (watch.snapshot(function, device) for watch in self.newest_first)
        return next((found for found in snapshots if found is not MISS), None)

    def _for_any_numbers(self, function: Any, graph: UserFunction, writer: WatchWriter, device: Any) -> Arguments:
        """Returns the function's values with an `AnyNumber` for each variable that has changed, if the graph stays."""
        first = self._first_numbers.setdefault
        changed = {name: read for name, read in writer.numbers.items() if first(name, read.example) != read.example}
        general = trace_for_any(function, graph.kind, device, changed) if changed else None
        if not general or general[0] != graph:
            return {}
        numbers = (value for value in general[1].values() if type(value) is AnyNumber)
        # A range is all positive or all negative, so a number that is now 0 must be guarded by its value.
        return general[1] if all(x.low <= x.number.example <= x.high for x in numbers) else {}


_WATCHES: dict[tuple[str, int], Watches] = {}  # by keyword and the id of a code object, which each watch checks again
with_gradients = functools.lru_cache(maxsize=256)(UserFunction.with_gradients)


def watches_for(name: str, function: Any) -> Watches:
    key = name, id(getattr(getattr(function, "func", function), "__code__", None))
    if (watches := _WATCHES.get(key)) is None:
        if len(_WATCHES) >= _MOST_CODES:
            _WATCHES.clear()
        watches = _WATCHES[key] = Watches(name)
    return watches


def function_arguments(name: str, function: Any, device: Any) -> Arguments:
    """Returns a new dict with the graph of this `score_mod` or `mask_mod`, and its present arrays and numbers."""
    return watches_for(name, function).arguments(function, device)


def _computes_on_the_host(action: Callable[[], Any]) -> tuple[Any, bool]:
    """Returns an action's result, and whether it made a call of PyTorch's without a traced value, as in `t.item()`."""
    if not (overrides := getattr(sys.modules.get("torch"), "overrides", None)):
        return action(), False
    calls = []

    def observe(mode: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_metadata = getattr(getattr(function, "__self__", None), "__name__", None) in _METADATA
        is_itself = function.__name__ == "to" and result is args[0]
        if not (is_metadata or is_itself or issubclass(type(result), Symbolic)):
            calls.append(function)
        return result

    with type("Observer", (overrides.TorchFunctionMode,), {"__torch_function__": observe})():
        return action(), bool(calls)
