"""Fast paths: short functions that repeat a call's checks, planning and launches on other arrays of a GPU.

Each comes from tracing the ordinary path, so it has every check that the ordinary path has. It returns `MISS` for a
call that it does not serve, and for every bad one. The ordinary path then takes over, and raises the error.
"""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from flashgen.cache import Cache
from flashgen.forks import fork_guard
from flashgen.runtime import execution
from flashgen.runtime.arrays import Library
from flashgen.runtime.arrays.base import open_gpu
from flashgen.runtime.arrays.traced import TRACED
from flashgen.runtime.options import CAPTURED_NUMBERS, OPTIONS, stream_handle
from flashgen.runtime.request import Request
from flashgen.spec.functions import UserFunction
from flashgen.tracing import MISS, NeedsValue, Stage, Trace

Arguments = Mapping[str, Any]
FastPath = Callable[..., Any]
OrdinaryPath = Callable[[Arguments, Library], Any]  # makes the whole call, on traced arguments and their library

# A trace takes as long as a few plans, so it waits until similar calls have taken the ordinary path this often.
CALLS_BEFORE_TRACING = 26
CALLS_FOR_A_PLAN = 8  # what a call counts as, if it had to be planned
# Counting a call takes nearly as long as making it, so of those that reuse a plan, one in this many counts for all.
# It is a prime, so that a loop over a few kinds of call does not always count the same one.
CALLS_FOR_A_SAMPLE = 13
MAX_GROUPS = 1024
MAX_PATHS = 16  # in one group
_LENGTHS = frozenset(name for name, (plain, _) in OPTIONS.items() if plain is int)
_NOT_IN_KEY = CAPTURED_NUMBERS | {"stream"}
_INTEGERS = int, np.integer
_IMMUTABLE = bool, int, float, str, type(None), np.generic, UserFunction


class Parameters(NamedTuple):
    """How a fast path gets its arguments, as Python source."""

    names: str
    condition: str  # that there are no others
    values: Mapping[str, str]  # the expression for each argument; one that has none never changes


def can_trace(request: Request, arguments: Arguments) -> bool:
    """Returns whether the call needs nothing but its library's allocator, and launches on that library's stream."""
    if request.gpu is None or request.host_arrays or request.stream != request.own_stream:
        return False
    options = arguments.keys() - request.arrays.keys() - {"stream"}
    return type(request.library) in TRACED and all(map(_can_compare, options, map(arguments.get, options)))


def _can_compare(name: str, value: Any) -> bool:
    """Returns whether an equal value of the same type will always mean the same."""
    if isinstance(value, _IMMUTABLE):
        return True
    if type(value) in (tuple, list):
        return all(isinstance(item, _IMMUTABLE) for item in value)
    return name in OPTIONS and OPTIONS[name][0] is str and isinstance(value, Hashable)  # a dtype or a device


def _is_same(trace: Trace, code: str, value: Any) -> str:
    if value is None or type(value) is bool:
        return f"{code} is {value}"
    same_type = f"type({code}) is {trace.text(type(value))}"
    if type(value) in (tuple, list):
        items = (_is_same(trace, f"{code}[{index}]", item) for index, item in enumerate(value))
        return " and ".join((same_type, f"len({code}) == {len(value)}", *items))
    if type(value) is UserFunction:  # its own comparison is in Python
        return f"({code} is {trace.text(value)} or {same_type} and {code}.digest == {trace.text(value.digest)})"
    return f"type(found := {code}) is {trace.text(type(value))} and found == {trace.text(value)}"


@fork_guard()
def trace_call(
    ordinary: OrdinaryPath,
    request: Request,
    arguments: Arguments,
    parameters: Callable[[Trace], Parameters],
    varying: Set[Hashable],
    staged: bool = False,
) -> FastPath | None:
    """Returns the fast path for calls like this one, whose `varying` numbers may differ, or None if there is none.
    The numbers that a function captures may always differ. A `staged` one takes a call, and returns the fast path
    for that call's sizes."""
    varying = {*varying, *((name, 0) for name in arguments if name in CAPTURED_NUMBERS)}
    while True:
        try:
            return _trace_once(ordinary, request, arguments, parameters, varying, Trace(staged))
        except NeedsValue as needed:  # such as a head dim, which chooses the kernel
            if not needed.inputs or not needed.inputs <= varying:
                return None
            varying = varying - needed.inputs
        except Exception:  # the ordinary path serves whatever cannot be traced
            return None


