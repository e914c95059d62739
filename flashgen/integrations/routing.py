"""The public calls. Each is the runtime's own, unless PyTorch has a part in the call."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from flashgen import runtime
from flashgen.runtime.signature import BACKWARD, DENSE, KVCACHE, VARLEN, Function

Public = TypeVar("Public", bound=Callable[..., Any])


def is_traced(torch: Any) -> bool:
    """Whether something records PyTorch's ops, and would miss a launch made behind its back."""
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def _routed(direct: Public, function: Function) -> Public:
    """torch.compile traces this wrapper, so it keeps to the Python that Dynamo understands."""
    name, positional = function.name, function.tensors
    parameters = inspect.signature(direct).parameters
    accepted = frozenset(parameters)
    required = tuple(name for name, parameter in parameters.items() if parameter.default is parameter.empty)

    @functools.wraps(direct)
    def call(*tensors: Any, **options: Any) -> Any:
        torch: Any = sys.modules.get("torch")
        if isinstance(tensors[0] if tensors else options.get("q"), getattr(torch, "Tensor", ())) and (
            is_traced(torch)
            or torch._C._is_any_autocast_enabled()
            or (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors, **options))
            or torch.autograd.forward_ad._current_level >= 0
        ):
            arguments = dict(zip(positional, tensors, strict=False), **options)
            # Otherwise the direct call raises Python's own TypeError.
            if len(arguments) == len(tensors) + len(options) and set(required) <= set(arguments) <= accepted:
                from flashgen.integrations.torch.calls import call_with_pytorch

                return call_with_pytorch(name, arguments, required)
        return direct(*tensors, **options)

    call.__module__ = "flashgen"
    return cast(Public, call)


attention = _routed(runtime.attention, DENSE)
attention_varlen = _routed(runtime.attention_varlen, VARLEN)
attention_with_kvcache = _routed(runtime.attention_with_kvcache, KVCACHE)
attention_backward = _routed(runtime.attention_backward, BACKWARD)
