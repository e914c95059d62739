"""Converts a public call's arguments to the primitive's arrays and plain options, and refuses bad ones at once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from flashgen.errors import ArgumentError
from flashgen.integrations.jax.handlers import XlaBuffers
from flashgen.integrations.jax.primitive import WORD, forms_of, run
from flashgen.runtime.arrays import TensorRef, library_of
from flashgen.runtime.bind import BACKWARD, KVCACHE, VARLEN, PublicFunction, bind_call
from flashgen.runtime.contents import check_contents, for_the_device
from flashgen.runtime.dispatch import DISPATCHERS
from flashgen.runtime.gradients import MoreGradients, as_gradients
from flashgen.runtime.merging import MERGE_STATES
from flashgen.runtime.options import CAPTURED_ARRAYS
from flashgen.runtime.programmable import Unexpanded, expand
from flashgen.runtime.request import SMALL_ARRAYS, Request, is_array, without_repeats
from flashgen.spec.features import FUNCTION_FIELDS

_UNSERVED = {"out": "use the result", "stream": "XLA chooses the stream", "workspace": "XLA provides the scratch"}


def call_with_jax(name: str, given: Mapping[str, Any]) -> Any:
    """Runs the public function of that name under JAX's transformations."""
    function = DISPATCHERS[name].function
    expanded = expand(given) if type(given) is Unexpanded else given
    arguments = {key: value for key, value in expanded.items() if value is not None}
    _refuse_writes(function, arguments)
    arguments = {key: _for_jax(key, value) for key, value in arguments.items()}
    arrays = {key: value for key, value in arguments.items() if is_array(key) and isinstance(value, jax.Array)}

    described = {key: TensorRef(form, 0, None) for key, form in forms_of(arrays, arguments).items()}
    request = Request(arguments | described, function.leader, XlaBuffers())
    options, host_arrays = request.options, request.host_arrays
    bound = bind_call(function, request.forms, options, host_arrays)
    if function is MERGE_STATES:
        return _merge_states(arrays, options.get("layout"))
    for key in options.keys() & FUNCTION_FIELDS:  # an earlier call's examples would change the key in JAX's cache
        known = options | {name: form.shape for name, form in bound.forms.items()}
        options[key] = replace(options[key], examples={name: known[name] for name in options[key].examples})
    if host_arrays:
        lengths = check_contents(bound, host_arrays, {})
        if function is VARLEN:
            options = {"max_seqlen_q": lengths[0], "max_seqlen_k": lengths[1]} | options
        arrays |= {key: _constant(key, values) for key, values in host_arrays.items()}

    results = run(name, arrays, options)
    if function is BACKWARD:
        return as_gradients(results, [*results.values()])
    return (results["out"], results["lse"]) if arguments.get("return_lse") else results["out"]


def _refuse_writes(function: PublicFunction, arguments: Mapping[str, Any]) -> None:
    for name, remedy in _UNSERVED.items():
        if name in arguments and not (name == "out" and function is BACKWARD):
            raise ArgumentError(f"{name}= is not served under JAX's transformations: leave it out, and {remedy}")
    if "slots" in arguments or (function is KVCACHE and not arguments.keys().isdisjoint("kv")):
        raise ArgumentError(
            "appending to k_cache is not served under JAX's transformations, whose arrays are immutable: "
            "write the rows with k_cache.at[...].set, and call attention_with_kvcache without k= and v="
        )


def _for_jax(name: str, value: Any) -> Any:
    """Returns a JAX array for each operand. Options, and small arrays that the host holds, stay as they are."""
    leaves = [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, jax.Array)]
    if not is_array(name):
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            remedy = ", or multiply q by it" * (name == "scale")
            raise ArgumentError(
                f"{name} is traced by JAX, and must be known when the call is compiled: "
                f"pass a Python value, as static_argnames gives{remedy}"
            )
        return value
    if name in SMALL_ARRAYS or name in CAPTURED_ARRAYS:
        if not leaves:
            return value
        array = value if isinstance(value, jax.Array) else jnp.asarray(value)
        return _seed_words(array) if name == "seed" else array
    if isinstance(value, np.ndarray):
        return jnp.asarray(without_repeats(value) if name == "mask" else value)
    if not isinstance(value, jax.Array):
        raise ArgumentError(f"{name} is a {library_of(name, value).title} array, among JAX arrays: convert it")
    return value


def _seed_words(seed: Any) -> Any:
    """Returns the 64 bits of an integer, or 64 that are drawn from a key."""
    is_key = jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    if (is_key and seed.size == 1) or (seed.shape == (2,) and seed.dtype == WORD):
        return jax.random.bits(seed.reshape(()) if is_key else seed, (2,), WORD)
    if is_key or seed.size != 1 or not jnp.issubdtype(seed.dtype, jnp.integer):
        raise ArgumentError(f"seed has shape {seed.shape} and dtype {seed.dtype}: pass one key, or one integer")
    seed = seed.reshape(())
    high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.where(seed < 0, -1, 0)
    return jnp.stack([seed.astype(WORD), high.astype(WORD)])


def _constant(name: str, values: NDArray[Any]) -> Any:
    """Returns a host's array as an operand, so that no call has to upload it."""
    values = np.array(np.broadcast_to(for_the_device(name, values), values.shape), order="C")
    if values.itemsize == 8:
        values = (values.reshape(()) if name == "seed" else values)[..., None].view(WORD)
    return jnp.asarray(values)


def _merge_states(arrays: Mapping[str, Any], layout: str | None) -> tuple[Any, Any]:
    """Merges with JAX's own operations, which XLA fuses and which have every transformation."""

    def per_row(rows: Any) -> Any:  # from the LSE's axes to the output's
        return (rows if layout == "bhsd" else rows.swapaxes(-1, -2))[..., None]

    outs, lses = (jnp.stack([x for name, x in arrays.items() if name.startswith(kind)]) for kind in ("outs", "lses"))
    empty = jnp.isinf(lses)
    lses = jnp.where(empty, jnp.finfo(jnp.float32).min, lses)
    parts = per_row(jax.nn.softmax(lses, 0)) * jnp.where(per_row(empty), 0, outs).astype(jnp.float32)
    return parts.sum(0).astype(outs.dtype), jnp.where(empty.all(0), -jnp.inf, jax.nn.logsumexp(lses, 0))


def _flatten(gradients: MoreGradients) -> tuple[list[Any], tuple[str, ...]]:
    """As a plain named tuple, it would lose `dbias` and the others where it leaves a `jit`."""
    named = gradients._asdict() | getattr(gradients, "added", {})
    return [*named.values()], (*named,)


jax.tree_util.register_pytree_node(MoreGradients, _flatten, as_gradients)
