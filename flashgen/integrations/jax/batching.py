"""The rule for `vmap`. The mapped axis joins the batch where that gives the same results, and is a loop elsewhere."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from flashgen.integrations.jax.primitive import StaticCall, attention_p, results_of, varying_alike
from flashgen.runtime.bind import BoundCall

_TOO_LARGE_TO_REPEAT = "mask", "k", "v", "k_cache", "v_cache"


def _map(operands: Sequence[Any], axes: Sequence[int | None], *, call: StaticCall) -> tuple[list[Any], list[int]]:
    arrays = dict(zip(call.names, operands, strict=True))
    mapped = {
        name: jnp.moveaxis(arrays[name], axis, 0)
        for name, axis in zip(call.names, axes, strict=True)
        if axis is not None
    }
    count = len(next(iter(mapped.values())))
    one = {name: jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for name, array in mapped.items()}
    bound = call.bound([*(arrays | one).values()])

    def run(changed: dict[str, Any]) -> list[Any]:
        return attention_p.bind(*varying_alike([*(arrays | changed).values()]), call=call)  # type: ignore[no-any-return]

    if (shapes := _shapes_to_join(bound, arrays | one, mapped)) is None:
        results = jax.lax.map(run, mapped)
    else:
        batch = bound.sizes["batch"]
        joined = {name: _join(mapped.get(name, arrays[name][None]), count, batch, shapes[name]) for name in shapes}
        forms = results_of(bound).values()
        results = [array.reshape(count, *form.shape) for array, form in zip(run(joined), forms, strict=True)]
    return results, [0] * len(results)


def _shapes_to_join(
    bound: BoundCall, arrays: dict[str, Any], mapped: dict[str, Any]
) -> dict[str, tuple[int, ...]] | None:
    """Returns the shape, with all of its declared axes, of each array whose batch must grow. Returns None if one call
    cannot stand for all."""
    spec, batch, results = bound.problem.spec, bound.sizes["batch"], results_of(bound)
    if spec.dropout or spec.block_mask or any(function.reads("b") for function in spec.functions):
        return None  # these depend on a sequence's place in the batch
    if any(spec.keywords[name].dims[:1] != ("batch",) for name in (*mapped, *results)):
        return None
    shapes = {}
    for name, array in arrays.items():
        arg, has_gradient = spec.keywords[name], f"d{name}" in results
        if arg.dims[:1] != ("batch",):
            continue
        shape = (1,) * (len(arg.dims) - len(array.shape)) + array.shape
        if arg.broadcasts and shape[0] == 1 and name not in mapped and not has_gradient:
            continue
        is_repeated = name not in mapped or shape[0] != batch
        if (is_repeated and name in _TOO_LARGE_TO_REPEAT) or (has_gradient and shape[0] != batch):
            return None
        shapes[name] = shape
    return shapes


def _join(array: Any, count: int, batch: int, shape: tuple[int, ...]) -> Any:
    """Makes one axis of the batch and the array's first, which is the mapped one or has length 1."""
    full = jnp.broadcast_to(array.reshape(len(array), *shape), (count, batch, *shape[1:]))
    return full.reshape(count * batch, *shape[1:])


batching.primitive_batchers[attention_p] = _map
