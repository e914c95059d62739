"""Every use of PyTorch's private names, so that a new PyTorch version has one module to be checked against.

Importing this does not import PyTorch: callers pass the `torch` that they hold. torch.compile traces these functions.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

DYNAMO_MODULE = "torch._dynamo"  # it is in sys.modules once torch.compile has been used
_Sizes = Sequence[Sequence[int | None]]


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function such that Dynamo compiles none of it. Where Dynamo has left a frame to Python, it still
    tries whatever that frame calls."""
    return _disabled(function) if DYNAMO_MODULE in sys.modules else function


@functools.cache
def _disabled(function: Callable[..., Any]) -> Callable[..., Any]:
    return sys.modules["torch"].compiler.disable(function)  # type: ignore[no-any-return]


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


def plain_eager_source(torch: Any, text: Callable[[object], str]) -> str:
    """Returns `is_plain_eager` as an expression, for code that Dynamo does not run. `text` names an object in it."""
    states = torch._C._len_torch_dispatch_stack, torch._C._is_tracing, torch._C._is_any_autocast_enabled
    tests = *(f"not {text(state)}()" for state in states), f"{text(torch.autograd.forward_ad)}._current_level < 0"
    return " and ".join(tests)


def in_dispatch_mode(torch: Any) -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def in_autocast(torch: Any) -> bool:
    return bool(torch._C._is_any_autocast_enabled())


def in_forward_ad(torch: Any) -> bool:
    return bool(torch.autograd.forward_ad._current_level >= 0)


def in_functorch_transform(torch: Any) -> bool:
    return bool(torch._C._are_functorch_transforms_active())


def functorch_source(torch: Any, text: Callable[[object], str]) -> str:
    """Returns `in_functorch_transform` as an expression. `text` names an object in it."""
    return f"{text(torch._C._are_functorch_transforms_active)}()"


def direct_apply(torch: Any, function: Any) -> Any:
    """Returns an autograd Function's `apply` for use outside `torch.func`. It skips the Python that PyTorch puts around
    both passes, which looks for transforms and for other ways of defining them."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


def has_python_dispatch(tensor: Any) -> bool:
    """Whether the tensor's class defines `__torch_dispatch__`."""
    return bool(tensor._python_dispatch)


def private_metadata_names(torch: Any) -> set[str]:
    """Returns the private attributes and predicates of a tensor that do not read its elements."""
    return {"_base", "_version", *(name for name in dir(torch.Tensor) if name.startswith("_is_"))}


def is_symbolic(tensor: Any) -> bool:
    """Whether it is a fake or a functional tensor, as the compiler traces with."""
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def in_reentrant_recomputation(torch: Any) -> bool:
    """Whether a backward pass runs this code, other than for a non-reentrant checkpoint, which hooks saved tensors."""
    node = torch._C._current_autograd_node()
    if node is None:
        return False
    return "Checkpoint" in node.name() or torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def remove_kernels(library: Any) -> None:
    """Takes back what a `torch.library.Library` has registered."""
    library._destroy()


def raw_stream_getter(torch: Any) -> Callable[[int], int]:
    """Returns the function that gives a GPU's current stream handle. The public one builds a Stream, which is slow."""
    getter: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", None) or (
        lambda gpu: torch.cuda.current_stream(gpu).cuda_stream  # a build without CUDA has only the public one
    )
    return getter


def tensor_guard(torch: Any, tensors: Sequence[Any], shapes: _Sizes, strides: _Sizes) -> Callable[..., bool] | None:
    """Returns the compiler's own test of other tensors, or None if it does not serve here.

    They must be like these in type, dispatch keys, dtype, device and `requires_grad`, and have these shapes and
    strides, where None stands for any number. The test may say no to some that do.
    """
    try:
        if not all(_is_ordinary(torch, tensor) for tensor in tensors):
            return None
        sizes = {"dynamic_dims_sizes": [*map(list, shapes)], "dynamic_dims_strides": [*map(list, strides)]}
        check: Callable[..., bool] = torch._C._dynamo.guards.TensorGuards(*tensors, **sizes).check
    except (AttributeError, RuntimeError, TypeError):
        return None
    return check


def direct_allocator(torch: Any, like: Any) -> tuple[Callable[..., Any], Callable[[], int] | None] | None:
    """Returns what compiled graphs allocate with, which skips PyTorch's dispatcher, or None if it does not serve here.

    It takes a shape, strides and a dtype. It uses the current GPU, so it comes with the function that tells which.
    """
    try:
        allocate = getattr(torch._C._dynamo.guards, f"_empty_strided_{like.device.type}")
        current_gpu = torch._C._cuda_getDevice if like.is_cuda else None
        if not _is_ordinary(torch, like) or (current_gpu and current_gpu() != like.get_device()):
            return None
        return (allocate, current_gpu) if allocate((0,), (1,), like.dtype).device == like.device else None
    except (AttributeError, RuntimeError, TypeError):
        return None


def _is_ordinary(torch: Any, tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def without_subclass_overrides(torch: Any) -> Any:
    """Returns a context manager inside which no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def tree_map_only(torch: Any, cls: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies the function to each instance of the class in nested tuples, lists and dicts."""
    return torch.utils._pytree.tree_map_only(cls, function, tree)


def compile_time_caller() -> Any:
    """Returns `comptime`. It has Dynamo call a function while it traces, with a view of the caller's variables."""
    from torch._dynamo.comptime import comptime

    return comptime


def disable_donated_buffers() -> None:
    """Lets a compiled backward pass run more than once, by keeping it from overwriting its saved tensors."""
    import torch._functorch.config

    torch._functorch.config.donated_buffer = False
