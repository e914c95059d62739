"""A public function with its options fixed, and its checks and its plan made, for arrays of one form."""

import contextlib
import dataclasses
import functools
import inspect
import operator
import os
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from flashgen.devices import default_device_name
from flashgen.errors import ArgumentError
from flashgen.runtime.arrays import TensorDesc, library_of
from flashgen.runtime.dispatch import DISPATCHERS
from flashgen.runtime.execution import workspace_address
from flashgen.runtime.fast_paths import FastPath, Parameters, StagedPaths, can_trace
from flashgen.runtime.merging import MERGE_STATES, merge_arguments
from flashgen.runtime.options import BLOCK_LISTS, OPTIONS, stream_handle
from flashgen.runtime.programmable import draw_seed, expand, for_planning
from flashgen.runtime.request import PLAIN_VALUES, SMALL_ARRAYS, Request, host_values, is_array, place
from flashgen.runtime.selection import REGISTRY
from flashgen.runtime.torch_internals import plain_eager_source
from flashgen.runtime.watching import Watches, watches_for
from flashgen.scalars import counted, shown
from flashgen.spec.features import FUNCTION_FIELDS
from flashgen.tracing import MISS, Stage, Trace

Arguments = dict[str, Any]
Traits = dict[str, object]  # what must stay the same about an argument, by the word for it in a message
# These are looked at again on each call, so they may change.
_CAPTURING = frozenset(("score_mod", "mask_mod", "block_mask"))
_block_mask_fields = operator.attrgetter(*BLOCK_LISTS, "BLOCK_SIZE", "seq_lengths", "mask_mod")
_STAGED = StagedPaths()


def prepare_function(function: Callable[..., Any], args: tuple[Any, ...], options: Arguments) -> Callable[..., Any]:
    torch: Any = sys.modules.get("torch")
    with torch.no_grad() if torch else contextlib.nullcontext():  # only a later call has gradients to record
        template = _Template(function, args, options)
    fast_path, checked_call = template.fast_path, template.call
    captures, drawn_seed = template.captures, template.drawn_seed
    is_compiling = torch.compiler.is_dynamo_compiling if torch else bool

    def prepared(*arrays: Any, **named: Any) -> Any:
        if drawn_seed is not None and named.get("seed") is None:
            named["seed"] = draw_seed(drawn_seed)
        if not is_compiling() and fast_path:
            result = fast_path(arrays, named, captures and captures.current(named))
            if result is not MISS:
                return result
        return checked_call(arrays, named)

    return prepared


def _compare_fields(block_mask: Any, fields: tuple[Any, ...]) -> Any:
    """Returns MISS unless the block mask still has these very attributes."""
    return all(map(operator.is_, fields, _block_mask_fields(block_mask))) or MISS


class _Captures:
    """Gives the graphs, arrays and numbers that a prepared call's functions and block mask stand for at present."""

    def __init__(self, given: Arguments) -> None:
        self._given = {name: given[name] for name in (*_CAPTURING, "captured_grad") if name in given}
        self._device, self._block_mask = getattr(given["q"], "device", None), given.get("block_mask")
        self._known = self._split()
        self._first = self._snapshot()

    def current(self, named: Arguments) -> Arguments:
        """`named` are a call's keywords, which may replace the functions or the block mask."""
        if named and not _CAPTURING.isdisjoint(named):
            return self._expand({name: named[name] for name in named.keys() & _CAPTURING})
        if first := self._first:
            arguments, snapshots = first
            for snapshot in snapshots:
                if snapshot() is MISS:
                    self._first = None  # which lets go of the old tensors
                    break
            else:
                return arguments
        fields, fixed, functions = self._known
        if "captured_grad" in fixed:
            return self._expand({})
        if fields and _compare_fields(self._block_mask, fields) is MISS:
            fields, fixed, functions = self._known = self._split()
        for watches, function in functions:
            found = watches.arguments(function, self._device)
            fixed = fixed | found if fixed else found
        return fixed

    def _snapshot(self) -> tuple[Arguments, list[Callable[[], Any]]] | None:
        """Returns the present arguments, whose forms the fast path guards, and calls that give MISS after a change."""
        fields, arguments, functions = self._known
        snapshots: list[Any] = [functools.partial(_compare_fields, self._block_mask, fields)] if fields else []
        for watches, function in functions:
            if not (snapshot := watches.snapshot(function, self._device)) or (found := snapshot()) is MISS:
                return None
            arguments = arguments | found
            snapshots.append(snapshot)
        return None if "captured_grad" in arguments else (arguments, snapshots)

    def _split(self) -> tuple[tuple[Any, ...], Arguments, list[tuple[Watches, Any]]]:
        """Returns the block mask's attributes, the arguments that stay while those do, and the functions."""
        fields = () if self._block_mask is None else _block_mask_fields(self._block_mask)
        fixed = self._expand({}, traces=False)
        functions = {name: fixed.pop(name) for name in FUNCTION_FIELDS if callable(fixed.get(name))}
        return fields, fixed, [(watches_for(name, function), function) for name, function in functions.items()]

    def _expand(self, changes: Arguments, traces: bool = True) -> Arguments:
        arguments = expand({"q": SimpleNamespace(device=self._device), **self._given, **changes}, traces)
        del arguments["q"]
        return arguments


