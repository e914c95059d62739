"""Converting a public call's arguments to an op's. torch.compile traces all of this module."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from flashgen.devices import default_device_name
from flashgen.errors import ArgumentError
from flashgen.integrations.torch.autograd import attach_gradients, check_differentiable, wanting_gradients
from flashgen.integrations.torch.engine_ops import APPEND_NAMES, append_kv_op, merge_states_op
from flashgen.integrations.torch.functions import as_tensor, has_text
from flashgen.integrations.torch.ops import run_op
from flashgen.runtime.arrays import Library
from flashgen.runtime.dispatch import DISPATCHERS
from flashgen.runtime.fast_paths import FastPaths
from flashgen.runtime.options import CAPTURED_ARRAYS, CAPTURED_NUMBERS, OPTIONS
from flashgen.runtime.programmable import expand
from flashgen.runtime.request import ARRAYS, SMALL_ARRAYS, Request, host_values, spoken
from flashgen.runtime.torch_internals import (
    functorch_source,
    has_python_dispatch,
    in_autocast,
    in_forward_ad,
    is_traced,
)
from flashgen.spec.features import FUNCTION_FIELDS
from flashgen.spec.functions import UserFunction
from flashgen.tracing import MISS, Traced, example

_HALVES = torch.float16, torch.bfloat16
_CASTABLE = *_HALVES, torch.float32
_APPENDING = "k", "v", "rotary_cos", "rotary_sin", "rotary_seqlens"
_AS_TRACED = CAPTURED_NUMBERS.union(FUNCTION_FIELDS, ("score_ints", "score_floats", "mask_ints", "mask_floats"))
_FAST_PATHS = {name: (FastPaths(), FastPaths()) for name in DISPATCHERS}  # without autocast, and with it


def call_eagerly(name: str, given: dict[str, Any], autocast: bool) -> Any:
    """Runs a call under autograd or autocast that nothing traces. Such calls have fast paths of their own."""
    fast_paths = _FAST_PATHS[name][autocast]
    if (result := fast_paths.latest(given)) is MISS and (result := fast_paths.call(given)) is MISS:
        plans = DISPATCHERS[name].plans_made
        result = call_with_pytorch(name, given)
        calls = fast_paths.weight(DISPATCHERS[name].plans_made != plans)
        if calls and _is_direct(name, {key: value for key, value in given.items() if value is not None}):
            with torch.no_grad():
                request = Request(given)
            fast_paths.count(functools.partial(_repeat, name), request, given, calls)
    return result


def _is_direct(name: str, arguments: dict[str, Any]) -> bool:
    """Whether `call_with_pytorch` hands these very tensors to the dispatcher, with no cast and no op."""
    if "q" not in arguments or name == "attention_backward" or any(map(_is_wrapper, arguments.values())):
        return False
    if has_text(arguments):
        return False
    return all(dtype is not None and dtype == arguments[key].dtype for key, dtype in _casts(arguments).items())


def _repeat(name: str, traced: Mapping[str, Any], library: Library) -> Any:
    """Does for a trace what `call_with_pytorch` has just done. The guards on the arrays keep its checks true."""
    trace, place = traced["q"].trace, example(traced["q"]).device.type
    if in_autocast(torch):
        for state in torch.is_autocast_enabled, torch.get_autocast_dtype:
            trace.require(f"{trace.text(state)}({place!r}) == {trace.text(state(place))}")
    wanting = wanting_gradients({key: example(value) for key, value in traced.items()})
    if not (wanting and torch.is_grad_enabled()):
        return DISPATCHERS[name].repeat_in_this_state(traced, library)
    trace.require(f"not {functorch_source(torch, trace.text)}")
    plain = {
        key: value if isinstance(value, Traced) else _for_the_op(key, value, False)
        for key, value in traced.items()
        if key != "return_lse"
    }
    results = DISPATCHERS[name].repeat_in_this_state({**plain, "return_lse": True}, library)
    return attach_gradients(plain, results, wanting, bool(traced.get("return_lse")))


def expand_for_dynamo(given: dict[str, Any]) -> dict[str, Any]:
    from flashgen.integrations.torch.recording import record_functions  # it imports Dynamo, which takes seconds

    return record_functions(expand(given, traces=False))


def call_with_pytorch(name: str, given: dict[str, Any]) -> Any:
    """Runs the public function of that name under autograd, autocast or a tracer."""
    if torch.compiler.is_dynamo_compiling() and any(type(given.get(key)) is UserFunction for key in FUNCTION_FIELDS):
        return torch.compiler.disable(call_with_pytorch)(name, given)  # the graph has already broken, for the tracer
    backward = name == "attention_backward"
    arguments = {key: value for key, value in given.items() if value is not None}
    for key, value in given.items():
        if value is None and key in DISPATCHERS[name].function.tensors and key != "cu_seqlens_k":
            raise ArgumentError(f"{key} is None: pass an array")
        is_array = key.endswith("]") or (key in ARRAYS and key not in SMALL_ARRAYS and key not in CAPTURED_ARRAYS)
        if value is not None and is_array and not isinstance(value, torch.Tensor):
            raise ArgumentError(f"{key} is a {type(value).__name__}, among PyTorch tensors: pass a tensor")
    _refuse_tangents(arguments)
    if not backward and "q" in arguments:
        arguments |= _autocast(arguments)
    wanting = wanting_gradients(arguments) if torch.is_grad_enabled() else []
    traced = is_traced(torch) or has_text(arguments) or any(map(_is_wrapper, arguments.values()))
    if not wanting and not traced:
        return DISPATCHERS[name].call(arguments)

    if "q" not in arguments:
        return _append_or_merge(name, arguments, wanting)
    out = None if backward else arguments.pop("out", None)
    if wanting and out is not None:
        raise ArgumentError(f"{wanting[0]} requires gradients, and autograd cannot follow out=: leave out= out")
    if wanting and not backward:
        check_differentiable(arguments, wanting)
    return_lse = arguments.pop("return_lse", False)
    if out is not None and arguments["q"].dtype == torch.float8_e4m3fn and out.dtype in _HALVES:
        arguments.setdefault("out_dtype", out.dtype)
    if arguments["q"].is_cpu:  # the backward pass goes where this call does, whatever the environment says by then
        arguments.setdefault("device", default_device_name())
    appends = name == "attention_with_kvcache" and any(key in arguments for key in _APPENDING)
    plain = {key: _for_the_op(key, value, key in wanting) for key, value in arguments.items()}
    if backward:
        return run_op(name, plain)
    if not traced:
        with torch.no_grad():
            results = DISPATCHERS[name].call({**plain, "return_lse": True})
        return attach_gradients(plain, results, wanting, bool(return_lse))
    result, lse = run_op("append_and_attend" if appends else name, plain)
    if out is not None:
        if out.shape != result.shape or out.dtype != result.dtype:
            raise ArgumentError(
                f"out has the wrong shape or dtype: it must be {tuple(result.shape)} and {result.dtype}"
            )
        result = out.copy_(result)
    return (result, lse) if return_lse else result


def _append_or_merge(name: str, arguments: dict[str, Any], wanting: list[str]) -> Any:
    if name == "append_kv" and wanting:
        check_differentiable(arguments, wanting)
    options = {key: value for key, value in arguments.items() if key != "return_lse" and not key.endswith("]")}
    plain = {key: _for_the_op(key, value, False) for key, value in options.items()}
    if name == "append_kv":
        return append_kv_op(*[plain.get(key) for key in APPEND_NAMES])
    outs, lses = ([value for key, value in arguments.items() if key.startswith(prefix)] for prefix in ("outs", "lses"))
    return merge_states_op(outs, lses, plain.get("layout"), plain.get("device"))


def _is_wrapper(value: Any) -> bool:
    """Whether it is a subclass that only an op can unwrap, such as the result of an unfinished collective."""
    return isinstance(value, torch.Tensor) and has_python_dispatch(value) and not value.is_nested


def _refuse_tangents(arguments: dict[str, Any]) -> None:
    """Refuses forward-mode tangents, which an op would silently drop."""
    if in_forward_ad(torch):
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor) and torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
                raise ArgumentError(
                    f"{spoken(name)} has a tangent, and flashgen has no forward-mode derivatives: use backward()"
                )


def _autocast(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments that autocast changes."""
    return {name: None if dtype is None else arguments[name].to(dtype) for name, dtype in _casts(arguments).items()}


