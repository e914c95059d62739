"""The JAX primitive of a forward or a backward call, and its lowering to a custom call."""

import atexit
import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

from flashgen.errors import ArgumentError
from flashgen.integrations.jax.handlers import HANDLERS, attribute, options_text, read_options
from flashgen.runtime.arrays import TensorDesc
from flashgen.runtime.arrays.base import VECTOR_BYTES, compact_strides, numpy_dtype
from flashgen.runtime.bind import BoundCall, bind_call
from flashgen.runtime.dispatch import DISPATCHERS
from flashgen.runtime.options import CAPTURED_ARRAYS
from flashgen.runtime.request import spoken

TARGET = "flashgen"
# JAX narrows 64-bit arrays by default. So a seed, and such an array that a function captures from the host, get one
# more axis of two of these.
WORD = "uint32"

attention_p = Primitive("flashgen")
attention_p.multiple_results = True


class StaticCall(NamedTuple):
    """All of a call but its arrays. It is the primitive's one parameter."""

    function: str
    names: tuple[str, ...]  # of the operands
    options: str  # from `options_text`

    def bound(self, operands: Sequence[Any]) -> BoundCall:
        """Validates the call, given arrays or their abstract values."""
        return bind_call(DISPATCHERS[self.function].function, self.forms(operands), read_options(self.options))

    def forms(self, operands: Sequence[Any]) -> dict[str, TensorDesc]:
        return forms_of(dict(zip(self.names, operands, strict=True)), read_options(self.options))


def forms_of(arrays: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, TensorDesc]:
    """Describes the arrays as the kernels will read them."""
    forms = {}
    for name, array in arrays.items():
        shape, dtype = array.shape, str(array.dtype)
        if not all(isinstance(size, int) for size in shape):
            raise ArgumentError(f"{spoken(name)} has the symbolic shape {shape}: export one program for each shape")
        if dtype == WORD and name == "seed":
            shape, dtype = (1,), "int64"
        elif dtype == WORD and name in CAPTURED_ARRAYS:
            captured = options[f"{name.partition('_')[0]}_mod"].arrays
            shape, dtype = shape[:-1], next(one.dtype for one in captured if one.name == name)
        itemsize = 8 if dtype.endswith("64") else array.dtype.itemsize
        forms[name] = TensorDesc(shape, compact_strides(shape), itemsize, dtype, VECTOR_BYTES, True)
    return forms


def results_of(bound: BoundCall) -> dict[str, TensorDesc]:
    """Returns the output and the LSE, or the gradients, in the primitive's order."""
    return {name: bound.forms[name] for name in bound.allocated} | ({"lse": bound.lse} if bound.lse else {})


def run(function: str, arrays: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the results of a call, by name."""
    call = StaticCall(function, (*arrays,), options_text(options))
    operands = varying_alike([*arrays.values()])
    return dict(zip(results_of(call.bound(operands)), attention_p.bind(*operands, call=call), strict=True))


def varying_alike(arrays: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, marks each array as varying wherever any does. JAX then sums a shared array's gradients."""
    own = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    every = frozenset().union(*own)
    return [jax.lax.pcast(array, (*every - axes,), to="varying") for array, axes in zip(arrays, own, strict=True)]


def _abstract_results(*operands: Any, call: StaticCall) -> list[Any]:
    for name, operand in zip(call.names, operands, strict=True):
        if any(axis is not None for axis in operand.sharding.spec):
            raise ArgumentError(
                f"{spoken(name)} is sharded over explicit mesh axes, and XLA cannot partition the call: "
                "make it inside jax.shard_map, over the batch or the heads"
            )
    like = next((operand for operand in operands if not operand.sharding.mesh.empty), operands[0])
    whole = like.sharding.update(spec=jax.sharding.PartitionSpec())
    forms = results_of(call.bound(operands)).values()
    return [like.update(form.shape, numpy_dtype(form.dtype), False, sharding=whole) for form in forms]


def _lower(context: Any, *operands: Any, call: StaticCall) -> Any:
    if "cpu" in context.module_context.platforms:
        atexit.unregister(_wait_for_the_cpu)
        atexit.register(_wait_for_the_cpu)
    forms, results = call.forms(context.avals_in), results_of(call.bound(context.avals_in))
    return jax.ffi.ffi_lowering(TARGET)(context, *operands, call=attribute(call.function, call.options, forms, results))


def _wait_for_the_cpu() -> None:
    """JAX holds the GIL while it waits for the CPU's queue at exit, so a call that was still queued would hang it.

    A computation that is too large to run inline is queued last, so it also waits for those whose results were dropped.
    """
    with contextlib.suppress(RuntimeError):  # the program was only exported, and JAX has no CPU back end
        last = [jax.device_put(np.zeros(2**16, np.float32), device) + 1 for device in jax.local_devices(backend="cpu")]
        for array in *last, *jax.live_arrays("cpu"):
            with contextlib.suppress(RuntimeError):
                array.block_until_ready()


attention_p.def_impl(functools.partial(xla.apply_primitive, attention_p))
attention_p.def_abstract_eval(_abstract_results)
for _platform, _handler in HANDLERS.items():
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(_handler), platform=_platform)
    mlir.register_lowering(attention_p, _lower, platform=_platform.lower())
