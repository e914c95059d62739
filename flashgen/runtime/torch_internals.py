"""Every use of PyTorch's private names, so that a new PyTorch version has one module to be checked against.

Importing this does not import PyTorch: callers pass the `torch` that they hold. torch.compile traces these functions.
"""

from collections.abc import Callable
from typing import Any

DYNAMO_MODULE = "torch._dynamo"  # it is in sys.modules once torch.compile has been used


def is_traced(torch: Any) -> bool:
    """Whether something records PyTorch's ops, and so would miss a launch that is not an op."""
    traced: bool = torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() > 0
    return traced or torch._C._is_tracing()


def is_plain_eager(torch: Any) -> bool:
    """Whether tracing, autocast and forward-mode differentiation are all off. Every call asks, so nothing is nested."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._is_any_autocast_enabled()
        or torch.autograd.forward_ad._current_level >= 0
    )


def in_dispatch_mode(torch: Any) -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def in_autocast(torch: Any) -> bool:
    return bool(torch._C._is_any_autocast_enabled())


def in_forward_ad(torch: Any) -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def in_functorch_transform(torch: Any) -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def has_python_dispatch(tensor: Any) -> bool:
    """Whether the tensor's class defines `__torch_dispatch__`."""
    return bool(tensor._python_dispatch)


def private_metadata_names(torch: Any) -> set[str]:
    """Returns the private attributes and predicates of a tensor that do not read its elements."""
    return {"_base", "_version", *(name for name in dir(torch.Tensor) if name.startswith("_is_"))}


def has_submodules(module: Any) -> bool:
    return bool(module._modules)


def raw_stream_getter(torch: Any) -> Callable[[int], int]:
    """Returns the function that gives a GPU's current stream handle. The public one builds a Stream, which is slow."""
    getter: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
        lambda gpu: torch.cuda.current_stream(gpu).cuda_stream  # a build without CUDA has only the public one
    )
    return getter


def without_subclass_overrides(torch: Any) -> Any:
    """Returns a context manager inside which no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def tree_map_only(torch: Any, cls: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies the function to each instance of the class in nested tuples, lists and dicts."""
    return torch.utils._pytree.tree_map_only(cls, function, tree)


def disable_donated_buffers() -> None:
    """Lets a compiled backward pass run more than once, by keeping it from overwriting its saved tensors."""
    import torch._functorch.config

    torch._functorch.config.donated_buffer = False
