"""Score and mask functions as an op takes them: a text, and lists of tensors, of ints and of floats.

The text is the JSON of a graph, or of the steps that `recording` wrote down. Reading either runs no user code.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from flashgen.errors import ArgumentError
from flashgen.runtime.options import CAPTURED_ARRAYS
from flashgen.runtime.programmable import gradient_names
from flashgen.runtime.request import host_values, without_repeats
from flashgen.runtime.watching import with_gradients
from flashgen.spec.features import FUNCTION_FIELDS
from flashgen.spec.functions import MAX_ARRAYS, UserFunction
from flashgen.spec.tracer import trace
from flashgen.spec.tracer.operands import Symbolic

Arguments = Mapping[str, Any]
ARRAY_NAMES = {kind: [f"{kind}_array{place}" for place in range(MAX_ARRAYS)] for kind in FUNCTION_FIELDS.values()}
NUMBER_TYPES = "int", "float"
_DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_CONSTANTS = {str(value): value for value in (None, ..., False, True, *_DTYPES)}


def as_tensor(name: str, value: Any) -> Any:
    """Returns a copy of a captured array of another library, so that a backward pass sees what this call saw. Any
    other argument is returned as it is."""
    if name not in CAPTURED_ARRAYS or isinstance(value, torch.Tensor):
        return value
    values = host_values(name, value)
    bits = np.array(without_repeats(values), order="C").view(f"i{values.itemsize}")
    return torch.from_numpy(bits).view(getattr(torch, values.dtype.name)).expand(values.shape)


def has_text(arguments: Arguments) -> bool:
    return isinstance(arguments.get("score_mod"), str) or isinstance(arguments.get("mask_mod"), str)


def with_text(arguments: Arguments) -> dict[str, Any]:
    """Returns the arguments with each graph as text, its numbers in lists, and its wanted gradients as `wanted`."""
    changed = {**arguments}
    for name, kind in FUNCTION_FIELDS.items():
        if type(graph := arguments.get(name)) is UserFunction:
            changed[name] = _text_of(with_gradients(graph, ()))
            for number in NUMBER_TYPES:
                changed[f"{kind}_{number}s"] = [changed.pop(one.name) for one in graph.scalars if one.type == number]
            if wanted := gradient_names(graph):
                changed["wanted"] = " ".join(wanted)
    return changed


def with_lists(arguments: Arguments) -> dict[str, Any]:
    """Returns the arguments with each function's tensors in a list. An empty list becomes None."""
    changed = {**arguments}
    for kind, names in ARRAY_NAMES.items():
        changed[f"{kind}_arrays"] = [arguments[name] for name in names if name in arguments] or None
        for number in NUMBER_TYPES:
            changed[f"{kind}_{number}s"] = arguments.get(f"{kind}_{number}s") or None
    return changed


def without_lists(arguments: Arguments) -> dict[str, Any]:
    changed = {**arguments}
    for kind, names in ARRAY_NAMES.items():
        changed.update(zip(names, changed.pop(f"{kind}_arrays", None) or (), strict=False))
    return changed


def with_graphs(arguments: Arguments) -> tuple[dict[str, Any], list[str | None]]:
    """Returns an op's arguments as the dispatcher takes them, and the graph's name for each of the `wanted` tensors.
    That is None for one that the result does not depend on."""
    changed, wanted = {**arguments}, (arguments.get("wanted") or "").split()
    places: list[str | None] = [*wanted]
    for name, kind in FUNCTION_FIELDS.items():
        arrays = dict(zip(ARRAY_NAMES[kind], changed.pop(f"{kind}_arrays") or (), strict=False))
        numbers = {number: changed.pop(f"{kind}_{number}s") or () for number in NUMBER_TYPES}
        if changed[name] is None:
            continue
        if isinstance(read := _read(changed[name]), UserFunction):
            graph, values = read, arrays
            for number, given in numbers.items():
                values.update(zip([one.name for one in read.scalars if one.type == number], given, strict=False))
        else:
            # Each becomes an object of its own, since the compiler may pass one tensor for two.
            arrays = {key: array.detach().requires_grad_(key in wanted) for key, array in arrays.items()}
            steps = functools.partial(replay, read, [*arrays.values()], numbers)
            graph, values = trace(steps, kind, arguments["q"].device)
            if kind == "score":
                places = [_name_in_graph(arrays[key], [*arrays.values()], values) for key in wanted]
        changed |= {name: with_gradients(graph, (*places,)), **values}
    return changed, places


def _name_in_graph(array: Any, given: Sequence[Any], values: Mapping[str, Any]) -> str | None:
    for value in values.values():
        is_view = isinstance(value, torch.Tensor) and not any(value is other for other in given)
        if is_view and value.untyped_storage().data_ptr() == array.untyped_storage().data_ptr():
            raise ArgumentError(
                "score_mod slices a tensor and indexes it at once, which has no gradient under torch.compile: "
                "slice it first, as in table[1:][h]"
            )
    return next((name for name, value in values.items() if value is array), None)


@functools.lru_cache(maxsize=256)
def _text_of(graph: UserFunction) -> str:
    return json.dumps(graph.to_json())


@functools.lru_cache(maxsize=256)
def _read(text: str) -> UserFunction | list[Any]:
    try:
        data = json.loads(text)
    except ValueError:
        raise ArgumentError("an op's function is not JSON: pass the function to flashgen.attention instead") from None
    return data if isinstance(data, list) else UserFunction.from_json(data)


def replay(steps: Sequence[Any], arrays: Sequence[Any], numbers: Mapping[str, Sequence[Any]], *inputs: Any) -> Any:
    """Takes the recorded steps on the tracer's values. The last one names the result."""
    values = [*inputs]
    tables: dict[str, Any] = {"value": values, "array": arrays, "constant": _CONSTANTS, **numbers}

    def read(item: list[Any]) -> Any:
        kind, *parts = item
        if kind in ("tuple", "slice"):
            return tuple(map(read, parts)) if kind == "tuple" else slice(*map(read, parts))
        return parts[0] if kind == "text" else tables[kind][parts[0]]

    for name, args, kwargs in steps[:-1]:
        args, kwargs = read(args), {key: read(value) for key, value in kwargs.items()}
        function = torch.Tensor.where if name == "where_method" else SimpleNamespace(__name__=name)
        values.append(Symbolic.__torch_function__(function, (), args, kwargs))
    return read(steps[-1])
