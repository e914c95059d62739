"""Putting flashgen in the place of PyTorch's SDPA, in a program that may also make calls that flashgen does not serve.

The op's kernel is replaced in PyTorch's dispatcher. Every name for the function leads there, and so do PyTorch's own
modules, TorchScript and the compiler.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.compiler.config

from flashgen.devices import default_device_name
from flashgen.errors import ArgumentError, FlashgenWarning
from flashgen.forks import fork_guard
from flashgen.integrations.common import Tensor
from flashgen.problem import MAX_HEAD_DIM, MAX_VALUE_DIM
from flashgen.runtime import torch_internals as internals
from flashgen.version import __version__

Sdpa = Callable[..., Tensor]

NO_FLOAT64 = "no kernel computes float64"
ATEN_SDPA = torch.ops.aten.scaled_dot_product_attention.default  # a program may have replaced the public function
_TAG = f"+flashgen-{__version__}"


def with_fallback(ours: Sdpa, pytorchs: Sdpa, *args: Any, **options: Any) -> Tensor:
    """Returns the result of `ours`, or else of `pytorchs`, which raises its own error for a call that is invalid."""
    if not torch.compiler.is_dynamo_compiling() and _asks_for_math():  # Dynamo cannot trace the question
        return pytorchs(*args, **options)
    try:
        _check_served(*args, **options)
        return ours(*args, **options)
    except ArgumentError as refusal:
        reason = refusal.args[0]
    return fall_back(reason, pytorchs, *args, **options)


def fall_back(reason: str, pytorchs: Sdpa, *args: Any, **options: Any) -> Tensor:
    """Returns the result of `pytorchs`, with a warning."""
    out = pytorchs(*args, **options)
    if not out.is_meta and not torch.compiler.is_dynamo_compiling():
        warnings.warn(f"PyTorch's own attention runs, because {reason}", FlashgenWarning, stacklevel=1)
    return out


def _check_served(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **options: Any) -> None:
    """Raises for a call that needs a copy to the GPU, is in float64, or would fail only once a compiled graph runs."""
    if not query.is_cuda and not (query.is_cpu and default_device_name().strip().lower().startswith("emu:")):
        raise ArgumentError("the tensors are not on a CUDA GPU (with no GPU, set FLASHGEN_DEVICE=emu:a100)")
    for tensor in (query, key, value) if attn_mask is None else (query, key, value, attn_mask):
        if tensor.is_nested or tensor.device != query.device or tensor.ndim == 0:
            raise ArgumentError("a tensor is nested, has no axes, or is on another device than the query")
        if not torch.compiler.is_dynamo_compiling() and _is_wrapper(tensor):
            raise ArgumentError(f"a tensor is a {type(tensor).__name__}")
    if query.dtype == torch.float64:
        raise ArgumentError(NO_FLOAT64)
    if query.shape[-1] > MAX_HEAD_DIM or value.shape[-1] > MAX_VALUE_DIM:
        raise ArgumentError(f"the head dim is over {MAX_HEAD_DIM}, or the value dim over {MAX_VALUE_DIM}")
    if internals.in_functorch_transform(torch):
        raise ArgumentError("torch.func transforms the call")


def _is_wrapper(tensor: Tensor) -> bool:
    return internals.has_python_dispatch(tensor) and not internals.is_symbolic(tensor)


class SdpaOverride:
    """Runs PyTorch's SDPA op on another function while any thread is inside `active`."""

    def __init__(self, function: Sdpa) -> None:
        self._function = function
        self._lock = threading.Lock()
        self._blocks = 0  # that are open
        self._library: Any = None
        self._original: Any = None
        self._had_fastpath = True

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        # The compiler keys its caches on disk by the graph before the op is expanded, and by this tag.
        tag = f"{torch.compiler.config.cache_key_tag.partition(_TAG)[0]}{_TAG}-{default_device_name()}"
        self._enter()
        try:
            with torch.compiler.config.patch(cache_key_tag=tag):
                yield
        finally:
            self._leave()

    def _enter(self) -> None:
        with fork_guard(), self._lock:
            if self._library is None:
                self._register()
            if not self._blocks:  # the fused inference path of nn.MultiheadAttention has attention of its own
                self._had_fastpath = torch.backends.mha.get_fastpath_enabled()
                torch.backends.mha.set_fastpath_enabled(False)
            self._blocks += 1

    def _register(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._original is None:  # PyTorch warns only once, and a new filter makes all earlier warnings repeat
                self._original = torch.library.get_kernel(ATEN_SDPA, "CPU")  # every device has this one kernel
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library = torch.library.Library("aten", "IMPL")
            self._library.impl(ATEN_SDPA, self._kernel, "CompositeImplicitAutograd", with_keyset=True)

    def _leave(self) -> None:
        with fork_guard(), self._lock:
            self._blocks -= 1
            if self._blocks:
                return
            torch.backends.mha.set_fastpath_enabled(self._had_fastpath)
            # Another thread may be about to enter the kernel, so it then stays, and passes every call on.
            if threading.active_count() == 1:
                internals.remove_kernels(self._library)
                self._library = None

    def _kernel(self, keys: Any, *args: Any, **options: Any) -> Tensor:
        return internals.outside_dynamo(SdpaOverride._run)(self, keys, *args, **options)

    def _run(self, keys: Any, query: Tensor, *args: Any, **options: Any) -> Tensor:
        pytorchs = functools.partial(self._original.call_boxed, keys)
        # Each thread has its own tag, and an untagged graph may be loaded by a process that has no flashgen.
        untagged = internals.is_symbolic(query) and _TAG not in torch.compiler.config.cache_key_tag
        if not self._blocks or untagged:
            return pytorchs(query, *args, **options)
        return with_fallback(self._repeatable, pytorchs, query, *args, **options)

    def _repeatable(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, dropout_p: float = 0.0, *args: Any, **options: Any
    ) -> Tensor:
        """Refuses dropout in both passes of a reentrant checkpoint. If only one of them were inside the block, they
        would drop different weights, and nothing would tell."""
        if dropout_p and (not torch.is_grad_enabled() or internals.in_reentrant_recomputation(torch)):
            raise ArgumentError("dropout comes under no_grad or a reentrant checkpoint: pass use_reentrant=False")
        return self._function(q, k, v, mask, dropout_p, *args, **options)


def _asks_for_math() -> bool:
    """Whether `sdpa_kernel` allows no fused kernel, as in a program that takes second derivatives."""
    cuda = torch.backends.cuda
    return not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())
