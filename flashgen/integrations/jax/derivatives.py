"""The rules for `grad`. A call's tangents come from a linear primitive, whose transpose is the backward pass.

So only the gradients that JAX asks for are computed, and to run that primitive itself is to ask for forward mode.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from flashgen.errors import ArgumentError
from flashgen.integrations.jax.handlers import read_options
from flashgen.integrations.jax.primitive import StaticCall, attention_p, run
from flashgen.runtime.bind import BACKWARD, KVCACHE
from flashgen.runtime.request import spoken
from flashgen.spec.features import FEATURES

_FLAGS = {feature.gradient_of: feature.field for feature in FEATURES.values() if feature.gradient_of}

# It takes the call's operands, its output and its LSE, and then the tangents of the `wanted` operands.
_tangent_p = Primitive("flashgen_tangent")
_tangent_p.multiple_results = True


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], *, call: StaticCall) -> tuple[Any, Any]:
    if call.function == BACKWARD.name:
        raise ArgumentError(
            "flashgen has no double backward, so its gradients cannot be differentiated: "
            "use jax.nn.dot_product_attention where second derivatives are needed"
        )
    wanted = {
        name: tangent
        for name, tangent in zip(call.names, tangents, strict=True)
        if type(tangent) is not ad.Zero and tangent.dtype != jax.dtypes.float0 and not name.startswith("mask_array")
    }
    if wanted and (call.function == KVCACHE.name or "block_table" in call.names):
        raise ArgumentError(
            f"{spoken(next(iter(wanted)))} is differentiated, and a call with k_cache or block_table has no backward "
            "pass: use jax.lax.stop_gradient, or train with attention or unpaged attention_varlen"
        )
    results = attention_p.bind(*operands, call=call)
    if not wanted:
        return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, _tangent_p.bind(*operands, *results, *wanted.values(), call=call, wanted=(*wanted,))


def _transpose(cotangents: Sequence[Any], *operands: Any, call: StaticCall, wanted: tuple[str, ...]) -> list[Any]:
    saved = dict(zip((*call.names, "out", "lse"), operands, strict=False))
    dout, dlse = cotangents
    arrays = saved | {"dout": ad.instantiate_zeros(dout)} | ({} if type(dlse) is ad.Zero else {"dlse": dlse})
    arrays |= {name: arrays[name].astype(saved["q"].dtype) for name in ("out", "dout")}  # as the kernels read them
    options = {**read_options(call.options), **{_FLAGS[name]: True for name in wanted if name in _FLAGS}}
    if "score_mod" in options:
        options["score_mod"] = options["score_mod"].with_gradients(wanted)
    if "mask" in wanted and options.get("deterministic"):
        # The kernels would add a broadcast bias's terms in any order, so they store each, and XLA adds them.
        keys = saved["k"].shape[2 if options.get("layout") == "bhsd" else 1]
        arrays["mask"] = jnp.broadcast_to(saved["mask"], (*saved["lse"].shape, keys))
    gradients = run(BACKWARD.name, arrays, options)
    return [None] * len(saved) + [_summed_like(gradients[f"d{name}"], saved[name]) for name in wanted]


def _summed_like(gradient: Any, array: Any) -> Any:
    shape = (1,) * (gradient.ndim - array.ndim) + array.shape
    axes = [axis for axis, size in enumerate(shape) if size != gradient.shape[axis]]
    return (gradient.sum(axes).reshape(array.shape) if axes else gradient.reshape(array.shape)).astype(array.dtype)


def _abstract_tangents(*operands: Any, call: StaticCall, wanted: tuple[str, ...]) -> list[Any]:
    return [result.to_tangent_aval() for result in operands[len(call.names) :][:2]]


def _refuse_forward_mode(*operands: Any, **parameters: Any) -> NoReturn:
    raise ArgumentError(
        "flashgen has no forward-mode derivatives, such as jvp, jacfwd and hessian take: use grad, vjp or jacrev"
    )


ad.primitive_jvps[attention_p] = _jvp
ad.primitive_transposes[_tangent_p] = _transpose
_tangent_p.def_abstract_eval(_abstract_tangents)
_tangent_p.def_impl(_refuse_forward_mode)
mlir.register_lowering(_tangent_p, _refuse_forward_mode)
ad.primitive_jvps[_tangent_p] = batching.primitive_batchers[_tangent_p] = _refuse_forward_mode
