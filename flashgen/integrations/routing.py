"""The public calls. Each is the runtime's own, unless PyTorch has a part in the call.

torch.compile traces this module, so it keeps to the Python that Dynamo understands.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from flashgen import runtime
from flashgen.forks import fork_guard
from flashgen.runtime.arrays.libraries import PyTorchRequired
from flashgen.runtime.functions import DISPATCHERS

Declared = TypeVar("Declared", bound=Callable[..., Any])

_ACCEPTED = {name: frozenset(inspect.signature(getattr(runtime, name)).parameters) for name in DISPATCHERS}


def is_traced(torch: Any) -> bool:
    """Whether something records PyTorch's ops, and would miss a launch made behind its back."""
    traced: bool = torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() > 0
    return traced or torch._C._is_tracing()


def _call(name: str, arguments: dict[str, Any]) -> Any:
    """It goes straight to the dispatcher, which so has no defaults to pass over. That pays for the tests here."""
    if not _ACCEPTED[name].issuperset(arguments):
        return getattr(runtime, name)(**arguments)  # Python words the TypeError
    torch: Any = sys.modules.get("torch")
    if not isinstance(arguments["q"], getattr(torch, "Tensor", ())):
        return DISPATCHERS[name].call(arguments)
    if not (is_traced(torch) or torch._C._is_any_autocast_enabled() or torch.autograd.forward_ad._current_level >= 0):
        try:
            return DISPATCHERS[name].call(arguments)
        except PyTorchRequired:  # nothing has run yet
            pass

    if not torch.compiler.is_dynamo_compiling():
        _import_ops()
    from flashgen.integrations.torch.calls import call_with_pytorch

    return call_with_pytorch(name, arguments)


@fork_guard()
def _import_ops() -> None:
    importlib.import_module("flashgen.integrations.torch.calls")


def _in_place_of(declared: Declared) -> Callable[[Callable[..., Any]], Declared]:
    """Lends a function the signature and the docstring of the runtime's."""
    return lambda function: cast(Declared, functools.update_wrapper(function, declared, assigned=("__doc__",)))


@_in_place_of(runtime.attention)
def attention(q: Any, k: Any, v: Any, **options: Any) -> Any:
    return _call("attention", {"q": q, "k": k, "v": v, **options})


@_in_place_of(runtime.attention_varlen)
def attention_varlen(q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any = None, **options: Any) -> Any:
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return _call("attention_varlen", {"q": q, "k": k, "v": v, **offsets, **options})


@_in_place_of(runtime.attention_with_kvcache)
def attention_with_kvcache(q: Any, k_cache: Any, v_cache: Any, **options: Any) -> Any:
    return _call("attention_with_kvcache", {"q": q, "k_cache": k_cache, "v_cache": v_cache, **options})


@_in_place_of(runtime.attention_backward)
def attention_backward(dout: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, **options: Any) -> Any:
    return _call("attention_backward", {"dout": dout, "q": q, "k": k, "v": v, "out": out, "lse": lse, **options})


@_in_place_of(runtime.warmup)
def warmup(problems: Any, **options: Any) -> None:
    runtime.warmup(problems, **options)
    if "torch.library" in sys.modules:  # or the first call under autocast or autograd would import it
        _import_ops()