def _trace_once(
    ordinary: OrdinaryPath,
    request: Request,
    arguments: Arguments,
    parameters: Callable[[Trace], Parameters],
    varying: Set[Hashable],
    trace: Trace,
) -> FastPath:
    assert request.gpu is not None
    names, condition, sources = parameters(trace)
    trace.require(condition, Stage.SECOND)
    trace.require(f"not {trace.text(execution.HELD)}", Stage.SECOND)  # only the ordinary path lets go of those
    traced = {name: value for name, value in arguments.items() if name != "stream"}
    library = TRACED[type(request.library)](request.library, trace, request.gpu)
    for name, code in sources.items():
        value = arguments[name]
        if name in request.arrays:
            traced[name] = trace.read(code, value)
        elif name == "stream" and value is not None:
            stream = trace.text(library.current_stream(request.gpu))
            trace.require(f"{trace.text(stream_handle)}({code}) == {stream}")
        elif (name, 0) in varying and type(value) in (int, float):
            trace.require(f"type({code}) is {type(value).__name__}")
            fixed = trace.staged and name not in CAPTURED_NUMBERS
            traced[name] = trace.read(code, value, (name, 0), stage=Stage.FIRST if fixed else Stage.BOTH)
            if fixed:
                trace.require(f"{code} == {traced[name].name}", Stage.SECOND)
        else:
            trace.require(_is_same(trace, code, value))
    library.read({name: traced[name] for name in request.arrays}, request.arrays, varying)
    return trace.function(names, ordinary(traced, library))


@dataclasses.dataclass(slots=True)
class _Group:
    """The calls that have the same options, and whose sizes round up to the same powers of two."""

    first: dict[str, tuple[int, ...]]  # each argument's first sizes and strides
    patience: int  # the calls before the next trace; it doubles with each, which bounds the time that traces take
    calls: int = 0
    varying: frozenset[Hashable] = frozenset()
    paths: tuple[FastPath, ...] = ()  # the oldest first, as those have the fewest variables and are the quickest

    def note(self, numbers: Mapping[str, tuple[int, ...]]) -> None:
        for name, now in numbers.items():
            if now != (first := self.first.setdefault(name, now)):
                self.varying |= {(name, axis) for axis, number in enumerate(first) if number != now[axis]}

    def add(self, path: FastPath) -> None:
        self.paths = *self.paths[1 - MAX_PATHS :], path


def _group_in(groups: OrderedDict[Hashable, _Group], key: Hashable, request: Request) -> _Group:
    if (group := groups.get(key)) is None:
        group = groups[key] = _Group(_numbers(request), CALLS_BEFORE_TRACING)
        if len(groups) > MAX_GROUPS:
            groups.popitem(last=False)  # evicts the oldest
    return group


def _group_key(arguments: Arguments) -> Hashable:
    """Returns the key of a call's group. It need not be exact, as each fast path has its own guards."""
    key: list[Any] = [Cache.generation, *arguments]
    for name, value in arguments.items():
        if value is None or value is True:
            key.append(value)
        elif name in _LENGTHS and isinstance(value, _INTEGERS):
            key.append((int(value) - 1).bit_length())
        elif name in _NOT_IN_KEY:
            continue
        elif isinstance(shape := getattr(value, "shape", None), tuple):  # the class np.float32 has a `shape` too
            key.append(_exponents(shape))
        else:
            key.append(tuple(value) if type(value) is list else value)
    return tuple(key)


