"""A public function with its options fixed, and its checks and its plan made, for arrays of one form."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from flashgen.devices import default_device_name
from flashgen.errors import ArgumentError
from flashgen.runtime.arrays import library_of
from flashgen.runtime.dispatch import DISPATCHERS
from flashgen.runtime.execution import workspace_address
from flashgen.runtime.fast_paths import FastPath, Parameters, can_trace, trace_call
from flashgen.runtime.merging import MERGE_STATES, merge_arguments
from flashgen.runtime.options import OPTIONS, stream_handle
from flashgen.runtime.request import PLAIN_VALUES, SMALL_ARRAYS, Request, host_values, is_array, place
from flashgen.runtime.torch_internals import plain_eager_source
from flashgen.scalars import shown
from flashgen.tracing import MISS, Trace

Arguments = dict[str, Any]
Traits = dict[str, object]  # what must stay the same about an argument, by the word for it in a message


def prepare_function(function: Callable[..., Any], args: tuple[Any, ...], options: Arguments) -> Callable[..., Any]:
    torch: Any = sys.modules.get("torch")
    with torch.no_grad() if torch else contextlib.nullcontext():  # only a later call has gradients to record
        template = _Template(function, args, options)
    fast_path, checked_call = template.fast_path, template.call
    is_compiling = torch.compiler.is_dynamo_compiling if torch else bool

    def prepared(*arrays: Any, **named: Any) -> Any:
        if not is_compiling() and fast_path:
            result = fast_path(arrays, named)
            if result is not MISS:
                return result
        return checked_call(arrays, named)

    return prepared


class _Template:
    """What a prepared call remembers of its first arguments. It holds no array that was passed by position."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], options: Arguments) -> None:
        self._function, self._dispatcher = function, DISPATCHERS[function.__name__]
        signature = inspect.signature(function)
        try:
            bound = signature.bind(*args, **options)
        except TypeError as error:
            raise ArgumentError(f"{function.__name__} cannot take these arguments: {error}") from None
        given = {name: _frozen(name, value) for name, value in bound.arguments.items()}
        self._positions = self._dispatcher.function.tensors
        self._required = [name for name in self._positions[: len(args)] if given[name] is not None]

        arguments = self._flat(given)
        request = Request(arguments, self._dispatcher.function.leader)
        plan = self._dispatcher.plan(request)
        workspace_address(plan, request)
        if request.gpu is None and given.get("device") is None:
            given["device"] = default_device_name()
        self._kept = {name: value for name, value in given.items() if name not in self._required}
        self._defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
        self._traits = self._traits_of(given)
        self.fast_path: FastPath | None = None
        if can_trace(request, arguments) and not plan.device.is_capturing(request.stream):
            repeat = self._dispatcher.repeat
            self.fast_path = trace_call(repeat, request, arguments, lambda trace: self._read(trace, len(args), given))

    def _flat(self, named: Arguments) -> Arguments:
        """Returns the arguments as the dispatcher takes them."""
        if self._dispatcher.function is not MERGE_STATES:
            return named
        options = {name: value for name, value in named.items() if name not in MERGE_STATES.tensors}
        return merge_arguments(named["outs"], named["lses"]) | options

    def _read(self, trace: Trace, count: int, given: Arguments) -> Parameters:
        """Returns how the fast path finds each argument, in a call that passes them as `prepare` was given them."""
        sources = {name: f"arrays[{index}]" for index, name in enumerate(self._positions[:count])}
        keywords = {name: value for name, value in self._kept.items() if name in given and name not in sources}
        sources |= {name: f"named.get({name!r}, {trace.text(value)})" for name, value in keywords.items()}
        conditions = [f"len(arrays) == {count}", f"(not named or named.keys() <= {trace.text({*keywords})})"]
        if torch := sys.modules.get("torch"):
            conditions.append(plain_eager_source(torch, trace.text))
        if self._dispatcher.function is MERGE_STATES:
            for name in MERGE_STATES.tensors:
                code = sources.pop(name)
                conditions.append(f"type({code}) in (list, tuple) and len({code}) == {len(given[name])}")
                sources |= {f"{name}[{index}]": f"{code}[{index}]" for index in range(len(given[name]))}
        return Parameters("arrays, named", " and ".join(conditions), sources)

    def call(self, arrays: tuple[Any, ...], named: Arguments) -> Any:
        """Compares the arguments with the first ones, and then calls the function."""
        given = dict(zip(self._positions, arrays, strict=False))
        unknown = [name for name in named if name in given or name not in self._defaults]
        missing = [name for name in self._required if name not in given and name not in named]
        if unknown or missing or len(given) < len(arrays):
            cause = f"{unknown[0]}= is unknown or given twice" if unknown else f"{len(arrays)} arrays came by position"
            raise ArgumentError(f"{cause}: this prepared call takes ({', '.join(self._required)}), as prepare did")
        given = {**self._kept, **given, **named}
        torch = sys.modules.get("torch")
        if not (torch and torch.compiler.is_dynamo_compiling()):  # there the arrays have no strides yet
            traits = self._traits_of(given)
            if traits != self._traits:
                raise _refusal(traits, self._traits)
        return self._function(**given)

    def _traits_of(self, given: Arguments) -> dict[str, Traits]:
        """Returns those of each argument that is not its default, except the stream."""
        changed = {name: value for name, value in given.items() if value is not None and name != "stream"}
        stream = 0 if given.get("stream") is None else stream_handle(given["stream"])
        traits = {name: _traits(name, value, stream) for name, value in self._flat(changed).items()}
        return {name: found for name, found in traits.items() if found != {"value": self._defaults.get(name)}}


def _is_option(name: str, value: Any) -> bool:
    """A descale is an option if it is a number, and otherwise an array."""
    return name in OPTIONS and (name not in SMALL_ARRAYS or isinstance(value, int | float | np.generic))


def _frozen(name: str, value: Any) -> Any:
    """Returns an option as a plain value, which its owner cannot change later."""
    if value is None or not _is_option(name, value):
        return value
    if getattr(value, "requires_grad", False):
        raise ArgumentError(f"{name} requires gradients, and gets none: pass {name}.detach()")
    return OPTIONS[name][1](value)


def _traits(name: str, value: Any, stream: int) -> Traits:
    if _is_option(name, value):
        return {"value": _frozen(name, value)}
    if not is_array(name):
        return {"value": bool(value) if isinstance(value, int | np.generic) else shown(value)}
    if name in SMALL_ARRAYS and isinstance(value, PLAIN_VALUES):
        return {"type": "a list or a number", "shape": host_values(name, value).shape}
    library = library_of(name, value)
    gpu = library.gpu(name, value)
    form = library.form(name, value, gpu, stream)
    kind = {"type": f"a {library.title} array", "device": place(gpu), "dtype": form.dtype}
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