@dataclasses.dataclass(slots=True)
class _ArrayForm:
    """Stands for an array that is not kept."""

    library: str
    gpu: int | None
    form: TensorDesc


class _Template:
    """What a prepared call remembers of its first arguments. It holds no array that was passed by position."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], options: Arguments) -> None:
        self._function, self._dispatcher = function, DISPATCHERS[function.__name__]
        names, self._defaults = _bind(function, len(args), *options)
        values = dict(zip(names, args, strict=False)) | options
        given = {name: _frozen(name, values[name]) for name in names}
        self._positions = self._dispatcher.function.tensors
        self._required = [name for name in self._positions[: len(args)] if given[name] is not None]

        self.drawn_seed = None  # if each call draws a seed, this stands for it
        if given.get("seed") is None and (seed := for_planning(given).get("seed")) is not None:
            given["seed"] = self.drawn_seed = seed
        arguments = expand(self._flat(given))
        self.captures = _Captures(given) if any(given.get(name) is not None for name in _CAPTURING) else None
        request = Request(arguments, self._dispatcher.function.leader)
        self.fast_path = self._plan(args, given, arguments, request)
        if not self.fast_path:
            self.captures = None  # or it would keep the first captured tensors alive
        if request.gpu is None and given.get("device") is None:
            given["device"] = default_device_name()
        self._kept = {name: value for name, value in given.items() if name not in self._required}
        forms = {name: _ArrayForm(request.library.title, request.gpu, ref.form) for name, ref in request.arrays.items()}
        first = {name: forms.get(name, value) for name, value in self._flat(given).items()}
        # Traits are slow to find, and only a call that misses the fast path needs them.
        self._first = first if self.fast_path and first.keys() <= arguments.keys() else {}
        self._traits = {} if self._first else self._traits_of(first)

    def _plan(self, args: tuple[Any, ...], given: Arguments, arguments: Arguments, request: Request) -> FastPath | None:
        """Makes the checks and the plan, by an earlier trace's first stage if one serves. Returns any fast path."""
        dispatcher, count = self._dispatcher, len(args)
        if not can_trace(request, arguments):
            workspace_address(dispatcher.plan(request), request)
            return None
        keywords = {name: value for name, value in given.items() if name not in self._positions[:count]}
        call = args, keywords, self.captures and self.captures.current({})
        # A warm-up may change the choice of kernel, and a new log has yet to see the problem.
        state = dispatcher.state(request.gpu), sum(map(len, REGISTRY.preloaded.values())), os.getenv("FLASHGEN_RECORD")
        kind = dispatcher, state, count, tuple(given), tuple(arguments), tuple(request.arrays)
        if path := _STAGED.find(kind, request, arguments, call):
            return path
        workspace_address(plan := dispatcher.plan(request), request)
        if plan.device.is_capturing(request.stream):  # no kernel can be checked then
            return None
        read = functools.partial(self._read, call, given, arguments)
        return _STAGED.make(kind, request, arguments, call, dispatcher.repeat, read)

    def _flat(self, named: Arguments) -> Arguments:
        """Returns the arguments as the dispatcher takes them."""
        if self._dispatcher.function is not MERGE_STATES:
            return named
        options = {name: value for name, value in named.items() if name not in MERGE_STATES.tensors}
        return merge_arguments(named["outs"], named["lses"]) | options

    def _read(self, call: tuple[Any, ...], given: Arguments, arguments: Arguments, trace: Trace) -> Parameters:
        """Returns how the fast path finds each argument, in a call that passes them as `prepare` was given them.
        The keywords that a call leaves out are those of the first stage, so the trace itself holds none."""
        count, keywords, captured = len(call[0]), *call[1:]
        sources = {name: f"arrays[{index}]" for index, name in enumerate(self._positions[:count])}
        firsts = {name: trace.read(f"named[{name!r}]", None, stage=Stage.FIRST).name for name in keywords}
        sources |= {name: f"named.get({name!r}, {firsts[name]})" for name in keywords}
        conditions = [f"len(arrays) == {count}", f"(not named or named.keys() <= {trace.text({*keywords})})"]
        if torch := sys.modules.get("torch"):
            conditions.append(plain_eager_source(torch, trace.text))
        if self._dispatcher.function is MERGE_STATES:
            for name in MERGE_STATES.tensors:
                code = sources.pop(name)
                conditions.append(f"type({code}) in (list, tuple) and len({code}) == {len(given[name])}")
                sources |= {f"{name}[{index}]": f"{code}[{index}]" for index in range(len(given[name]))}
        for name in sources.keys() - arguments.keys() - _CAPTURING:  # such as dropout=0, which `expand` leaves out
            conditions.append(f"{sources[name]} is {firsts[name]}")
        if self.captures:
            conditions.append(f"len(captured) == {len(captured)}")
            sources |= {name: f"captured[{name!r}]" for name in captured}
        else:
            conditions += [f"{sources[name]} is None" for name in sources.keys() & _CAPTURING]
        sources = {name: code for name, code in sources.items() if name in arguments}
        return Parameters("arrays, named, captured", " and ".join(conditions), sources)

    def call(self, arrays: tuple[Any, ...], named: Arguments) -> Any:
        """Compares the arguments with the first ones, and then calls the function."""
        given = dict(zip(self._positions, arrays, strict=False))
        unknown = [name for name in named if name in given or name not in self._defaults]
        missing = [name for name in self._required if name not in given and name not in named]
        if unknown or missing or len(given) < len(arrays):
            cause = (
                f"{unknown[0]}= is unknown or given twice"
                if unknown
                else f"{counted(len(arrays), 'array')} came by position"
            )
            raise ArgumentError(f"{cause}: this prepared call takes ({', '.join(self._required)}), as prepare did")
        given = {**self._kept, **given, **named}
        torch = sys.modules.get("torch")
        if not (torch and torch.compiler.is_dynamo_compiling()):  # there the arrays have no strides yet
            traits, self._traits = self._traits_of(self._flat(given)), self._traits or self._traits_of(self._first)
            if traits != self._traits:
                raise _refusal(traits, self._traits)
        return self._function(**given)

    def _traits_of(self, given: Arguments) -> dict[str, Traits]:
        """Returns those of each argument that is not its default, except the stream."""
        changed = {name: value for name, value in given.items() if value is not None and name != "stream"}
        stream = 0 if given.get("stream") is None else stream_handle(given["stream"])
        traits = {name: _traits(name, value, stream) for name, value in changed.items()}
        return {name: found for name, found in traits.items() if found != {"value": self._defaults.get(name)}}


