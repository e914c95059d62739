"""Adapters for flash-attn 2, 3 and 4. Only Q, K and V have the same positions in all, so the rest go by keyword."""

import contextlib
import importlib
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

from flashgen.bench.peers.base import (
    Attend,
    KvSource,
    Peer,
    Small,
    is_causal,
    offsets,
    reject_features,
    renamed,
    require_bottom_right,
    version,
)
from flashgen.problem import Problem
from flashgen.spec.features import DESCALES

Call = tuple[Callable[..., Any], dict[str, Any]]
_ROTARY_DIM, _LATENT_DIMS = 64, (256, 512)  # what flash-attn 3 takes with `qv`


class FlashAttn(Peer):
    def __init__(self, distribution: str, *modules: str) -> None:
        self._distribution, self._modules = distribution, modules

    def _module(self) -> Any:
        *others, last = self._modules
        for module in others:
            with contextlib.suppress(ModuleNotFoundError):
                return importlib.import_module(module)
        return importlib.import_module(last)

    def load(self) -> str:
        function = getattr(self._module(), "flash_attn_func", None)
        if function is None:
            raise ImportError(f"{self._distribution} has no flash_attn_func")
        if getattr(function, "__module__", "").startswith("flashgen."):
            raise ImportError(f"{self._distribution} is flashgen's drop-in here: bench without `run` or `install()`")
        return f"{self._distribution} {version(self._distribution)}"

    def prepare(self, problem: Problem, small: Small, device: Any) -> Attend:
        import torch

        require_bottom_right(problem)
        function, own = self._call(self._module(), problem, small, device)
        options: dict[str, Any] = {"causal": is_causal(problem)}
        if problem.window:
            options["window_size"] = problem.window
        if problem.softcap:
            options["softcap"] = problem.softcap
        if torch.are_deterministic_algorithms_enabled():  # PyTorch's own kernels read this switch themselves
            options["deterministic"] = True
        options |= own
        latent, split = self._takes_qv(problem), problem.value_dim

        def attend(q: Any, k: Any, v: Any) -> Any:
            if latent:  # a score is q.k + qv.v, and the default scale counts both widths
                result = function(q[..., split:], k[..., split:], k[..., :split], qv=q[..., :split], **options)
            else:
                result = function(q, k, v, **options)
            # version 4 and early versions of 3 also return the LSE
            return result[0] if isinstance(result, tuple) else result

        return attend

    def _takes_qv(self, problem: Problem) -> bool:
        """Returns whether the problem is latent attention in the form that this version serves."""
        return False

    def keys(self, problem: Problem) -> KvSource:
        return KvSource.LATENT if self._takes_qv(problem) and not problem.shared_kv else KvSource.SHARED

    @abstractmethod
    def _call(self, module: Any, problem: Problem, small: Small, device: Any) -> Call:
        """Returns the function to call for this problem, and the arguments that are specific to this version."""


def _packing(problem: Problem, small: Small) -> dict[str, Any]:
    bounds = {"max_seqlen_q": problem.seqlen_q, "max_seqlen_k": problem.seqlen_k}
    return renamed(small, cu_seqlens_q="cu_seqlens_q", cu_seqlens_k="cu_seqlens_k") | bounds


class FlashAttn2(FlashAttn):
    def _call(self, module: Any, problem: Problem, small: Small, device: Any) -> Call:
        reject_features(problem, "sinks", "mask", "fp8", "value_dim")
        options = renamed(small, block_table="block_table")
        if problem.alibi:
            options["alibi_slopes"] = small["alibi_slopes"][0]
        if problem.kvcache:
            return module.flash_attn_with_kvcache, options | {"cache_seqlens": small["seqused_k"]}
        if problem.varlen:
            if problem.page_size:  # it takes the lengths of paged sequences as offsets too
                _, options["cu_seqlens_k"] = offsets(problem, small, device)
            return module.flash_attn_varlen_func, options | _packing(problem, small)
        return module.flash_attn_func, options


class FlashAttn3(FlashAttn):
    def _takes_qv(self, problem: Problem) -> bool:
        return problem.value_dim in _LATENT_DIMS and problem.head_dim == problem.value_dim + _ROTARY_DIM

    def _call(self, module: Any, problem: Problem, small: Small, device: Any) -> Call:
        reject_features(problem, "alibi", "sinks", "mask")
        options = {name: small[name] for name in DESCALES if name in small}
        if problem.kvcache or problem.page_size:
            options |= renamed(small, seqused_k="cache_seqlens", block_table="page_table")
            if problem.varlen:  # its varlen function has no pages
                options |= {"cu_seqlens_q": small["cu_seqlens_q"], "max_seqlen_q": problem.seqlen_q}
            return module.flash_attn_with_kvcache, options
        if problem.varlen:
            return module.flash_attn_varlen_func, options | _packing(problem, small)
        return module.flash_attn_func, options


class FlashAttn4(FlashAttn):
    def _call(self, module: Any, problem: Problem, small: Small, device: Any) -> Call:
        reject_features(problem, "alibi", "mask", why="this benchmark has none of the CuTe code that it needs for")
        options: dict[str, Any] = {}
        if problem.window:
            options["window_size"] = tuple(None if side < 0 else side for side in problem.window)
        if problem.sinks:
            options["learnable_sink"] = small["sinks"][0]
        if problem.dtype == "fp8":
            options["scales"] = module.TensorwiseScales(*(small[name] for name in DESCALES))
        if problem.kvcache:
            options["num_splits"] = 0  # 0 selects the count automatically, which is the default in versions 2 and 3
        if problem.spec.ragged:
            options |= renamed(small, seqused_k="seqused_k", block_table="page_table")
            return module.flash_attn_varlen_func, options | _packing(problem, small)
        return module.flash_attn_func, options
