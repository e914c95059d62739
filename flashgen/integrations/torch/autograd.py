"""The backward formula, for the ops and for eager calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flashgen.errors import ArgumentError
from flashgen.integrations.torch.functions import ARRAY_NAMES, Arguments, has_text, without_lists
from flashgen.integrations.torch.ops import GRADIENT_FLAGS, OPS, PROGRAMMABLE_OPS, run_op
from flashgen.problem import MAX_BACKWARD_DIM
from flashgen.runtime.arrays.libraries import PyTorchRequired
from flashgen.runtime.dispatch import DISPATCHERS
from flashgen.runtime.gradients import gradient_of
from flashgen.runtime.request import spoken
from flashgen.runtime.torch_internals import direct_apply, in_functorch_transform, is_traced
from flashgen.runtime.watching import with_gradients
from flashgen.spec.features import DIFFERENTIABLE
from flashgen.tracing import example, performer

_OPERANDS = {"q": 0, "k": 1, "v": 2}  # with their places among the gradients
_NAMED = *DIFFERENTIABLE, *GRADIENT_FLAGS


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
        if (shape := arguments[name].shape) and shape[-1] > MAX_BACKWARD_DIM:
            raise _no_backward_pass(wanting[0], f"{name}'s head dim, over {MAX_BACKWARD_DIM},")
    for name in wanting:
        if name not in _NAMED and name not in ARRAY_NAMES["score"]:
            listed = f"{', '.join(_NAMED)} and what score_mod reads"
            raise ArgumentError(f"{name} requires gradients, and only {listed} get them: pass {name}.detach()")
    if in_functorch_transform(torch):
        raise ArgumentError("torch.func cannot differentiate flashgen's calls: use backward() or torch.autograd.grad")


def _no_backward_pass(name: str, cause: str) -> ArgumentError:
    return ArgumentError(
        f"{spoken(name)} requires gradients, and {cause} has no backward pass: "
        "detach the inputs, or call under torch.no_grad()"
    )


class Saved(NamedTuple):
    """What a backward pass needs to know beside its saved tensors."""

    names: tuple[str, ...]  # of the saved tensors, and then of `options`
    options: tuple[Any, ...]
    wanting: tuple[str, ...]  # the inputs that want gradients
    has_text: bool  # whether a function is in the form that only an op takes


def to_save(arguments: Arguments, results: Sequence[Any], wanting: Sequence[str]) -> tuple[Saved, tuple[Any, ...]]:
    """Returns what the backward pass needs of a call, and its tensors. In a trace they are traced values."""
    tensors = {name: value for name, value in arguments.items() if isinstance(example(value), torch.Tensor)}
    options = {name: value for name, value in arguments.items() if name not in tensors and value is not None}
    options |= {GRADIENT_FLAGS[name]: True for name in wanting if name in GRADIENT_FLAGS}
    if captured := tuple([name for name in wanting if name not in _NAMED]):
        if isinstance(options["score_mod"], str):
            options["wanted"] = " ".join(captured)
        else:
            options["score_mod"] = with_gradients(options["score_mod"], captured)
    saved = Saved((*tensors, "out", "lse", *options), (*options.values(),), (*wanting,), has_text(arguments))
    return saved, (*tensors.values(), *results)


def _backward(ctx: Any, dout: Any, dlse: Any = None) -> tuple[Any, ...]:
    """Returns None, and then the gradient of each input that wanted one. It runs directly if it can, else as the op.

    Only the op can be traced, or refuse a second derivative. It also gets real memory for whatever autograd hands over:
    lazy zeros, a negated view, a wrapper or a batch.
    """
    names, options, wanting, needs_the_op = ctx.saved
    arguments = dict(zip(names, ctx.saved_tensors + options))  # noqa: B905  # `strict=` and `suppress` are slow
    arguments["dout"], arguments["dlse"] = torch.zeros_like(arguments["out"]) if dout is None else dout, dlse
    if arguments.get("out_dtype") == "fp32":  # the kernels read both in the inputs' dtype
        arguments |= {name: arguments[name].to(arguments["q"].dtype) for name in ("out", "dout")}
    inputs = arguments
    if "mask" in wanting and (arguments.get("deterministic") or torch.are_deterministic_algorithms_enabled()):
        # The kernels would add a broadcast bias's terms in any order, so they store each, and PyTorch adds them.
        keys = arguments["k"].shape[2 if arguments.get("layout") == "bhsd" else 1]
        arguments = arguments | {"mask": arguments["mask"].expand(*arguments["lse"].shape, keys)}
    try:
        direct = not (needs_the_op or is_traced(torch) or torch.is_grad_enabled())
        gradients = DISPATCHERS["attention_backward"].call(arguments) if direct else _backward_op(arguments)
    except PyTorchRequired:  # nothing has run yet
        gradients = _backward_op(arguments)
    results: tuple[Any, ...] = (None,)
    for name in wanting:
        if name in _OPERANDS:
            results += (gradients[_OPERANDS[name]],)
        else:  # a feature's array may be of another dtype, and on the host
            results += (gradient_of(gradients, name).sum_to_size(inputs[name].shape).to(inputs[name]),)
    return results


def _backward_op(arguments: Arguments) -> Any:
    sparse = [name for name in ("dout", "dlse") if getattr(arguments[name], "is_sparse", False)]
    return run_op("attention_backward", {**arguments, **{name: arguments[name].to_dense() for name in sparse}})


class FlashgenAttention(torch.autograd.Function):  # type: ignore[misc]
    """Puts an eager call's results into autograd's graph. An op would take several times as long on the host."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Saved, tuple[Any, ...], bool], *differentiable: Any) -> Any:
        ctx.saved, tensors, return_lse = call
        ctx.save_for_backward(*tensors)
        if not return_lse:
            return tensors[-2]
        ctx.set_materialize_grads(False)
        return tensors[-2:]

    backward = staticmethod(_backward)


_apply = direct_apply(torch, FlashgenAttention)


def attach_gradients(arguments: Arguments, results: Sequence[Any], wanting: Sequence[str], return_lse: bool) -> Any:
    """Returns the output, or the output and the LSE, as differentiable results of the call that has just made them."""
    call = *to_save(arguments, results, wanting), return_lse
    return performer(arguments["q"])(_apply, call, *map(arguments.get, wanting))


def _register(op: Any, names: tuple[str, ...]) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
        arguments = without_lists(dict(zip(names, inputs, strict=True)))
        wanting = wanting_gradients(arguments)
        check_differentiable(arguments, wanting)
        ctx.saved, tensors = to_save(arguments, output, wanting)
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, dout: Any, dlse: Any) -> tuple[Any, ...]:
        gradients = dict(zip(ctx.saved.wanting, _backward(ctx, dout, dlse)[1:], strict=True))
        for kind, every in ARRAY_NAMES.items():
            gradients[f"{kind}_arrays"] = [gradients.get(name) for name in every if name in ctx.saved.names] or None
        return tuple(map(gradients.get, names[: len(ctx.needs_input_grad)]))

    op.register_autograd(backward, setup_context=save)


def _refuse_double_backward(ctx: Any, *gradients: Any) -> None:
    raise ArgumentError(
        "flashgen has no double backward, so its gradients cannot be differentiated: "
        "use PyTorch's own attention where second derivatives are needed"
    )


for _ops in OPS, PROGRAMMABLE_OPS:
    for _name in ("attention", "attention_varlen", "attention_with_kvcache"):
        _register(*_ops[_name])
    _ops["attention_backward"][0].register_autograd(_refuse_double_backward)
