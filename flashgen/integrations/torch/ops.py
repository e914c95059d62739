"""The custom ops. Each takes the arguments of a runtime function, by the same names and in the same order."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from flashgen import runtime
from flashgen.errors import ArgumentError
from flashgen.problem import MAX_BACKWARD_DIM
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
_DIFFERENTIABLE = "q", "k", "v", "sinks"


def _define(
    name: str, function: Callable[..., Any], without: Collection[str] = (), mutated: Collection[str] = ()
) -> tuple[Any, tuple[str, ...]]:
    """The op, and the names of its arguments. It returns new, compact tensors, on PyTorch's current stream."""
    backward = function is runtime.attention_backward
    without = "workspace", "stream", "return_lse", *without, *(() if backward else ("out",))
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in without]
    names = tuple(parameter.name for parameter in parameters)

    def declared(parameter: inspect.Parameter) -> str:
        kind = _TYPES[parameter.name] + (f"({parameter.name[0]}!)" if parameter.name in mutated else "")
        return f"{kind} {parameter.name}" if parameter.default is parameter.empty else f"{kind}? {parameter.name}=None"

    def run(*values: Any) -> Any:
        arguments = dict(zip(names, values, strict=False))
        if not backward:
            return function(**arguments, return_lse=True)
        dq, dk, dv, dsinks = function(**arguments)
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


def wanting_gradients(arguments: Arguments) -> list[str]:
    return [name for name, value in arguments.items() if isinstance(value, torch.Tensor) and value.requires_grad]


def check_differentiable(arguments: Arguments, wanting: list[str]) -> None:
    """So that the forward call fails, and not the backward pass long after it."""
    q, remedy = arguments["q"], "detach the inputs, or call under torch.no_grad()"
    for name in ("k_cache", "block_table"):
        if arguments.get(name) is not None:
            raise ArgumentError(
                f"{wanting[0]} requires gradients, and a call with {name} has no backward pass: {remedy}"
            )
    if q.dtype == torch.float8_e4m3fn:
        raise ArgumentError(f"{wanting[0]} requires gradients, and FP8 has no backward pass: {remedy}")
    for name in wanting:
        if name not in _DIFFERENTIABLE:
            raise ArgumentError(f"{name} requires gradients, and only q, k, v and sinks get them: pass {name}.detach()")
    for name in "qv":
        if arguments[name].ndim and arguments[name].shape[-1] > MAX_BACKWARD_DIM:
            raise ArgumentError(
                f"{wanting[0]} requires gradients, and {name}'s head dim is over {MAX_BACKWARD_DIM}, "
                f"the most that has a backward pass: {remedy}"
            )


def _make_differentiable(op: Any, names: tuple[str, ...]) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
        arguments = dict(zip(names, inputs, strict=True))
        check_differentiable(arguments, wanting_gradients(arguments))
        tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
        ctx.options = {name: value for name, value in arguments.items() if name not in tensors}
        ctx.names = *tensors, "out", "lse"
        ctx.save_for_backward(*tensors.values(), *output)
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, dout: Any, dlse: Any) -> tuple[Any, ...]:
        arguments = dict(zip(ctx.names, ctx.saved_tensors, strict=True), **ctx.options)
        dout = torch.zeros_like(arguments["out"]) if dout is None else dout
        results = run_op("attention_backward", {**arguments, "dout": dout, "dlse": dlse})
        gradients = dict(zip(_DIFFERENTIABLE, results, strict=True))
        # The sinks may be of another dtype, and on the host.
        needs = zip(names, ctx.needs_input_grad, strict=False)
        return tuple([gradients[name].to(arguments[name]) if needed else None for name, needed in needs])

    op.register_autograd(backward, setup_context=save)


def _refuse_double_backward(ctx: Any, *gradients: Any) -> None:
    raise ArgumentError(
        "flashgen has no double backward, so its gradients cannot be differentiated: "
        "use PyTorch's own attention where second derivatives are needed"
    )


for _name in ("attention", "attention_varlen", "attention_with_kvcache"):
    _make_differentiable(*OPS[_name])
OPS["attention_backward"][0].register_autograd(_refuse_double_backward)
