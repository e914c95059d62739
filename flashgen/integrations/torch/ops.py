"""The custom ops. Each takes the arguments of a runtime function, by the same names and in the same order."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from flashgen import runtime
from flashgen.runtime.functions import DISPATCHERS
from flashgen.runtime.request import ARRAYS

Arguments = Mapping[str, Any]

_TYPES = {
    **dict.fromkeys(ARRAYS, "Tensor"),
    **dict.fromkeys(("causal", "layout", "precision", "out_dtype", "device"), "str"),
    **dict.fromkeys(("max_seqlen_q", "max_seqlen_k", "sm_margin"), "SymInt"),
    **dict.fromkeys(("scale", "softcap"), "float"),
    "window": "SymInt[]",
    "deterministic": "bool",
}


def _define(
    name: str, function: Callable[..., Any], without: Collection[str] = (), mutated: Collection[str] = ()
) -> tuple[Any, tuple[str, ...]]:
    """The op, and the names of its arguments. It returns new, compact tensors, on PyTorch's current stream."""
    backward, dispatcher = function is runtime.attention_backward, DISPATCHERS[function.__name__]
    without = "workspace", "stream", "return_lse", *without, *(() if backward else ("out",))
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in without]
    names = tuple(parameter.name for parameter in parameters)

    def declared(parameter: inspect.Parameter) -> str:
        kind = _TYPES[parameter.name] + (f"({parameter.name[0]}!)" if parameter.name in mutated else "")
        return f"{kind} {parameter.name}" if parameter.default is parameter.empty else f"{kind}? {parameter.name}=None"

    def run(*values: Any) -> Any:
        arguments = dict(zip(names, values, strict=False))
        if not backward:
            return dispatcher.call(arguments | {"return_lse": True})
        dq, dk, dv, dsinks = dispatcher.call(arguments)
        return dq, dk, dv, dq.new_empty(0, dtype=torch.float32) if dsinks is None else dsinks

    def fake(*values: Any) -> Any:
        return (_empty_gradients if backward else _empty_results)(dict(zip(names, values, strict=False)))

    schema = f"({', '.join(map(declared, parameters))}) -> ({', '.join(['Tensor'] * (4 if backward else 2))})"
    op = torch.library.custom_op(f"flashgen::{name}", run, mutates_args=mutated, schema=schema)
    op.register_fake(fake)
    return op, names


def _empty_results(arguments: Arguments) -> tuple[Any, Any]:
    """Any shapes will do here. Wrong ones get the runtime's message when the op runs."""
    q, v = arguments["q"], arguments.get("v_cache", arguments.get("v"))
    dtype = q.dtype
    if dtype == torch.float8_e4m3fn:
        dtype = torch.float16 if arguments.get("out_dtype") == "fp16" else torch.bfloat16
    rows = q.shape[:-1] if arguments.get("layout") == "bhsd" else (*q.shape[:-3], *q.shape[-2:-4:-1])
    return q.new_empty((*q.shape[:-1], *v.shape[-1:]), dtype=dtype), q.new_empty(rows, dtype=torch.float32)


def _empty_gradients(arguments: Arguments) -> tuple[Any, ...]:
    q, sinks = arguments["q"], arguments.get("sinks")
    dsinks = q.new_empty(0 if sinks is None else sinks.shape, dtype=torch.float32)
    return *(q.new_empty(arguments[name].shape) for name in "qkv"), dsinks


OPS = {
    "attention": _define("attention", runtime.attention),
    "attention_varlen": _define("attention_varlen", runtime.attention_varlen),
    "attention_with_kvcache": _define("attention_with_kvcache", runtime.attention_with_kvcache, without=("k", "v")),
    "append_and_attend": _define("append_and_attend", runtime.attention_with_kvcache, mutated=("k_cache", "v_cache")),
    "attention_backward": _define("attention_backward", runtime.attention_backward),
}


def run_op(name: str, arguments: Arguments) -> Any:
    op, names = OPS[name]
    return op(*[arguments.get(name) for name in names])