@functools.lru_cache(maxsize=256)
def _exponents(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([(size - 1).bit_length() for size in shape])


def _numbers(request: Request) -> dict[str, tuple[int, ...]]:
    lengths = {name: (request.options[name],) for name in request.options.keys() & _LENGTHS}
    return {name: (*array.form.shape, *array.form.strides) for name, array in request.arrays.items()} | lengths


def _never(arguments: Arguments) -> Any:
    return MISS


class FastPaths:
    """Holds one function's fast paths, and makes more. Threads need no lock: at worst one is made twice, or lost."""

    def __init__(self, leader: str = "q") -> None:
        self._leader = leader
        self.latest: FastPath = _never  # most calls are like the one before
        self._groups: OrderedDict[Hashable, _Group] = OrderedDict()
        self._sizes: set[tuple[int, ...]] = set()  # the leader's, in each group that has a fast path
        self._repeats = 0

    def call(self, arguments: Arguments) -> Any:
        """Makes a call that `latest` has missed, or returns MISS."""
        try:  # a group's key is slow to make, and most calls that have no fast path need none
            sizes = _exponents(arguments[self._leader].shape)
            group = sizes in self._sizes and self._groups.get(_group_key(arguments))
        except Exception:  # the arguments are bad
            return MISS
        for path in group.paths if group else ():
            if path is not self.latest and (result := path(arguments)) is not MISS:
                self.latest = path
                return result
        return MISS

    def weight(self, planned: bool) -> int:
        """Returns how many calls to `count` for one that has taken the ordinary path. For most it is 0."""
        if planned:
            return CALLS_FOR_A_PLAN
        self._repeats += 1
        return 0 if self._repeats % CALLS_FOR_A_SAMPLE else CALLS_FOR_A_SAMPLE

    def count(self, ordinary: OrdinaryPath, request: Request, arguments: Arguments, calls: int) -> None:
        """Notes calls like this one. Whichever of their numbers differ from call to call are traced as variables, so
        one fast path serves all the lengths of a group."""
        if not can_trace(request, arguments):
            return
        group = _group_in(self._groups, _group_key(arguments), request)
        group.calls += calls
        group.note(_numbers(request))
        # No kernel can be checked during graph capture.
        if group.calls < group.patience or open_gpu(request.gpu).is_capturing(request.stream):
            return
        group.calls, group.patience = 0, 2 * group.patience

        def parameters(trace: Trace) -> Parameters:
            values = {name: f"arguments[{name!r}]" for name in arguments}
            return Parameters("arguments", f"len(arguments) == {len(arguments)}", values)

        if path := trace_call(ordinary, request, arguments, parameters, group.varying):
            self.latest = path
            group.add(path)
            self._sizes.add(_exponents(arguments[self._leader].shape))


class StagedPaths:
    """Holds the staged traces of prepared calls, so that preparing at new sizes seldom traces.

    A `kind` has whatever must be equal in the calls of one trace, and has no guard in its first stage. A `call` has
    the values of the trace's parameters.
    """

    def __init__(self) -> None:
        self._groups: OrderedDict[Hashable, _Group] = OrderedDict()
        # These are of all sizes, so that a group's first trace already has the variables that others came to need.
        self._kinds: OrderedDict[Hashable, _Group] = OrderedDict()

    def find(self, kind: Hashable, request: Request, arguments: Arguments, call: Sequence[Any]) -> FastPath | None:
        """Returns the fast path for this call's sizes, if a trace serves it. The call has then passed every check."""
        paths = (first_stage(*call) for first_stage in reversed(self._group(kind, request, arguments).paths))
        return next((path for path in paths if path is not MISS), None)

    def make(
        self,
        kind: Hashable,
        request: Request,
        arguments: Arguments,
        call: Sequence[Any],
        ordinary: OrdinaryPath,
        parameters: Callable[[Trace], Parameters],
    ) -> FastPath | None:
        """Traces a call that `find` has missed, and returns its fast path if it can have one."""
        similar = _group_in(self._kinds, (kind, *(len(form.shape) for form, *_ in request.arrays.values())), request)
        similar.note(_numbers(request))
        for varying in dict.fromkeys((similar.varying, frozenset())):
            first_stage = trace_call(ordinary, request, arguments, parameters, varying, staged=True)
            if first_stage and (path := first_stage(*call)) is not MISS:
                self._group(kind, request, arguments).add(first_stage)
                return path  # type: ignore[no-any-return]
        return None

    def _group(self, kind: Hashable, request: Request, arguments: Arguments) -> _Group:
        forms = [(form.dtype, form.alignment) for form, *_ in request.arrays.values()]
        return _group_in(self._groups, (kind, _group_key(arguments), request.kv_at_one_address, *forms), request)
