"""The backward formula, for the ops and for eager calls."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from flashgen.errors import ArgumentError
from flashgen.integrations.torch.ops import OPS, Arguments, run_op
from flashgen.problem import MAX_BACKWARD_DIM
from flashgen.runtime.arrays.libraries import PyTorchRequired
from flashgen.runtime.dispatch import DISPATCHERS
from flashgen.runtime.torch_internals import in_functorch_transform, is_traced
from flashgen.spec.features import DIFFERENTIABLE, FEATURE_ARGS


def wanting_gradients(arguments: Arguments) -> list[str]:
    return [name for name, value in arguments.items() if isinstance(value, torch.Tensor) and value.requires_grad]


def check_differentiable(arguments: Arguments, wanting: list[str]) -> None:
    """Refuses a call that has no backward pass, so that the error comes now and not long after."""
    for name in ("k_cache", "block_table"):
        if arguments.get(name) is not None:
            raise _no_backward_pass(wanting[0], f"a call with {name}")
    if arguments["k"].dtype == torch.float8_e4m3fn:
        raise _no_backward_pass(wanting[0], "FP8")
    for name in "qv":
        if arguments[name].ndim and arguments[name].shape[-1] > MAX_BACKWARD_DIM:
            raise _no_backward_pass(wanting[0], f"{name}'s head dim, over {MAX_BACKWARD_DIM},")
    for name in wanting:
        if name not in DIFFERENTIABLE:
            listed = f"{', '.join(DIFFERENTIABLE[:-1])} and {DIFFERENTIABLE[-1]}"
            raise ArgumentError(f"{name} requires gradients, and only {listed} get them: pass {name}.detach()")
    if in_functorch_transform(torch):
        raise ArgumentError("torch.func cannot differentiate flashgen's calls: use backward() or torch.autograd.grad")


def _no_backward_pass(name: str, cause: str) -> ArgumentError:
    return ArgumentError(
        f"{name} requires gradients, and {cause} has no backward pass: detach the inputs, or call under torch.no_grad()"
    )


def _save(ctx: Any, arguments: Arguments, results: tuple[Any, Any]) -> None:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    ctx.options = {name: value for name, value in arguments.items() if name not in tensors}
    ctx.names = *tensors, "out", "lse"
    ctx.save_for_backward(*tensors.values(), *results)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dout: Any, dlse: Any, inputs: Sequence[str]) -> tuple[Any, ...]:
    """Returns a gradient, or None, for each of the inputs."""
    arguments = dict(zip(ctx.names, ctx.saved_tensors, strict=True), **ctx.options)
    arguments |= {"dout": torch.zeros_like(arguments["out"]) if dout is None else dout, "dlse": dlse}
    if arguments.get("out_dtype") == "fp32":  # the backward kernels read both in the inputs' dtype
        arguments |= {name: arguments[name].to(arguments["q"].dtype) for name in ("out", "dout")}
    gradients = dict(zip(DIFFERENTIABLE, _backward(arguments), strict=True))
    for name in gradients.keys() & FEATURE_ARGS.keys():
        if (given := arguments.get(name)) is not None:  # it may be of another dtype, and on the host
            gradients[name] = gradients[name].to(given)
    return tuple(
        [gradients[name] if needed else None for name, needed in zip(inputs, ctx.needs_input_grad, strict=False)]
    )


def _backward(arguments: Arguments) -> Any:
    """Runs the backward pass, directly if it can and otherwise through the op.

    Only the op can be traced, or refuse a second derivative. It also gets real memory for whatever autograd hands over:
    lazy zeros, a negated view, a wrapper or a batch.
    """
    if not (is_traced(torch) or torch.is_grad_enabled()):
        with contextlib.suppress(PyTorchRequired):  # nothing has run yet
            return DISPATCHERS["attention_backward"].call(arguments)
    sparse = [name for name in ("dout", "dlse") if getattr(arguments[name], "is_sparse", False)]
    return run_op("attention_backward", {**arguments, **{name: arguments[name].to_dense() for name in sparse}})


class FlashgenAttention(torch.autograd.Function):  # type: ignore[misc]
    """The eager path. An op with many optional arguments takes several times as long on the host."""

    @staticmethod
    def forward(ctx: Any, name: str, arguments: Arguments, *differentiable: Any) -> Any:
        results = DISPATCHERS[name].call({**arguments, "return_lse": True})
        _save(ctx, arguments, results)
        return results

    @staticmethod
    def backward(ctx: Any, dout: Any, dlse: Any) -> tuple[Any, ...]:
        return _gradients(ctx, dout, dlse, ("name", "arguments", *DIFFERENTIABLE))


def differentiable_call(name: str, arguments: Arguments) -> Any:
    """Returns the output and the LSE of a call that nothing traces."""
    return FlashgenAttention.apply(name, arguments, *map(arguments.get, DIFFERENTIABLE))


def _register(op: Any, names: tuple[str, ...]) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
        arguments = dict(zip(names, inputs, strict=True))
        check_differentiable(arguments, wanting_gradients(arguments))
        _save(ctx, arguments, output)

    op.register_autograd(lambda ctx, dout, dlse: _gradients(ctx, dout, dlse, names), setup_context=save)


def _refuse_double_backward(ctx: Any, *gradients: Any) -> None:
    raise ArgumentError(
        "flashgen has no double backward, so its gradients cannot be differentiated: "
        "use PyTorch's own attention where second derivatives are needed"
    )


for _name in ("attention", "attention_varlen", "attention_with_kvcache"):
    _register(*OPS[_name])
OPS["attention_backward"][0].register_autograd(_refuse_double_backward)
