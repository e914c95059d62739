"""What a Problem makes of a user's functions: their graphs, and beside those the functions and what they read."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from flashgen.errors import ArgumentError
from flashgen.scalars import shown
from flashgen.spec.features import FUNCTION_FIELDS
from flashgen.spec.functions import UserFunction

HASHED_ELEMENTS = 2**18

Function = Callable[..., Any] | UserFunction | dict[str, Any] | None  # as written, as traced, or as JSON


@dataclass(frozen=True, eq=False)
class Capture:
    """The part of a problem's functions that no graph holds. A pickle has the values, and no user code."""

    values: Mapping[str, Any]  # NumPy arrays and numbers, by the graphs' names
    callables: Mapping[str, Callable[..., Any]]  # by the field of Problem
    examples: Mapping[str, Any]  # for each of those, the very dict that its trace made, which marks its graph

    def __reduce__(self) -> tuple[Any, ...]:
        return Capture, (self.values, {}, {})


def digest_of(values: Mapping[str, Any]) -> str:
    """Returns a hash of numbers, shapes and arrays, or "" if there are none. It samples a large array evenly."""
    import numpy as np

    found = hashlib.sha256()
    for name, value in sorted(values.items()):
        array = np.asarray(value)
        step = max(array.size // HASHED_ELEMENTS, 1) | 1  # odd, so that it meets every column of most arrays
        found.update(f"{name} {array.shape}".encode() + array.flat[::step].tobytes())
    return found.hexdigest()[:12] if values else ""


def parse_function(name: str, function: Function) -> tuple[UserFunction, Mapping[str, Any] | None]:
    """Returns the graph for the field of this name, and what the function read if it was traced just now."""
    kind, values = FUNCTION_FIELDS[name], None
    if isinstance(function, UserFunction):
        graph = function
    elif isinstance(function, dict):
        graph = UserFunction.from_json(function)
    elif callable(function):
        from flashgen.spec.tracer import trace  # reading a record does not need it

        graph, values = trace(function, kind)
    else:
        raise ArgumentError(f"{name} is {shown(function)}: pass a function, or None")
    if graph.kind != kind:
        raise ArgumentError(f"{name} is the graph of a {graph.kind} function: pass it as {graph.kind}_mod")
    return graph, values


def parse_functions(given: Mapping[str, Any], earlier: object, backward: bool, every_grad: bool) -> dict[str, Any]:
    """Returns the fields `score_mod`, `mask_mod` and `capture` of a Problem. `earlier` is what `replace` passes on."""
    if not isinstance(earlier, Capture | None):
        raise ArgumentError(f"capture is {shown(earlier)}: leave it out, since tracing a function fills it in")
    graphs: dict[str, Any] = dict.fromkeys(given)
    values: dict[str, Any] = {}
    callables = {}
    for name, function in given.items():
        if function is None:
            continue
        graph, read = parse_function(name, function)
        if read is not None:
            values |= {key: value if isinstance(value, int | float) else _on_host(value) for key, value in read.items()}
            callables[name] = function
        elif earlier and _same_call(graph, earlier.values):
            values |= {key: earlier.values[key] for key in graph.examples}
            if earlier.examples.get(name) is graph.examples:  # another function may have equal ones
                callables[name] = earlier.callables[name]
        if not backward:
            graph = graph.without_gradients()
        graphs[name] = graph.with_gradients() if backward and every_grad else graph
    examples = {name: graphs[name].examples for name in callables}
    return graphs | {"capture": Capture(values, callables, examples) if values or callables else None}


def _same_call(graph: UserFunction, values: Mapping[str, Any]) -> bool:
    """Returns whether these are the values that the graph was traced with, as far as its examples tell."""
    known = {name: getattr(value, "shape", value) for name, value in values.items()}
    return all(known.get(name) == example for name, example in graph.examples.items())


def _on_host(array: Any) -> Any:
    """Returns an array of NumPy, PyTorch, CuPy or JAX as NumPy's. PyTorch's bfloat16 becomes float32."""
    import numpy as np

    if hasattr(array, "detach"):
        array = array.detach().cpu()
        return (array.float() if str(array.dtype) == "torch.bfloat16" else array).numpy()
    return np.asarray(array.get() if hasattr(array, "get") else array)