@functools.lru_cache(maxsize=256)
def _bind(function: Callable[..., Any], count: int, *keywords: str) -> tuple[tuple[str, ...], Arguments]:
    """Returns the parameters that `count` positional arguments and these keywords are for, and every default."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        raise ArgumentError(f"{function.__name__} cannot take these arguments: {error}") from None
    return tuple(bound.arguments), {name: parameter.default for name, parameter in signature.parameters.items()}


def _is_option(name: str, value: Any) -> bool:
    """A descale is an option if it is a number, and otherwise an array."""
    return (
        name in OPTIONS
        and name not in _CAPTURING
        and (name not in SMALL_ARRAYS or isinstance(value, int | float | np.generic))
    )


def _frozen(name: str, value: Any) -> Any:
    """Returns an option as a plain value, which its owner cannot change later."""
    if value is None or not _is_option(name, value):
        return value
    if getattr(value, "requires_grad", False):
        raise ArgumentError(f"{name} requires gradients, and gets none: pass {name}.detach()")
    return OPTIONS[name][1](value)


def _traits(name: str, value: Any, stream: int) -> Traits:
    if name in _CAPTURING:
        return {"type": "given"}
    if _is_option(name, value):
        return {"value": _frozen(name, value)}
    if not is_array(name):
        return {"value": bool(value) if isinstance(value, int | np.generic) else shown(value)}
    if name in SMALL_ARRAYS and isinstance(value, PLAIN_VALUES):
        return {"type": "a list or a number", "shape": host_values(name, value).shape}
    if not isinstance(value, _ArrayForm):
        library = library_of(name, value)
        value = _ArrayForm(library.title, gpu := library.gpu(name, value), library.form(name, value, gpu, stream))
    form = value.form
    kind = {"type": f"a {value.library} array", "device": place(value.gpu), "dtype": form.dtype}
    return kind | {"shape": tuple(form.shape), "strides": form.steps if form.size else ()}


def _refusal(found: Mapping[str, Traits], expected: Mapping[str, Traits]) -> ArgumentError:
    name = next(name for name in (*expected, *found) if found.get(name) != expected.get(name))
    if name not in found or name not in expected:
        cause = f"{name} is {'given' if name in found else 'left out'}, and this call was prepared"
        cause += " without it" if name in found else " with it"
    else:
        old, new = expected[name], found[name]
        word = next(word for word in old if new.get(word) != old[word])
        if word in ("type", "value") or word not in new:
            now, then = (f"{traits.get('type', traits.get('value'))}" for traits in (new, old))
            cause = f"{name} is {now}, and this call was prepared for {then}"
        else:
            cause = f"{name} has {word} {new[word]}, and this call was prepared for {word} {old[word]}"
    return ArgumentError(f"{cause}: prepare another call for these arguments")