def _casts(arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns each tensor's dtype under autocast, and None for an option that it drops. As in PyTorch, a call with
    `out` is left as it is."""
    place = arguments["q"].device.type
    if "out" in arguments or place not in ("cuda", "cpu") or not torch.is_autocast_enabled(place):
        return {}
    # A cache is never copied, so the rest takes its dtype, unless that is FP8.
    cache = arguments.get("k" if "block_table" in arguments and "k_cache" not in arguments else "k_cache")
    dtype = torch.get_autocast_dtype(place) if cache is None or cache.dtype == torch.float8_e4m3fn else cache.dtype
    # A float32 bias is read as it is: casting would lose digits, and turn its lowest values into -inf.
    castable = {"q": _CASTABLE, "k": _CASTABLE, "v": _CASTABLE, "mask": _HALVES} if dtype in _CASTABLE else {}
    changed = {
        name: dtype for name, dtypes in castable.items() if name in arguments and arguments[name].dtype in dtypes
    }
    if dtype in _HALVES and arguments.get("precision") == "tf32":
        changed["precision"] = None
    return changed


def _for_the_op(name: str, value: Any, wants_gradients: bool) -> Any:
    """Returns the value in the one form that the op's schema takes."""
    if name in ("stream", "workspace"):
        remedy = "call inside `with torch.cuda.stream(...)`" if name == "stream" else "leave it out"
        raise ArgumentError(f"{name}= is not served under autograd or tracing, where PyTorch manages that: {remedy}")
    if value is None or name in _AS_TRACED or (name in ARRAYS and isinstance(value, torch.Tensor)):
        return value
    if name in CAPTURED_ARRAYS:
        return as_tensor(name, value)
    if name == "seed" and type(value) is int and 2**63 <= value < 2**64:
        value -= 2**64  # a tensor holds the same bits
    if name in ARRAYS:  # a copy, so the backward pass sees what this call saw
        if not torch.compiler.is_dynamo_compiling():
            return torch.tensor(host_values(name, value), device="cpu")
        return torch.from_numpy(value).clone() if isinstance(value, np.ndarray) else torch.tensor(value, device="cpu")
    if wants_gradients:
        raise ArgumentError(f"{name} requires gradients, and gets none: pass {name}.detach()")
    if isinstance(value, torch.Tensor) and torch.compiler.is_dynamo_compiling():
        if not value.is_cpu:
            raise ArgumentError(f"{name} is a tensor that is not on the host: pass a Python number")
        value = value.tolist()
    # A number may be symbolic, and a parser would pin it to its present value. The runtime checks it in any case.
    plain, parse = OPTIONS[name]
    if plain in (int, float) and _is_number(value, plain):
        return float(value) if plain is float and type(value) is int else value
    if name == "window" and isinstance(value, (tuple, list)) and len(value) == 2:
        sides = [-1 if side is None else side for side in value]
        if all(_is_number(side, int) for side in sides):
            return sides
    value = parse(value)
    if name == "causal":
        return "bottom_right" if value is True else value or None
    return value


def _is_number(value: Any, kind: type | None) -> bool:
    """Whether the schema takes it as that kind of number."""
    if type(value) is int:
        return torch.compiler.is_dynamo_compiling() or abs(value) < 2**63
    return isinstance(value, torch.SymInt) or (kind is float and type(value) in (float, torch.SymFloat))
