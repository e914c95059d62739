"""What a Problem makes of a user's functions: their graphs, and beside those the functions and what they read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flashgen.errors import ArgumentError
from flashgen.scalars import shown
from flashgen.spec.features import FUNCTION_FIELDS, UserFunction

Function = Callable[..., Any] | UserFunction | Mapping[str, Any] | None  # as written, as traced, or as JSON


@dataclass(frozen=True, eq=False)
class Capture:
    """The part of a problem's functions that no graph holds. A copy or a pickle has the values but no user code."""

    values: Mapping[str, Any] = field(default_factory=dict)  # NumPy arrays and numbers, by the graphs' names
    callables: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # by the field of Problem

    def __reduce__(self) -> str | tuple[Any, ...]:
        return (Capture, (dict(self.values),)) if self.values else (_nothing, ())


NOTHING = Capture()


def _nothing() -> Capture:
    return NOTHING


def parse_functions(given: Mapping[str, Function], earlier: Capture, backward: bool) -> dict[str, Any]:
    """Returns the fields `score_mod`, `mask_mod` and `capture` of a Problem."""
    from flashgen.spec.functions import UserFunction
    from flashgen.spec.tracer import trace

    if not isinstance(earlier, Capture):
        raise ArgumentError(f"capture is {shown(earlier)}: leave it out, since tracing a function fills it in")
    found: dict[str, Any] = dict.fromkeys(given)
    values, callables = {}, {}
    for name, function in given.items():
        if function is None:
            continue
        kind = FUNCTION_FIELDS[name]
        if isinstance(function, UserFunction):
            graph, read = function, earlier.values
            callables |= {name: earlier.callables[name]} if name in earlier.callables else {}
        elif isinstance(function, Mapping):
            try:
                graph, read = UserFunction.from_json(function), {}
            except ValueError as error:
                raise ArgumentError(f"{name} is not a function's graph ({error}): pass the function") from None
        elif callable(function):
            graph, read = trace(function, kind)
            callables[name] = function
        else:
            raise ArgumentError(f"{name} is {shown(function)}: pass a function, or None")
        if graph.kind != kind:
            raise ArgumentError(f"{name} is the graph of a {graph.kind} function: pass it as {graph.kind}_mod")
        found[name] = graph if backward else graph.without_gradients()
        values |= {one.name: _on_host(read[one.name]) for one in graph.arrays if one.name in read}
        values |= {one.name: read[one.name] for one in graph.scalars if one.name in read}
    return found | {"capture": Capture(values, callables) if values or callables else NOTHING}


def _on_host(array: Any) -> Any:
    """Returns an array of NumPy, PyTorch, CuPy or JAX as NumPy's. PyTorch's bfloat16 becomes float32."""
    if hasattr(array, "detach"):
        array = array.detach().cpu()
        return (array.float() if str(array.dtype) == "torch.bfloat16" else array).numpy()
    return np.asarray(array.get() if hasattr(array, "get") else array)
